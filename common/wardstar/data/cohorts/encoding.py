"""Filtering and encoding of a site's raw table into a cohort. No patient's value can cause an error here."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import MISSING_CODE, Cohort, Mask
from wardstar.data.cohorts.patient_keys import PATIENT_KEY_COLUMN
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.opt_outs import get_patient_ids
from wardstar.data.readers.dates import DateOrder, count_ambiguous_dates, parse_days
from wardstar.data.readers.values import MISSING_TOKENS as BLANK_IDS
from wardstar.data.readers.values import map_distinct_values, parse_labels, parse_numbers
from wardstar.data.snapshot import require_columns
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.privacy.layouts import MAX_PATIENTS
from wardstar.spec.analysis import Analysis, Condition, Variable
from wardstar.spec.variables import to_number

_COMPARISONS = {"at_least": operator.ge, "at_most": operator.le, "above": operator.gt, "below": operator.lt}


@dataclass(frozen=True)
class EncodedCohort:
    """A cohort, with its mapping to the source table and its data-quality findings."""

    cohort: Cohort
    table_rows: NDArray[np.intp]
    """For each cohort row, its row index in the source table."""
    table_patients: NDArray[np.intp]
    """For each source row, its patient's index in the cohort, or -1."""
    findings: list[Finding]
    filled: dict[str, Mask]
    """Per row, for each variable with a `fill`: whether the value was filled."""
    stages: Sequence[Mask] = ()
    """Per-row masks of additional groups whose sizes the result reveals."""


def encode_table(
    table: pa.Table,
    patient_column: str | None,
    analysis: Analysis,
    used_columns: Collection[str],
    date_order: DateOrder | None = None,
    members: Mask | None = None,
    keyed: bool = False,
) -> EncodedCohort:
    """Apply the filter and row cap of `analysis` to `table`, and encode `used_columns`.

    Only rows in the mask `members` are eligible. With `keyed`, the cohort's keys come from the column
    PATIENT_KEY_COLUMN.
    """
    table = require_columns(table, [*used_columns, *analysis.where, *filter(None, [patient_column])])
    patient_index, patient_count = _index_patients(table, patient_column)
    if patient_count > MAX_PATIENTS:
        raise SiteRefusedError(RefusalCode.UNSUPPORTED, f"a dataset holds at most {MAX_PATIENTS:,} patients")

    passes, is_undecidable = _evaluate_filter(table, analysis, date_order)
    if members is not None:
        passes, is_undecidable = passes & members, is_undecidable & members
    rows = np.flatnonzero(passes & (patient_index >= 0))
    row_counts = np.bincount(patient_index[rows], minlength=patient_count)
    capped = row_counts > analysis.rows_per_patient
    if capped.any():
        rows = rows[rank_within_groups(patient_index[rows]) < analysis.rows_per_patient]
    undecidable_counts = np.bincount(patient_index[is_undecidable & (patient_index >= 0)], minlength=patient_count)
    undecided = (undecidable_counts > 0) & (row_counts == 0)
    is_present = undecided | (row_counts > 0)

    findings = [
        Finding(FindingCode.DATASET_PATIENTS, patient_count),
        Finding(FindingCode.COHORT_PATIENTS, int((row_counts > 0).sum())),
        Finding(FindingCode.UNDECIDED_PATIENTS, int(undecided.sum())),
        Finding(FindingCode.CAPPED_PATIENTS, int(capped.sum()), cause=str(analysis.rows_per_patient)),
        Finding(FindingCode.BLANK_ID, int((patient_index < 0).sum())),
    ]
    columns: dict[str, NDArray[Any]] = {}
    clipped: dict[str, Mask] = {}
    filled: dict[str, Mask] = {}
    row_selection = rows if len(rows) < table.num_rows else slice(None)
    for name in used_columns:
        variable = analysis.variables[name]
        if variable.range:
            values = parse_variable_values(table[name], variable, date_order)[row_selection]
            columns[name], clipped[name] = np.clip(values, *variable.range), _is_out_of_range(values, variable.range)
            masks = {FindingCode.MISSING: np.isnan(values), FindingCode.CLIPPED: clipped[name]}
        else:
            columns[name] = codes = encode_levels(table[name], variable.levels or (), variable.missing)[row_selection]
            is_unknown = codes == len(variable.levels or ())
            masks = {FindingCode.MISSING: codes == MISSING_CODE, FindingCode.UNKNOWN_LEVEL: is_unknown}
        findings += (Finding(code, int(np.count_nonzero(mask)), name) for code, mask in masks.items())
        if variable.fill is not None:
            filled[name] = masks[FindingCode.MISSING]
            columns[name][filled[name]] = variable.fill if variable.range else variable.fill_code
    for name in dict.fromkeys([*used_columns, *analysis.where]):
        is_dated = any(
            declaration and declaration.dated
            for declaration in (analysis.variables.get(name), analysis.where.get(name))
        )
        if is_dated and (ambiguous_count := count_ambiguous_dates(table[name], date_order)):
            findings.append(Finding(FindingCode.AMBIGUOUS_DATE, ambiguous_count, name))

    # The appended -1 is what rows with no patient (index -1) select.
    cohort_index = np.append(np.where(is_present, np.cumsum(is_present) - 1, -1), -1)[patient_index]
    cohort = Cohort(analysis.variables, columns, clipped, cohort_index[rows], undecided[is_present], capped[is_present])
    if keyed:
        keys = np.zeros(cohort.size + 1, np.uint64)
        keys[cohort_index] = table[PATIENT_KEY_COLUMN].to_numpy()
        cohort = replace(cohort, keys=keys[:-1])
    return EncodedCohort(cohort, rows, cohort_index, findings, filled)


