"""Random event tables for simulating a cohort. Codes come from the analysis, because a dictionary lists none."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wardstar.api.catalogue import Dictionary
from wardstar.data.snapshot import PATIENT_TABLE
from wardstar.simulation.dummy_data import generate_dummy_column, generate_dummy_table
from wardstar.spec.analysis import Analysis
from wardstar.spec.cohorts.codes import VOCABULARIES
from wardstar.spec.cohorts.definitions import BIRTH_DATE, DEATH_DATE
from wardstar.spec.cohorts.entries import Events
from wardstar.spec.cohorts.units import AS_RECORDED
from wardstar.spec.variables import Condition, Variable, parse_iso_date, to_number

_DAYS_PER_YEAR = 365
_DEFAULT_INDEX_PERIOD = 40 * _DAYS_PER_YEAR, 50 * _DAYS_PER_YEAR  # In days since 1970.
_FREQUENT_EVENT_RATE = 12  # Mean records per patient, for visits and measurements.
_RARE_EVENT_RATE = 0.7  # Mean records per patient, for all other events.
_DECEASED_FRACTION = 0.2


def generate_dummy_dataset(
    dictionary: Dictionary, analysis: Analysis, patient_count: int, patient_column: str, seed: Sequence[int]
) -> dict[str, pa.Table]:
    """Return the patient table, with the dates that the definitions need, and each event table that they read."""
    patient_table = generate_dummy_table(dictionary, patient_count, patient_column, seed)
    rng = np.random.default_rng([*seed, 1])
    first_day, last_day = _get_index_period(analysis)
    start, end = first_day - 3 * _DAYS_PER_YEAR, last_day + 3 * _DAYS_PER_YEAR
    dates = {
        BIRTH_DATE: _generate_dates(
            first_day - 90 * _DAYS_PER_YEAR, first_day - 10 * _DAYS_PER_YEAR, patient_count, rng
        ),
        DEATH_DATE: pc.if_else(
            rng.random(patient_count) < _DECEASED_FRACTION, _generate_dates(last_day, end, patient_count, rng), None
        ),
    }
    if analysis.index and analysis.index.column:
        dates[analysis.index.column] = _generate_dates(first_day, last_day, patient_count, rng)
    for name in analysis.list_columns_read():
        if name in dates and name not in patient_table.column_names:
            patient_table = patient_table.append_column(name, dates[name])

    event_specs: list[tuple[Events, Variable | None, float]] = []
    event_specs += [(Events(table=table), None, _FREQUENT_EVENT_RATE) for table in analysis.record_tables]
    for name, events in analysis.used_events.items():
        values = _get_event_value_variable(name, analysis)
        event_specs.append((events, values, _FREQUENT_EVENT_RATE if values else _RARE_EVENT_RATE))
    parts: dict[str, list[pa.Table]] = {}
    for events, values, rate in event_specs:
        size = int(patient_count * rate) + 1
        columns = {
            patient_column: patient_table[patient_column].take(rng.integers(patient_count, size=size)),
            events.get_column_name("date"): _generate_dates(start, end, size, rng).cast(pa.string()),
        }
        parts.setdefault(events.table, []).append(
            pa.table(_generate_event_columns(events, values, size, rng) | columns)
        )
    return {PATIENT_TABLE: patient_table} | {
        name: pa.concat_tables(tables, promote_options="default") for name, tables in parts.items()
    }


def _get_index_period(analysis: Analysis) -> tuple[float, float]:
    if analysis.index and (day := parse_iso_date(analysis.index.date)):
        return to_number(day), to_number(day)
    if analysis.cohort and (between := analysis.cohort.between):
        return to_number(between[0]), to_number(between[1])
    return _DEFAULT_INDEX_PERIOD


def _generate_dates(first: float, last: float, size: int, rng: np.random.Generator) -> pa.Array:
    return pa.array(rng.uniform(first, last, size).round().astype(np.int32)).cast(pa.date32())


def _get_event_value_variable(name: str, analysis: Analysis) -> Variable | None:
    """Return the declaration from which to generate the values of the events `name`, or None if none is read."""
    events = analysis.events[name]
    derived_names = [
        key for key, definition in analysis.derive.items() if definition.reads_values and definition.operand == name
    ]
    if events.value:
        return _build_matching_variable(events.value)
    declared = (analysis.variables[key] for key in derived_names if key in analysis.variables)
    return next(declared, Variable(range=(1, 100))) if derived_names else None


def _build_matching_variable(condition: Condition) -> Variable:
    """Return a variable whose range or levels mostly satisfy `condition`."""
    if not condition.has_bounds:
        return Variable(levels=condition.one_of or (condition.equals or "other",))
    lows = [to_number(bound) for bound in (condition.at_least, condition.above) if bound is not None]
    highs = [to_number(bound) for bound in (condition.at_most, condition.below) if bound is not None]
    width = max(abs(bound) for bound in [*lows, *highs, 2]) / 2
    low = max(lows) if lows else min(highs) - width
    high = min((bound for bound in highs if bound > low), default=low + width)
    return Variable(range=(low, high), dated=condition.dated)


def _generate_event_columns(
    events: Events, values: Variable | None, size: int, rng: np.random.Generator
) -> dict[str, pa.Array]:
    columns = {
        name: generate_dummy_column(_build_matching_variable(condition), size, rng)
        for name, condition in events.where.items()
    }
    if codings := [_get_system_and_code(name, code) for name, codes in events.code_sets.items() for code in codes]:
        indices = rng.integers(len(codings), size=size)
        systems, codes = (pa.array(column).take(indices) for column in zip(*codings, strict=True))
        columns |= {events.get_column_name("system"): systems, events.get_column_name("code"): codes}
    if values:
        columns[events.get_column_name("value")] = generate_dummy_column(values, size, rng)
        if events.unit not in (None, AS_RECORDED):
            columns[events.get_column_name("unit")] = pa.repeat(events.unit, size)
    return {name: pa.nulls(size, pa.string()) for name in events.columns.values()} | columns


def _get_system_and_code(name: str, code: str) -> tuple[str, str]:
    """Return the code system and code to generate. For a block such as I20-I25, use its first code."""
    vocabulary = VOCABULARIES.get(name)
    return (vocabulary.title, code.split("-")[0] if vocabulary.by_prefix else code) if vocabulary else ("local", code)
