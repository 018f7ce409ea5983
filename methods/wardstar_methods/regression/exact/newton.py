"""Newton's method on exact sums. Each iteration is a pass over every site's rows, so it minimises their number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wardstar.formula.prediction import apply_inverse_link
from wardstar.typing import Floats
from wardstar_methods.regression.exact.likelihoods import Derivatives
from wardstar_methods.regression.fit_result import FitStatus
from wardstar_methods.regression.model import RegressionModel

MAX_ITERATIONS = 50

_CONVERGENCE_TOLERANCE = 5e-7
"""The change in the linear predictor below which the fit has converged.

Such a step changes a standard error by at most half as much, and the error that remains is about its square.
"""
_SEPARATION_TOLERANCE = 1e-8
"""The estimates are taken to diverge along a direction whose curvature falls below this fraction of its initial value.
"""


@dataclass(frozen=True)
class NewtonProblem:
    """The inputs of `maximize_likelihood`."""

    model: RegressionModel
    evaluate_derivatives: Callable[[Floats], Derivatives]
    basis: Floats
    """A basis of the free coefficients, in which the initial information is the identity times the total curvature."""
    extreme_scale: Floats
    """The change per unit of each coefficient in the linear predictor of the rows that it affects most."""
    row_count: float


class NewtonResult(NamedTuple):
    """The coefficients at which the iteration stopped, the last derivatives that it accepted, and why it stopped."""

    coefficients: Floats
    derivatives: Derivatives
    last_step: Floats
    status: FitStatus
    iteration_count: int


def maximize_likelihood(problem: NewtonProblem, coefficients: Floats, current: Derivatives) -> NewtonResult:
    """Run damped Newton steps from `coefficients`, whose derivatives are `current`.

    Stop at convergence, at separation, or after MAX_ITERATIONS.
    """
    model, basis, curvature = problem.model, problem.basis, current.information[0, 0]
    is_linear, step, step_size = model.family == "gaussian", np.zeros(len(coefficients)), 1.0
    for iteration in range(1, MAX_ITERATIONS + 1):
        score = basis.T @ current.score / curvature
        basis_step = invert_information(basis.T @ current.information @ basis / curvature) @ score
        step = basis @ basis_step
        length = float(np.linalg.norm(basis_step))
        gain = basis_step @ score * problem.row_count
        # A linear model converges in one step. The second only removes rounding error.
        if iteration == 2 if is_linear else max(length, *np.abs(step) * problem.extreme_scale) < _CONVERGENCE_TOLERANCE:
            return NewtonResult(coefficients + step, current, step, "converged", iteration)
        squared_change = length**2 * problem.row_count
        if not is_linear and squared_change > 0.1 and gain < min(_SEPARATION_TOLERANCE * squared_change, 1e-4):
            return NewtonResult(coefficients, current, step, "quasi-separation", iteration)
        if iteration == 1 and model.family == "binomial" and model.shows_intercept and not model.offset:
            step = _rescale_first_step(step, coefficients[0], length)
        candidate = problem.evaluate_derivatives(coefficients + step_size * step)
        if is_linear or gain < 1e-3 or candidate.deviance <= current.deviance:
            coefficients, current, step_size = coefficients + step_size * step, candidate, 1.0
        else:
            step_size = min(step_size / 3, 3 / length)
    return NewtonResult(coefficients, current, step, "not converged", MAX_ITERATIONS)


def invert_information(information: Floats) -> Floats:
    """Invert `information` with floored eigenvalues, because rounding can make the smallest zero or negative."""
    values, vectors = np.linalg.eigh(information)
    inverted: Floats = vectors / np.maximum(values, 1e-15 * max(values[-1], 1e-200)) @ vectors.T
    return inverted


def _rescale_first_step(step: Floats, intercept: float, length: float) -> Floats:
    """Rescale the first logistic step to the length that would be correct for normally distributed covariates.

    That step has the right direction but is too short.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    weights = weights / weights.sum()
    prevalence, shift, scale = 1 / (1 + math.exp(-intercept)), 0.0, 1.0
    for _ in range(30):
        mean = apply_inverse_link("binomial", intercept + shift + scale * length * nodes)
        curvature = max(float(weights @ (mean * (1 - mean))), 1e-12)
        shift += float(np.clip((prevalence - weights @ mean) / curvature, -1, 1))
        scale = min(prevalence * (1 - prevalence) / curvature, 3)
    return np.append(step[0] * scale + shift, step[1:] * scale)
