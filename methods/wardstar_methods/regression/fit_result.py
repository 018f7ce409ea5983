"""The result type that exact and private fits share, and helpers for reporting it."""

from dataclasses import dataclass, field
from typing import Literal

lazy from scipy.special import stdtrit

from wardstar.method import Estimate
from wardstar.typing import Floats
from wardstar_methods.shared.reporting import Z_95

FitStatus = Literal["converged", "quasi-separation", "not converged"]

ALTERED_WARNING = "had a value clipped to its range, or rows beyond `rows_per_patient`"
INCOMPLETE_WARNING = (
    "lack a value that the model needs, or have a weight or exposure of 0; those rows are left out. "
    "A value outside a column's `levels` counts as missing, so check each column's levels, such as with `table1`"
)


@dataclass(frozen=True)
class FitResult:
    """A fitted model's reported coefficients, their covariance, and diagnostics."""

    names: list[str]
    estimates: Floats
    covariance: Floats
    status: FitStatus
    iteration_count: int
    row_count: int
    patient_count: int
    robust: bool
    site_effects: bool
    undetermined: list[str] = field(default_factory=list)
    """The names of the coefficients that the data do not determine."""
    deviance: float | None = None
    degrees_of_freedom: int | None = None
    """The degrees of freedom for intervals from Student's t, or None for normal intervals."""
    warnings: list[str] = field(default_factory=list)


def format_names(names: list[str]) -> str:
    """Return the first 10 `names` in backticks, followed by the number of any others."""
    text = ", ".join(f"`{name}`" for name in names[:10])
    return f"{text} and {len(names) - 10} more" if len(names) > 10 else text


def build_estimate(value: float, std_error: float, degrees_of_freedom: int | None = None) -> Estimate:
    """Return an estimate with a 95% interval: Student's t if `degrees_of_freedom` is given, or else normal."""
    margin = Z_95 * std_error
    if degrees_of_freedom:
        margin = float(stdtrit(degrees_of_freedom, 0.975)) * std_error
    return Estimate(estimate=value, std_error=std_error, interval=(value - margin, value + margin))
