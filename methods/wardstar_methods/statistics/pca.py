"""The `pca` method: principal components of the correlation matrix, because clinical columns differ in units."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from wardstar.engine.federation import Federation
from wardstar.exhibits import Cell, Chart, Heatmap
from wardstar.method import Estimate, Method
from wardstar.typing import Floats
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupedResults,
    build_methods_paragraph,
    build_series,
    to_cells,
)
from wardstar_methods.shared.intervals import clip_estimate
from wardstar_methods.shared.reporting import Z_95
from wardstar_methods.statistics.correlation import (
    DISCLOSURE_DESCRIPTION,
    STEPS,
    CorrelationMatrix,
    MatrixParams,
    PairEstimates,
    declare_columns,
    estimate_correlations,
)

_DRAW_COUNT = 400
_CONFIDENCE_LEVEL = 0.96
"""Slightly above 95%, to allow for the Monte Carlo error of _DRAW_COUNT draws."""


class Component(BaseModel):
    """One principal component, with its variance and its fraction of the total variance."""

    variance: Estimate
    explained: Estimate
    loadings: dict[str, Estimate]
    """A unit vector whose entry of largest magnitude is positive."""
    is_distinct: bool
    """False if the variance cannot be distinguished from an adjacent component's. The loadings are then undetermined.
    """


class Components(BaseModel):
    """One group's principal components, in order of decreasing variance."""

    components: list[Component]
    patients: int


def run_pca(federation: Federation, params: MatrixParams) -> Any:
    """Return each group's principal components, and show them."""
    results = [
        _estimate_components(params.columns, *group)
        if group and (group[0].has_variance.all() or not federation.exact)
        else None
        for group in estimate_correlations(federation, params)
    ]
    groups = GroupedResults.from_values(federation, params.by, results)
    _show_outputs(federation, params, groups)
    return groups.result


def _estimate_components(names: tuple[str, ...], correlations: CorrelationMatrix, pairs: PairEstimates) -> Components:
    column_count = len(names)
    values, vectors = _compute_eigenpairs(correlations.matrix)
    vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), range(column_count)])
    value_margins = np.full(column_count, float(column_count))
    vector_margins = np.full((column_count, column_count), 2.0)
    is_distinct = np.zeros(column_count, bool)
    if correlations.has_variance.all():
        errors = vectors.T @ _simulate_errors(correlations, pairs, values, vectors) @ vectors
        value_margins, vector_margins, is_distinct = _compute_margins(values, vectors, errors)

    def build_estimate(value: float, margin: float, low: float, high: float) -> Estimate:
        return clip_estimate(value, min(margin / Z_95, (high - low) / 2), (value - margin, value + margin), (low, high))

    # The variances are in decreasing order and sum to the number of columns, which bounds each of them.
    min_variances, max_variances = np.eye(column_count)[0], column_count / np.arange(1, column_count + 1)
    components = [
        Component(
            variance=build_estimate(values[k], value_margins[k], min_variances[k], max_variances[k]),
            explained=build_estimate(
                values[k] / column_count,
                value_margins[k] / column_count,
                min_variances[k] / column_count,
                max_variances[k] / column_count,
            ),
            loadings={name: build_estimate(vectors[j, k], vector_margins[j, k], -1, 1) for j, name in enumerate(names)},
            is_distinct=is_distinct[k],
        )
        for k in range(column_count)
    ]
    return Components(components=components, patients=max(round(correlations.covariances.patient_count), 0))


def _simulate_errors(correlations: CorrelationMatrix, pairs: PairEstimates, values: Floats, vectors: Floats) -> Floats:
    """Draw errors of the correlation matrix.

    They are scaled to each entry's interval, and have the correlations of the noise and the sampling error.
    """
    # The draws only estimate an error and protect no data, so a fixed seed is safe. It makes a replay deterministic.
    rng, column_count, noise_effects = np.random.default_rng(0), len(values), correlations.noise_effects
    root = vectors * np.sqrt(np.maximum(values, 0))
    normal = rng.standard_normal((_DRAW_COUNT, column_count, column_count))
    errors = root @ (normal + normal.mT) @ root.T / np.sqrt(2 * correlations.covariances.patient_count)
    errors += np.tensordot(rng.standard_normal((_DRAW_COUNT, len(noise_effects))), noise_effects, 1)
    diagonal = np.diagonal(errors, axis1=1, axis2=2)
    errors = errors - correlations.matrix * (diagonal[:, None] + diagonal[:, :, None]) / 2
    target_sds = np.zeros((column_count, column_count))
    for pair, estimate in pairs.items():
        assert estimate is not None
        target_sds[pair] = target_sds[pair[::-1]] = (
            max(abs(limit - estimate.estimate) for limit in estimate.interval) / Z_95
        )
    scaled: Floats = errors * target_sds / np.maximum(errors.std(axis=0), 1e-300)
    return scaled


