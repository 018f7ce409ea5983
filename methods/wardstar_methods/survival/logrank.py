"""The `logrank` method: a test of whether groups have the same survival."""

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, Field
lazy from scipy.special import chdtrc

from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Paragraph, Table
from wardstar.method import Declaration, Method
from wardstar.spec.analysis import Analysis, Column
from wardstar.typing import Floats
from wardstar_methods.survival.histogram import (
    SurvivalHistogram,
    describe_grid,
    query_exact_histogram,
    query_private_histogram,
    select_reportable_groups,
)
from wardstar_methods.survival.params import SurvivalParams, declare_columns
from wardstar_methods.survival.steps import CENSORED, DISCLOSURE_DESCRIPTION, EVENT, STEPS


class LogRankParams(SurvivalParams):
    """Params of `logrank`."""

    by: Column = Field(description="Name a column with `levels`, one for each group.")


class GroupEvents(BaseModel):
    """One group's size, and its observed and expected events. The events are None if they are suppressed."""

    patients: float
    observed: float | None
    expected: float | None


class LogRank(BaseModel):
    """The result of `logrank`."""

    statistic: float
    df: int
    p_value: float
    groups: dict[str, GroupEvents]


def run_logrank(federation: Federation, params: LogRankParams) -> LogRank:
    """Return the log-rank test across the levels of `params.by`, and show it."""
    histogram, names, is_suppressed = _query_groups(federation, params)
    observed, expected, covariance = _compute_score(histogram, is_weighted=bool(params.weights))
    statistic, df = _compute_chi_square(observed - expected, covariance)
    if not df:
        federation.warn("There are too few patients or events to compare the groups.")
    counts = np.maximum([histogram.at_risk[:, 0], observed, expected], 0)
    groups = {
        name: GroupEvents(
            patients=size,
            observed=None if is_suppressed else observed_count,
            expected=None if is_suppressed else expected_count,
        )
        for name, (size, observed_count, expected_count) in zip(
            names, (counts if federation.exact else counts.round()).T, strict=True
        )
    }
    result = LogRank(statistic=statistic, df=df, p_value=chdtrc(df, statistic) if df else 1, groups=groups)
    _show_outputs(federation, params, histogram.grid, result)
    return result


def _query_groups(federation: Federation, params: LogRankParams) -> tuple[SurvivalHistogram, list[str], bool]:
    """Return the histogram and names of the groups to compare, and whether to suppress their event counts.

    One small count suppresses them all, because observed and expected events have the same total.
    """
    if not federation.exact:
        return query_private_histogram(federation, params), list(params.get_group_names(federation.variables)), False
    # Use the finest grid: no times are published, and the ties of a coarse grid would change the statistic.
    histogram, patient_counts = query_exact_histogram(
        federation, params, params.get_max_subdivisions(federation.variables)
    )
    group_indices = select_reportable_groups(federation, params, histogram)
    totals = patient_counts[list(group_indices.values())].sum(-1)
    return (
        histogram[list(group_indices.values())],
        list(group_indices),
        bool(((totals > 0) & (totals < federation.min_cohort)).any()),
    )


def _compute_score(histogram: SurvivalHistogram, is_weighted: bool) -> tuple[Floats, Floats, Floats]:
    """Return each group's observed and expected events, and the covariance of their differences."""
    pooled = histogram.pool_groups()
    step_count = pooled.reliable_step_count
    at_risk, events = pooled.at_risk[:step_count], pooled.events[:step_count]
    risk_fractions = histogram.at_risk[:, :step_count] / at_risk
    if is_weighted:
        covariance = _compute_sandwich_covariance(
            risk_fractions, events / at_risk, histogram.squared_weights + histogram.noise_variances
        )
    else:
        covariance = _compute_hypergeometric_covariance(risk_fractions, events, at_risk) + _compute_sandwich_covariance(
            risk_fractions, events / at_risk, histogram.noise_variances
        )
    return histogram.events[:, :step_count].sum(1), risk_fractions @ events, covariance


