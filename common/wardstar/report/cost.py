"""Privacy costs expressed as a fraction of a site's lifetime budget."""

from wardstar.privacy.accounting import Cost, PrivacyFilter
from wardstar.spec.analysis import Budget

DEFAULT_LIFETIME = Budget(epsilon=10, delta=1e-6)


def compute_budget_share(lifetime: Budget, cost: Cost, repeat_count: int = 1) -> float:
    """Return the fraction of the `lifetime` budget that `repeat_count` charges of `cost` consume."""
    privacy_filter = PrivacyFilter.from_budget(lifetime.epsilon, lifetime.delta)
    return repeat_count * cost.compute_rdp(privacy_filter.order) / privacy_filter.limit


def format_percent(share: float) -> str:
    """Format the fraction `share` as a percentage with one decimal, or as "under 0.1%" if it would round to zero."""
    return "under 0.1%" if 0 < share < 0.0005 else f"{share:,.1%}"
