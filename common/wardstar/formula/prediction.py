"""Per-row predictions from a released model."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wardstar.formula.design import Columns, Design
from wardstar.formula.syntax import build_formula_error

Family = Literal["gaussian", "binomial", "poisson"]

_MAX_EXPONENT = 300.0


def apply_inverse_link(family: Family, linear: NDArray[np.float64]) -> NDArray[np.float64]:
    """Map the linear predictor to the mean of `family`. The result is finite for every finite input."""
    if family == "gaussian":
        return linear
    exponential = np.exp(np.clip(linear, -_MAX_EXPONENT, _MAX_EXPONENT))
    return exponential if family == "poisson" else exponential / (1 + exponential)


def predict(
    design: Design, family: Family, coefficients: Mapping[str, float], columns: Columns, row_count: int
) -> NDArray[np.float64]:
    """Return each row's expected outcome, without offset or site effect, or NaN for an unusable row.

    An absent coefficient counts as 0, because a fit omits those of empty levels. An unknown one raises
    InvalidInputError.
    """
    if unknown_names := coefficients.keys() - set(design.names):
        raise build_formula_error(
            f"has no coefficient `{min(unknown_names)}`; use the formula and levels that the model was fitted with"
        )
    linear = np.zeros(row_count)
    with np.errstate(over="ignore", invalid="ignore"):
        for regressor in design.regressors:
            linear += coefficients.get(regressor.name, 0.0) * design.evaluate_regressor(regressor, columns)
    return np.where(design.get_usable_rows(columns, row_count), apply_inverse_link(family, linear), np.nan)
