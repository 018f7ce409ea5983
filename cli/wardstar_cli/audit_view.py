"""Listing, verification and export of a hub's or a node's audit log."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import ValidationError

from wardstar.audit import Entry, verify_chain
from wardstar.errors import WardstarError
from wardstar.filesystem import write_atomically
from wardstar_cli.display import print_json, print_stdout, print_table

_MAX_LISTED_ENTRIES = 200

EntryReader = Callable[[], Iterator[Entry]]


def show_audit_log(read_entries: EntryReader, verify: bool, export_path: Path | None, as_json: bool) -> None:
    """Verify the log's hash chain, then export it, print its last hash, or list its entries."""
    last_entry = verify_chain(read_entries())
    if export_path:
        _export_log(read_entries, export_path)
    if verify or export_path:
        print_stdout(
            f"The log is unbroken: {last_entry.number} entries, the last with hash {last_entry.hash}"
            if last_entry
            else "The log is empty."
        )
    elif as_json:
        print_json(list(read_entries()))
    else:
        rows = (
            (entry.number, entry.time[:19], entry.actor, entry.action, entry.subject, _format_details(entry))
            for entry in deque(read_entries(), _MAX_LISTED_ENTRIES)
        )
        print_table(("#", "TIME (UTC)", "WHO", "WHAT", "SUBJECT", "DETAILS"), rows, "The log is empty.")


def _export_log(read_entries: EntryReader, path: Path) -> None:
    if path.exists() and path.stat().st_size:
        # After a restore, the existing export may be the only record of the lost entries.
        try:
            verify_log_contains_export(read_entries, path)
        except WardstarError as error:
            raise WardstarError(f"{path} is not replaced; export under a new name. {error}") from None
    write_atomically(path, (entry.model_dump_json().encode() + b"\n" for entry in read_entries()))
    print_stdout(f"Wrote {path}.")


def verify_log_contains_export(read_entries: EntryReader, export_path: Path) -> int:
    """Return the number of entries in an earlier export. Raise WardstarError unless the log still holds all of them."""
    try:
        last_entry = verify_chain(_read_export(export_path))
    except ValidationError, IsADirectoryError:
        last_entry = None
    except WardstarError as error:
        raise WardstarError(f"In {export_path}, {error}") from None
    if last_entry is None:
        raise WardstarError(f"{export_path} is not an export of an audit log")
    shared_count = sum(
        exported_entry.hash == log_entry.hash
        for exported_entry, log_entry in zip(_read_export(export_path), read_entries(), strict=False)
    )
    if not shared_count:
        raise WardstarError(f"{export_path} shares no entry with this log, so it is that of another")
    if shared_count < last_entry.number:
        message = (
            f"The log lacks entries {shared_count + 1} to {last_entry.number} of {export_path}, "
            "so it was restored or rewritten"
        )
        spent_share = _compute_spent_share(export_path)
        raise WardstarError(
            f"{message}. By that export, {spent_share:.2%} of the budget had been spent" if spent_share else message
        )
    return shared_count


def _read_export(export_path: Path) -> Iterator[Entry]:
    with export_path.open("rb") as lines:
        yield from (Entry.model_validate_json(line) for line in lines if line.strip())


def _compute_spent_share(export_path: Path) -> float:
    """Return the budget fraction spent according to an export: `cost` adds a charge, and `spent` replaces the total."""
    share = 0.0
    for entry in _read_export(export_path):
        share = entry.details.get("spent", share) + entry.details.get("cost", 0)
    return share


def _format_details(entry: Entry) -> str:
    formatted_pairs = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in entry.details.items()
    )
    return " ".join(text if len(text) <= 60 else text[:59] + "…" for text in formatted_pairs)
