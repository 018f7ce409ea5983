"""Rényi DP accounting. A cost is a curve over orders, and a filter sums costs at one order chosen in advance."""

import math
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from functools import lru_cache
from typing import Self

import numpy as np

from wardstar.errors import InvalidInputError

_ORDERS = sorted({*range(2, 257), *(round(256 * 1.05**step) for step in range(170))})


@dataclass(frozen=True)
class ZcdpCost:
    """The ρ-zCDP cost of `repeats` Gaussian or exponential mechanisms. A Gaussian may run on a Poisson sample."""

    rho: float
    sample_rate: float = 1.0
    repeats: int = 1

    def __post_init__(self) -> None:
        require_positive("the cost of a round", self.rho)
        if not 0 < self.sample_rate <= 1:
            raise InvalidInputError.for_field("sample_rate", "must be above 0 and at most 1")

    def compute_rdp(self, order: float) -> float:
        """Return the Rényi divergence at `order`, which must be an integer or infinite if `sample_rate` is below 1."""
        if self.sample_rate == 1 or order == math.inf:
            return self.repeats * self.rho * order
        # Mironov, Talwar and Zhang (2019), for integer orders.
        k = np.arange(int(order) + 1)
        log_binomials = np.concatenate(([0.0], np.cumsum(np.log((order - k[:-1]) / k[1:]))))
        log_weights = log_binomials + k * math.log(self.sample_rate) + (order - k) * math.log1p(-self.sample_rate)
        # The weights sum to one, so summing only the excess over one keeps a tiny cost from rounding to zero.
        growth = k[2:] * (k[2:] - 1.0) * self.rho
        log_excess = np.logaddexp.reduce(log_weights[2:] + growth + np.log(-np.expm1(-growth)))
        return self.repeats * float(np.logaddexp(0, log_excess)) / (order - 1)


@dataclass(frozen=True)
class PureDpCost:
    """The cost of an ε-DP mechanism such as Laplace, using the curve of randomised response, which bounds them all."""

    epsilon: float

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)

    def compute_rdp(self, order: float) -> float:
        """Return an upper bound on the Rényi divergence at `order`."""
        if order == math.inf:
            return self.epsilon
        tails = math.log1p(math.exp((1 - 2 * order) * self.epsilon)) - math.log1p(math.exp(-self.epsilon))
        # For a tiny ε the exact formula suffers from cancellation, and the quadratic bound is tight.
        quadratic = order * self.epsilon**2 / 2
        return quadratic if order * self.epsilon < 1e-3 else self.epsilon + tails / (order - 1)


Cost = ZcdpCost | PureDpCost


@dataclass(frozen=True)
class PrivacyFilter:
    """A Rényi filter: costs that total at most `limit` at `order` are (ε, δ)-DP, even if chosen adaptively."""

    order: float
    limit: float

    @classmethod
    def from_budget(cls, epsilon: float, delta: float | None) -> Self:
        """Return the filter for (`epsilon`, `delta`), at the order that minimizes Gaussian noise.

        Without `delta` it is a filter for pure DP. Raise InvalidInputError if the budget allows no positive cost.
        """
        if delta is None:
            return cls(math.inf, epsilon)
        order = _find_best_order(epsilon, delta)
        limit = compute_rdp_limit(order, epsilon, delta)
        if limit <= 0:
            raise InvalidInputError.for_field(
                "privacy", f"ε = {epsilon:g} allows nothing at δ = {delta:g}; raise epsilon"
            )
        return cls(order, limit)

    @property
    def rho(self) -> float:
        """The ρ of one unsampled Gaussian that spends the entire limit."""
        return self.limit / self.order

    def is_within_limit(self, spent: float) -> bool:
        """Return whether a total cost of `spent` at this filter's order is within its limit."""
        return is_within_budget(spent, self.limit)


def is_within_budget(spent: float, limit: float) -> bool:
    """Return whether `spent` is at most `limit`, with a relative tolerance of 1e-12."""
    # The tolerance lets ten charges of a tenth fit, however their sum was rounded.
    return spent <= limit * (1 + 1e-12)


def calibrate_rho(budget: float, order: float, sample_rate: float = 1.0) -> float:
    """Return the largest ρ of a Gaussian at `sample_rate` whose Rényi divergence at `order` is at most `budget`."""
    if sample_rate == 1:
        return budget / order
    # Round the budget down to 24 bits, so that rounds with equal shares reuse one cached search.
    mantissa, exponent = math.frexp(budget)
    return _bisect_rho(math.ldexp(math.floor(mantissa * 2**24), exponent - 24), order, sample_rate)


@lru_cache(maxsize=256)
def _bisect_rho(budget: float, order: float, sample_rate: float) -> float:
    low = high = budget / order
    while ZcdpCost(high, sample_rate).compute_rdp(order) <= budget:
        low, high = high, high * 2
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if ZcdpCost(middle, sample_rate).compute_rdp(order) <= budget else (low, middle)
    return low


def require_positive(name: str, value: object) -> None:
    """Raise InvalidInputError for the field `name` unless `value` is a finite positive number and not a bool."""
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not (is_number and 0 < value < math.inf):  # type: ignore[operator]
        raise InvalidInputError.for_field(name, f"must be a finite number above zero, not {value!r}")


def convert_rho_to_epsilon(rho: float, delta: float) -> float:
    """Return the ε at `delta` of a Gaussian that costs `rho`.

    It is rounded down to four digits, so that its filter allows at most `rho`. Raise InvalidInputError unless it is
    positive.
    """
    epsilon = min(order * rho - compute_rdp_limit(order, 0, delta) for order in _ORDERS) * (1 - 1e-9)
    if epsilon <= 0:
        raise InvalidInputError.for_field(
            "privacy", f"its share of the budget allows nothing at δ = {delta:g}; raise epsilon"
        )
    return float(Context(4, ROUND_DOWN).create_decimal(epsilon))


def compute_rdp_limit(order: float, epsilon: float, delta: float) -> float:
    """Return the largest Rényi divergence at `order` that implies (`epsilon`, `delta`)-DP. It can be negative."""
    # Canonne, Kamath and Steinke (2020), proposition 12.
    return epsilon - math.log1p(-1 / order) + (math.log(delta) + math.log(order)) / (order - 1)


@lru_cache(maxsize=256)
def _find_best_order(epsilon: float, delta: float) -> int:
    return max(_ORDERS, key=lambda order: compute_rdp_limit(order, epsilon, delta) / order)
