"""Columns computed from a released model: each row's prediction or propensity weight."""

from typing import Annotated, Literal

from pydantic import Field

from wardstar.document import Section

Quantity = Literal["prediction", "ate_weight", "att_weight", "overlap_weight"]


class Predicted(Section):
    """A column computed from the coefficients of a released regression model."""

    gives: Quantity = Field(description="Write prediction, ate_weight, att_weight or overlap_weight.")
    formula: str = Field(max_length=20_000, description="Give the formula that the model was fitted with.")
    family: Literal["gaussian", "binomial", "poisson"] = Field(description="Give the model's family.")
    missing: Literal["complete", "indicator"] = Field("complete", description="As the model was fitted.")
    coefficients: Annotated[dict[str, float], Field(max_length=1000)] = Field(
        description="Give each coefficient's estimate, by name."
    )

    def __str__(self) -> str:
        terms = ", ".join(f"{name} = {value!r}" for name, value in self.coefficients.items())
        missing_note = " (with indicators of missing values)" if self.missing == "indicator" else ""
        return (
            f"the {self.gives.replace('_', ' ')} from the {self.family} model {self.formula}{missing_note}, "
            f"with {terms}"
        )