def _compute_hypergeometric_covariance(risk_fractions: Floats, events: Floats, at_risk: Floats) -> Floats:
    clipped_fractions = np.maximum(risk_fractions, 0)
    clipped_fractions /= clipped_fractions.sum(0)
    variances = np.maximum(events * (at_risk - events), 0) / np.maximum(at_risk - 1, 1)
    covariance: Floats = np.diag(clipped_fractions @ variances) - (clipped_fractions * variances) @ clipped_fractions.T
    return covariance


def _compute_sandwich_covariance(risk_fractions: Floats, hazard: Floats, variances: Floats) -> Floats:
    """Return the delta-method covariance of observed minus expected events, given each cell's variance."""
    group_count, step_count = risk_fractions.shape
    covariance = np.zeros((group_count, group_count))
    for group, cell_variances in enumerate(variances if step_count else ()):
        event_slopes = np.eye(group_count)[:, [group]] - risk_fractions
        censoring_slopes = -np.cumsum(event_slopes * hazard, 1)
        slopes = np.hstack([censoring_slopes, censoring_slopes + event_slopes, censoring_slopes[:, -1:]])
        flat_variances = np.hstack(
            [
                cell_variances[CENSORED, :step_count],
                cell_variances[EVENT, :step_count],
                cell_variances[:, step_count:].sum(),
            ]
        )
        covariance += (slopes * flat_variances) @ slopes.T
    return covariance


def _compute_chi_square(differences: Floats, covariance: Floats) -> tuple[float, int]:
    """Return the statistic and its degrees of freedom.

    The first group is dropped because the differences sum to 0. So are directions with no variance, which arise from a
    group that is never at risk at an event time.
    """
    variances, eigenvectors = np.linalg.eigh(covariance[1:, 1:])
    informative = variances > 1e-10 * variances.max(initial=0)
    return float(((differences[1:] @ eigenvectors)[informative] ** 2 / variances[informative]).sum()), int(
        informative.sum()
    )


def _show_outputs(federation: Federation, params: LogRankParams, grid: Floats, result: LogRank) -> None:
    variance = "a robust (sandwich) variance" if params.weights else "the hypergeometric variance"
    notes = {
        "Counts are sums of weights.": params.weights,
        "Counts include noise, and leave out times when the number at risk is lost in it.": not federation.exact,
        "Events are withheld, as a count is small.": any(group.observed is None for group in result.groups.values()),
    }
    federation.show(
        Table(
            name="logrank",
            title=f"Log-rank test of survival by {params.by}",
            columns=["chi_square", "df", "p_value"],
            rows=[[result.statistic, result.df, result.p_value]],
        ),
        Table(
            name="logrank_groups",
            title="Events observed, and expected if survival were the same",
            columns=["group", "patients", "observed", "expected"],
            rows=[[name, group.patients, group.observed, group.expected] for name, group in result.groups.items()],
            note=" ".join(note for note, applies in notes.items() if applies),
        ),
        Paragraph(
            text=f"Survival until `{params.event}` was compared between levels of `{params.by}` by the log-rank test, "
            f"with {variance}{'' if federation.exact else ' plus that of the privacy noise'}. "
            f"{describe_grid(params, grid)}"
        ),
    )


def _declare_logrank_columns(params: LogRankParams, analysis: Analysis) -> Mapping[str, Declaration]:
    if (by := analysis.variables.get(params.by)) and by.levels and len(by.levels) < 2:
        raise InvalidInputError.for_field(
            f"variables.{params.by}.levels", "has only one level; declare two or more to compare"
        )
    return declare_columns(params, analysis)


method = Method(
    summary="The log-rank test of whether groups have the same survival.",
    leaves=DISCLOSURE_DESCRIPTION,
    params=LogRankParams,
    run=run_logrank,
    steps=STEPS,
    columns=_declare_logrank_columns,
    max_rounds=2,
)
