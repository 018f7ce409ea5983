"""Fit a graphical model to noisy marginals.

Private-PGM minimises ½ Σ ‖N·p − y‖²/σ². We add λ·N·KL(p ‖ prior), which keeps noise from driving rare cells to zero,
and solve the dual: N·log Z(θ) − ⟨θ, y⟩ + ½ Σ λσ²‖θ‖². That is smooth and unconstrained, so L-BFGS applies.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.synthesis.pgm.factors import Factor, Scope, Sizes
from wardstar_methods.synthesis.pgm.model import GraphicalModel, Inference, Tables

_LBFGS_HISTORY_SIZE = 8
_MAX_LINE_SEARCH_STEPS = 30


@dataclass(frozen=True)
class Measurement:
    """The noisy counts of the marginal over `scope`."""

    scope: Scope
    counts: Floats
    variances: Floats
    """The noise variance of each cell."""

    @property
    def noise_sd(self) -> float:
        """The root mean square of the cells' noise deviations."""
        return math.sqrt(self.variances.mean())


def merge_measurements(measurements: Iterable[Measurement]) -> dict[Scope, Measurement]:
    """Combine repeated measurements of each scope by inverse-variance weighting.

    This changes the loss only by a constant.
    """
    by_scope: dict[Scope, Measurement] = {}
    for new in measurements:
        if old := by_scope.get(new.scope):
            new_weight = old.variances / (old.variances + new.variances)
            by_scope[new.scope] = Measurement(
                new.scope, old.counts + new_weight * (new.counts - old.counts), new_weight * new.variances
            )
        else:
            by_scope[new.scope] = new
    return by_scope


def fit_model(
    sizes: Sizes,
    measurements: Iterable[Measurement],
    total: float,
    *,
    prior: Tables,
    start: GraphicalModel | None = None,
    iterations: int,
    shrinkage: float = 1.0,
) -> GraphicalModel:
    """Return the model that fits `measurements` of `total` patients, after at most `iterations` steps of L-BFGS.

    `prior` holds the potentials to shrink towards. A warm `start` must have been fitted with the same prior. At a
    `shrinkage` of 1, a typical measurement's error moves a potential by about 1.
    """
    tables = list(merge_measurements(measurements).values())
    scopes = [table.scope for table in tables]
    inference = Inference(sizes, [*scopes, *prior])
    lengths = [table.counts.size for table in tables]
    ends = np.cumsum(lengths).tolist()
    slices = [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    observed = np.concatenate([table.counts.ravel() for table in tables]) / total
    ridge_strength = (
        shrinkage * _estimate_overdispersion(tables) / float(np.median([table.noise_sd for table in tables]))
    )
    ridge = ridge_strength * np.concatenate([table.variances.ravel() for table in tables]) / total

    def flatten_potentials(potentials: Tables) -> Floats:
        return np.concatenate([potentials.get(table.scope, np.zeros(table.counts.shape)).ravel() for table in tables])

    base = flatten_potentials(prior)

    def unflatten_potentials(theta: Floats) -> Tables:
        flat_potentials = base + theta
        return {
            **prior,
            **{
                table.scope: flat_potentials[table_slice].reshape(table.counts.shape)
                for table, table_slice in zip(tables, slices, strict=True)
            },
        }

    def evaluate_objective(theta: Floats) -> tuple[float, Floats, Floats]:
        conditionals, log_partition = inference.compute_conditionals(unflatten_potentials(theta))
        beliefs = inference.compute_beliefs(conditionals)
        fitted = np.concatenate(
            [beliefs[inference.clique_by_scope[scope]].project_to_scope(scope).ravel() for scope in scopes]
        )
        ridge_gradient = ridge * theta
        curvature = np.maximum(fitted, (fitted + observed) / 2) + ridge
        return (
            log_partition + float(theta @ (ridge_gradient / 2 - observed)),
            fitted - observed + ridge_gradient,
            curvature,
        )

    theta = flatten_potentials({**prior, **start.potentials}) - base if start else np.zeros(len(base))
    return GraphicalModel(sizes, unflatten_potentials(_minimize_lbfgs(evaluate_objective, theta, iterations)))


def _estimate_overdispersion(tables: list[Measurement]) -> float:
    """Return how much the tables' one-way margins differ, in units of their noise and at least 1.

    Site skew increases it.
    """
    margins = [
        Measurement(
            (attribute,),
            *(Factor(table.scope, values).project_to_scope((attribute,)) for values in (table.counts, table.variances)),
        )
        for table in tables
        for attribute in table.scope
    ]
    means = merge_measurements(margins)
    chi_square = sum(
        float(((margin.counts - means[margin.scope].counts) ** 2 / margin.variances).sum()) for margin in margins
    )
    degrees_of_freedom = sum(margin.counts.size for margin in margins) - sum(
        margin.counts.size for margin in means.values()
    )
    return math.sqrt(max(chi_square / max(degrees_of_freedom, 1), 1))


def _minimize_lbfgs(
    objective: Callable[[Floats], tuple[float, Floats, Floats]], point: Floats, iterations: int
) -> Floats:
    """Run L-BFGS with a diagonal preconditioner, because cell sizes differ by many orders of magnitude."""
    value, gradient, curvature = objective(point)
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=_LBFGS_HISTORY_SIZE)
    for _ in range(iterations):
        step = -_compute_newton_step(gradient, curvature, history)
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            trial = objective(point + step)
            if trial[0] < value + 1e-4 * (gradient @ step):
                break
            step /= 2
        else:
            break
        gradient_change = trial[1] - gradient
        if (step_curvature := float(step @ gradient_change)) > 0:
            history.append((step, gradient_change, step_curvature))
        point, (value, gradient, curvature) = point + step, trial
    return point


def _compute_newton_step(gradient: Floats, curvature: Floats, history: deque[tuple[Floats, Floats, float]]) -> Floats:
    if not history:
        return gradient / curvature / 4
    direction, weights = gradient.copy(), []
    for step, gradient_change, step_curvature in reversed(history):
        weights.append(step @ direction / step_curvature)
        direction -= weights[-1] * gradient_change
    _, gradient_change, step_curvature = history[-1]
    direction *= step_curvature / (gradient_change @ (gradient_change / curvature)) / curvature
    for step, gradient_change, step_curvature in history:
        direction += (weights.pop() - gradient_change @ direction / step_curvature) * step
    return direction
