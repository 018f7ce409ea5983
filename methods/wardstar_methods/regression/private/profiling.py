"""The first rounds of a private fit, which locate each numeric column's values within its range, however wide it is."""

import math
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.federation import Federation
from wardstar.method import Step, Variables
from wardstar.privacy.layouts import Cells
from wardstar.typing import Floats
from wardstar_methods.regression.fit_result import INCOMPLETE_WARNING
from wardstar_methods.regression.model import RegressionModel
from wardstar_methods.regression.private.distributions import BinnedDistribution, denoise_counts
from wardstar_methods.shared.reporting import UNDECIDED_WARNING, warn_if_significant

MAX_ROUNDS = 4
EVENT_TIME_KEY = ""
"""The key of the event times among the column names. No column can have this name."""

_ROW_COUNT_EDGES = np.append(0.5, 2.0 ** np.arange(18) + 0.5)
_OCTAVES = 2.0 ** -np.arange(50.0)
_UNIFORM_BIN_COUNT = 16
_FIRST_SHARE, _RETRY_SHARE, _REFINEMENT_SHARE = 0.1, 0.06, 0.02
_MAX_BINNING_SD_FRACTION = 0.45
_FINE_TIME_MIN_EVENTS = 80
"""The event count, in noise standard deviations, above which a coarse time transform would noticeably bias a Cox model.
"""


@dataclass(frozen=True)
class CohortProfile:
    """Noisy estimates of the cohort's size and of its columns' distributions."""

    patient_count: float
    rows_per_patient: float
    """The mean number of usable rows per patient."""
    distributions: dict[str, BinnedDistribution]
    """The distributions that could be distinguished from the noise, by column."""
    unresolved_columns: list[str]
    """The columns that most patients have, but whose distribution could not be distinguished from the noise."""
    event_fraction: float
    """The fraction of patients with the second level of a binary outcome."""
    unit_noise_sd: float
    """The standard deviation of a sum's noise, for a sensitivity of 1 and the entire budget."""
    spent_share: float


class HistogramArgument(TypedDict):
    """The histograms to compute: whether to include that of row counts, and the bin edges by column."""

    rows: bool
    edges: dict[str, Floats]


def assign_histogram_bins(cohort: Cohort, argument: HistogramArgument) -> list[Any]:
    """Return each patient's bin in each requested histogram.

    The first is of their number of usable rows, if `argument["rows"]` is true. The others are of their first usable
    row's value in each column of `argument["edges"]`.
    """
    model = RegressionModel.from_cohort(cohort)
    usable = np.flatnonzero(model.find_usable_rows(cohort))
    patients, first_indices, row_counts = np.unique(cohort.patient[usable], return_index=True, return_counts=True)

    def expand_to_all_patients(cells: Any, default: Any = -1) -> Any:
        filled = np.full(cohort.size, default)
        filled[patients] = cells
        return filled

    columns = {name: values[usable[first_indices]] for name, values in cohort.columns.items()}
    if model.time:
        columns[model.outcome] = model.compute_outcomes(cohort)[usable[first_indices]]
        columns[EVENT_TIME_KEY] = np.where(columns[model.outcome] == 1, columns[model.time], np.nan)
    tables = [
        expand_to_all_patients(np.searchsorted(_ROW_COUNT_EDGES, row_counts) + 1, cohort.undecided.astype(np.intp))
    ] * argument["rows"]
    for name, raw_edges in argument["edges"].items():
        edges, values = _normalize_edges(raw_edges), columns[name]
        cells = np.where(values == edges[-1], len(edges) - 1, np.searchsorted(edges, values, "right")) - 1
        tables.append(
            expand_to_all_patients(np.where(np.isnan(values), len(edges) - 1, np.where(values > edges[-1], -1, cells)))
        )
    return tables


def _build_layout(variables: Variables, argument: HistogramArgument) -> Cells:
    """Return the layout of the histograms.

    A column's last cell counts missing values. The row-count histogram starts with two cells, for patients with no
    usable row and for those whom `where` could not decide.
    """
    sizes = [len(_normalize_edges(edges)) for edges in argument["edges"].values()]
    return Cells((*[len(_ROW_COUNT_EDGES) + 1] * argument["rows"], *sizes))


def _normalize_edges(edges: Floats) -> Floats:
    return np.unique(np.nan_to_num(edges))


histogram_step = Step(assign_histogram_bins, _build_layout, name="whereabouts", argument_type=HistogramArgument)


