"""Selection and parsing of the event records that an `events` entry defines. Each row is evaluated independently."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any, SupportsInt
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Mask
from wardstar.data.cohorts.encoding import evaluate_condition
from wardstar.data.fhir.flatten import MEDICATION
from wardstar.data.findings import FindingCode
from wardstar.data.opt_outs import get_patient_ids
from wardstar.data.readers.dates import DateOrder, count_ambiguous_dates, parse_days_and_seconds
from wardstar.data.readers.values import parse_labels, parse_numbers, to_id_strings, to_strings
from wardstar.data.snapshot import Snapshot, TableKeys
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.spec.cohorts.codes import VOCABULARIES
from wardstar.spec.cohorts.entries import ColumnRole, Events
from wardstar.spec.cohorts.units import AS_RECORDED, find_conversion, normalize_unit

_MAX_MAGNITUDE = 1e100
_COMPARATOR = r"^(<=|>=|[<>≤≥]) *"
_EXCLUDED_STATUSES = ("entered-in-error", "refuted", "not-done", "not-taken", "cancelled", "draft", "planned")
_ROLES: tuple[ColumnRole, ...] = ("date", "system", "code", "value", "unit", "comparator", "status")
_OPTIONAL_COLUMNS = ("part", "do_not_perform", "value_code", "value_text")


class EventMatcher:
    """Reads the records of one `events` entry from a snapshot, and counts data quality problems."""

    def __init__(
        self, events: Events, snapshot: Snapshot, patient_column: str, date_order: DateOrder | None, needs_values: bool
    ) -> None:
        """Set `needs_values` if any derived variable reads the records' values."""
        self._events, self._snapshot, self._date_order = events, snapshot, date_order
        self._column_names = snapshot.list_columns(events.table)
        self._keys = snapshot.keys
        self._patient_column = snapshot.keys.event_patient_column or patient_column
        self._needs_values = needs_values or events.value is not None
        self._get_conversion = cache(self._compute_conversion)
        self._code_predicates = {
            name: cache(
                VOCABULARIES[name].build_matcher(codes) if name in VOCABULARIES else _build_code_predicate(codes)
            )
            for name, codes in events.code_sets.items()
        }
        self.warning_counts: Counter[tuple[FindingCode, str]] = Counter()
        """The number of records that could not be fully parsed, by code and cause."""

    def iter_records(self) -> Iterator[pa.Table]:
        """Yield batches of matching records with the columns patient, subject, record, day, moment, number and text."""
        if not self._column_names:
            return
        events, row_offset = self._events, 0
        self._require_columns()
        relevant_columns = {
            self._patient_column,
            *map(events.get_column_name, _ROLES),
            *events.where,
            *_OPTIONAL_COLUMNS,
            self._keys.alias_column,
            self._keys.record_column,
            self._keys.medication_column,
        }
        selected_columns = [name for name in self._column_names if name in relevant_columns]
        for rows in self._snapshot.iter_batches(events.table, selected_columns):
            if record_column := self._keys.record_column:
                # A record has one row per coding. With codes or values requested, each part is a separate record.
                parts = self._get_column(rows, "part" if self._code_predicates or self._needs_values else "")
                part = np.nan_to_num(parse_numbers(parts)).clip(0, (1 << 20) - 1).astype(np.int64)
                record = (rows[record_column].to_numpy() << 20) + part
            else:
                record = np.arange(row_offset, row_offset := row_offset + rows.num_rows)
            rows = rows.append_column("\0record", pa.array(record))
            rows = rows.filter(pa.array(self._match_codes(rows)))
            if (rows := rows.filter(pa.array(self._match_filters(rows)))).num_rows:
                yield self._parse_records(rows)

    def _count_warnings(self, code: FindingCode, count: SupportsInt, cause: str = "") -> None:
        self.warning_counts[code, cause] += int(count)

    def _require_columns(self) -> None:
        events = self._events
        required_columns = [
            self._patient_column,
            events.get_column_name("date"),
            *events.where,
            *events.columns.values(),
        ]
        if events.code_sets:
            required_columns.append(events.get_column_name("code"))
        if self._needs_values and "value_code" not in self._column_names:
            required_columns.append(events.get_column_name("value"))
        if self._needs_values and events.unit not in (None, AS_RECORDED):
            required_columns.append(events.get_column_name("unit"))
        for name in required_columns:
            if name not in self._column_names:
                available_names = ", ".join(name for name in self._column_names if not name.startswith("_"))
                hint = "write `unit: as recorded`" if name == "unit" else "name the right one under `columns`"
                problem = (
                    f"the table `{events.table}` has no column `{name}`, only {available_names}; rename it, or {hint}"
                )
                raise SiteRefusedError(RefusalCode.UNKNOWN_COLUMN, problem)

    def _get_column(self, rows: pa.Table, name: str) -> pa.ChunkedArray:
        return rows[name] if name in rows.column_names else pa.chunked_array([pa.nulls(rows.num_rows, pa.string())])

    def _match_codes(self, rows: pa.Table) -> Mask:
        if not self._code_predicates:
            return np.ones(rows.num_rows, bool)
        is_match = self._match_code_columns(
            rows, self._events.get_column_name("system"), self._events.get_column_name("code")
        )
        if self._keys.medication_column in self._column_names:
            references, (matching_ids, all_ids) = rows[self._keys.medication_column], self._medication_ids
            is_match |= pc.is_in(references, matching_ids).to_numpy()
            is_unresolved = pc.and_not(pc.is_valid(references), pc.is_in(references, all_ids))
            self._count_warnings(FindingCode.UNKNOWN_MEDICATION, is_unresolved.to_numpy().sum())
        return is_match

    def _match_code_columns(self, rows: pa.Table, system_column: str, code_column: str) -> Mask:
        is_match, codes = np.zeros(rows.num_rows, bool), to_id_strings(rows[code_column])
        for name, predicate in self._code_predicates.items():
            matches = _apply_predicate(codes, predicate)
            if name in VOCABULARIES and system_column in rows.column_names:
                in_system = _apply_predicate(to_strings(rows[system_column]), VOCABULARIES[name].matches_system)
                self._count_warnings(FindingCode.OTHER_CODE_SYSTEM, (matches & ~in_system).sum())
                matches = matches & in_system
            is_match |= matches
        return is_match

    @cached_property
    def _medication_ids(self) -> tuple[pa.Array, pa.Array]:
        """The ids of the Medications with a requested code, and the ids of all Medications."""
        rows = self._snapshot.read(MEDICATION, ["id", "system", "code"]).filter(pc.field("id").is_valid())
        is_match = self._match_code_columns(rows, "system", "code")
        return rows["id"].filter(pa.array(is_match)).unique(), rows["id"].unique()

    def _match_filters(self, rows: pa.Table) -> Mask:
        is_included = np.ones(rows.num_rows, bool)
        where, status_column = self._events.where, self._events.get_column_name("status")
        if status_column not in where:
            is_included &= ~_apply_predicate(
                parse_labels(self._get_column(rows, status_column)), _EXCLUDED_STATUSES.__contains__
            )
        if "do_not_perform" not in where:
            is_included &= parse_numbers(self._get_column(rows, "do_not_perform")) != 1
        for name, condition in where.items():
            is_included &= evaluate_condition(rows[name], condition, None, self._date_order)[0]
        return is_included

    def _parse_records(self, rows: pa.Table) -> pa.Table:
        dates = rows[self._events.get_column_name("date")]
        day, second = parse_days_and_seconds(dates, self._date_order)
        if undated_count := int(np.isnan(day).sum()):
            ambiguous_count = count_ambiguous_dates(dates, self._date_order)
            self._count_warnings(FindingCode.AMBIGUOUS_DATE, ambiguous_count)
            self._count_warnings(FindingCode.UNREADABLE_DATE, undated_count - ambiguous_count)
        number, text = np.full(rows.num_rows, np.nan), self._get_column(rows, "")
        if self._needs_values and self._events.unit:
            number = self._parse_quantities(rows)
        elif self._needs_values:
            text = self._parse_categories(rows)
        table = pa.table(
            {
                "patient": get_join_ids(rows, self._patient_column, self._keys),
                "subject": self._get_column(rows, self._keys.alias_column or ""),
                "record": rows["\0record"],
                "day": to_nullable_array(day),
                "moment": to_nullable_array(day * 86400 + second),
                "number": to_nullable_array(number),
                "text": text,
            }
        )
        if condition := self._events.value:
            values = table["number" if self._events.unit else "text"]
            return table.filter(pa.array(evaluate_condition(values, condition, None, None)[0]))
        return table

    def _parse_quantities(self, rows: pa.Table) -> NDArray[np.float64]:
        events, cells = self._events, self._get_column(rows, self._events.get_column_name("value"))
        comparators = parse_labels(self._get_column(rows, events.get_column_name("comparator")))
        is_bound = _apply_predicate(comparators, lambda comparator: comparator != "=")
        if not pa.types.is_floating(cells.type):
            cells = to_strings(cells)
            is_bound = is_bound | pc.match_substring_regex(cells, _COMPARATOR).fill_null(False).to_numpy()
            cells = pc.replace_substring_regex(cells, _COMPARATOR, "")
        values = parse_numbers(cells)
        values[np.abs(values) > _MAX_MAGNITUDE] = np.nan
        self._count_warnings(FindingCode.UNREADABLE_NUMBER, np.isnan(values).sum())
        if events.comparators == "missing":
            self._count_warnings(FindingCode.CENSORED_VALUE, (is_bound & ~np.isnan(values)).sum())
            values[is_bound] = np.nan
        if events.unit == AS_RECORDED:
            return values
        units = to_strings(rows[events.get_column_name("unit")]).fill_null("").combine_chunks().dictionary_encode()
        unit_names, unit_indices = units.dictionary.to_pylist(), units.indices.to_numpy()
        factor, offset = np.array([self._get_conversion(name) for name in unit_names]).T
        unconverted_counts = np.bincount(unit_indices[np.isnan(factor[unit_indices]) & ~np.isnan(values)])
        for unit_index in np.flatnonzero(unconverted_counts):
            unit = unit_names[unit_index][:20]
            code = FindingCode.UNCONVERTIBLE_UNIT if unit else FindingCode.MISSING_UNIT
            self._count_warnings(code, unconverted_counts[unit_index], unit)
        # Round away floating-point error, so that 1.1 g/L converts to exactly 110 mg/dL and fails `above: 110`.
        return np.where(
            (factor[unit_indices] == 1) & (offset[unit_indices] == 0),
            values,
            _round_significant(values * factor[unit_indices] + offset[unit_indices]),
        )

    def _compute_conversion(self, unit: str) -> tuple[float, float]:
        events = self._events
        custom_conversions = {normalize_unit(name): (factor, 0.0) for name, factor in events.factors.items()}
        standard_conversion = find_conversion(unit, str(events.unit), events.loinc or (), events.molar_mass)
        return custom_conversions.get(normalize_unit(unit)) or standard_conversion or (np.nan, np.nan)

    def _parse_categories(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the records' values as labels.

        A value with a unit is a measurement, not a category, and becomes null.
        """
        events = self._events
        names = [events.get_column_name("value"), *([] if "value" in events.columns else ["value_code", "value_text"])]
        text = pc.coalesce(*(parse_labels(self._get_column(rows, name)) for name in names))
        has_unit = pc.is_valid(parse_labels(self._get_column(rows, events.get_column_name("unit"))))
        self._count_warnings(FindingCode.UNEXPECTED_UNIT, pc.and_(has_unit, pc.is_valid(text)).to_numpy().sum())
        return pc.if_else(has_unit, None, text)


def get_join_ids(table: pa.Table, patient_column: str, keys: TableKeys) -> pa.ChunkedArray:
    """Return the patient ids of `table`, normalized for joining tables.

    pandas writes an integer column with missing values as floats, so one table may have 7.0 where another has 7.
    """
    ids = get_patient_ids(table, patient_column)
    return ids if keys.has_exact_ids else pc.replace_substring_regex(ids, r"^([0-9]+)\.0$", r"\1")


def to_nullable_array(values: NDArray[Any]) -> pa.Array:
    """Convert `values` to an Arrow array with null in place of NaN."""
    return pa.array(values, mask=np.isnan(values))


def _round_significant(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round to 12 significant digits, but to no fewer than 0 and no more than 22 decimal places."""
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(11 - np.floor(np.log10(np.abs(values))), 0, 22)
        return np.asarray(np.round(values * scale) / scale)


def _build_code_predicate(codes: tuple[str, ...]) -> Callable[[str], bool]:
    normalized_codes = {normalize("NFKC", code).strip().casefold() for code in codes}
    return lambda code: code.casefold() in normalized_codes


def _apply_predicate(cells: pa.ChunkedArray, predicate: Callable[[str], bool]) -> Mask:
    accepted_values = pa.array(
        [text for text in cells.unique().drop_null().to_pylist() if predicate(normalize("NFKC", text))], cells.type
    )
    return np.asarray(pc.is_in(cells, accepted_values).to_numpy(), bool)
