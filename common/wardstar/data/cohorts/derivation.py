"""Computation of the index date, derived variables and cohort steps for each row of the patient table.

A row's values depend only on that row and its patient's records, and no value can cause an error.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import MISSING_CODE, Mask
from wardstar.data.cohorts.encoding import (
    encode_levels,
    evaluate_condition,
    is_blank_id,
    parse_variable_values,
)
from wardstar.data.cohorts.matching import EventMatcher, get_join_ids, to_nullable_array
from wardstar.data.cohorts.timeline import Timeline
from wardstar.data.duckdb import open_temporary_database
from wardstar.data.fhir.patients import ALIASES_COLUMN, PATIENT_ID
from wardstar.data.findings import Finding, FindingCode
from wardstar.data.readers.dates import DateOrder, compute_age_years, count_ambiguous_dates, parse_days
from wardstar.data.readers.values import parse_labels, parse_numbers
from wardstar.data.snapshot import PATIENT_TABLE, Snapshot
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.spec.analysis import Analysis
from wardstar.spec.cohorts import expressions
from wardstar.spec.cohorts.definitions import (
    BIRTH_DATE,
    DEATH_DATE,
    DECEASED,
    EXIT_STEP_COLUMN,
    INDEX_DATE,
    LAST_RECORD,
)
from wardstar.spec.cohorts.entries import Criterion, Derived, Events
from wardstar.spec.cohorts.periods import DAYS_PER_UNIT, parse_duration_days, parse_window
from wardstar.spec.variables import parse_iso_date, to_number
from wardstar.typing import Floats

MEMORY_LIMIT_MIB = 512
_MAX_WARNING_CAUSES = 10


@dataclass(frozen=True)
class Derivation:
    """The result of `derive_columns`: the derived columns and the data-quality findings."""

    table: pa.Table
    """The derived columns and EXIT_STEP_COLUMN, aligned with the rows of the patient table."""
    record_counts: list[Finding]
    """The number of matching records in each set of events."""
    warnings: list[Finding]

    @property
    def findings(self) -> list[Finding]:
        """The record counts, followed by the warnings."""
        return self.record_counts + self.warnings


def derive_columns(
    snapshot: Snapshot,
    patient_column: str | None,
    analysis: Analysis,
    date_order: DateOrder | None,
    spill_directory: Path | None = None,
) -> Derivation:
    """Evaluate the `cohort` and `derive` definitions of `analysis` on `snapshot`.

    Data that exceeds MEMORY_LIMIT_MIB spills to a private directory in `spill_directory`.
    """
    if patient_column in analysis.derive:
        raise SiteRefusedError(
            RefusalCode.UNSUPPORTED, f"`{patient_column}` is the column of ids; give the derived variable another name"
        )
    if analysis.tables_read and patient_column is None:
        raise SiteRefusedError(
            RefusalCode.UNSUPPORTED, "events need ids; set `patient` to the column that all the tables share"
        )
    with ExitStack() as stack:
        deriver = _Deriver(snapshot, patient_column, analysis, date_order)
        if patient_column and analysis.tables_read:
            deriver.load_events(
                stack.enter_context(open_temporary_database(MEMORY_LIMIT_MIB, spill_directory)), patient_column
            )
        return deriver.run()


class _Deriver:
    def __init__(
        self, snapshot: Snapshot, patient_column: str | None, analysis: Analysis, date_order: DateOrder | None
    ) -> None:
        self._snapshot, self._analysis, self._date_order = snapshot, analysis, date_order
        required_columns = [*analysis.list_columns_required(), *filter(None, [patient_column])]
        optional_columns = analysis.list_columns_read() + [DECEASED] * (DEATH_DATE in required_columns)
        self._table = snapshot.read(PATIENT_TABLE, required_columns, optional_columns)
        self._row_count = self._table.num_rows
        self._derived: dict[str, pa.ChunkedArray] = {}
        self._had_event: dict[str, Floats] = {}
        self._record_counts: list[Finding] = []
        self._warnings: list[Finding] = []

    def load_events(self, database: Any, patient_column: str) -> None:
        analysis = self._analysis
        ids = get_join_ids(self._table, patient_column, self._snapshot.keys)
        self._timeline = Timeline(database, pc.if_else(is_blank_id(ids), None, ids), self._read_aliases)
        events_with_values = {derived.operand for derived in analysis.derive.values() if derived.reads_values}
        full_table_events: dict[Any, Events] = {(table,): Events(table=table) for table in analysis.record_tables}
        for key, events in (analysis.used_events | full_table_events).items():
            name = key if isinstance(key, str) else f"all of {events.table}"
            matcher = EventMatcher(events, self._snapshot, patient_column, self._date_order, key in events_with_values)
            record_count, unmatched_count, shared_count = self._timeline.add_records(key, matcher.iter_records())
            self._record_counts.append(Finding(FindingCode.RECORDS, record_count, events=name))
            warning_counts = {
                (FindingCode.UNKNOWN_PATIENT, ""): unmatched_count,
                (FindingCode.AMBIGUOUS_PATIENT, ""): shared_count,
                (FindingCode.AMBIGUOUS_DATE, ""): matcher.warning_counts[FindingCode.AMBIGUOUS_DATE, ""],
            } | dict(matcher.warning_counts.most_common(_MAX_WARNING_CAUSES))
            self._warnings += (
                Finding(code, count, events=name, cause=cause) for (code, cause), count in warning_counts.items()
            )

    def _read_aliases(self) -> pa.Table:
        table = self._snapshot.read(PATIENT_TABLE, [PATIENT_ID, ALIASES_COLUMN])
        alias_patient_ids = table[PATIENT_ID].take(pc.list_parent_indices(table[ALIASES_COLUMN]))
        return pa.table({"patient": alias_patient_ids, "alias": pc.list_flatten(table[ALIASES_COLUMN])})

    def run(self) -> Derivation:
        if self._analysis.index:
            self._derived[INDEX_DATE] = _to_date_column(self._index_days)
        for name in self._analysis.sort_derived_names():
            values = self._compute_variable(name, self._analysis.derive[name])
            self._derived[name] = (
                pa.chunked_array([to_nullable_array(values)]) if isinstance(values, np.ndarray) else values
            )
        exit_steps, is_remaining = np.zeros(self._row_count, np.int16), np.ones(self._row_count, bool)
        for passes in self._iter_step_masks():
            is_remaining &= passes
            exit_steps += is_remaining
        warnings = [finding for finding in dict.fromkeys(self._warnings) if finding.count]
        return Derivation(pa.table(self._derived | {EXIT_STEP_COLUMN: exit_steps}), self._record_counts, warnings)

    def _iter_step_masks(self) -> Iterator[Mask]:
        """Yield a mask of the rows that pass each cohort step, in the order of `describe_steps`."""
        if not (cohort := self._analysis.cohort):
            return
        if cohort.index:
            yield ~np.isnan(self._index_days)
        if cohort.index and cohort.washout:
            start = self._index_days - (parse_duration_days(cohort.washout) or 0)
            has_no_prior_event = not cohort.index.events or np.isnan(
                self._find_event_days(cohort.index.events, start, self._index_days - 1)
            )
            yield (self._get_record_boundary("first_date") <= start) & has_no_prior_event
        yield from map(self._evaluate_criterion, cohort.include.values())
        yield from (~self._evaluate_criterion(criterion) for criterion in cohort.exclude.values())

    def _evaluate_criterion(self, criterion: Criterion) -> Mask:
        meets = (
            self._count_records(criterion.any, criterion.within) > 0
            if criterion.any
            else np.ones(self._row_count, bool)
        )
        for name, condition in criterion.where.items():
            if condition.dated:
                self._record_ambiguous_dates(name)
            variable = self._analysis.variables.get(name)
            meets &= evaluate_condition(self._get_column(name), condition, variable, self._date_order)[0]
        return meets

    @cached_property
    def _index_days(self) -> Floats:
        cohort = self._analysis.cohort
        if not cohort or not (index := cohort.index):
            return self._fill_column(np.nan)
        low, high = map(to_number, cohort.between) if cohort.between else (-np.inf, np.inf)
        if index.events:
            return self._find_event_days(
                index.events,
                self._fill_column(low),
                self._fill_column(high),
                "first_date" if index.first else "last_date",
            )
        index_days = (
            self._restrict_to_alive(to_number(day))
            if (day := parse_iso_date(index.date))
            else self._read_days(str(index.date))
        )
        return np.where((low <= index_days) & (index_days <= high), index_days, np.nan)

    def _restrict_to_alive(self, day: float) -> Floats:
        """Return `day` for each patient, or NaN for those known to be born after it or dead before it."""
        birth_days, death_days = (
            self._read_days(name) if name in self._table.column_names else self._fill_column(np.nan)
            for name in (BIRTH_DATE, DEATH_DATE)
        )
        return np.where((birth_days > day) | (death_days < day), np.nan, day)

    def _compute_variable(self, name: str, derived: Derived) -> Floats | pa.ChunkedArray:
        subject, levels = derived.operand, derived.implied_levels or ()
        match derived.operation:
            case "age_at":
                day = parse_iso_date(subject)
                return compute_age_years(
                    self._read_days(BIRTH_DATE), self._fill_column(to_number(day)) if day else self._index_days
                )
            case "time_to":
                time, self._had_event[name] = self._compute_follow_up(derived)
                return time / DAYS_PER_UNIT[(derived.unit or "days").removesuffix("s")]
            case "event_of":
                return self._had_event[subject]
            case "formula":
                result = expressions.evaluate_expression(expressions.parse_expression(subject), self._read_numbers)
                variable = self._analysis.variables.get(name)
                return _to_date_column(result) if variable and variable.dated else result
            case "cut":
                values = self._read_numbers(subject)
                return _decode_levels(levels, np.searchsorted(derived.at or (), values, "right"), np.isnan(values))
            case "recode":
                return self._recode_levels(derived, levels)
            case "count":
                return self._count_records(subject, derived.within)
            case "any":
                return np.minimum(self._count_records(subject, derived.within), 1.0)
        is_text = derived.reads_values and not self._analysis.events[subject].unit
        summary = self._timeline.aggregate_records(
            subject, derived.operation, *self._resolve_window(derived.within), use_text=is_text
        )
        return summary if derived.reads_values else _to_date_column(parse_numbers(summary))

    def _recode_levels(self, derived: Derived, levels: tuple[str, ...]) -> pa.ChunkedArray:
        pairs = [
            (source, levels.index(target))
            for target, source_levels in (derived.into or {}).items()
            for source in source_levels
        ]
        variable = self._analysis.variables.get(derived.operand)
        source = encode_levels(
            self._get_column(derived.operand), [source for source, _ in pairs], variable.missing if variable else ()
        )
        default_code = levels.index(derived.otherwise) if derived.otherwise else MISSING_CODE
        target = np.array([*(target for _, target in pairs), default_code, MISSING_CODE])[source]
        return _decode_levels(levels, target, target == MISSING_CODE)

    def _compute_follow_up(self, derived: Derived) -> tuple[Floats, Floats]:
        """Return the days from the index to the end of follow-up, and whether it ended in the event.

        An event on the last day of follow-up counts as an event.
        """
        index, death = self._index_days, self._read_days(DEATH_DATE)

        def find_next_event(name: str) -> Floats:
            return death if name == "death" else self._find_event_days(name, index + 1, self._fill_column(np.inf))

        def get_censoring_days(text: str) -> Floats:
            # The index and the event are themselves evidence that the patient was under observation.
            if text == LAST_RECORD:
                return reduce(np.fmax, [self._get_record_boundary("last_date"), index, event])
            if day := parse_iso_date(text):
                return self._fill_column(to_number(day))
            return index + duration_days if (duration_days := parse_duration_days(text)) else find_next_event(text)

        event = find_next_event(derived.operand)
        end = reduce(np.fmin, [*map(get_censoring_days, derived.until or ()), death, event])
        is_undated = self._has_died() & np.isnan(death)
        self._warnings.append(Finding(FindingCode.UNDATED_DEATH, int(is_undated.sum())))
        is_known = (end >= index) & ~is_undated
        return np.where(is_known, end - index, np.nan), np.where(is_known, event == end, np.nan)

    def _has_died(self) -> Mask:
        """Return a mask of deceased patients. A declared missing-date code, such as 9999-12-31, counts as blank."""
        raw_dates, variable = self._table[DEATH_DATE], self._analysis.variables.get(DEATH_DATE)
        missing_codes = variable.missing if variable else ()
        has_died: Mask = encode_levels(raw_dates, (), missing_codes) != MISSING_CODE
        if missing_codes:
            has_died &= ~np.isin(
                parse_days(raw_dates, self._date_order),
                parse_days(pa.chunked_array([list(missing_codes)]), self._date_order),
            )
        if DECEASED in self._table.column_names:
            has_died |= pc.is_in(parse_labels(self._table[DECEASED]), pa.array(["true", "1", "yes", "y"])).to_numpy()
        return has_died

    def _get_record_boundary(self, aggregation: str) -> Floats:
        boundaries = [
            self._find_event_days((table,), *self._resolve_window(None), aggregation)
            for table in self._analysis.record_tables
        ]
        return reduce(np.fmin if aggregation == "first_date" else np.fmax, boundaries)

    def _count_records(self, events: str, within: tuple[str, ...] | None) -> Floats:
        first, last = self._resolve_window(within)
        counts = np.nan_to_num(parse_numbers(self._timeline.aggregate_records(events, "count", first, last)))
        return np.where(np.isnan(first) | np.isnan(last), np.nan, counts)

    def _find_event_days(self, events: object, first: Floats, last: Floats, aggregation: str = "first_date") -> Floats:
        return parse_numbers(self._timeline.aggregate_records(events, aggregation, first, last))

    def _resolve_window(self, within: tuple[str, ...] | None) -> tuple[Floats, Floats]:
        first, last = (
            self._index_days + edge.days if edge.is_relative else self._fill_column(edge.days)
            for edge in parse_window(within or ("any time",))
        )
        return first, last

    def _get_column(self, name: str) -> pa.ChunkedArray:
        return self._derived[name] if name in self._derived else self._table[name]

    def _read_numbers(self, name: str) -> Floats:
        column, variable = self._get_column(name), self._analysis.variables.get(name)
        is_vital_date = name in (BIRTH_DATE, DEATH_DATE)
        if is_dated := is_vital_date or pa.types.is_date(column.type) or bool(variable and variable.dated):
            self._record_ambiguous_dates(name)
        return parse_variable_values(column, variable, self._date_order, is_dated)

    def _read_days(self, name: str) -> Floats:
        self._record_ambiguous_dates(name)
        variable = self._analysis.variables.get(name)
        return parse_variable_values(
            self._table[name], variable if variable and variable.dated else None, self._date_order, True
        )

    def _record_ambiguous_dates(self, name: str) -> None:
        count = count_ambiguous_dates(self._get_column(name), self._date_order)
        self._warnings.append(Finding(FindingCode.AMBIGUOUS_DATE, count, name))

    def _fill_column(self, value: float) -> Floats:
        return np.full(self._row_count, value, np.float64)


def _decode_levels(levels: tuple[str, ...], codes: NDArray[Any], is_missing: Mask) -> pa.ChunkedArray:
    return pa.chunked_array([pa.array(levels).take(pa.array(codes, mask=is_missing))])


def _to_date_column(epoch_days: Floats) -> pa.ChunkedArray:
    is_missing = ~(np.abs(epoch_days) < 3e6)
    integer_days = np.floor(np.where(is_missing, 0, epoch_days)).astype(np.int32)
    return pa.chunked_array([pa.array(integer_days, mask=is_missing).cast(pa.date32())])
