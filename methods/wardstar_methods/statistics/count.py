"""The `count` method: the number of patients in the cohort, or in each of its groups."""

from typing import Any

from wardstar.engine.federation import Federation
from wardstar.exhibits import Chart, Paragraph
from wardstar.method import Method
from wardstar_methods.shared.counts import MISSING_LABEL, LevelCounts, warn_if_missing
from wardstar_methods.shared.grouped_query import GroupedQuery, QueryPlan
from wardstar_methods.shared.groups import (
    INTERVAL_COLUMNS,
    GroupByParams,
    GroupedResults,
    build_series,
    get_levels,
    to_cells,
)
from wardstar_methods.shared.intervals import estimate_count
from wardstar_methods.shared.suppression import suppress_small_cells


class CountParams(GroupByParams):
    """Params of `count`."""


query = GroupedQuery(
    CountParams,
    lambda variables, params: QueryPlan([LevelCounts(params.by, len(get_levels(variables, params.by)))], ()),
)


def run_count(federation: Federation, params: CountParams) -> Any:
    """Return the patient count. With `by`, return one count per level and one for patients with no level."""
    query_result = query.run(federation, params)
    (measure,) = query_result.plan.measures
    counts, noise_variance = query_result.sums[measure], query_result.noise_variances[measure][0]
    if counts.any():
        federation.require_cohort(counts.sum())
    query_result.warn_about_data_quality(counts.sum())
    suppressed = suppress_small_cells(federation, counts)
    estimates = [
        None if is_suppressed else estimate_count(count, noise_variance)
        for count, is_suppressed in zip(counts, suppressed, strict=True)
    ]

    labels = [*get_levels(federation.variables, params.by), MISSING_LABEL if params.by else ""]
    groups = GroupedResults(params.by, dict(zip(labels, estimates, strict=True)))
    federation.show(
        groups.build_table("count", "Patients", ["patients", *INTERVAL_COLUMNS], lambda estimate: [to_cells(estimate)])
    )
    if params.by:
        federation.show(
            Chart(kind="bar", title=groups.format_title("Patients"), series=[build_series(labels, estimates)])
        )
    noise_note = (
        "" if federation.exact else " Intervals (95%) are for the number in this cohort, and allow for the noise."
    )
    federation.show(Paragraph(text=f"Patients were counted once each, however many rows they had.{noise_note}"))
    if not params.by:
        return groups.result
    warn_if_missing(federation, params.by, counts, noise_variance)
    return GroupedResults.from_values(federation, params.by, estimates[:-1]).result | {"missing": estimates[-1]}


method = Method(
    summary="The number of patients in the cohort.",
    leaves="a masked share of counts: the patients in each group, and those the filter could not place",
    params=CountParams,
    run=run_count,
    steps=query.steps,
    max_rounds=1,
    columns=lambda params, analysis: params.declare_columns(analysis),
)
