"""The approval policy: automatic refusals, standing rules and the steward's decisions."""

import time
from collections.abc import Collection

from wardstar.api.node_messages import Assignment
from wardstar.engine.uploads import iter_file_params
from wardstar.engine.validation import validate_within_study
from wardstar.errors import InvalidInputError, RefusalCode, SiteRefusedError, WardstarError
from wardstar.privacy.accounting import is_within_budget
from wardstar.spec.analysis import Analysis, Study
from wardstar_node.node import Node
from wardstar_node.store.audit import AuditAction
from wardstar_node.store.requests import RequestKind, RequestRecord

STANDING_RULE_APPROVER = "a standing rule"


def receive_request(node: Node, assignment: Assignment, kind: RequestKind) -> None:
    """Store a new request, then refuse it, approve it under a standing rule or its study, or leave it pending."""
    with node.database.transaction():
        record = node.request_repository.add_request(assignment, kind)
        try:
            if assignment.running:
                raise SiteRefusedError(
                    RefusalCode.ANSWER_GONE, "the hub reports it as running, but the ledger has no record of it"
                )
            record = _resolve_study_and_expiry(node, record)
            check_allowed(node, record)
            unit_cost, _ = node.ledger.compute_cost(record)
            if not is_within_budget(unit_cost, node.ledger.limit - node.ledger.spent):
                raise SiteRefusedError(
                    RefusalCode.OVER_BUDGET,
                    f"it costs {node.ledger.format_percent(unit_cost)} of the budget, more than is left",
                )
            if _is_covered_by_rule(node, record, unit_cost):
                _mark_approved(node, record, STANDING_RULE_APPROVER, cap=unit_cost)
            _approve_if_in_study(node, record)
        except SiteRefusedError as refusal:
            node.request_repository.mark_refused(record.id, refusal.reason, str(refusal))
        except InvalidInputError as error:
            node.request_repository.mark_refused(record.id, RefusalCode.UNSUPPORTED, str(error))


def check_allowed(node: Node, record: RequestRecord) -> None:
    """Raise SiteRefusedError if the request has expired or the current configuration does not allow it."""
    specification, config = record.specification, node.config
    patient_column = node.get_dataset_settings(record).patient_column
    if record.expires < time.time():
        raise SiteRefusedError(RefusalCode.EXPIRED)
    if node.credentials.site not in (specification.sites or ()):
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, "the request's `sites` does not include this site")
    if len(specification.sites or ()) < config.min_sites:
        raise SiteRefusedError(RefusalCode.TOO_FEW_SITES)
    if specification.privacy == "exact" and not config.allow_exact:
        raise SiteRefusedError(RefusalCode.EXACT_NOT_ALLOWED)
    if specification.privacy == "exact" and _uses_patient_ids(specification, patient_column):
        raise SiteRefusedError(RefusalCode.FILTERS_ON_ID)
    if record.is_script and specification.privacy != "exact" and config.noise_by == "sites":
        raise SiteRefusedError(RefusalCode.NEEDS_SITE_NOISE)


def _uses_patient_ids(specification: Analysis | Study, patient_column: str | None) -> bool:
    event_columns = {
        name for event in specification.used_events.values() for name in (*event.where, *event.columns.values())
    }
    row_columns = specification.list_columns_read(specification.where if isinstance(specification, Analysis) else ())
    return patient_column in row_columns or bool(event_columns & {patient_column, "patient", "id"})


def check_undecided(record: RequestRecord) -> None:
    """Raise WardstarError unless the request is pending or held."""
    if record.state not in ("pending", "held"):
        raise WardstarError(f"{record.id} is {record.state}, so it needs no decision")


def approve_request(
    node: Node, id: str, steward: str, cap: float | None = None, overlaps: Collection[str] = ()
) -> None:
    """Approve the request `id` on behalf of `steward`.

    For a study, reserve its budget and approve the analyses that it covers.

    `cap` is the maximum cost as a fraction of the lifetime budget. `overlaps` holds the ids of earlier analyses whose
    cohort overlap the steward accepts. Raise WardstarError if the request cannot be approved.
    """
    with node.database.transaction():
        record = node.request_repository.find(id)
        check_undecided(record)
        if (study := node.request_repository.get(record.study)) and study.state != "approved":
            raise WardstarError(f"{record.id} belongs to study {study.id}; approve that first")
        check_allowed(node, record)
        cap_amount = record.cap if cap is None else cap * node.ledger.limit
        if node.ledger.is_unsettled:
            raise WardstarError("settle the restored ledger first; see `wardstar node budget`")
        if not node.ledger.count_affordable_charges(record, cap_amount):
            formatted_cost = node.ledger.format_percent(node.ledger.compute_cost(record)[0])
            raise WardstarError(
                f"it costs {formatted_cost} of the budget, more than is free or allowed; see `wardstar node budget`"
            )
        if record.kind == "study":
            node.ledger.reserve_budget(record)
        _mark_approved(node, record, steward, cap_amount, overlaps)
        if study and record.hold:
            node.request_repository.update(study.id, hold=None)
        for analysis in node.request_repository.list_in_study(record.id):
            _approve_if_in_study(node, analysis)


