"""The data dictionaries that sites publish, and the differences between their codings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from pydantic import Field

from wardstar.document import Section, parse_json, validate_document
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis, Column, Variable
from wardstar.spec.cohorts.entries import TableName
lazy from wardstar.data.readers.values import normalize_label
lazy from wardstar.engine.registry import get_method


class Description(Variable):
    """A variable as a steward publishes it, with its unit and meaning."""

    unit: str | None = Field(None, max_length=50, description="Such as `mg/dL`.")
    meaning: str | None = Field(None, max_length=500, description="What the variable measures.")

    @property
    def coding_summary(self) -> str:
        """The range or levels, the unit and the missing codes, as one line of text."""
        coding = " to ".join(map(self.format_value, self.range)) if self.range else ", ".join(self.levels or ())
        missing = f"(missing: {', '.join(self.missing)})" if self.missing else None
        return " ".join(filter(None, [coding, self.unit, missing]))


class Dictionary(Section):
    """The columns of one dataset, as its steward publishes them."""

    variables: dict[Column, Description] = Field({}, description="The columns of the patients' table.")
    tables: dict[TableName, tuple[Column, ...]] = Field({}, description="The columns of each event table.")


@lru_cache(maxsize=64)
def parse_published_dictionary(text: str) -> Dictionary:
    """Parse and validate a dictionary's JSON `text`, caching the result."""
    return validate_document(Dictionary, parse_json(text.encode()))


@dataclass(frozen=True)
class CatalogueEntry:
    """The descriptions of one variable of a dataset, from every site that publishes it."""

    name: str
    by_site: dict[str, Description]

    @property
    def disagreements(self) -> list[str]:
        """The coding differences that would give one analysis different meanings at different sites."""
        descriptions = list(self.by_site.values())
        ranges = [description.range for description in descriptions if description.range]
        if 0 < len(ranges) < len(descriptions):
            return ["a number at some sites and a category at others"]
        level_sets = {frozenset(map(normalize_label, description.levels or ())) for description in descriptions}
        missing_code_sets = {frozenset(map(normalize_label, description.missing)) for description in descriptions}
        differences = {
            "levels differ": len(level_sets) > 1,
            "a date at some sites only": len({description.dated for description in descriptions}) > 1,
            "units differ": len({description.unit.strip() for description in descriptions if description.unit}) > 1,
            "missing codes differ": len(missing_code_sets) > 1,
            "ranges do not overlap": bool(ranges) and max(low for low, _ in ranges) >= min(high for _, high in ranges),
        }
        return [message for message, differs in differences.items() if differs]

    def to_variable(self) -> Variable:
        """Return a Variable with the widest published range, or with the first site's order of levels.

        `fill` is omitted, because imputation is the researcher's choice.
        """
        fields = next(iter(self.by_site.values())).model_dump(exclude={"unit", "meaning", "fill"})
        if bounds := [bound for description in self.by_site.values() for bound in description.range or ()]:
            fields["range"] = min(bounds), max(bounds)
        return Variable.model_validate(fields)


def iter_catalogue_entries(dictionaries: Mapping[str, Dictionary]) -> Iterator[CatalogueEntry]:
    """Yield one entry per variable in name order, given each site's dictionary of one dataset."""
    for name in sorted({name for dictionary in dictionaries.values() for name in dictionary.variables}):
        by_site = {
            site: dictionary.variables[name]
            for site, dictionary in dictionaries.items()
            if name in dictionary.variables
        }
        yield CatalogueEntry(name, by_site)


def add_published_variables(analysis: Analysis, dictionaries: Mapping[str, Dictionary | None]) -> Analysis:
    """Return `analysis` with a declaration for each undeclared column that its method needs.

    A column is added only if every site publishes it with a compatible coding. `dictionaries` has an entry for each of
    the analysis's sites. Raise InvalidInputError if the method rejects the analysis.
    """
    published = {site: dictionary for site, dictionary in dictionaries.items() if dictionary}
    compatible = {
        entry.name: entry
        for entry in iter_catalogue_entries(published)
        if len(entry.by_site) == len(dictionaries) and not entry.disagreements
        if entry.name not in (*analysis.variables, *analysis.derive)
    }
    if not compatible:
        return analysis

    def declare_variables(names: Iterable[str]) -> dict[str, Variable]:
        return analysis.variables | {name: compatible[name].to_variable() for name in names if name in compatible}

    method = get_method(analysis.method)
    params = validate_document(method.params, analysis.params, within="params")
    try:
        columns = method.columns(params, analysis)
    except InvalidInputError as error:
        # A method with a formula lists its columns only once they are declared. The others must not be offered every
        # published variable, because a method may default to all declared ones.
        if not any(field == f"variables.{name}" for field, _ in error.fields for name in compatible):
            raise
        columns = method.columns(params, analysis.model_copy(update={"variables": declare_variables(compatible)}))
    if (variables := declare_variables([*columns, *analysis.predict])) == analysis.variables:
        return analysis
    return validate_document(Analysis, analysis.model_dump() | {"variables": variables})
