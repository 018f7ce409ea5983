"""The studies and analyses that the hub has assigned to this node, and their states.

The states are pending → approved → ready → ended. An approved exact analysis may become `held` for another steward
decision, a study never becomes `ready`, and any open request may become `refused`.
"""

import hashlib
import secrets
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from wardstar.api.node_messages import Assignment, decode_message
from wardstar.document import parse_json, validate_document
from wardstar.engine.messages import Participant
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import RefusalCode, WardstarError
from wardstar.spec.analysis import STANDALONE_ANALYSIS_DAYS, Analysis, Study
from wardstar_node.store.answers import AnswerRepository
from wardstar_node.store.audit import NODE_ACTOR, AuditAction, AuditLog
from wardstar_node.store.cohorts import CohortRepository
from wardstar_node.store.database import Database

RequestKind = Literal["study", "analysis"]
RequestState = Literal["pending", "approved", "held", "ready", "refused", "ended"]
OPEN_STATES: tuple[RequestState, ...] = ("pending", "approved", "held", "ready")


@dataclass(frozen=True)
class RequestRecord:
    """A row of the `requests` table: a study or an analysis. Amounts are in ledger units."""

    id: str
    kind: RequestKind
    study: str | None
    requester: str
    text: str
    received: float
    expires: float
    state: RequestState
    approver: str | None
    cap: float | None
    """The maximum cost that the approver allows."""
    allowed_overlaps: str
    hold: str | None
    """The reason why this analysis is held or, for a study, why its latest held analysis was."""
    reason: str | None
    reference: str | None
    detail: str | None
    """The error detail. It may quote patient data, so only the steward may see it."""
    exchange_secret: bytes | None
    member: bytes | None
    reserved: float
    spent: float
    spent_at_own_order: float

    @property
    def is_open(self) -> bool:
        """Whether the request has neither ended nor been refused."""
        return self.state in OPEN_STATES

    @property
    def is_script(self) -> bool:
        """Whether the request is an analysis that runs a Star script."""
        return self.kind == "analysis" and self.job.script is not None

    @property
    def has_code(self) -> bool:
        """Whether the request runs user code, as a script or as a custom model."""
        return self.is_script or (self.kind == "analysis" and self.job.code is not None)

    @property
    def approver_name(self) -> str:
        """The approver name recorded on analyses that this study's approval covers."""
        return f"study {self.id}"

    @property
    def error_summary(self) -> str:
        """The last line of `detail`. In a traceback, that line names the exception."""
        return (self.detail or "").strip().rpartition("\n")[2]

    @cached_property
    def participant(self) -> Participant | None:
        """The participant data that the node reported when the analysis became ready, or None before that."""
        return decode_message(self.member, Participant) if self.member else None

    @cached_property
    def job(self) -> ValidatedAnalysis:
        """The validated analysis, parsed from `text`. A study has none."""
        return ValidatedAnalysis.validate_analysis(validate_document(Analysis, parse_json(self.text.encode())))

    @cached_property
    def specification(self) -> Study | Analysis:
        """The study or analysis specification, parsed from `text`."""
        return validate_document(Study, parse_json(self.text.encode())) if self.kind == "study" else self.job.analysis