def reject_request(node: Node, id: str, steward: str) -> None:
    """Reject an open request or revoke its approval. No further answer is sent, and its reservation is released."""
    with node.database.transaction():
        record = node.request_repository.find(id)
        if not record.is_open:
            raise WardstarError(f"{record.id} has already {'ended' if record.state == 'ended' else 'been refused'}")
        node.request_repository.mark_refused(
            record.id, RefusalCode.REVOKED if record.approver else RefusalCode.REJECTED, actor=steward
        )


def get_opt_out_limitation(node: Node, record: RequestRecord) -> str | None:
    """Return the reason why the configured opt-out list cannot be applied to the request, or None if there is none."""
    dataset, script = node.get_dataset_settings(record), record.job.script if record.is_script else None
    if node.config.opt_outs is None:
        return None
    if script and script.reads_raw_files:
        return "the script reads raw files"
    return "the dataset has no column of patient ids" if dataset.patient_column is None else None


def _resolve_study_and_expiry(node: Node, record: RequestRecord) -> RequestRecord:
    """Store the request's study and expiry time, and return the updated record.

    Raise SiteRefusedError if the named study is unknown, closed or does not cover the analysis.
    """
    specification = record.specification
    if isinstance(specification, Study):
        node.request_repository.update(record.id, expires=specification.expiry_timestamp)
    elif specification.study:
        study = node.request_repository.get(specification.study)
        if study is None or not isinstance(study.specification, Study) or study.requester != record.requester:
            raise SiteRefusedError(RefusalCode.OUTSIDE_STUDY, "its requester has no such study")
        if not study.is_open:
            raise SiteRefusedError(RefusalCode(study.reason or RefusalCode.EXPIRED))
        try:
            validate_within_study(study.specification, record.job)
        except InvalidInputError as error:
            raise SiteRefusedError(RefusalCode.OUTSIDE_STUDY, str(error)) from None
        node.request_repository.update(record.id, study=study.id, expires=study.expires)
    return node.request_repository.find(record.id)


def _is_covered_by_rule(node: Node, record: RequestRecord, cost: float) -> bool:
    specification, limit = record.specification, node.ledger.limit
    if not isinstance(specification, Analysis) or record.study or record.has_code or specification.privacy == "exact":
        return False
    used_by_rules = node.ledger.sum_committed_by(STANDING_RULE_APPROVER)
    return not get_opt_out_limitation(node, record) and any(
        record.requester in rule.people
        and specification.method in rule.methods
        and is_within_budget(cost, rule.each * limit)
        and is_within_budget(used_by_rules + cost, rule.total * limit)
        for rule in node.config.rules
    )


def _approve_if_in_study(node: Node, record: RequestRecord) -> None:
    """Approve a pending analysis that its approved study covers.

    User code always needs a steward's review. So does an exact analysis with definitions or models that the study
    lacks, because these could single out a patient without triggering the overlap check.
    """
    study = node.request_repository.get(record.study)
    if not (study and study.state == "approved" and record.state == "pending") or record.has_code:
        return
    if record.specification.privacy != "exact" or (
        record.specification.is_subset_of(study.specification) and not _has_uploaded_model(record.job.analysis)
    ):
        _mark_approved(node, record, study.approver_name)


def _has_uploaded_model(analysis: Analysis) -> bool:
    return bool(analysis.predict) or any(iter_file_params(analysis))


def _mark_approved(
    node: Node, record: RequestRecord, approver: str, cap: float | None = None, overlaps: Collection[str] = ()
) -> None:
    if cap is not None:
        node.ledger.pin_order()
    node.request_repository.update(
        record.id, state="approved", hold=None, approver=approver, cap=cap, allowed_overlaps=" ".join(overlaps)
    )
    audit_details = {"despite_overlap_with": sorted(overlaps)} if overlaps else {}
    node.audit.append_audit_entry(approver, AuditAction.REQUEST_APPROVED, record.id, **audit_details)