def _compute_margins(values: Floats, vectors: Floats, errors: Floats) -> tuple[Floats, Floats, Any]:
    """Return the margins of error of the eigenvalues and eigenvectors, and which components are distinct.

    Errors separate equal eigenvalues, so those that could be equal are also simulated as tied.
    """
    diagonal, superdiagonal = (np.diagonal(errors, offset, 1, 2) for offset in (0, 1))
    random_gap = np.quantile(np.hypot(np.diff(diagonal), 2 * superdiagonal), _CONFIDENCE_LEVEL, axis=0)
    cluster = np.append(0, np.cumsum(-np.diff(values) > 1.5 * random_gap + 1e-12))
    tied = (np.bincount(cluster, values) / np.bincount(cluster))[cluster]
    is_distinct = np.bincount(cluster)[cluster] == 1

    simulated_values, rotations = _compute_eigenpairs(np.diag(values) + errors)
    value_errors = [simulated_values - values, np.linalg.eigvalsh(np.diag(tied) + errors)[:, ::-1] - tied]
    vector_errors = vectors @ (rotations * np.copysign(1, np.diagonal(rotations, 0, 1, 2))[:, None]) - vectors
    vector_margins = np.where(is_distinct, np.quantile(np.abs(vector_errors), _CONFIDENCE_LEVEL, axis=0), 2)
    # Any member of a cluster could be the largest or smallest of the true tie, so each gets the cluster's widest
    # margin.
    max_margins = np.quantile(np.abs(value_errors), _CONFIDENCE_LEVEL, axis=1).max(axis=0)
    return (max_margins * np.equal.outer(cluster, cluster)).max(axis=1), vector_margins, is_distinct


def _compute_eigenpairs(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of symmetric `matrices`, in order of decreasing eigenvalue."""
    values, vectors = np.linalg.eigh(matrices)
    return values[..., ::-1], vectors[..., ::-1]


def _show_outputs(federation: Federation, params: MatrixParams, groups: GroupedResults[Components]) -> None:
    labels = [f"PC{number}" for number in range(1, len(params.columns) + 1)]

    def build_variance_rows(result: Components) -> list[list[Cell]]:
        return [
            [label, result.patients, component.variance.estimate, *to_cells(component.explained)]
            for label, component in zip(labels, result.components, strict=True)
        ]

    def build_loading_rows(result: Components) -> list[list[Cell]]:
        return [
            [label, name, *to_cells(loading)]
            for label, component in zip(labels, result.components, strict=True)
            for name, loading in component.loadings.items()
        ]

    header = ["component", "patients", "variance", "explained", *INTERVAL_COLUMNS]
    scree = [
        build_series(labels, [component.explained for component in result.components], level)
        for level, result in groups.list_visible()
    ]
    federation.show(
        groups.build_table("components", "Principal components", header, build_variance_rows),
        groups.build_table(
            "loadings", "Loadings", ["component", "column", "loading", *INTERVAL_COLUMNS], build_loading_rows
        ),
        Chart(
            kind="bar", title=groups.format_title("Variance explained"), y_label="Share of the variance", series=scree
        ),
    )
    for level, result in groups.list_visible():
        values: Any = [
            [component.loadings[name].estimate for component in result.components] for name in params.columns
        ]
        title = groups.format_title("Loadings", level)
        federation.show(Heatmap(title=title, rows=list(params.columns), columns=labels, values=values, limits=(-1, 1)))
    federation.show(
        build_methods_paragraph(
            federation,
            "Principal components are those of the correlation matrix, over the patients with every value, clipped to "
            "the declared ranges. Intervals (95%) come from simulated errors of that matrix, and allow for ties.",
            "The errors assume normality.",
            "The errors include the noise.",
        )
    )


method = Method(
    summary="Principal components of several columns, each standardised.",
    leaves=DISCLOSURE_DESCRIPTION,
    params=MatrixParams,
    run=run_pca,
    steps=STEPS,
    max_rounds=2,
    columns=declare_columns,
)
