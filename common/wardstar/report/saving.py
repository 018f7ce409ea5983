"""Saving of an outcome, with its files, tables and report, to a directory."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from wardstar.outcome import Outcome
from wardstar.report.page import render
from wardstar.report.spreadsheet import write_csv


def save_outcome(outcome: Outcome, directory: Path, read_file: Callable[[str], bytes]) -> None:
    """Write outcome.json, the result's files, a CSV file per table and report.html to `directory`.

    `read_file` returns the content of a result file, given its name. A different earlier result is archived first.
    """
    archive_previous_result(directory, outcome.id)
    (directory / "outcome.json").write_text(outcome.model_dump_json(indent=2), encoding="utf-8")
    result_files = {directory / Path(name).name: name for name in outcome.files}
    for path, name in result_files.items():
        path.write_bytes(read_file(name))
    for name, table in outcome.tables.items():
        if (path := directory / f"{name}.csv") not in result_files:
            write_csv(table, path)
    if (path := directory / "report.html") not in result_files:
        path.write_text(render(outcome), encoding="utf-8")


def archive_previous_result(directory: Path, id: str | None) -> None:
    """Create `directory`, and move a saved result other than `id` to `earlier/N`, so that two results never mix."""
    directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError, ValueError):
        saved = json.loads((directory / "outcome.json").read_bytes())
        if not isinstance(saved, dict) or (id and saved.get("id") == id):
            return
        table_files = [f"{exhibit['name']}.csv" for exhibit in saved.get("exhibits", ()) if exhibit["kind"] == "table"]
        candidates = (directory / "earlier" / str(number) for number in count(1))
        archive_directory = next(path for path in candidates if not path.exists())
        archive_directory.mkdir(parents=True)
        for name in (*saved.get("files", ()), *saved.get("analyses", ()), *table_files, "report.html", "outcome.json"):
            if (path := directory / Path(name).name).exists() and path != archive_directory.parent:
                path.rename(archive_directory / path.name)