def estimate_distributions(federation: Federation, model: RegressionModel, budget: float) -> CohortProfile:
    """Estimate the cohort's size and its numeric columns' distributions, and warn about excluded patients.

    This takes up to MAX_ROUNDS rounds and spends part of `budget`. Later rounds retry unresolved columns and refine
    coarse bins.
    """
    ranges = {
        name: model.variables[name].range for name in (model.outcome, *model.covariates, *model.auxiliary_columns)
    }
    if model.time:
        ranges[EVENT_TIME_KEY] = ranges[model.time]
    edges = {name: _build_initial_edges(*bounds) for name, bounds in ranges.items() if bounds}
    if model.outcome not in edges:
        edges[model.outcome] = np.array([0, 0.5, 1])

    spent_share = _FIRST_SHARE * budget
    (patient_cells, *tables), noise_sd = _query_histograms(federation, edges, spent_share, include_row_counts=True)
    row_counts = BinnedDistribution(_ROW_COUNT_EDGES, denoise_counts(patient_cells[2:], noise_sd))
    total_count = row_counts.total + patient_cells[0] + patient_cells[1]
    warn_if_significant(federation, patient_cells[0], noise_sd**2, total_count, INCOMPLETE_WARNING)
    warn_if_significant(federation, patient_cells[1], noise_sd**2, total_count, UNDECIDED_WARNING)
    counts = dict(zip(edges, tables, strict=True))
    patient_count, event_fraction = max(row_counts.total, noise_sd), 0.0
    if not ranges[model.outcome]:
        non_events, event_fraction, _ = np.maximum(counts.pop(model.outcome), noise_sd / 2)
        event_fraction /= non_events + event_fraction

    unit_noise_sd = noise_sd * math.sqrt(spent_share / (len(tables) + 1))
    mostly_present = [
        name for name, cells in counts.items() if name != EVENT_TIME_KEY and cells[-1] < patient_count / 2
    ]
    distributions: dict[str, BinnedDistribution] = {}
    for round_number in range(1, MAX_ROUNDS + 1):
        resolved = {
            name: BinnedDistribution(edges[name], denoise_counts(cells[:-1], noise_sd, patient_count - cells[-1]))
            for name, cells in counts.items()
        }
        resolved = {name: distribution for name, distribution in resolved.items() if distribution.total}
        distributions |= resolved
        retry_edges = {name: edges[name] for name in mostly_present if name not in distributions and round_number == 1}
        refined_edges = {
            name: _refine_edges(distribution) for name, distribution in resolved.items() if _is_too_coarse(distribution)
        }
        if (
            model.time
            and round_number == 1
            and EVENT_TIME_KEY in resolved
            and resolved[EVENT_TIME_KEY].total > _FINE_TIME_MIN_EVENTS * noise_sd
        ):
            time_keys = resolved.keys() & {model.time, EVENT_TIME_KEY}
            refined_edges |= {
                name: np.unique(resolved[name].compute_quantiles(np.linspace(0, 1, 41))) for name in sorted(time_keys)
            }
        edges = retry_edges | {
            name: column_edges for name, column_edges in refined_edges.items() if len(column_edges) > _UNIFORM_BIN_COUNT
        }
        if not edges or round_number == MAX_ROUNDS:
            break
        share = budget * (_RETRY_SHARE if retry_edges else _REFINEMENT_SHARE)
        tables, noise_sd = _query_histograms(federation, edges, share, include_row_counts=False)
        counts, spent_share = dict(zip(edges, tables, strict=True)), spent_share + share
    unresolved_columns = [name for name in mostly_present if name not in distributions]
    return CohortProfile(
        patient_count,
        row_counts.mean if row_counts.total else 1.0,
        distributions,
        unresolved_columns,
        event_fraction,
        unit_noise_sd,
        spent_share,
    )


def is_only_zero(distribution: BinnedDistribution) -> bool:
    """Return whether all of the mass of `distribution` is in the narrowest bin that starts at 0."""
    return bool(
        np.count_nonzero(distribution.counts) == 1
        and distribution.support[0] == 0
        and distribution.binning_sd < _OCTAVES[-1] * np.ptp(distribution.edges)
    )


def _query_histograms(
    federation: Federation, edges: dict[str, Floats], share: float, include_row_counts: bool
) -> tuple[list[Floats], float]:
    argument = HistogramArgument(rows=include_row_counts, edges=edges)
    release = federation.sum(histogram_step, argument, share=share)
    ends = np.cumsum(_build_layout(federation.variables, argument).sizes)
    return np.split(release.values, ends[:-1]), math.sqrt(release.variance)


def _build_initial_edges(low: float, high: float) -> Floats:
    """Return uniform bin edges, except near 0, where the bin width halves repeatedly."""
    width = (high - low) / _UNIFORM_BIN_COUNT
    geometric_edges = 2 * width * np.concatenate([-_OCTAVES, [0], _OCTAVES])
    uniform_edges = np.linspace(low, high, _UNIFORM_BIN_COUNT + 1)
    edges = np.concatenate([[low, high], uniform_edges[np.abs(uniform_edges) > 2.5 * width], geometric_edges])
    return np.unique(edges[(edges >= low) & (edges <= high)])


def _is_too_coarse(distribution: BinnedDistribution) -> bool:
    return distribution.binning_sd > _MAX_BINNING_SD_FRACTION * distribution.sd and not is_only_zero(distribution)


def _refine_edges(distribution: BinnedDistribution) -> Floats:
    low, high = distribution.support
    margin = (high - low) / 6
    return np.unique(
        np.linspace(
            max(low - margin, distribution.edges[0]), min(high + margin, distribution.edges[-1]), _UNIFORM_BIN_COUNT + 1
        )
    )
