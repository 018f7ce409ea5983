"""Validation of a follow-up time column, for every time-to-event method."""

from wardstar.errors import InvalidInputError
from wardstar.method import Variables


def validate_follow_up(variables: Variables, time: str) -> None:
    """Raise InvalidInputError if `time` is declared with `outside: missing`, which would bias survival downwards."""
    if time in variables and variables[time].outside == "missing":
        problem = "would leave out those who were followed longest, and so lower survival"
        raise InvalidInputError.for_field(
            f"variables.{time}.outside", f"{problem}; write `clip`, which censors them at the end"
        )
