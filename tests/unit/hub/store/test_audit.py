from typing import get_args

from wardstar.api.schemas import SiteState
from wardstar.outcome import OPEN_STATUSES, Status
from wardstar_hub.store.audit import AuditAction


def test_every_final_status_and_site_state_is_an_audit_action():
    final_statuses = set(get_args(Status)) - set(OPEN_STATUSES)
    assert final_statuses and get_args(SiteState)
    assert {*final_statuses, *get_args(SiteState)} <= set(AuditAction)
