"""The first rounds of every algorithm: one-way histograms, on intervals that are refined where the counts are high."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from wardstar.errors import InvalidInputError
from wardstar.spec.variables import Variable
from wardstar.typing import Floats
from wardstar_methods.shared import reporting
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.columns import DiscretizedColumn, from_ticks
from wardstar_methods.synthesis.counting import (
    CLIPPED_CODE,
    EXTRA_SLOT_COUNT,
    MAX_DETECTED_DECIMALS,
    MISSING_SLOT,
    OTHER_SLOT,
    UNDECIDED_SLOT,
)
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.rules import Rules
from wardstar_methods.synthesis.site_sampler import SiteSampler

REFINEMENT_ROUNDS = 2

_PRECISION_COST = 0.5
"""The budget for detecting a column's precision, relative to that for one histogram."""
_INITIAL_INTERVAL_COUNT = 16
_MAX_SUBDIVISIONS = 32
_MAX_INTERVALS = 256
_MAX_POINT_VALUES = 12_000
"""The limit on one column's values that the rules name. Each adds two slots, and slot indices have 16 bits."""


@dataclass(frozen=True)
class NoisyHistogram:
    """The noisy count and its variance for each slot of a column."""

    column: DiscretizedColumn
    counts: Floats
    variances: Floats


def measure_one_way_marginals(
    sampler: SiteSampler, params: SynthesisParams, rules: Rules, share: float
) -> tuple[list[NoisyHistogram], float]:
    """Return each column's histogram and the estimated patient count, and warn of columns that appear miscoded.

    `share` is the budget fraction spent if all columns are categorical. Numeric columns increase it.
    """
    federation = sampler.federation
    variables = {name: federation.variables[name] for name in params.get_column_names(federation.analysis)}
    numeric_names = [name for name, variable in variables.items() if variable.range]
    table_count = len(variables) + len(numeric_names) * (REFINEMENT_ROUNDS + _PRECISION_COST)
    share_per_table = share / (len(variables) * (1 - share) + table_count * share)

    decimals = (
        _estimate_decimals(sampler, numeric_names, share_per_table * _PRECISION_COST * len(numeric_names))
        | params.decimals
    )
    columns = {name: build_initial_column(name, variables[name], decimals.get(name), rules) for name in variables}
    histograms: dict[str, NoisyHistogram] = {}
    for names in filter(None, [*[numeric_names] * REFINEMENT_ROUNDS, list(variables)]):
        columns |= {name: _refine_intervals(histogram) for name, histogram in histograms.items()}
        for histogram in _measure_histograms(sampler, [columns[name] for name in names], share_per_table * len(names)):
            coarser = histograms.get(histogram.column.name)
            histograms[histogram.column.name] = _reconcile_histograms(histogram, coarser) if coarser else histogram

    final_histograms = [histograms[name] for name in variables]
    precisions = [1 / histogram.variances[:UNDECIDED_SLOT].sum() for histogram in final_histograms]
    patient_count = max(
        float(
            np.average([histogram.counts[:UNDECIDED_SLOT].sum() for histogram in final_histograms], weights=precisions)
        ),
        1,
    )
    undecided = np.mean(
        [
            (histogram.counts[UNDECIDED_SLOT], histogram.variances[UNDECIDED_SLOT] / len(final_histograms))
            for histogram in final_histograms
        ],
        axis=0,
    )
    reporting.warn_if_significant(federation, undecided[0], undecided[1], patient_count, reporting.UNDECIDED_WARNING)
    for histogram in final_histograms:
        message = f"have a `{histogram.column.name}` that is none of its levels, and is written as `other`"
        reporting.warn_if_significant(
            federation, histogram.counts[OTHER_SLOT], histogram.variances[OTHER_SLOT], patient_count, message
        )
        if histogram.counts[MISSING_SLOT] - 3 * math.sqrt(histogram.variances[MISSING_SLOT]) > patient_count / 2:
            federation.warn(
                f"`{histogram.column.name}` is missing or unreadable for most patients, and so empty in most rows; "
                "check that `variables` declares it as it is written (dates need a range of days)."
            )
    return final_histograms, patient_count


