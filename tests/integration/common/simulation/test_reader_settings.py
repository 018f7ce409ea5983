"""The simulator names its own options where a node would name a dataset's settings."""

import pytest

from support.cohort_factories import build_analysis
from wardstar import simulate
from wardstar.errors import SourceError


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ü\n1".encode("cp1252"), "a.csv is not utf-8 text; save it as UTF-8, or give `--encoding`, such as cp1252"),
        (b"seen\n03/04/2020", "`seen` has dates such as 03/04/2020.*give `--dates day-first`"),
    ],
)
def test_error_names_the_site_and_the_option(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(SourceError, match=f"^site a: {message}"):
        simulate(build_analysis("where: {seen: {at_least: 2020-01-01}}"), [tmp_path / "a.csv"])
