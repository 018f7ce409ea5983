"""Human-readable descriptions of definitions, for a steward's review and a paper's methods section."""

from collections.abc import Mapping
from dataclasses import dataclass

from wardstar.spec.cohorts.codes import VOCABULARIES
from wardstar.spec.cohorts.definitions import LAST_RECORD, Definitions
from wardstar.spec.cohorts.entries import Criterion, Derived, Events
from wardstar.spec.cohorts.periods import parse_duration_days
from wardstar.spec.cohorts.units import AS_RECORDED
from wardstar.spec.variables import Condition, parse_iso_date

_SUMMARY_PHRASES = {
    "any": "whether there is any record of",
    "count": "the number of records of",
    "first_date": "the day of the first",
    "last_date": "the day of the last",
}


@dataclass(frozen=True)
class StepDescription:
    """The description of a cohort step, in two parts that are concatenated for display."""

    summary: str
    details: str = ""
    """The rest of the text, with its leading space. A chart label omits it."""

    @property
    def text(self) -> str:
        """The complete description."""
        return self.summary + self.details


def describe_definitions(definitions: Definitions) -> dict[str, str]:
    """Return a description of each definition that takes effect, keyed by heading."""
    descriptions = {f"Events `{name}`": _describe_events(events) for name, events in definitions.used_events.items()}
    if definitions.cohort and (step_descriptions := describe_steps(definitions)):
        descriptions["Patients"] = "; ".join(step_descriptions)
    return descriptions | {
        f"Derived `{name}`": _describe_derived(derived, definitions) for name, derived in definitions.derive.items()
    }


def describe_steps(definitions: Definitions, where: Mapping[str, Condition] = {}) -> list[str]:
    """Return the text of each description from `build_step_descriptions`."""
    return [description.text for description in build_step_descriptions(definitions, where)]


def build_step_descriptions(definitions: Definitions, where: Mapping[str, Condition]) -> list[StepDescription]:
    """Return a description of each cohort step in the order of application, followed by the conditions in `where`."""
    descriptions = []
    if (cohort := definitions.cohort) and (index := cohort.index):
        period = " from {} to {}".format(*cohort.between) if cohort.between else ""
        if index.events:
            occurrence = "first" if index.first else "last"
            descriptions.append(StepDescription(f"has {index.events}{period}", f" (the {occurrence} is the index)"))
        elif index.is_fixed:
            descriptions.append(StepDescription(f"alive on {index.date}{period}", " (the index)"))
        else:
            descriptions.append(StepDescription(f"has {index.date}{period} as the index"))
        if cohort.washout:
            washout_clause = f", and no record of {index.events} in that time" if index.events else ""
            details = f" ({', '.join(cohort.records)}) for {cohort.washout} before the index{washout_clause}"
            descriptions.append(StepDescription("on record", details))
    if cohort:
        for prefix, criteria in (("", cohort.include), ("not excluded for ", cohort.exclude)):
            descriptions += [_describe_criterion(prefix, label, criterion) for label, criterion in criteria.items()]
    return descriptions + [StepDescription(describe_conditions({name: condition})) for name, condition in where.items()]


def describe_conditions(where: Mapping[str, Condition]) -> str:
    """Return the conditions in `where` as one phrase, joined by "and"."""
    return " and ".join(
        f"{column} {operator_name.replace('_', ' ')} {format_value(operand)}"
        for column, condition in where.items()
        for operator_name, operand in condition.get_operands().items()
    )


def format_value(value: object) -> str:
    """Format `value` for display, recursing into containers and dropping a float's trailing `.0`."""
    match value:
        case dict():
            return ", ".join(f"{name} {format_value(part)}" for name, part in value.items())
        case tuple() | list():
            return f"[{', '.join(map(format_value, value))}]"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _describe_criterion(prefix: str, label: str, criterion: Criterion) -> StepDescription:
    events = criterion.any and f"any {criterion.any} {_describe_window(criterion.within)}"
    description = " and ".join(filter(None, [events, describe_conditions(criterion.where)]))
    if label.casefold() in criterion.where:
        return StepDescription(prefix + description)
    return StepDescription(prefix + label, f" ({description})")


def _describe_events(events: Events) -> str:
    def describe_codes(name: str, code_list: tuple[str, ...]) -> str:
        vocabulary = VOCABULARIES.get(name)
        prefix = f"{vocabulary.title} {'starting with ' * vocabulary.by_prefix}" if vocabulary else "the code "
        return prefix + ", ".join(code_list)

    code_description = " or ".join(describe_codes(*code_set) for code_set in events.code_sets.items())
    parts = [
        f"{events.table} records" + (code_description and f" with {code_description}"),
        events.unit and f"values {'in ' * (events.unit != AS_RECORDED)}{events.unit}",
        events.factors and f"other units multiplied thus: {format_value(events.factors)}",
        events.molar_mass and f"molar mass {events.molar_mass:g} g/mol",
        events.comparators == "bound" and "a value such as <5 counts as 5",
        describe_conditions(events.where),
        events.value and describe_conditions({"value": events.value}),
        *(f"its {role} is the column {name}" for role, name in events.columns.items()),
    ]
    return "; ".join(map(str, filter(None, parts)))


def _describe_window(within: tuple[str, ...] | None) -> str:
    edges = within or ("any time",)
    phrases = [
        "the index day" if edge.startswith("index") else edge + " the index" * edge.endswith(("before", "after"))
        for edge in edges
    ]
    if len(edges) == 2:
        return f"from {phrases[0]} to {phrases[1]}"
    return f"{'at' if edges[0].startswith('any') else 'on' if edges[0].startswith('index') else 'in the'} {phrases[0]}"


def _describe_derived(derived: Derived, definitions: Definitions) -> str:
    def describe_censoring(text: str) -> str:
        if text == LAST_RECORD:
            return f"the last record ({', '.join(definitions.record_tables)})"
        if parse_iso_date(text):
            return text
        return f"{text} after the index" if parse_duration_days(text) else f"the next {text}"

    operand, levels = derived.operand, derived.implied_levels or ()
    match derived.operation:
        case "age_at":
            return f"age in whole years on {'the index day' if operand == 'index' else operand}"
        case "time_to":
            ends = ["death"] * (operand != "death") + [
                describe_censoring(end_condition) for end_condition in derived.until or () if end_condition != "death"
            ]
            return f"{derived.unit or 'days'} from the index to {operand}, censored at {' or '.join(ends)}"
        case "event_of":
            return f"1 if {operand} ended in its event, 0 if it was censored"
        case "formula":
            return operand
        case "cut":
            return f"{operand} cut at {format_value(derived.at)} into {format_value(levels)}"
        case "recode":
            default_level = derived.otherwise or "missing"
            return f"{operand} recoded as {format_value(derived.into)}, and anything else as {default_level}"
    return (
        f"{_SUMMARY_PHRASES.get(derived.operation, f'the {derived.operation} value of')} "
        f"{operand} {_describe_window(derived.within)}"
    )
