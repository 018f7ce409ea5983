"""The `wardstar view` command."""

import sys
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Argument

from wardstar.errors import InvalidInputError
from wardstar_cli.options import JsonOption
lazy from wardstar.views import bundled_view, load_view, streams


def command(
    view: Annotated[str, Argument(help="A ViewDefinition file, or a bundled view such as Observation.")],
    data: Annotated[list[Path], Argument(help="NDJSON files, plain or .gz.")],
    as_json: JsonOption = False,
) -> None:
    """Flatten FHIR resources to CSV with a SQL on FHIR ViewDefinition."""
    if view.lower().endswith((".ndjson", ".gz")):
        raise InvalidInputError(f"{view} is data; give the view first, as in `wardstar view VIEW.json DATA.ndjson`")
    compiled_view = bundled_view(view) if view.isalpha() and not Path(view).is_file() else load_view(Path(view))
    rows = chain.from_iterable(streams.iter_file_rows(compiled_view, path) for path in data)
    first_rows = list(islice(rows, 1))  # Read one row first, so that an invalid file fails before any output.
    write_rows = streams.write_json if as_json else streams.write_csv
    # Typer exits without an error message when the reader closes the pipe.
    with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as stdout:
        write_rows(compiled_view, chain(first_rows, rows), stdout)
    if not first_rows:
        print(f"No rows: the data holds no {compiled_view.resource} that the view selects.", file=sys.stderr)