class RequestRepository:
    """Queries and state transitions of the `requests` table. Lists are oldest first unless stated otherwise."""

    def __init__(
        self,
        database: Database,
        audit: AuditLog,
        answer_repository: AnswerRepository,
        cohort_repository: CohortRepository,
    ) -> None:
        self._database = database
        self._audit = audit
        self._answer_repository = answer_repository
        self._cohort_repository = cohort_repository

    def get(self, id: str | None) -> RequestRecord | None:
        """Return the request with exactly this `id`, or None."""
        return next(iter(self._select_where("id = ?", id)), None)

    def find(self, identifier: str) -> RequestRecord:
        """Return the request whose id, id prefix or error reference is `identifier`.

        Raise WardstarError unless exactly one request matches.
        """
        matches = self._select_where("id = ?", identifier)
        if not matches:
            matches = self._select_where("reference = ?1 OR instr(id, ?1) = 1", identifier or None)
        if len(matches) != 1:
            cause = f"{len(matches)} requests start with" if matches else "there is no request"
            raise WardstarError(f"{cause} `{identifier}`; see `wardstar node pending`")
        return matches[0]

    def get_spent_at_own_order(self, id: str) -> float:
        """Return what the analysis has spent, at the Rényi order of its own privacy filter."""
        return float(self._database.fetch_value("SELECT spent_at_own_order FROM requests WHERE id = ?", id))

    def list_in_state(self, *states: RequestState) -> list[RequestRecord]:
        """Return the requests that are in any of `states`."""
        return self._select_where(f"state IN ({', '.join('?' * len(states))})", *states)

    def list_in_study(self, study_id: str) -> list[RequestRecord]:
        """Return the analyses that belong to the study `study_id`."""
        return self._select_where("study = ?", study_id)

    def list_awaiting_decision(self) -> list[RequestRecord]:
        """Return the pending and held requests that need a steward's decision.

        Built-in analyses of an undecided study are omitted, because the study's approval may cover them.
        """
        records = self.list_in_state("pending", "held")
        undecided_ids = {record.id for record in records}
        return [record for record in records if record.study not in undecided_ids or record.has_code]

    def list_failed(self, max_count: int) -> list[RequestRecord]:
        """Return at most `max_count` requests that had an error or were refused, newest first."""
        condition = "id IN (SELECT id FROM requests WHERE detail IS NOT NULL ORDER BY received DESC LIMIT ?)"
        return self._select_where(condition, max_count)[::-1]

    def list_using_budget(self) -> list[RequestRecord]:
        """Return the requests that have spent budget or hold a reservation."""
        return self._select_where("spent > 0 OR reserved > 0 AND state IN ('approved', 'ready')")

    def add_request(self, assignment: Assignment, kind: RequestKind) -> RequestRecord:
        """Store `assignment` as a pending request, audit it, and return its record."""
        now = time.time()
        expires = now + STANDALONE_ANALYSIS_DAYS * 86400
        row = assignment.id, kind, assignment.requester, assignment.text, now, expires, "pending"
        self._database.execute(
            "INSERT INTO requests (id, kind, requester, text, received, expires, state) VALUES (?, ?, ?, ?, ?, ?, ?)",
            *row,
        )
        digest = hashlib.sha256(assignment.text.encode()).hexdigest()
        self._audit.append_audit_entry(
            assignment.requester,
            AuditAction.REQUEST_RECEIVED,
            assignment.id,
            kind=kind,
            sha256=digest,
            request=assignment.text,
        )
        return self.find(assignment.id)

    def update(self, id: str, **fields: Any) -> None:
        """Set the columns named by `fields` on the request `id`."""
        set_clause = ", ".join(f"{name} = ?" for name in fields)
        self._database.execute(f"UPDATE requests SET {set_clause} WHERE id = ?", *fields.values(), id)

    def record_error(self, id: str, reason: RefusalCode, detail: str) -> str:
        """Store `reason` and `detail` if the request is open, and return the reference that identifies the error."""
        with self._database.transaction():
            record = self.find(id)
            reference = (record.reason == reason and record.reference) or secrets.token_hex(4)
            if record.is_open:
                self.update(id, reason=reason, reference=reference, detail=detail)
        return reference

    def mark_refused(self, id: str, reason: RefusalCode, detail: str = "", actor: str = NODE_ACTOR) -> None:
        """Refuse an open request and, for a study, its open analyses."""
        with self._database.transaction():
            if self.find(id).is_open:
                reference = self.record_error(id, reason, detail or reason.explanation)
                self._close_request(id, "refused", actor, reason=reason, reference=reference)
                for analysis in self.list_in_study(id):
                    self.mark_refused(analysis.id, reason, detail, actor)

    def mark_ended(self, id: str) -> None:
        """End an open request that the hub no longer lists and, for a study, its open analyses."""
        with self._database.transaction():
            if self.find(id).is_open:
                self.update(id, reason=None)
                self._close_request(id, "ended", NODE_ACTOR)
                for analysis in self.list_in_study(id):
                    self.mark_ended(analysis.id)

    def _close_request(self, id: str, state: Literal["refused", "ended"], actor: str, **details: Any) -> None:
        if not self._answer_repository.delete_answers(id):
            # No answer was recorded, so nothing was disclosed about this cohort.
            self._cohort_repository.delete_fingerprints(id)
        self._answer_repository.delete_memories(id)
        self.update(id, state=state, exchange_secret=None)
        self._audit.append_audit_entry(actor, AuditAction(state), id, **details)

    def _select_where(self, condition: str, *values: object) -> list[RequestRecord]:
        rows = self._database.execute(f"SELECT * FROM requests WHERE {condition} ORDER BY received", *values)
        return [RequestRecord(**row) for row in rows]