def build_initial_column(name: str, variable: Variable, decimals: int | None, rules: Rules) -> DiscretizedColumn:
    """Return a column with one slot per level, or with equal-width intervals.

    Values that many patients may share get separate slots: the bounds, zero, the `fill` and the values that the rules
    name.
    """
    if not variable.range:
        return DiscretizedColumn(name=name, levels=variable.levels or ())
    low, high = variable.range
    default_decimals = max(math.ceil(6 - math.log10(high - low)), MAX_DETECTED_DECIMALS + 1)
    decimals = 0 if variable.dated else default_decimals if decimals is None else decimals
    max_decimals = math.floor(15 - math.log10(max(abs(low), abs(high))))
    decimals = min(decimals, max_decimals)
    while not (ticks := _compute_tick_range(low, high, decimals)) and decimals < max_decimals:
        decimals += 1
    first, end, scale = ticks.start, max(ticks.stop, ticks.start + 1), 10.0**decimals
    fill = [] if variable.fill is None else [float(variable.fill)]
    point_ticks = [round(value * scale) for value in (0, *fill, *rules.iter_thresholds(name)) if low <= value <= high]
    if len(set(point_ticks)) > _MAX_POINT_VALUES:
        problem = (
            f"`missing`, `where` and `impossible` name over {_MAX_POINT_VALUES:,} of its numbers; give bounds instead"
        )
        raise InvalidInputError.for_field(f"variables.{name}", problem)
    edges = {
        *_divide_interval(first, end, _INITIAL_INTERVAL_COUNT),
        first + 1,
        end - 1,
        end,
        *point_ticks,
        *(tick + 1 for tick in point_ticks),
    }
    edges_in_range = sorted(edge for edge in edges if first <= edge <= end)
    return DiscretizedColumn(name=name, edges=tuple(edges_in_range), decimals=decimals, dated=variable.dated)


def _compute_tick_range(low: float, high: float, decimals: int) -> range:
    first, last = (round(bound * 10.0**decimals) for bound in (low, high))
    lowest, highest = from_ticks(np.array([first, last]), decimals)
    return range(first + int(lowest < low), last + int(highest <= high))


def _estimate_decimals(sampler: SiteSampler, names: list[str], share: float) -> dict[str, int]:
    """Return, by column, the largest number of decimals whose patient count is well above the noise.

    Columns with more than MAX_DETECTED_DECIMALS are omitted. If no count is significant, a range of 20 or more implies
    0.
    """
    if not names:
        return {}
    noisy_sum = sampler.query_sum(counting.precision_step, names, share)
    decimals = {}
    for name, counts in zip(names, noisy_sum.values.reshape(len(names), -1), strict=True):
        message = f"had `{name}` clipped to its range"
        reporting.warn_if_significant(
            sampler.federation, counts[CLIPPED_CODE], noisy_sum.variance, counts.sum(), message
        )
        significant = np.flatnonzero(counts[:CLIPPED_CODE] > 4 * math.sqrt(noisy_sum.variance))
        low, high = sampler.federation.variables[name].range or (0, 0)
        if len(significant) and significant[-1] <= MAX_DETECTED_DECIMALS:
            decimals[name] = int(significant[-1])
        elif not len(significant) and high - low >= 20:
            decimals[name] = 0
    return decimals


def _measure_histograms(sampler: SiteSampler, columns: list[DiscretizedColumn], share: float) -> list[NoisyHistogram]:
    scopes = [(position,) for position in range(len(columns))]
    noisy_sum = sampler.query_sum(
        counting.count_step, counting.build_count_argument([column.coding for column in columns], scopes), share
    )
    scale = sampler.site_count / noisy_sum.site_count
    tables = counting.split_tables(noisy_sum.values * scale, scopes, tuple(column.slot_count for column in columns))
    return [
        NoisyHistogram(column, table, np.full(column.slot_count, noisy_sum.variance * scale**2))
        for column, table in zip(columns, tables, strict=True)
    ]


def _divide_interval(first: int, end: int, part_count: int) -> list[int]:
    return [first + (end - first) * part // part_count for part in range(part_count)]


def _refine_intervals(histogram: NoisyHistogram) -> DiscretizedColumn:
    """Return the column with each interval divided into as many parts as stay well above the noise."""
    edges, counts = histogram.column.edges, histogram.counts[:-EXTRA_SLOT_COUNT]
    min_count = max(8 * math.sqrt(histogram.variances.max()), counts.sum() / _MAX_INTERVALS)
    part_counts = np.clip(np.ceil(counts / min_count), 1, _MAX_SUBDIVISIONS).astype(int).tolist()
    refined_edges = {
        edge
        for (first, end), part_count in zip(pairwise(edges), part_counts, strict=True)
        for edge in _divide_interval(first, end, part_count)
    }
    return histogram.column.model_copy(update={"edges": (*sorted(refined_edges), edges[-1])})


def _reconcile_histograms(fine: NoisyHistogram, coarse: NoisyHistogram) -> NoisyHistogram:
    """Return `fine`, adjusted by least squares towards the counts of the `coarse` intervals that contain its slots."""
    parent_slots = np.searchsorted(coarse.column.edges, fine.column.edges[:-1], side="right") - 1
    parent_slots = np.append(parent_slots, coarse.column.slot_count + np.arange(-EXTRA_SLOT_COUNT, 0))
    gain = fine.variances / (coarse.variances + np.bincount(parent_slots, fine.variances))[parent_slots]
    residual = (coarse.counts - np.bincount(parent_slots, fine.counts))[parent_slots]
    return NoisyHistogram(fine.column, fine.counts + gain * residual, fine.variances * (1 - gain))
