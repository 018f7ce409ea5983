"""Terminal output of messages, tables and outcomes."""

import json
import math
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import to_json
from typer import Exit
lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.table import Table

from wardstar import exhibits
from wardstar.outcome import Outcome
from wardstar.report import descriptions, formatting
from wardstar.terminal import escape_unprintable, to_safe_text
lazy from wardstar.studies.runner import StudyOutcome

_MAX_ROWS = 100
_MAX_CHARACTERS = 10_000


def print_stdout(text: object) -> None:
    """Print `text` to stdout with control characters made printable, and flush."""
    print(escape_unprintable(text), flush=True)


def print_stderr(text: object) -> None:
    """Print `text` to stderr with control characters made printable."""
    print(escape_unprintable(text), file=sys.stderr)


def print_progress_line(text: object) -> None:
    """If stderr is a terminal, print a status line that the next output overwrites."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{escape_unprintable(text)}", end="\r", file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """Print `value` as indented JSON, with null for NaN and infinity."""
    print(json.dumps(json.loads(to_json(value, inf_nan_mode="null")), indent=2))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    empty_message: str = "",
    numeric_columns: Collection[int] = (),
) -> None:
    """Print `rows` as a borderless table, or `empty_message` if there are none. `numeric_columns` are right-aligned."""
    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for index, header in enumerate(headers):
        table.add_column(to_safe_text(header), overflow="fold", justify="right" if index in numeric_columns else "left")
    for row in rows:
        table.add_row(*map(to_safe_text, row))
    if not table.row_count:
        print_stdout(empty_message)
        return
    # When stdout is not a terminal, use a large width so that rows are not wrapped.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_result_table(table: exhibits.Table) -> None:
    """Print a result table's title, its first rows with rounded numbers, and its note."""
    print_stdout(table.title)
    for block in _split_columns(formatting.format_columns(table.model_copy(update={"rows": table.rows[:_MAX_ROWS]}))):
        rows = zip(*(column.cells for column in block), strict=True)
        numeric_columns = [index for index, column in enumerate(block) if column.is_numeric]
        print_table([column.header for column in block], rows, "There are no rows.", numeric_columns)
    if len(table.rows) > _MAX_ROWS:
        print_stdout(
            f"… and {descriptions.format_count(len(table.rows) - _MAX_ROWS, 'more row')}; "
            f"--out saves them in {table.name}.csv."
        )
    if table.note:
        print_stdout(table.note)
    print_stdout("")


def _split_columns(columns: Sequence[formatting.FormattedColumn]) -> Iterator[list[formatting.FormattedColumn]]:
    """Split `columns` into blocks that fit the terminal, so that no number wraps.

    Each block repeats the first column.
    """
    terminal_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    block: list[formatting.FormattedColumn] = []
    for column in columns:
        widths = (max(map(cell_len, [candidate.header, *candidate.cells])) for candidate in (*block, column))
        required_width = sum(widths) + 2 * len(block)  # Two spaces separate adjacent columns.
        if len(block) > 1 and required_width > terminal_width:
            yield block
            print_stdout("")
            block = block[:1]
        block.append(column)
    yield block


def report_outcome(outcome: Outcome, as_json: bool) -> None:
    """Print `outcome` as text or JSON, and exit with status 1 unless it completed."""
    print_progress_line("")
    if as_json:
        print_json(outcome.model_dump(exclude={"exhibits"}))
    elif outcome.status == "completed":
        print_outcome(outcome)
    else:
        print_stderr(f"{outcome.status.capitalize()}: {outcome.error or 'there is no result yet'}")
    if outcome.status != "completed":
        raise Exit(1)


def report_study_outcome(study: StudyOutcome, as_json: bool) -> None:
    """Print a study's outcomes as text or JSON, and exit with status 1 unless the study completed."""
    if as_json:
        print_json(study.model_dump(exclude={"analyses": {"__all__": {"exhibits"}}}))
    else:
        for name, outcome in study.analyses.items():
            print_stdout(f"== {name} ==")
            report_outcome(outcome, as_json)
            print_stdout("")
    if study.status != "completed":
        raise Exit(1)


def print_outcome(outcome: Outcome) -> None:
    """Print a completed outcome's result, sites, privacy guarantee and warnings."""
    result, tables = outcome.result, outcome.tables.values()
    if isinstance(result, dict) and result.keys() == {"index", "columns", "data"}:
        print_stdout("Final result:")
        rows = ([label, *row] for label, row in zip(result["index"], result["data"], strict=False))
        print_table(["", *map(escape_unprintable, result["columns"])], rows)
    elif outcome.provenance and outcome.provenance.script_source:
        text, truncation_note = str(result), " … (--json prints all of it, and --out saves it in outcome.json)"
        print_stdout(f"Final result: {text[:_MAX_CHARACTERS]}{truncation_note * (len(text) > _MAX_CHARACTERS)}")
    elif isinstance(result, dict) and result.get("interval") and _is_one_row_of_numbers(tables):
        print_stdout(f"{outcome.method}: {_format_estimate(result)}")
    elif tables:
        for table in tables:
            print_result_table(table)
    else:
        print_json(result)
    print_stdout(f"Sites: {', '.join(outcome.sites)} ({descriptions.format_count(outcome.rounds, 'round')})")
    print_stdout(f"Privacy: {descriptions.describe_privacy(outcome)}")
    for warning in outcome.warnings:
        print_stdout(f"Warning: {warning}")


def _is_one_row_of_numbers(tables: Iterable[exhibits.Table]) -> bool:
    """Return whether `tables` hold at most one row, with no text.

    A date must be printed from its table, where it is text: the raw result holds only a count of days.
    """
    rows = [row for table in tables for row in table.rows]
    return len(rows) <= 1 and not any(isinstance(cell, str) for row in rows for cell in row)


def _format_estimate(result: dict[str, Any]) -> str:
    std_error = result["std_error"]
    if not std_error:
        return f"{result['estimate']:.10g}"
    decimals = max(0, 2 - math.floor(math.log10(std_error)))
    estimate, low, high = (f"{value:.{decimals}f}" for value in (result["estimate"], *result["interval"]))
    patients = f", {result['patients']:,} patients" if "patients" in result else ""
    return f"{estimate} (95% interval {low} to {high}{patients})"
