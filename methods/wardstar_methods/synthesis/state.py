"""The hub-side state that all synthesis algorithms share."""

from collections.abc import Sequence

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.binning import bin_columns, compute_default_bin_count
from wardstar_methods.synthesis.one_way_marginals import measure_one_way_marginals
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.pgm.estimation import Measurement, fit_model
from wardstar_methods.synthesis.pgm.factors import Scope, count_cells
from wardstar_methods.synthesis.pgm.model import GraphicalModel
from wardstar_methods.synthesis.rules import Rules
from wardstar_methods.synthesis.scoring import MEAN_ABS_NORMAL
from wardstar_methods.synthesis.site_sampler import SiteSampler
from wardstar_methods.synthesis.workload import compute_candidate_weights

ROUND_ITERATIONS = 20
FINAL_ITERATIONS = 200

MAX_CANDIDATES = 400
"""The limit per selection. Larger sets are subsampled, so that a round's work is not quadratic in the column count."""
MAX_MARGINAL_CELLS = counting.MAX_CELLS // (2 * MAX_CANDIDATES)


class SynthesisState:
    """The binned columns, the noisy marginals measured so far, and the model that is fitted to them."""

    def __init__(self, sampler: SiteSampler, params: SynthesisParams, share: float) -> None:
        """Measure the one-way marginals with the budget fraction `share`, and derive the bins and the initial model."""
        self.sampler, self.params, self.federation = sampler, params, sampler.federation
        names, rules = params.get_column_names(self.federation.analysis), Rules(params, self.federation.analysis)
        bin_noise = sampler.compute_noise_sd(1 / (3 * len(names))) / sampler.participation
        histograms, self.patient_count = measure_one_way_marginals(sampler, params, rules, share)
        bin_count = params.bins or compute_default_bin_count(self.patient_count, bin_noise)
        # A level that is rare in a sample of the sites may be common in the others.
        pool_rare_levels = sampler.participation == 1 if params.pool_rare is None else params.pool_rare
        binned_columns = bin_columns(
            histograms, rules, bin_count=bin_count, should_pool=lambda name: pool_rare_levels and name != params.target
        )
        self.columns = [binned_column.column for binned_column in binned_columns]
        self.sizes = tuple(column.size for column in self.columns)
        self._codings = [column.coding for column in self.columns]
        self.candidate_weights = {
            scope: weight
            for scope, weight in compute_candidate_weights(params, names).items()
            if len(scope) == 1
            or (
                self.get_cell_count(scope) <= MAX_MARGINAL_CELLS
                and min(self.sizes[attribute] for attribute in scope) > 1
            )
        }
        self.measurements = [
            Measurement((position,), binned_column.counts, binned_column.variances)
            for position, binned_column in enumerate(binned_columns)
        ]
        self._prior = dict(rules.build_potentials(self.columns))
        for position, binned_column in enumerate(binned_columns):
            self._prior[position,] = self._prior.get((position,), 0) + np.log(binned_column.denoised_counts)
        self.model = GraphicalModel(self.sizes, self._prior)

    def build_count_argument(self, scopes: Sequence[Scope]) -> counting.CountArgument:
        """Return the step argument that requests the marginals over `scopes`."""
        return counting.build_count_argument(self._codings, scopes)

    def measure_marginals(
        self, scopes: Sequence[Scope], share: float, sites: Sequence[str] | None = None
    ) -> list[Measurement]:
        """Measure `scopes` at `sites`, or at sampled sites, with the budget fraction `share`.

        The model is not updated.
        """
        noisy_sum = self.sampler.query_sum(counting.count_step, self.build_count_argument(scopes), share, sites)
        return self.scale_measurements(
            scopes,
            counting.split_tables(noisy_sum.values, scopes, self.sizes),
            noisy_sum.variance,
            noisy_sum.site_count,
        )

    def scale_measurements(
        self, scopes: Sequence[Scope], tables: Sequence[Floats], variance: float, site_count: int
    ) -> list[Measurement]:
        """Return `tables`, summed over `site_count` sites, as measurements scaled to the whole federation."""
        scale = 1.0
        if site_count != self.sampler.site_count or self.sampler.draw_count > 1:
            # A table's total can be mostly noise, so shrink it towards the average total of this many sites.
            expected_total = self.patient_count * site_count / self.sampler.site_count
            precisions = [site_count / expected_total**2, *(1 / (variance * table.size) for table in tables)]
            estimated_total = float(
                np.average([expected_total, *(table.sum() for table in tables)], weights=precisions)
            )
            scale = self.patient_count / max(estimated_total, expected_total / 20)
        return [
            Measurement(scope, table * scale, np.full(table.shape, variance * scale**2))
            for scope, table in zip(scopes, tables, strict=True)
        ]

    def add_measurements(self, measurements: Sequence[Measurement], iterations: int = ROUND_ITERATIONS) -> None:
        """Add `measurements`, re-estimate the patient count, and refit the model for `iterations` steps."""
        self.measurements += measurements
        precisions = [1 / measurement.variances.sum() for measurement in self.measurements]
        self.patient_count = max(
            float(np.average([measurement.counts.sum() for measurement in self.measurements], weights=precisions)), 1
        )
        self.model = fit_model(
            self.sizes,
            self.measurements,
            self.patient_count,
            prior=self._prior,
            start=self.model,
            iterations=iterations,
        )

    def compute_expected_counts(self, scope: Scope) -> Floats:
        """Return the model's expected patient counts over `scope`."""
        return self.patient_count * self.model.compute_marginal(scope)

    def sample_candidates(self, noise_sd: float, size_fraction: float, min_order: int = 1) -> list[Scope]:
        """Return up to MAX_CANDIDATES marginals of at least `min_order` columns that are worth measuring at `noise_sd`.

        Each keeps the model within `size_fraction` of its size limit. If none qualifies, return the one-way marginals.
        """
        scopes = [scope for scope in self.candidate_weights if len(scope) >= min_order]
        scopes = [
            scope
            for scope in scopes
            if MEAN_ABS_NORMAL * noise_sd * self.get_cell_count(scope) <= 2 * self.patient_count
        ]
        sampled_indices = np.sort(self.sampler.rng.permutation(len(scopes))[:MAX_CANDIDATES])
        feasible = [
            scopes[index]
            for index in sampled_indices
            if self.model.tree.can_add_marginal(scopes[index], self.params.max_cells * size_fraction)
        ]
        return feasible or [scope for scope in self.candidate_weights if len(scope) == 1]

    def get_cell_count(self, scope: Scope) -> int:
        """Return the number of cells in the marginal over `scope`."""
        return count_cells(scope, self.sizes)

    def get_weights(self, scopes: Sequence[Scope]) -> Floats:
        """Return the workload weight of each of `scopes`."""
        return np.array([self.candidate_weights[scope] for scope in scopes])

    def report_progress(self) -> None:
        """Report the budget spent and the number of distinct marginals measured."""
        measured_count = len({measurement.scope for measurement in self.measurements})
        self.federation.progress(
            f"{1 - self.sampler.remaining_share:.0%} of the budget spent, {measured_count} marginals measured"
        )
