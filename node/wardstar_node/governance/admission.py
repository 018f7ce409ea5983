"""The transition of an analysis from approved to ready, and the checks that are repeated before each round."""

import structlog

from wardstar.api.node_messages import encode_message
from wardstar.engine.messages import Participant
from wardstar.engine.validation import compute_analysis_digest
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.privacy.keys import generate_exchange_secret
from wardstar_node.datasets import opt_outs, snapshots
from wardstar_node.governance import overlap
from wardstar_node.governance.policy import check_allowed
from wardstar_node.node import Node
from wardstar_node.store.audit import NODE_ACTOR, AuditAction
from wardstar_node.store.cohorts import CohortFingerprint
from wardstar_node.store.requests import RequestRecord

log = structlog.get_logger()


def admit_analysis(node: Node, analysis_id: str, fingerprints: list[CohortFingerprint]) -> None:
    """Reserve the budget of an approved analysis and mark it ready, or hold it if it is a disclosure risk.

    This is one transaction, so concurrent analyses can neither overspend nor miss each other's cohorts.
    """
    snapshot_time = snapshots.get_snapshot_time(node, node.request_repository.find(analysis_id))
    with node.database.transaction():
        record = node.request_repository.find(analysis_id)
        if record.state != "approved":
            return
        if hold_reason := _find_hold_reason(node, record, fingerprints):
            node.request_repository.update(record.id, state="held", reason=None, detail=None, hold=hold_reason)
            if record.study:
                node.request_repository.update(record.study, hold=hold_reason)
            node.audit.append_audit_entry(NODE_ACTOR, AuditAction.REQUEST_HELD, record.id)
            log.warning("held back for the steward", see=f"wardstar node show {record.id}")
            return
        node.cohort_repository.add_fingerprints(record.id, record.job.analysis.dataset or "", fingerprints)
        affordable_rounds = node.ledger.reserve_budget(record)
        # Reuse the secret on readmission: the hub may already have sent its public key to the other sites.
        secret = record.exchange_secret or generate_exchange_secret()
        signed_key = node.credentials.identity.sign_exchange_key(
            node.credentials.site, compute_analysis_digest(record.id, record.text), secret
        )
        granted_rounds = affordable_rounds if record.is_script and record.job.privacy_filter else None
        confirmed_sites = node.peers.get_confirmed_sites()
        participant = encode_message(
            Participant(
                signed_key,
                node.config.site_policy,
                confirmed_sites,
                granted_rounds,
                ledger_order=int(node.ledger.order),
                snapshot_timestamp=snapshot_time,
            )
        )
        node.request_repository.update(
            record.id, state="ready", reason=None, detail=None, exchange_secret=secret, member=participant
        )
        reserved_share = node.request_repository.find(record.id).reserved / node.ledger.limit
        node.audit.append_audit_entry(NODE_ACTOR, AuditAction.REQUEST_READY, record.id, reserved=reserved_share)


def check_still_allowed(node: Node, record: RequestRecord) -> None:
    """Raise SiteRefusedError if the request is no longer allowed, or the site's policy has since tightened."""
    check_allowed(node, record)
    if record.participant and node.config.site_policy.is_stricter_than(record.participant.policy):
        raise SiteRefusedError(RefusalCode.TIGHTENED)


def reopen_for_opt_outs(node: Node, record: RequestRecord) -> bool:
    """Return the analysis to `approved` if the opt-out list changed before its first answer. Return whether it did.

    Other stewards may take days to approve, and opt-outs from that period must still apply.
    """
    if node.answer_repository.get_latest_attempt(record.id) is not None:
        return False
    if opt_outs.load_current_opt_outs(node) == opt_outs.load_pinned_opt_outs(node, record):
        return False
    with node.database.transaction():
        if node.request_repository.find(record.id).state == "ready":
            node.request_repository.update(record.id, state="approved")
            node.cohort_repository.delete_fingerprints(record.id)
    if record.is_script:
        snapshots.delete_script_data(node, record)
    opt_outs.unpin_opt_outs(node, record)
    return True


def _find_hold_reason(node: Node, record: RequestRecord, fingerprints: list[CohortFingerprint]) -> str | None:
    overlaps = overlap.find_overlaps(
        node.cohort_repository, record.job.analysis.dataset or "", fingerprints, node.config.min_cohort
    )
    if {cohort_overlap.earlier_analysis_id for cohort_overlap in overlaps} - set(record.allowed_overlaps.split()):
        return "its exact result could give a few patients away"
    # A hold also discloses information to the researcher. For analyses that no steward has reviewed, it must not
    # distinguish one patient from none, and must not be repeatable.
    study = node.request_repository.get(record.study)
    if study and record.approver == study.approver_name:
        if study.hold:
            return "an earlier analysis of its study was held back, and you have approved none since"
        if fingerprints and not fingerprints[0].size and (record.job.analysis.where or record.job.analysis.cohort):
            return "its filter matches none of this site's patients"
    return None
