"""The `attrition` method: the number of patients who remain after each step of a cohort definition."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from pydantic import BaseModel
lazy import pyarrow as pa

from wardstar.data.cohorts.cohort import Cohort
from wardstar.document import Section
from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Chart, Paragraph, Series, Table
from wardstar.method import Declaration, Estimate, Method, Step
from wardstar.privacy.layouts import Cells
from wardstar.spec.analysis import Analysis
from wardstar.spec.cohorts.definitions import EXIT_STEP_COLUMN, MAX_STEPS
from wardstar.spec.cohorts.descriptions import StepDescription, build_step_descriptions, describe_steps
from wardstar_methods.shared.reporting import Z_95
lazy from wardstar.data.cohorts.builder import CohortRequest
lazy from wardstar.data.cohorts.encoding import EncodedCohort, encode_table, evaluate_condition
lazy from wardstar.data.readers.dates import DateOrder

_MAX_LABEL_LENGTH = 40
_NOISE_NOTE = (
    " Each count of losses has noise of its own, which the intervals include."
    " Where noise made the number remaining rise, the earlier number was raised to the later."
)


class AttritionParams(Section):
    """`attrition` has no parameters."""


class Stage(BaseModel):
    """One step of the cohort definition, with the patients who remain after it and those whom it excludes."""

    step: str
    remaining: Estimate
    lost: Estimate | None


class Attrition(BaseModel):
    """The result of `attrition`. The first stage is the entire dataset."""

    steps: list[Stage]


def encode_exit_steps(
    table: pa.Table, patient_column: str | None, request: CohortRequest, date_order: DateOrder | None
) -> EncodedCohort:
    """Build a cohort of all patients with only their exit step. Each condition of `where` counts as one more step."""
    analysis = request.analysis
    exit_steps = (
        table[EXIT_STEP_COLUMN].to_numpy().copy() if analysis.has_definitions else np.zeros(table.num_rows, np.int16)
    )
    for step, (name, condition) in enumerate(analysis.where.items(), len(describe_steps(analysis))):
        meets, _ = evaluate_condition(table[name], condition, analysis.variables.get(name), date_order)
        exit_steps += (exit_steps == step) & meets
    step_count = len(describe_steps(analysis, analysis.where))
    unfiltered = analysis.model_copy(update={"where": {}, "rows_per_patient": 1 << 62})
    encoded = encode_table(table, patient_column, unfiltered, [])
    row_exit_steps = exit_steps[encoded.table_rows].astype(np.intp)
    cohort = replace(encoded.cohort, columns={EXIT_STEP_COLUMN: row_exit_steps})
    return replace(encoded, cohort=cohort, stages=[row_exit_steps >= step for step in range(1, step_count + 1)])


def assign_exclusion_steps(cohort: Cohort, cell_count: int) -> list[Any]:
    """Return, for each patient, the index of the latest step that any of their rows reaches."""
    last_steps = np.zeros(cohort.size, np.intp)
    np.maximum.at(last_steps, cohort.patient, cohort.columns[EXIT_STEP_COLUMN])
    return [last_steps]


count_step = Step(
    assign_exclusion_steps,
    lambda variables, cell_count: Cells((cell_count,)),
    name="furthest_step",
    argument_type=Annotated[int, Meta(ge=1, le=MAX_STEPS + 1)],
)


def run_attrition(federation: Federation, params: AttritionParams) -> Attrition:
    """Return the numbers of patients remaining and excluded at each step, and show them."""
    descriptions = build_step_descriptions(federation.analysis, federation.analysis.where)
    release = federation.sum(count_step, len(descriptions) + 1, share=1.0)
    *losses, retained_count = map(float, release.values)
    if federation.exact:
        descriptions, losses = _merge_small_losses(federation, descriptions, losses, retained_count)
    remaining = _estimate_remaining([*losses, retained_count], release.variance)
    std_error = math.sqrt(release.variance)
    loss_estimates = [
        _build_count_estimate(
            before.estimate - after.estimate, std_error, loss - Z_95 * std_error, loss + Z_95 * std_error
        )
        for (before, after), loss in zip(pairwise(remaining), losses, strict=True)
    ]
    descriptions = [StepDescription("in the dataset"), *descriptions]
    stages = [
        Stage(step=description.text, remaining=count, lost=loss)
        for description, count, loss in zip(descriptions, remaining, [None, *loss_estimates], strict=True)
    ]
    _show_outputs(federation, stages, [_truncate_label(description.summary) for description in descriptions])
    return Attrition(steps=stages)


def _estimate_remaining(cell_counts: list[float], variance: float) -> list[Estimate]:
    """Estimate the patients remaining before each step and after the last, as a non-increasing sequence.

    Noise can make a count increase from one step to the next, so each is raised to the maximum of the later ones. The
    intervals are centred on the unbiased sums and only ever widened, so their coverage is at least 95%.
    """
    sums = np.cumsum(cell_counts[::-1])[::-1]
    std_errors = np.sqrt(np.arange(len(cell_counts), 0, -1) * variance)
    counts, highs = (np.maximum.accumulate(values[::-1])[::-1] for values in (sums, sums + Z_95 * std_errors))
    lows = np.minimum.accumulate(sums - Z_95 * std_errors)
    return [_build_count_estimate(*arguments) for arguments in zip(counts, std_errors, lows, highs, strict=True)]


def _build_count_estimate(count: float, std_error: float, low: float, high: float) -> Estimate:
    count = max(count, 0)
    return Estimate(estimate=count, std_error=std_error, interval=(max(min(low, count), 0), max(high, count)))


def _merge_small_losses(
    federation: Federation, descriptions: list[StepDescription], losses: list[float], retained_count: float
) -> tuple[list[StepDescription], list[float]]:
    """Merge each step that excludes some but fewer than `min_cohort` patients with adjacent steps."""
    if retained_count:
        federation.require_cohort(retained_count)
    min_cohort_size = federation.min_cohort
    merged_steps: list[tuple[StepDescription, float]] = []
    for step in zip(descriptions, losses, strict=True):
        if merged_steps and 0 < merged_steps[-1][1] < min_cohort_size:
            merged_steps[-1] = _merge_steps(merged_steps[-1], step)
        else:
            merged_steps.append(step)
    while len(merged_steps) > 1 and 0 < merged_steps[-1][1] < min_cohort_size:
        merged_steps[-2:] = [_merge_steps(*merged_steps[-2:])]
    if merged_steps[0][1]:
        federation.require_cohort(merged_steps[0][1])
    if len(merged_steps) < len(descriptions):
        federation.warn(
            f"Steps that lose fewer than {min_cohort_size} patients are shown together with their neighbours."
        )
    return [description for description, _ in merged_steps], [loss for _, loss in merged_steps]


def _merge_steps(
    earlier: tuple[StepDescription, float], later: tuple[StepDescription, float]
) -> tuple[StepDescription, float]:
    """Join two steps' descriptions and add their losses. The summary ends where the first details begin."""
    (first, first_loss), (second, second_loss) = earlier, later
    if first.details:
        description = StepDescription(first.summary, f"{first.details}; {second.text}")
    else:
        description = StepDescription(f"{first.summary}; {second.summary}", second.details)
    return description, first_loss + second_loss


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def _show_outputs(federation: Federation, stages: list[Stage], labels: list[str]) -> None:
    remaining = [stage.remaining for stage in stages]
    rows = [
        [
            stage.step,
            round(stage.remaining.estimate),
            *map(round, stage.remaining.interval),
            stage.lost and round(stage.lost.estimate),
        ]
        for stage in stages
    ]
    bars = Series(
        x=[f"{number}. {label}" for number, label in enumerate(labels)],
        y=[estimate.estimate for estimate in remaining],
        low=[estimate.interval[0] for estimate in remaining],
        high=[estimate.interval[1] for estimate in remaining],
    )
    noise_note = "" if federation.exact else _NOISE_NOTE
    federation.show(
        Table(name="attrition", title="Attrition", columns=["step", "remaining", "low", "high", "lost"], rows=rows),
        Chart(kind="bar", title="Patients remaining", y_label="patients", series=[bars]),
        Paragraph(
            text="Each site counted its patients by the first of these steps that they did not meet: "
            f"{'; '.join(stage.step for stage in stages[1:])}. The counts were added up securely.{noise_note}"
        ),
    )


def _validate_step_count(params: AttritionParams, analysis: Analysis) -> dict[str, Declaration]:
    if not 0 < len(describe_steps(analysis, analysis.where)) <= MAX_STEPS:
        raise InvalidInputError.for_field(
            "cohort", f"attrition needs 1 to {MAX_STEPS} steps; define them here or under `where`"
        )
    return {}


method = Method(
    summary="How many patients remain after each step of `cohort` and `where`.",
    leaves="a masked share of the number of patients lost at each step of the cohort's definition, and of those kept",
    params=AttritionParams,
    run=run_attrition,
    steps=(count_step,),
    columns=_validate_step_count,
    encode_cohort=encode_exit_steps,
    max_rounds=1,
    has_predictable_precision=False,
)
