"""The `by` param of the descriptive methods: its validation, the structure of grouped results, and their tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from wardstar.document import Section
from wardstar.engine.federation import Federation
from wardstar.errors import InvalidInputError
from wardstar.exhibits import Cell, Paragraph, Series, Table
from wardstar.method import Declaration, Estimate, Variables
from wardstar.spec.analysis import Analysis, Column
from wardstar_methods.shared.intervals import is_uninformative

MAX_LEVELS = 200
INTERVAL_COLUMNS = ["low", "high"]

NumericColumn = Annotated[Column, Field(description="Name a numeric column that has a `range` under `variables`.")]


class GroupByParams(Section):
    """Params of a method whose result can be given for each level of a column."""

    by: Column | None = Field(None, description="Give the result for each level of this column. It costs nothing more.")

    def declare_columns(self, analysis: Analysis, *columns: tuple[str | None, Declaration]) -> dict[str, Declaration]:
        """Return the declarations that `columns` and `by` require. Entries whose column is None are skipped.

        Raise InvalidInputError if a column occurs twice or has more than MAX_LEVELS levels.
        """
        declarations: dict[str, Declaration] = {}
        for column, declaration in (*columns, (self.by, "levels")):
            if column is None:
                continue
            if column in declarations:
                raise InvalidInputError.for_field("params", f"`{column}` is named twice; keep one")
            if len(get_levels(analysis.variables, column)) > MAX_LEVELS:
                raise InvalidInputError.for_field(
                    f"variables.{column}.levels", f"has more than {MAX_LEVELS}; merge some"
                )
            declarations[column] = declaration
        return declarations


def get_levels(variables: Variables, column: str | None) -> tuple[str, ...]:
    """Return the declared levels of `column`, or an empty tuple if it is None or has no levels."""
    return (variables[column].levels or ()) if column and column in variables else ()


def get_range(variables: Variables, column: str) -> tuple[float, float]:
    """Return the declared (low, high) range of `column`, which must have one."""
    bounds = variables[column].range
    assert bounds is not None
    return bounds


@dataclass(frozen=True)
class GroupedResults[T]:
    """A method's result for each level of the column `by`. Without `by`, there is one level, the empty string."""

    by: str | None
    by_level: Mapping[str, T | None]
    """None marks a group that is suppressed or has no patients."""

    @classmethod
    def from_values(cls, federation: Federation, by: str | None, values: Iterable[T | None]) -> GroupedResults[T]:
        """Pair `values` with the declared levels of `by`, in order."""
        return cls(by, dict(zip(get_levels(federation.variables, by) or ("",), values, strict=True)))

    @property
    def result(self) -> Any:
        """The value that the method returns: all groups if there is a `by` column, otherwise the single result."""
        return {"by": self.by, "groups": self.by_level} if self.by else self.by_level[""]

    def list_visible(self) -> list[tuple[str, T]]:
        """Return the (level, result) pairs of the groups that have a result."""
        return [(level, result) for level, result in self.by_level.items() if result is not None]

    def format_title(self, title: str, level: str | None = None) -> str:
        """Return `title` with the grouping column, or with one `level` of it, appended."""
        if not self.by:
            return title
        return f"{title}, by {self.by}" if level is None else f"{title}, where {self.by} is {level}"

    def build_table(
        self, name: str, title: str, columns: list[str], build_rows: Callable[[T], list[list[Cell]]]
    ) -> Table:
        """Return one table of all groups. `build_rows` returns the rows of one group's result."""
        blank_row: list[Cell] = [None] * len(columns)
        # A user's column can have the same name as a built-in header, such as `low` or `patients`.
        columns = [f"{name} (level)" if name in columns[index:] else name for index, name in enumerate(columns, 1)]
        table_rows = [
            [level, *row] if self.by else row
            for level, result in self.by_level.items()
            for row in ([blank_row] if result is None else build_rows(result))
        ]
        return Table(
            name=name,
            title=self.format_title(title),
            columns=[f"{self.by} (group)", *columns] if self.by else columns,
            rows=table_rows,
            note="A blank is withheld, or cannot be estimated." if any(None in row for row in table_rows) else "",
        )


class RoundedEstimate(BaseModel):
    """A rounded exact value with no error or interval, since more detail would reveal a suppressed count."""

    estimate: float
    std_error: None = None
    interval: None = None


def to_cells(estimate: Estimate | RoundedEstimate | None) -> list[Cell]:
    """Return the table cells [estimate, low, high]. The first is None if `estimate` is uninformative."""
    if isinstance(estimate, Estimate) and is_uninformative(estimate):
        return [None, *estimate.interval]
    return [None] * 3 if estimate is None else [estimate.estimate, *(estimate.interval or (None, None))]


def build_series(x: Iterable[str], estimates: Sequence[Estimate | RoundedEstimate | None], label: str = "") -> Series:
    """Return a chart series of `estimates` with their intervals, at the categories `x`."""
    y, low, high = ([to_cells(estimate)[index] for estimate in estimates] for index in range(3))
    return Series.model_validate({"label": label, "x": list(x), "y": y, "low": low, "high": high})


def build_methods_paragraph(federation: Federation, common_text: str, exact_text: str, private_text: str) -> Paragraph:
    """Return `common_text`, the text for the privacy mode, and a sentence on how a patient's rows are combined."""
    aggregation_text = (
        "A patient with several rows counted once, by the mean of their numbers and by their first level."
    )
    return Paragraph(text=f"{common_text} {exact_text if federation.exact else private_text} {aggregation_text}")
