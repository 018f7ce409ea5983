"""The privacy guarantee and the provenance that an outcome reports."""

from datetime import UTC, datetime
from typing import Literal

from wardstar.engine.coordinator import Coordinator
from wardstar.engine.messages import Participant
from wardstar.outcome import Guarantee
from wardstar.provenance import Provenance, SiteProvenance, get_package_version
from wardstar.spec.analysis import Budget


def build_guarantee(coordinator: Coordinator) -> Guarantee | Literal["exact"]:
    """Return the privacy guarantee of the analysis that `coordinator` ran, or `exact` if it has no budget."""
    job, noise_by = coordinator.job, coordinator.noise_by
    budget = job.analysis.privacy
    if not isinstance(budget, Budget):
        return "exact"
    if job.round_epsilon:
        spent_epsilon = job.round_epsilon * coordinator.round_count
        return Guarantee(epsilon=spent_epsilon, delta=0, noise_by=noise_by, sensitivity="declared")
    sensitivity: Literal["declared", "enforced"] = "declared" if job.runs_code else "enforced"
    return Guarantee(epsilon=budget.epsilon, delta=budget.delta or 0, noise_by=noise_by, sensitivity=sensitivity)


def build_provenance(coordinator: Coordinator) -> Provenance:
    """Return the analysis that `coordinator` ran, with the software versions and snapshot times."""
    sites = {name: _build_site_provenance(participant) for name, participant in coordinator.participants.items()}
    analysis = coordinator.job.analysis.model_dump(mode="json", exclude_defaults=True)
    return Provenance(analysis=analysis, version=get_package_version(), sites=sites)


def _build_site_provenance(participant: Participant) -> SiteProvenance:
    timestamp = participant.snapshot_timestamp
    snapshot_time = datetime.fromtimestamp(timestamp, UTC) if timestamp else None
    return SiteProvenance(version=participant.version, snapshot=snapshot_time)
