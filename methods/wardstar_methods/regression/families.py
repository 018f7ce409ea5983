"""The Gaussian, binomial and Poisson families, each with its canonical link."""

import math

import numpy as np

from wardstar.formula import Family
from wardstar.typing import Floats


def apply_link(family: Family, mean: float) -> float:
    """Return the linear predictor that corresponds to `mean`."""
    if family == "gaussian":
        return mean
    return math.log(mean if family == "poisson" else mean / (1 - mean))


def compute_variance(family: Family, mean: Floats) -> Floats:
    """Return the variance function at `mean`, without the dispersion.

    For a canonical link, this is also the derivative of the mean with respect to the linear predictor.
    """
    if family == "gaussian":
        return np.ones_like(mean)
    return mean if family == "poisson" else mean * (1 - mean)


def compute_half_deviance(family: Family, y: Floats, linear: Floats, mean: Floats) -> Floats:
    """Return half of each row's deviance, without the constant term from `compute_saturated_term`."""
    if family == "gaussian":
        return (y - mean) ** 2 / 2
    if family == "poisson":
        return mean - y * linear
    softplus: Floats = np.maximum(linear, 0) - np.log(np.maximum(mean, 1 - mean))
    return softplus - y * linear


def compute_saturated_term(family: Family, y: Floats) -> Floats:
    """Return the part of each row's half deviance that depends on `y` alone."""
    if family == "gaussian":
        return np.zeros_like(y)
    return _compute_x_log_x(y) + (-y if family == "poisson" else _compute_x_log_x(1 - y))


def _compute_x_log_x(values: Floats) -> Floats:
    product: Floats = values * np.log(np.maximum(values, np.finfo(float).tiny))
    return product
