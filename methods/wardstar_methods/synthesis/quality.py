"""Tables and charts of the model's fit. They use only the noisy measurements, so they spend no budget."""

import math
from itertools import combinations

import numpy as np

from wardstar.exhibits import Cell, Chart, Exhibit, Heatmap, Series, Table
from wardstar.typing import Floats
from wardstar_methods.synthesis.pgm.estimation import Measurement, merge_measurements
from wardstar_methods.synthesis.scoring import MEAN_ABS_NORMAL
from wardstar_methods.synthesis.state import SynthesisState

_MAX_CHARTS = 8
_MAX_BARS = 24
_MAX_HEATMAP_COLUMNS = 30
_MAX_HEATMAP_BINS = 300
"""The heatmap needs the joint table of every pair of columns, which would not fit in memory for long code lists."""


def build_outputs(state: SynthesisState) -> list[Exhibit]:
    """Return the fidelity table, the bar charts of single columns, and the association heatmap."""
    measured = merge_measurements(state.measurements)
    display_order = sorted(
        range(len(state.columns)), key=lambda position: state.columns[position].name != state.params.target
    )
    charts = [_build_bar_chart(state, measured[position,]) for position in display_order[:_MAX_CHARTS]]
    eligible_positions = [position for position in display_order if state.sizes[position] <= _MAX_HEATMAP_BINS]
    heatmap_positions = eligible_positions[:_MAX_HEATMAP_COLUMNS]
    return [
        _build_fidelity_table(state, list(measured.values())),
        *charts,
        *_build_association_heatmaps(state, sorted(heatmap_positions)),
    ]


def _build_fidelity_table(state: SynthesisState, measurements: list[Measurement]) -> Table:
    rows: list[list[Cell]] = [
        [
            " × ".join(state.columns[position].name for position in measurement.scope),
            measurement.counts.size,
            measurement.noise_sd,
            float(
                np.abs(state.compute_expected_counts(measurement.scope) - measurement.counts).sum()
                / (2 * state.patient_count)
            ),
            float(MEAN_ABS_NORMAL * np.sqrt(measurement.variances).sum() / (2 * state.patient_count)),
        ]
        for measurement in measurements
    ]
    return Table(
        name="quality",
        title="Synthetic table: the model beside the noisy counts",
        columns=["marginal", "cells", "noise per cell", "distance", "distance from noise alone"],
        rows=rows,
        note="A distance is the share of patients that would have to change cell. The model was fitted to these "
        "counts, so a small distance says nothing of combinations that are not listed.",
    )


def _build_bar_chart(state: SynthesisState, measurement: Measurement) -> Chart:
    column = state.columns[measurement.scope[0]]
    expected, labels = state.compute_expected_counts(measurement.scope), column.format_bin_labels()
    bins = np.sort(np.argsort(-expected)[:_MAX_BARS]) if column.levels else np.arange(column.size)
    x, counts = [labels[bin_index] for bin_index in bins], measurement.counts[bins]
    margin = 1.96 * np.sqrt(measurement.variances[bins])
    measured = Series(
        label="measured", x=x, y=counts.tolist(), low=(counts - margin).tolist(), high=(counts + margin).tolist()
    )
    series = [measured, Series(label="model", x=x, y=expected[bins].tolist())]
    return Chart(kind="bar", title=column.name, y_label="patients", series=series)


def _build_association_heatmaps(state: SynthesisState, positions: list[int]) -> list[Heatmap]:
    if len(positions) < 2:
        return []
    associations = {pair: _compute_cramers_v(state.model.compute_marginal(pair)) for pair in combinations(positions, 2)}
    names = [state.columns[position].name for position in positions]
    values = [[associations.get((min(a, b), max(a, b))) for b in positions] for a in positions]
    return [
        Heatmap(title="Associations in the model (Cramér's V)", rows=names, columns=names, values=values, limits=(0, 1))
    ]


def _compute_cramers_v(joint: Floats) -> float:
    independent = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    chi_square_terms = np.divide(
        (joint - independent) ** 2, independent, out=np.zeros_like(joint), where=independent > 0
    )
    return math.sqrt(chi_square_terms.sum() / max(min(joint.shape) - 1, 1))
