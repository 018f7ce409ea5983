"""The audit log pages of the hub's and the node's consoles."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from starlette.responses import Response

from wardstar.audit import Entry, verify_chain
from wardstar.web.pages import RequestContext, build_download_response

_PAGE_SIZE = 50
_EXPORT_BATCH_SIZE = 1000


def render_audit_log(
    context: RequestContext[Any, Any], entry_count: int, entries_after: Callable[[int], Iterator[Entry]]
) -> Response:
    """Render one page of a log of `entry_count` entries, newest first.

    The request's `up_to` parameter selects the page, and `verify` checks the hash chain.
    """
    last_number = min(context.get_integer("up_to") or entry_count, entry_count)
    start_number = max(last_number - _PAGE_SIZE, 0)
    entries = list(islice(entries_after(start_number), last_number - start_number))
    last_verified_entry = verify_chain(entries_after(0)) if context.get_text("verify") else None
    newer_number = last_number + _PAGE_SIZE if last_number < entry_count else 0
    return context.render_template(
        "audit.html", entries=entries[::-1], older=start_number, newer=newer_number, checked=last_verified_entry
    )


def export_audit_log(entries_after: Callable[[int], Iterator[Entry]]) -> Response:
    """Verify the hash chain, and stream the log as a JSON Lines download."""
    last_entry = verify_chain(entries_after(0))
    # Each batch uses a new query, because the next batch may be sent from a different thread.
    batches = (
        islice(entries_after(start), _EXPORT_BATCH_SIZE)
        for start in range(0, last_entry.number if last_entry else 0, _EXPORT_BATCH_SIZE)
    )
    chunks = ("".join(f"{entry.model_dump_json()}\n" for entry in batch).encode() for batch in batches)
    return build_download_response("audit.jsonl", chunks)
