"""Cross-validation of `events`, `cohort` and `derive`, and the tables and columns that they read."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Self

from pydantic import Field, model_validator

from wardstar.document import Section
from wardstar.errors import InvalidInputError
from wardstar.spec.cohorts.entries import SUMMARIES, CohortDefinition, Criterion, Derived, Events, Index
from wardstar.spec.cohorts.periods import parse_duration_days, parse_window
from wardstar.spec.variables import Column, Variable, parse_iso_date, require_column_mapping

MAX_EVENTS = 100
MAX_DERIVED = 200
MAX_STEPS = 200

BIRTH_DATE, DEATH_DATE, DECEASED, INDEX_DATE = "birth_date", "death_date", "deceased", "index_date"
LAST_RECORD = "last record"
EXIT_STEP_COLUMN = "\0left at"
"""The column with the index of the step that excluded a row, or the number of steps if none did."""

_MISSING_INDEX_MESSAGE = "needs an index; add one under `cohort`, such as `index: {first: hypertension}`"


class Definitions(Section):
    """The `events`, `cohort` and `derive` sections that analyses and studies share."""

    events: Annotated[
        dict[Column, Events],
        Field(max_length=MAX_EVENTS),
        require_column_mapping("names sets of records; write `events: {hypertension: {table: condition, icd10: I10}}`"),
    ] = Field({}, description="Named sets of records, such as diagnoses with certain codes.")
    cohort: CohortDefinition | None = Field(None, description="Who counts, and from which day. Default: everyone.")
    derive: Annotated[
        dict[Column, Derived],
        Field(max_length=MAX_DERIVED),
        require_column_mapping("defines each new variable; write `derive: {age: {age_at: index}}`"),
    ] = Field({}, description="Variables that each site computes for each patient.")

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for name in self.events.keys() & {"death", LAST_RECORD}:
            raise InvalidInputError.for_field(f"events.{name}", "this name is reserved; choose another")
        for field_path, name in self._iter_event_references():
            if name not in self.events:
                close_matches = difflib.get_close_matches(name, self.events, n=1)
                hint = f"did you mean `{close_matches[0]}`?" if close_matches else f"add `{name}: {{table: …}}` there"
                raise InvalidInputError.for_field(field_path, f"`{name}` is not under `events`; {hint}")
        for field_path, criterion in self.criteria.items():
            if criterion.any:
                self._validate_window(field_path, criterion.within)
        for name, derived in self.derive.items():
            self._validate_derived(name, derived)
        self.sort_derived_names()
        return self

    def _validate_window(self, field_path: str, within: tuple[str, ...] | None) -> None:
        # There is no default window, because one could let post-index data be used as a baseline value.
        if self.index and not within:
            raise InvalidInputError.for_field(
                f"{field_path}.within", "is missing; say when, such as `1 year before` or `any time`"
            )
        if within and not self.index and any(edge.is_relative for edge in parse_window(within)):
            raise InvalidInputError.for_field(f"{field_path}.within", _MISSING_INDEX_MESSAGE)

    def _validate_derived(self, name: str, derived: Derived) -> None:
        field_path = f"derive.{name}"
        reserved_names = BIRTH_DATE, DEATH_DATE, DECEASED, INDEX_DATE, self.index and self.index.column
        if name in reserved_names or name.startswith("_"):
            raise InvalidInputError.for_field(field_path, "this name is reserved; choose another")
        if derived.operation in SUMMARIES:
            self._validate_window(field_path, derived.within)
        if derived.operation in ("mean", "lowest", "highest"):
            self._require_unit(name)
        if not self.index and (derived.time_to or derived.age_at == "index"):
            raise InvalidInputError.for_field(field_path, _MISSING_INDEX_MESSAGE)
        if derived.time_to and all(end == "death" or end in self.events for end in derived.until or ()):
            raise InvalidInputError.for_field(
                f"{field_path}.until",
                "say what ends follow-up for a patient with no event: `last record`, a day, or a length of time",
            )
        if derived.event_of and not (derived.event_of in self.derive and self.derive[derived.event_of].time_to):
            raise InvalidInputError.for_field(
                f"{field_path}.event_of", "name a variable that is derived with `time_to`"
            )

    def _require_unit(self, name: str) -> None:
        events = self.derive[name].operand
        if not self.events[events].unit:
            problem = f"is missing, and `{name}` is a number; give the unit to convert to, or `as recorded`"
            raise InvalidInputError.for_field(f"events.{events}.unit", problem)

    def infer_variables(self, variables: Mapping[str, Variable]) -> dict[str, Variable]:
        """Return declarations for the undeclared derived variables whose definitions imply their levels.

        Raise InvalidInputError if a declaration in `variables` contradicts its definition.
        """
        operands = {
            name
            for definition in self.derive.values()
            if definition.formula or definition.cut
            for name in definition.inputs
        }
        for name, derived in self.derive.items():
            variable, field_path, defined_levels = variables.get(name), f"variables.{name}", derived.implied_levels
            if derived.operation in ("first", "last") and (name in operands or (variable and variable.range)):
                self._require_unit(name)
            if variable and variable.dated != derived.operation.endswith("_date") and not derived.formula:
                problem = "no date" if variable.dated else "a date; write `range: [2000-01-01, 2030-12-31]`"
                raise InvalidInputError.for_field(field_path, f"`{derived.operation}` gives {problem}")
            levels = {level.strip().casefold() for level in variable.levels or ()} if variable else None
            if defined_levels and levels and not levels >= {level.strip().casefold() for level in defined_levels}:
                raise InvalidInputError.for_field(
                    f"{field_path}.levels", f"its definition gives {', '.join(defined_levels)}; list these, or none"
                )
        levels_by_name = {
            name: definition.implied_levels for name, definition in self.derive.items() if name not in variables
        }
        return {name: Variable(levels=levels) for name, levels in levels_by_name.items() if levels}

    def _iter_event_references(self) -> Iterator[tuple[str, str]]:
        if self.index and self.index.events:
            yield "cohort.index", self.index.events
        yield from (
            (f"{field_path}.any", criterion.any) for field_path, criterion in self.criteria.items() if criterion.any
        )
        for name, derived in self.derive.items():
            if derived.operation in SUMMARIES or derived.time_to not in (None, "death"):
                yield f"derive.{name}.{derived.operation}", derived.operand
            for end in derived.until or ():
                if not (end in ("death", LAST_RECORD) or parse_iso_date(end) or parse_duration_days(end)):
                    yield f"derive.{name}.until", end

    def sort_derived_names(self) -> list[str]:
        """Return the derived variables' names in dependency order. Raise InvalidInputError on a cycle."""
        graph = {
            name: [dependency for dependency in derived.inputs if dependency in self.derive]
            for name, derived in self.derive.items()
        }
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            name = error.args[1][0]
            raise InvalidInputError.for_field(
                f"derive.{name}", "is computed from itself; give the new one another name"
            ) from None

    @property
    def has_definitions(self) -> bool:
        """Whether there is a cohort definition or a derived variable."""
        return bool(self.cohort or self.derive)

    @property
    def index(self) -> Index | None:
        """The cohort's index definition, if any."""
        return self.cohort.index if self.cohort else None

    @property
    def criteria(self) -> dict[str, Criterion]:
        """The inclusion and exclusion criteria, keyed by field path."""
        sections = {"include": self.cohort.include, "exclude": self.cohort.exclude} if self.cohort else {}
        return {
            f"cohort.{section}.{label}": criterion
            for section, section_criteria in sections.items()
            for label, criterion in section_criteria.items()
        }

    @property
    def used_events(self) -> dict[str, Events]:
        """The `events` entries that the cohort or a derived variable refers to."""
        return {name: self.events[name] for _, name in self._iter_event_references()}

    @property
    def record_tables(self) -> tuple[str, ...]:
        """The tables that define a patient's observation period, or () if no washout or `last record` needs them."""
        uses_last_record = any(LAST_RECORD in (derived.until or ()) for derived in self.derive.values())
        return self.cohort.records if self.cohort and (self.cohort.washout or uses_last_record) else ()

    @property
    def tables_read(self) -> list[str]:
        """The event tables that the definitions read."""
        return list(dict.fromkeys([*(events.table for events in self.used_events.values()), *self.record_tables]))

    def list_columns_read(self, used_columns: Iterable[str] = ()) -> list[str]:
        """Return the patient table's columns that the definitions and `used_columns` read, including optional ones."""
        vital_date_columns = [BIRTH_DATE, DEATH_DATE] if self.index and self.index.is_fixed else []
        optional_columns = [name for name in vital_date_columns if name not in self.derive]
        return list(dict.fromkeys([*self.list_columns_required(used_columns), *optional_columns]))

    def list_columns_required(self, used_columns: Iterable[str] = ()) -> list[str]:
        """Return the columns of `list_columns_read` that the patient table must have."""
        names = [*used_columns, *(name for criterion in self.criteria.values() for name in criterion.where)]
        for derived in self.derive.values():
            names += derived.inputs + [BIRTH_DATE] * bool(derived.age_at) + [DEATH_DATE] * bool(derived.time_to)
        derived_names = {*self.derive, *([INDEX_DATE] if self.index else [])}
        index_columns = [self.index.column] if self.index and self.index.column else []
        return list(dict.fromkeys([*(name for name in names if name not in derived_names), *index_columns]))

    def is_subset_of(self, other: Definitions) -> bool:
        """Return whether `other` contains all these definitions unchanged, and derives no column that they read."""
        same_cohort = self.cohort is None or (self.cohort == other.cohort and [*self.criteria] == [*other.criteria])
        return (
            same_cohort
            and not other.derive.keys() & self.list_columns_read()
            and all(other.events.get(name) == events for name, events in self.used_events.items())
            and all(other.derive.get(name) == derived for name, derived in self.derive.items())
        )
