"""Site-side steps that sum the feature statistics of the training rows."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, TypedDict

import numpy as np
from msgspec import Meta

from wardstar.data.cohorts.cohort import Cohort
from wardstar.method import Step, Variables
from wardstar.privacy.layouts import Rows
from wardstar.typing import Floats
from wardstar_methods.learning.argument_validation import validate_vectors
from wardstar_methods.learning.data.examples import Examples, Indices, InputEncoder, find_usable_rows
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.shared.multiword_sum import build_fraction_layout, encode_fractions
from wardstar_methods.shared.reporting import UNDECIDED_WARNING

FINDING_MESSAGES = (
    "have a value that was clipped or is no known level, or rows beyond `rows_per_patient`",
    "have no complete row and are left out; check how the columns are coded, or declare a `fill`",
    UNDECIDED_WARNING,
)
HEADER_WIDTH = 2 + len(FINDING_MESSAGES)
"""The number of entries before the column sums: the patient count, the row count and one count per finding."""
COUNT_WEIGHT = 1.5


class StatisticsArgument(TypedDict):
    """The columns of the private statistics, and the public bounds by which their inputs are scaled."""

    columns: list[str]
    centre: Floats
    radius: Floats
    rows_per_patient: Annotated[int, Meta(ge=1, le=2**31)]


def get_max_magnitude(variables: Variables, name: str) -> Fraction:
    """Return the largest absolute value in the declared range of column `name`, by which its exact sums are scaled."""
    return Fraction(max(map(abs, variables[name].range or ())))


def _read_training_rows(cohort: Cohort, columns: list[str]) -> tuple[InputEncoder, Examples, Floats]:
    """Return the encoder for `columns`, the training examples, and a patient-by-finding indicator matrix."""
    rows, splits = find_usable_rows(cohort)
    has_complete_row = np.bincount(cohort.patient[rows], minlength=cohort.size) > 0
    is_out_of_domain = np.zeros(len(cohort.patient), bool)
    for name, values in cohort.columns.items():
        is_out_of_domain |= values == len(levels) if (levels := cohort.variables[name].levels) else cohort.clipped[name]
    is_altered = has_complete_row & (cohort.capped | (cohort.per_patient(is_out_of_domain) > 0))
    findings = np.column_stack([is_altered, ~has_complete_row & ~cohort.undecided, cohort.undecided]).astype(float)
    rows, inputs = rows[splits == DataSplit.TRAIN], InputEncoder(columns, cohort.variables)
    unused = np.zeros(len(rows), np.int8)
    return inputs, Examples(cohort.patient[rows], *inputs.read_features(cohort, rows), unused, unused), findings


def sum_exact_statistics(cohort: Cohort, columns: list[str]) -> Floats:
    """Return the site's exact totals, in multi-word encoding.

    They are the header, each numeric column's sum and sum of squares, and each level's row count and patient count.
    """
    inputs, examples, findings = _read_training_rows(cohort, columns)
    totals: list[Fraction | int] = [len(examples.patient_starts), len(examples), *map(int, findings.sum(axis=0))]
    for name, values in zip(inputs.numeric_columns, examples.numeric_values.T, strict=True):
        # Use fractions, because the pooled variance is a small difference between two large sums.
        mean, magnitude = float(values.mean()) if len(values) else 0.0, get_max_magnitude(cohort.variables, name)
        squares = len(values) * Fraction(mean) ** 2 + Fraction(float(((values - mean) ** 2).sum()))
        totals += [len(values) * Fraction(mean) / magnitude, squares / magnitude**2]
    patient_indicators: Indices = (
        np.unique(examples.patient[:, None] * inputs.width + examples.indicators) % inputs.width
    )
    for indicators in (examples.indicators.ravel(), patient_indicators):
        totals += np.bincount(indicators, minlength=inputs.width)[len(inputs.numeric_columns) :].tolist()
    return encode_fractions(totals)


def compute_bounded_statistics(cohort: Cohort, argument: StatisticsArgument) -> Iterator[Floats]:
    """Yield one row per patient: the header, the mean of each input, and the mean square of each numeric input.

    Inputs are mapped into [-1, 1] by the `centre` and `radius` of `argument`.
    """
    input_count = InputEncoder(argument["columns"], cohort.variables).width
    validate_vectors("feature scaling", input_count, argument["centre"], argument["radius"])
    inputs, examples, findings = _read_training_rows(cohort, argument["columns"])
    numeric_count, width = len(inputs.numeric_columns), _build_private_layout(cohort.variables, argument).width
    for block in examples.iter_blocks(width):
        starts = block.patient_starts
        row_counts = np.diff(starts, append=len(block))
        with np.errstate(all="ignore"):
            values = np.clip(
                inputs.build_design_matrix(
                    block.numeric_values, block.indicators, argument["centre"], 1 / argument["radius"]
                ),
                -1,
                1,
            )
            values = np.hstack([values[:, :-1], 2 * values[:, :numeric_count] ** 2 - 1])
        log_row_count = np.fmin(np.log(row_counts) / math.log(argument["rows_per_patient"] + 1), 1)
        header = np.column_stack([np.full(len(starts), COUNT_WEIGHT), log_row_count, findings[block.patient[starts]]])
        yield np.hstack([header, np.add.reduceat(values, starts) / row_counts[:, None]])
    non_training_findings = np.delete(findings, examples.patient[examples.patient_starts], axis=0)
    for start in range(0, len(non_training_findings), 1024):
        yield np.pad(non_training_findings[start : start + 1024], ((0, 0), (2, width - HEADER_WIDTH)))


def _build_private_layout(variables: Variables, argument: StatisticsArgument) -> Rows:
    inputs = InputEncoder(argument["columns"], variables)
    # z² + (2z² − 1)² is at most 2, and 1 at the centre. The rare patient who exceeds 1.2 per column is clipped.
    squared_norm = COUNT_WEIGHT**2 + 1 + 1.2 * len(inputs.numeric_columns) + len(inputs.levels)
    return Rows(HEADER_WIDTH + inputs.width + len(inputs.numeric_columns), math.sqrt(squared_norm))


exact_step = Step(
    sum_exact_statistics,
    lambda variables, columns: build_fraction_layout(HEADER_WIDTH + 2 * InputEncoder(columns, variables).width),
    name="exact_census",
    argument_type=list[str],
)
private_step = Step(
    compute_bounded_statistics, _build_private_layout, name="bounded_census", argument_type=StatisticsArgument
)
