"""AIM's quality score for a marginal, and its sensitivity. The party that holds the exact counts evaluates it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.pgm.factors import Scope
from wardstar_methods.synthesis.pgm.model import GraphicalModel, Tables

MEAN_ABS_NORMAL = float(np.sqrt(2 / np.pi))
"""The mean absolute value of a standard normal variable."""

_MAX_PENALTY = 1e9
_ROUNDING_MARGIN = 1e-5
"""Added to the sensitivity to cover floating-point error in scores up to `_MAX_PENALTY`."""


@dataclass(frozen=True)
class MarginalScorer:
    """Scores each candidate as weight × (model's L1 error − expected error after measuring − site's skew)."""

    model: GraphicalModel
    scopes: Sequence[Scope]
    weights: Floats
    noise_sd: float
    patient_count: float | None = None
    """A public patient count that scales the model. If None, each table's total is used."""
    global_marginals: Tables | None = None
    """Proportions over all sites. Skew is the distance from the candidate's entry, or else the mean over its columns.
    """

    @property
    def required_scopes(self) -> list[Scope]:
        """The scopes whose counts the score needs: the candidates, followed by the rest of `global_marginals`."""
        return [*self.scopes, *sorted(set(self.global_marginals or ()) - set(self.scopes))]

    @property
    def sensitivity(self) -> float:
        """The most that one patient can change a score.

        A patient adds 1 to a cell. Each comparison that is scaled by the table's total changes by up to 1 more.
        """
        return (2 if self.patient_count is None else 1) + (2 if self.global_marginals else 0) + _ROUNDING_MARGIN

    def __call__(self, counts: Floats) -> Floats:
        """Return the score of each of `scopes`. `counts` concatenates the tables of `required_scopes`."""
        scopes = self.required_scopes
        tables = dict(zip(scopes, counting.split_tables(counts, scopes, self.model.sizes), strict=True))
        skews = {
            scope: _compute_l1_distance(tables[scope], proportions)
            for scope, proportions in (self.global_marginals or {}).items()
        }
        scores = []
        for scope in self.scopes:
            error = _compute_l1_distance(tables[scope], self.model.compute_marginal(scope), self.patient_count)
            noise = min(MEAN_ABS_NORMAL * self.noise_sd * tables[scope].size, _MAX_PENALTY)
            skew = (
                skews[scope] if scope in skews else sum(skews.get((attribute,), 0) for attribute in scope) / len(scope)
            )
            scores.append(error - noise - skew)
        weighted: Floats = self.weights / self.weights.max() * scores
        return weighted


def _compute_l1_distance(table: Floats, proportions: Floats, patient_count: float | None = None) -> float:
    return float(np.abs(table - (table.sum() if patient_count is None else patient_count) * proportions).sum())
