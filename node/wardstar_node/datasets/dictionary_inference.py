"""Inference of a draft data dictionary. The draft is derived from patient data, so a steward must review it.

It is conservative: it omits extreme values, rare levels and columns that look like free text.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from wardstar.data.opt_outs import get_patient_ids
from wardstar.data.readers.values import parse_labels, parse_numbers

MAX_LEVELS = 30
MIN_PATIENT_COUNT = 10
"""The minimum number of patients with a listed level, and of those trimmed from each end before a range is rounded."""

_MAX_NUMERIC_LEVELS = 10

_FILE_HEADER = """\
# A draft, read off this site's data. Nothing here is published until you set `reviewed: true`.
# Then every researcher on the hub sees it, outside the privacy budget, except for these comments.
# Replace what the data suggested with what is publicly known, and delete what should stay private.
# Add `unit`, `meaning` and `missing: [codes]` where they help.
reviewed: false

variables:
"""


def infer_dictionary(table: pa.Table, patient_column: str | None, min_cohort: int) -> str:
    """Return the YAML of a draft dictionary with the levels or range of each column of `table`."""
    min_patient_count = max(min_cohort, MIN_PATIENT_COUNT)
    patients = (
        get_patient_ids(table, patient_column)
        if patient_column and table.num_rows
        else pa.array(np.arange(table.num_rows))
    )
    names = (name for name in table.column_names if name != patient_column and not name.startswith("_"))
    return _FILE_HEADER + "".join(
        f"  {_format_variable_entry(name, table[name], patients, min_patient_count)}\n" for name in names
    )


def format_event_tables(tables: Mapping[str, Sequence[str]]) -> str:
    """Return the YAML `tables` section with only table and column names, or an empty string if there is no table."""
    lines = (f"  {_quote_yaml(name)}: [{', '.join(map(_quote_yaml, columns))}]\n" for name, columns in tables.items())
    return (
        "\n# Event tables, with their columns. Delete those that hold nothing here.\ntables:\n" + "".join(lines)
        if tables
        else ""
    )


def _format_variable_entry(name: str, column: pa.ChunkedArray, patients: pa.Array, min_patient_count: int) -> str:
    cells, values, key = parse_labels(column), parse_numbers(column), _quote_yaml(name)
    non_null_count, numeric_count = len(cells) - cells.null_count, int((~np.isnan(values)).sum())
    level_groups = pa.table({"level": cells, "patient": patients}).drop_null().group_by("level")
    level_counts = level_groups.aggregate([("patient", "count_distinct")])
    is_numeric = numeric_count >= 0.9 * non_null_count
    if level_counts.num_rows <= (_MAX_NUMERIC_LEVELS if is_numeric else MAX_LEVELS):
        common_levels = sorted(
            level_counts.filter(pc.field("patient_count_distinct") >= min_patient_count)["level"].to_pylist()
        )
        if common_levels:
            comment = f"{cells.null_count} missing; {level_counts.num_rows - len(common_levels)} rare level(s) left out"
            return f"{key}: {{levels: [{', '.join(map(_quote_yaml, common_levels))}]}}  # {comment}"
    if is_numeric and (bounds := _infer_rounded_range(values, patients, min_patient_count)):
        low, high = bounds
        comment = f"{len(values) - numeric_count} missing; {((values < low) | (values > high)).sum()} outside"
        return f"{key}: {{range: [{low:.12g}, {high:.12g}]}}  # {comment}"
    return f"# {key}: left out, with {level_counts.num_rows} different values and no coding that many patients share"


def _infer_rounded_range(values: np.ndarray, patients: pa.Array, min_patient_count: int) -> tuple[float, float] | None:
    rows = pa.table({"value": pa.array(values, from_pandas=True), "patient": patients}).drop_null()
    extremes = rows.group_by("patient").aggregate([("value", "min"), ("value", "max")])
    if extremes.num_rows < 3 * min_patient_count:
        return None
    low = np.sort(extremes["value_min"].to_numpy())[min_patient_count]
    high = np.sort(extremes["value_max"].to_numpy())[-min_patient_count - 1]
    if not 1e-90 < high - low < 1e90 or max(-low, high) > 1e90:
        return None
    step = 10.0 ** math.floor(math.log10(high - low))
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _quote_yaml(text: str) -> str:
    """Return `text` as a double-quoted YAML scalar on a single line."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=text.isprintable(), width=math.inf).strip()
