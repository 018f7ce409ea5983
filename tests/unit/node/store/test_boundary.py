"""The node and the CLI reach the database only through the node's store."""

import re

from support.requirements import REPOSITORY_ROOT

STORE_DIRECTORY = REPOSITORY_ROOT / "node/wardstar_node/store"
DATABASE_ACCESS = re.compile(r"\b(import|from) sqlite3\b|\bdatabase\.(execute|fetch_value)\(")


def test_only_the_store_imports_sqlite_or_runs_queries():
    paths = [*REPOSITORY_ROOT.glob("node/**/*.py"), *REPOSITORY_ROOT.glob("cli/**/*.py")]
    assert {path.parent for path in paths if DATABASE_ACCESS.search(path.read_text())} == {STORE_DIRECTORY}
