"""Accounting of the site's lifetime privacy budget: the spent, reserved and free amounts.

Amounts are Rényi divergences at a single order that is pinned before the first charge, so they compose by addition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.privacy.accounting import Cost, PrivacyFilter, ZcdpCost, compute_rdp_limit, is_within_budget
from wardstar.spec.analysis import Budget
from wardstar_node.config.node_config import LifetimeBudget
from wardstar_node.store.audit import NODE_ACTOR, AuditAction, AuditLog
from wardstar_node.store.database import Database
from wardstar_node.store.requests import RequestRecord, RequestRepository


@dataclass(frozen=True)
class BudgetAmounts:
    """The parts of the lifetime budget, in ledger units."""

    spent: float
    reserved: float
    free: float


class Ledger:
    """Reservations and charges against the lifetime budget."""

    def __init__(
        self,
        database: Database,
        request_repository: RequestRepository,
        audit: AuditLog,
        get_budget: Callable[[], LifetimeBudget],
    ) -> None:
        self._database = database
        self._request_repository = request_repository
        self._audit = audit
        self._get_budget = get_budget

    @property
    def order(self) -> float:
        """The pinned Rényi order or, until one is pinned, the optimal order for the configured budget."""
        budget = self._get_budget()
        return (
            self._database.fetch_value("SELECT renyi_order FROM ledger")
            or PrivacyFilter.from_budget(budget.epsilon, budget.delta).order
        )

    def pin_order(self) -> None:
        """Store the current Rényi order, so that later changes to the budget do not alter it."""
        self._database.execute("UPDATE ledger SET renyi_order = ?", self.order)

    @property
    def limit(self) -> float:
        """The total budget. It is at least `spent`, so a budget that was lowered below that counts as exhausted."""
        budget = self._get_budget()
        return max(compute_rdp_limit(self.order, budget.epsilon, budget.delta), self.spent, 1e-12)

    @property
    def spent(self) -> float:
        """The total amount charged so far, including corrections."""
        return float(self._database.fetch_value("SELECT spent FROM ledger"))

    @property
    def unattributed(self) -> float:
        """The part of `spent` that no stored request accounts for. A study's amount includes that of its analyses."""
        charged = self._database.fetch_value("SELECT total(spent) FROM requests WHERE study IS NULL")
        return float(round(max(self.spent - charged, 0), 9))

    @property
    def committed(self) -> float:
        """The spent amount plus the unspent reservations of open studies and running analyses."""
        query = """
            SELECT (SELECT spent FROM ledger) + total(max(reserved - spent, 0)) FROM requests
            WHERE state IN ('approved', 'ready') AND study IS NULL
        """
        return float(self._database.fetch_value(query))

    @property
    def amounts(self) -> BudgetAmounts:
        """The spent, reserved and free amounts."""
        spent, committed = self.spent, self.committed
        return BudgetAmounts(spent, reserved=committed - spent, free=max(self.limit - committed, 0))

    @property
    def is_unsettled(self) -> bool:
        """Whether the ledger was restored or replaced and the steward has not yet stated the spent amount."""
        return bool(self._database.fetch_value("SELECT unsettled FROM ledger"))

    def sum_committed_by(self, approver: str) -> float:
        """Return the caps of the open requests that `approver` approved, plus what its other requests spent."""
        query = "SELECT total(iif(state IN ('approved', 'ready'), cap, spent)) FROM requests WHERE approver = ?"
        return float(self._database.fetch_value(query, approver))

    def format_percent(self, amount: float) -> str:
        """Format `amount` as a percentage of the budget."""
        share = amount / self.limit
        return f"{share:.1%}" if not 0 < share < 0.0005 else "under 0.1%"

    def compute_cost(self, record: RequestRecord) -> tuple[float, int]:
        """Return the request's unit cost and the maximum number of times that it is charged.

        An exact request costs 0.
        """
        privacy = record.specification.privacy
        if not isinstance(privacy, Budget):
            return 0.0, 1
        max_cost = record.job.max_cost if record.kind == "analysis" else None
        cost, max_count = max_cost or (ZcdpCost(PrivacyFilter.from_budget(privacy.epsilon, privacy.delta).rho), 1)
        return cost.compute_rdp(self.order), max_count

    def count_affordable_charges(self, record: RequestRecord, cap: float | None = None) -> int:
        """Return how many unit costs of `record` fit in the free budget of its study, or else of the site.

        `cap` is an additional limit on their total, in ledger units.
        """
        unit_cost, max_count = self.compute_cost(record)
        if not unit_cost:
            return max_count
        if study := self._request_repository.get(record.study):
            reserved_by_analyses = sum(
                other.reserved - other.spent
                for other in self._request_repository.list_in_study(study.id)
                if other.state == "ready"
            )
            study_budget = study.reserved if study.state == "approved" else self.compute_cost(study)[0]
            free = study_budget - study.spent - reserved_by_analyses
        else:
            free = self.limit - self.committed
        return max(0, math.floor(min(max_count, min(free, math.inf if cap is None else cap) / unit_cost + 1e-9)))

    def reserve_budget(self, record: RequestRecord) -> int:
        """Reserve the request's full cost or, for a script, as many rounds as fit. Return the number of unit costs.

        Raise SiteRefusedError if the ledger is unsettled or not even one unit cost fits.
        """
        unit_cost, _ = self.compute_cost(record)
        if self.is_unsettled:
            raise SiteRefusedError(
                RefusalCode.LEDGER_RESTORED, "settle the restored ledger first; see `wardstar node budget`"
            )
        if not (charge_count := self.count_affordable_charges(record, record.cap)):
            if record.study:
                raise SiteRefusedError(RefusalCode.STUDY_SPENT)
            raise SiteRefusedError(
                RefusalCode.OVER_BUDGET, f"it costs {self.format_percent(unit_cost)} of the budget, more than is free"
            )
        if unit_cost:
            self.pin_order()
        self._request_repository.update(record.id, reserved=unit_cost * charge_count)
        return charge_count

    def charge_budget(self, record: RequestRecord, amount: float) -> None:
        """Add `amount` to the spent totals of the ledger, the request and its study.

        Raise SiteRefusedError if it exceeds the request's reservation or the lifetime limit.
        """
        if amount and not (
            is_within_budget(record.spent + amount, record.reserved)
            and is_within_budget(self.spent + amount, self.limit)
        ):
            raise SiteRefusedError(
                RefusalCode.OVER_BUDGET, "the round's cost exceeds the reservation or the lifetime limit"
            )
        self._database.execute("UPDATE ledger SET spent = spent + ?", amount)
        self._database.execute(
            "UPDATE requests SET spent = spent + ? WHERE id IN (?, ?)", amount, record.id, record.study
        )

    def charge_failed_step(self, record: RequestRecord, cost: Cost) -> None:
        """Charge `cost`, up to the remaining reservation, for a step of which the hub learns only that it failed."""
        if record.state == "ready":
            amount = min(cost.compute_rdp(self.order), record.reserved - record.spent, self.limit - self.spent)
            self.charge_budget(record, amount)
            self._audit.append_audit_entry(
                NODE_ACTOR, AuditAction.FAILED_STEP_CHARGED, record.id, cost=amount / self.limit
            )

    def increase_spent(self, actor: str, minimum: float, reason: str) -> None:
        """Increase the spent amount to at least `minimum`. This is the only correction: it can never decrease."""
        with self._database.transaction():
            self.pin_order()
            self._database.execute("UPDATE ledger SET spent = max(spent, ?)", minimum)
            self._audit.append_audit_entry(
                actor, AuditAction.LEDGER_CORRECTED, "budget", why=reason, spent=self.spent / self.limit
            )

    def set_unsettled(self, unsettled: bool) -> None:
        """Set the flag that blocks reservations until the steward settles the ledger."""
        self._database.execute("UPDATE ledger SET unsettled = ?", unsettled)
