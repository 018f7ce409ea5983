"""Durable storage of an analysis's answers. Each is committed with its charge and audit entry before it is sent."""

import hmac
import time
from collections.abc import Iterator

from wardstar.engine.messages import RoundMessage, RoundRequest
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.serialization import wire
from wardstar_node.node import Node
from wardstar_node.store.answers import AnswerRecord
from wardstar_node.store.audit import NODE_ACTOR, AuditAction
from wardstar_node.store.blobs import fits_in_row
from wardstar_node.store.requests import RequestRecord


class SqliteAnswerStore:
    """The answer store of one analysis, backed by the node's database and blob store."""

    def __init__(self, node: Node, analysis_id: str) -> None:
        self._node = node
        self._repository = node.answer_repository
        self._analysis_id = analysis_id

    def get_stored_answer(self, request: RoundRequest) -> wire.Buffer | None:
        """Return the stored answer to `request`, or None if its attempt is later than every answered one."""
        latest_attempt = self._repository.get_latest_attempt(self._analysis_id)
        if latest_attempt is None or (request.round, request.attempt) > latest_attempt:
            return None
        self._require_ready_request()
        stored = self._repository.get_answer(self._analysis_id, request.round, request.attempt)
        if stored is None:
            raise SiteRefusedError(
                RefusalCode.ANSWER_GONE, f"no stored answer for round={request.round}, attempt={request.attempt}"
            )
        if stored.request_digest != request.compute_digest():
            raise SiteRefusedError(
                RefusalCode.BAD_REQUEST,
                f"request digest mismatch for round={request.round}, attempt={request.attempt}: "
                f"stored {stored.request_digest.hex()}, received {request.compute_digest().hex()}",
            )
        return self._node.blob_store.get(self._analysis_id, stored.answer)

    def get_spent_budget(self) -> float:
        """Return the total charged so far, at the Rényi order of the analysis's own privacy filter."""
        return self._node.request_repository.get_spent_at_own_order(self._analysis_id)

    def record_answer(
        self, message: RoundMessage, answer: wire.Buffer, charge: float, memory: wire.Buffer | None
    ) -> None:
        """Write large payloads to files, then commit the charge, answer, memory and audit entry together."""
        node, request = self._node, message.request
        name, is_script = f"{request.round}-{request.attempt}", request.call == "gather"
        amount = cost.compute_rdp(node.ledger.order) if (cost := request.get_cost()) else 0.0
        answer_name = name if is_script or fits_in_row([answer]) else self._choose_free_file()
        answer_reference = node.blob_store.put(self._analysis_id, answer_name, [answer])
        broadcast_reference = memory_reference = None
        # After a crash, a script's analyzer and aggregator rebuild their state from all earlier broadcasts.
        if is_script:
            broadcast_reference = node.blob_store.put(self._analysis_id, f"{name}-broadcast", message.broadcast)
        if memory is not None:
            memory_reference = node.blob_store.put(self._analysis_id, f"{name}-memory", [memory])
        disclosure_details: dict[str, object] = {"masked": True, "sample_rate": request.sample_rate}
        if request.call in ("gather", "local"):
            # Use an HMAC, because a small count could be recovered from a plain hash by brute force.
            disclosure_details = {
                "hmac_sha256": hmac.digest(node.credentials.hmac_key, b"answer" + answer, "sha256").hex()
            }
        superseded_files: list[str] = []
        with node.database.transaction():
            request_record = self._require_ready_request()
            if cost:
                node.ledger.charge_budget(request_record, amount)
                node.request_repository.update(
                    self._analysis_id, spent_at_own_order=request_record.spent_at_own_order + charge
                )
            if not is_script:
                self._repository.delete_answers(self._analysis_id)
            self._repository.add_answer(
                self._analysis_id,
                AnswerRecord(
                    request.round, request.attempt, request.compute_digest(), answer_reference, broadcast_reference
                ),
            )
            if memory_reference is not None:
                superseded_files = self._repository.delete_stale_memories(self._analysis_id, request.round)
                self._repository.add_memory(self._analysis_id, request.round, request.attempt, memory_reference)
            node.audit.append_audit_entry(
                NODE_ACTOR,
                AuditAction.ANSWER_SENT,
                self._analysis_id,
                round=request.round,
                attempt=request.attempt,
                step=request.step,
                sites=request.sites,
                bytes=len(answer),
                cost=amount and amount / node.ledger.limit,
                **disclosure_details,
            )
        for file_name in superseded_files:
            node.blob_store.delete_files(self._analysis_id, file_name)

    def get_memory(self, before_round: int) -> wire.Buffer | None:
        """Return the last memory recorded before round `before_round`, or None."""
        reference = self._repository.get_memory(self._analysis_id, before_round)
        return None if reference is None else self._node.blob_store.get(self._analysis_id, reference)

    def iter_broadcasts(self) -> Iterator[wire.Buffer]:
        """Yield the broadcast of every `gather` round answered so far, in order."""
        for reference in self._repository.list_broadcasts(self._analysis_id):
            yield self._node.blob_store.get(self._analysis_id, reference)

    def _choose_free_file(self) -> str:
        """Alternate between two file names, so that the last answer stays intact until the next is committed."""
        return "odd" if self._repository.get_answer_file_name(self._analysis_id) == "even" else "even"

    def _require_ready_request(self) -> RequestRecord:
        request_record = self._node.request_repository.find(self._analysis_id)
        if request_record.state != "ready":
            raise SiteRefusedError(RefusalCode.REVOKED)
        if request_record.expires < time.time():
            raise SiteRefusedError(RefusalCode.EXPIRED)
        return request_record