def _index_patients(table: pa.Table, column: str | None) -> tuple[NDArray[np.intp], int]:
    """Return each row's patient index (-1 for a blank id) and the number of patients."""
    if column is None:
        return np.arange(table.num_rows), table.num_rows
    ids = get_patient_ids(table, column)
    encoded = pc.if_else(is_blank_id(ids), None, ids).combine_chunks().dictionary_encode()
    return encoded.indices.fill_null(-1).to_numpy().astype(np.intp), len(encoded.dictionary)


def is_blank_id(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a mask of the `ids` that are empty or a missing-value token such as `NA`."""
    return pc.is_in(pc.ascii_lower(ids), pa.array(BLANK_IDS))


def rank_within_groups(groups: NDArray[Any]) -> NDArray[np.intp]:
    """Return, for each entry of `groups`, the number of earlier entries with the same value."""
    order = np.argsort(groups, kind="stable")
    sorted_groups = groups[order]
    rank = np.empty(len(groups), np.intp)
    rank[order] = np.arange(len(groups)) - np.searchsorted(sorted_groups, sorted_groups)
    return rank


def _evaluate_filter(table: pa.Table, analysis: Analysis, date_order: DateOrder | None) -> tuple[Mask, Mask]:
    """Return masks of the rows that pass `analysis.where`, and of those that fail only for lack of a usable value."""
    passes, might_pass = np.ones(table.num_rows, bool), np.ones(table.num_rows, bool)
    for name, condition in analysis.where.items():
        meets, unusable = evaluate_condition(table[name], condition, analysis.variables.get(name), date_order)
        passes &= meets
        might_pass &= meets | unusable
    return passes, might_pass & ~passes


def evaluate_condition(
    column: pa.ChunkedArray, condition: Condition, variable: Variable | None, date_order: DateOrder | None
) -> tuple[Mask, Mask]:
    """Return masks of the cells that satisfy `condition`, and of the cells with no usable value."""
    meets, unusable = np.ones(len(column), bool), np.zeros(len(column), bool)
    missing = variable.missing if variable else ()
    for operator_name, operand in condition.get_operands().items():
        if operator_name in _COMPARISONS:
            values = parse_variable_values(column, variable, date_order, condition.dated)
            meets &= _COMPARISONS[operator_name](values, to_number(operand))
            unusable |= np.isnan(values)
            continue
        levels = (operand,) if operator_name == "equals" else operand
        if variable and variable.dated:
            days = parse_variable_values(column, variable, date_order)
            meets &= np.isin(days, parse_days(_to_string_column(levels))) != (operator_name == "none_of")
        else:
            codes = encode_levels(column, levels, missing)
            meets &= ((codes == len(levels)) == (operator_name == "none_of")) & (codes != MISSING_CODE)
            unusable |= codes == MISSING_CODE
    if variable and variable.range:
        unusable |= np.isnan(parse_variable_values(column, variable, date_order))
        meets &= ~unusable
    if variable and variable.levels:
        unusable |= encode_levels(column, variable.levels, missing) == len(variable.levels)
    return meets, unusable


def parse_variable_values(
    column: pa.ChunkedArray, variable: Variable | None, date_order: DateOrder | None, dated: bool = False
) -> NDArray[np.float64]:
    """Parse `column` as numbers, or as days since 1970-01-01 if `dated` is set or `variable` is a date.

    The variable's `missing` codes become NaN, as do out-of-range values if it declares `outside: missing`.
    """
    parse: Callable[[pa.ChunkedArray], NDArray[np.float64]] = parse_numbers
    if dated or (variable and variable.dated):
        parse = partial(parse_days, order=date_order)
    values = parse(column)
    if variable is None:
        return values
    if variable.missing:
        values = np.where(np.isin(values, parse(_to_string_column(variable.missing))), np.nan, values)
    if variable.range and variable.outside == "missing":
        values = np.where(_is_out_of_range(values, variable.range), np.nan, values)
    return values


def _is_out_of_range(values: NDArray[np.float64], bounds: tuple[float, float]) -> Mask:
    return (values < bounds[0]) | (values > bounds[1])


def encode_levels(column: pa.ChunkedArray, levels: Sequence[str], missing: Sequence[str]) -> NDArray[np.intp]:
    """Return each cell's index in `levels`, `len(levels)` if unknown, or MISSING_CODE if blank or in `missing`."""
    return map_distinct_values(column, partial(_compute_level_codes, levels=levels, missing=missing))


def _compute_level_codes(column: pa.ChunkedArray, levels: Sequence[str], missing: Sequence[str]) -> NDArray[np.intp]:
    cell_labels = parse_labels(column)

    def find_indices(candidates: Sequence[str]) -> NDArray[np.intp]:
        candidate_labels = parse_labels(_to_string_column(candidates)).combine_chunks().cast(cell_labels.type)
        indices = pc.index_in(cell_labels, value_set=candidate_labels, skip_nulls=True)
        return np.asarray(indices.fill_null(len(candidates)).to_numpy(), np.intp)

    is_missing = pc.is_null(cell_labels).to_numpy() | (find_indices(missing) < len(missing))
    return np.where(is_missing, MISSING_CODE, find_indices(levels))


def _to_string_column(values: Sequence[str]) -> pa.ChunkedArray:
    return pa.chunked_array([list(values)], pa.string())
