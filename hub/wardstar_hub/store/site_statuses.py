"""Storage of each site's status for each study and analysis."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row, bindparam, func, select

from wardstar.api.node_messages import SiteStatus, decode_message, encode_message
from wardstar.engine.messages import Participant
from wardstar.errors import RefusalCode
from wardstar.outcome import OPEN_STATUSES
from wardstar_hub.store.audit import AuditAction, append_audit_entry
from wardstar_hub.store.database import Database
from wardstar_hub.store.schema import analyses, site_statuses

_IN_SUBJECTS = site_statuses.c.subject.in_(bindparam("subjects", expanding=True))
_STATUS_COLUMNS = site_statuses.c.subject, site_statuses.c.state, site_statuses.c.reason, site_statuses.c.reference
# Most sites have the same status, so grouping yields a few rows per analysis instead of hundreds.
_SELECT_GROUPED = (
    select(*_STATUS_COLUMNS, func.aggregate_strings(site_statuses.c.site, " ").label("sites"))
    .where(_IN_SUBJECTS)
    .group_by(*_STATUS_COLUMNS)
)
_SELECT_FOR_SITE = select(*_STATUS_COLUMNS, site_statuses.c.member).where(
    _IN_SUBJECTS, site_statuses.c.site == bindparam("site")
)
_IN_OPEN_ANALYSES = site_statuses.c.subject.in_(select(analyses.c.id).where(analyses.c.status.in_(OPEN_STATUSES)))
_SELECT_FAILED = select(*_STATUS_COLUMNS, site_statuses.c.site, site_statuses.c.since).where(
    _IN_OPEN_ANALYSES, (site_statuses.c.state == "refused") | site_statuses.c.reason.is_not(None)
)
_SELECT_UNREADY = select(site_statuses.c.subject).where(_IN_OPEN_ANALYSES, site_statuses.c.member.is_(None)).distinct()


@dataclass(frozen=True)
class SiteFailure:
    """A site's refusal of an open analysis, or its error for one. `since` is the Unix time of the report."""

    subject: str
    site: str
    status: SiteStatus
    since: float


class SiteStatusRepository:
    """Stores the status that each site reports for a subject, which is a study or an analysis."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get_statuses(self, subjects: Collection[str]) -> Mapping[str, dict[str, SiteStatus]]:
        """Return the statuses by subject id and then by site, in name order and without their participants."""
        statuses_by_subject: dict[str, dict[str, SiteStatus]] = defaultdict(dict)
        with self._database.read() as connection:
            for row in connection.execute(_SELECT_GROUPED, {"subjects": list(subjects)}):
                statuses_by_subject[row.subject] |= dict.fromkeys(row.sites.split(), _parse_site_status(row))
        return defaultdict(
            dict, {subject: dict(sorted(sites.items())) for subject, sites in statuses_by_subject.items()}
        )

    def get_participants(self, analysis_id: str) -> dict[str, Participant] | None:
        """Return the participant of each site in name order, or None unless every site is ready."""
        with self._database.read() as connection:
            query = select(site_statuses.c.site, site_statuses.c.member).filter_by(subject=analysis_id)
            rows = connection.execute(query).all()
        if not all(row.member for row in rows):
            return None
        return {site: decode_message(participant, Participant) for site, participant in sorted(map(tuple, rows))}

    def list_failed(self) -> list[SiteFailure]:
        """Return the refusals and errors that sites have reported for open analyses."""
        with self._database.read() as connection:
            rows = connection.execute(_SELECT_FAILED).all()
        return [SiteFailure(row.subject, row.site, _parse_site_status(row), row.since) for row in rows]

    def get_unready_analysis_ids(self) -> set[str]:
        """Return the ids of the open analyses for which some site is not ready."""
        with self._database.read() as connection:
            return set(connection.scalars(_SELECT_UNREADY))

    def update_statuses(self, site: str, reported: Mapping[str, SiteStatus]) -> list[str]:
        """Store and audit the `reported` statuses of `site`, and return the subjects whose status changed.

        Subjects that do not involve `site` are ignored.
        """
        with self._database.read() as connection:
            stored_rows = connection.execute(_SELECT_FOR_SITE, {"subjects": list(reported), "site": site}).all()
        changed_subjects = [row.subject for row in stored_rows if _has_changed(row, reported[row.subject])]
        if changed_subjects:
            with self._database.write() as connection:
                for subject in changed_subjects:
                    site_status = reported[subject]
                    audit_details = {"reason": site_status.reason.value} if site_status.reason else {}
                    fields = {
                        "state": site_status.state,
                        "reason": audit_details.get("reason"),
                        "reference": site_status.reference,
                        "member": encode_message(site_status.participant) if site_status.participant else None,
                        "since": time.time(),
                    }
                    connection.execute(site_statuses.update().filter_by(subject=subject, site=site), fields)
                    append_audit_entry(connection, site, AuditAction(site_status.state), subject, **audit_details)
        return changed_subjects


def _has_changed(row: Row[*tuple[Any, ...]], reported: SiteStatus) -> bool:
    if reported.participant != (decode_message(row.member, Participant) if row.member else None):
        return True
    return (reported.state, reported.reason, reported.reference) != (row.state, row.reason, row.reference)


def _parse_site_status(row: Row[*tuple[Any, ...]]) -> SiteStatus:
    """Return the site status in `row`, without its participant."""
    return SiteStatus(row.state, RefusalCode(row.reason) if row.reason else None, row.reference)
