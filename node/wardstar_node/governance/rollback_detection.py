"""Rollback detection, which prevents an old copy of the ledger from restoring spent budget.

The node stores an HMAC-authenticated checkpoint at the hub, with the head of its audit log and its committed budget. A
ledger that lacks the checkpoint's audit entry has been rolled back. A dishonest hub could withhold the checkpoint, so
`wardstar node restore` also requires the steward to settle the ledger.
"""

import hmac

from wardstar.api.node_messages import decode_message, encode_message
from wardstar.errors import RefusalCode
from wardstar_node.node import Node
from wardstar_node.store.audit import NODE_ACTOR, AuditAction
from wardstar_node.store.requests import OPEN_STATES

_HMAC_BYTES = 32


def sign_ledger_checkpoint(node: Node) -> bytes:
    """Return an HMAC followed by the last audit entry's number and hash and the committed budget."""
    last_entry = node.audit.get_last_entry()
    payload = encode_message(
        (last_entry.number if last_entry else 0, last_entry.hash if last_entry else "", node.ledger.committed)
    )
    return _compute_hmac(node, payload) + payload


def reconcile_ledger(node: Node, checkpoint: bytes) -> bool:
    """Return whether the ledger is older than an authentic `checkpoint`.

    If it is, refuse all open requests and increase the spent budget to the checkpoint's committed amount.
    """
    if not _is_authentic(node, checkpoint):
        return False
    entry_number, entry_hash, committed = decode_message(checkpoint[_HMAC_BYTES:], tuple[int, str, float])
    if not entry_number or next((entry.hash for entry in node.audit.iter_entries(entry_number)), None) == entry_hash:
        return False
    with node.database.transaction():
        _refuse_open_requests(node)
        node.ledger.increase_spent(NODE_ACTOR, committed, f"it was behind its own mark at audit entry {entry_number}")
    return True


def is_foreign_checkpoint(node: Node, checkpoint: bytes) -> bool:
    """Return whether another key signed `checkpoint`, which means that the site once had another ledger."""
    return bool(checkpoint) and not _is_authentic(node, checkpoint)


def require_settlement(node: Node, steward: str, action: AuditAction = AuditAction.LEDGER_RESTORED) -> None:
    """Refuse all open requests and block new ones until the steward settles the ledger. `action` is audited."""
    with node.database.transaction():
        _refuse_open_requests(node)
        node.ledger.set_unsettled(True)
        node.audit.append_audit_entry(steward, action, "budget")


def settle_ledger(node: Node, steward: str, spent_fraction: float) -> None:
    """Increase the spent budget to at least `spent_fraction` of the limit, and unblock the ledger."""
    with node.database.transaction():
        node.ledger.increase_spent(
            steward, spent_fraction * node.ledger.limit, "the steward stated what had been spent"
        )
        node.ledger.set_unsettled(False)


def _refuse_open_requests(node: Node) -> None:
    """Refuse every open request, because it may have been answered or revoked since the ledger was copied."""
    for record in node.request_repository.list_in_state(*OPEN_STATES):
        node.request_repository.mark_refused(record.id, RefusalCode.LEDGER_RESTORED)


def _is_authentic(node: Node, checkpoint: bytes) -> bool:
    return hmac.compare_digest(checkpoint[:_HMAC_BYTES], _compute_hmac(node, checkpoint[_HMAC_BYTES:]))


def _compute_hmac(node: Node, payload: bytes) -> bytes:
    return hmac.digest(node.credentials.hmac_key, payload, "sha256")
