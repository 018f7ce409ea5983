"""Tables, charts and text that present a result. They are data, so a terminal, report or console can render them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator


def _to_json_scalar(value: Any) -> Any:
    """Convert a numpy scalar to Python and a non-finite float to None, so that a simulation matches a hub's JSON."""
    scalar = value.item() if hasattr(value, "item") else value
    return None if isinstance(scalar, float) and not math.isfinite(scalar) else scalar


Cell = Annotated[str | int | float | None, BeforeValidator(_to_json_scalar)]
Value = Annotated[float | None, BeforeValidator(_to_json_scalar)]


class Table(BaseModel, defer_build=True):
    """A table of results.

    Columns named with `low` and `high` set the precision of the values between them, and `p_value` has its own format.
    """

    kind: Literal["table"] = "table"
    name: str = Field(pattern=r"^[a-z][a-z0-9_]*$", description="The name of its CSV file and data frame.")
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str = ""

    @model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"every row of `{self.name}` needs {len(self.columns)} cells")
        return self


class Series(BaseModel, defer_build=True):
    """One series of a chart, with optional interval bounds `low` and `high`."""

    label: str = ""
    x: list[float] | list[str]
    y: list[Value]
    low: list[Value] | None = None
    high: list[Value] | None = None

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        if any(values is not None and len(values) != len(self.x) for values in (self.y, self.low, self.high)):
            raise ValueError("a series needs one value for each `x`")
        return self


class Counts(BaseModel, defer_build=True):
    """Counts shown below a chart's axis, such as the numbers at risk."""

    title: str
    x: list[float]
    rows: list[list[Cell]] = Field(description="One for each series.")


class Chart(BaseModel, defer_build=True):
    """A chart of one or more series. A forest plot lists its labels `x` downwards, and its estimates `y` across."""

    kind: Literal["line", "step", "bar", "scatter", "forest"]
    title: str
    x_label: str = ""
    y_label: str = ""
    series: list[Series]
    log: bool = Field(False, description="Whether `y` has a logarithmic axis.")
    reference: Value = Field(None, description="A value of `y` to mark, such as no effect.")
    limits: tuple[float, float] | None = Field(None, description="The range of `y`. Default: to fit the series.")
    counts: Counts | None = None


class Heatmap(BaseModel, defer_build=True):
    """A matrix of values, coloured on a scale between `limits`."""

    kind: Literal["heatmap"] = "heatmap"
    title: str
    rows: list[str]
    columns: list[str]
    values: list[list[Value]]
    limits: tuple[float, float]


class Paragraph(BaseModel, defer_build=True):
    """A description of what was computed and how, for the methods section of a paper."""

    kind: Literal["paragraph"] = "paragraph"
    text: str


Exhibit = Annotated[Table | Chart | Heatmap | Paragraph, Field(discriminator="kind")]
