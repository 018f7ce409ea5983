"""The plug-in API: a method is a sequential function at the hub that calls installed steps at the nodes."""

from pydantic import BaseModel

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.federation import Federation, Release
from wardstar.engine.local_query import LocalQueryContext, LocalStep
from wardstar.engine.method import Declaration, Method, UserCode
from wardstar.engine.script import Script
from wardstar.engine.step import Step, Variables

__all__ = [
    "Cohort",
    "Declaration",
    "Estimate",
    "Federation",
    "LocalQueryContext",
    "LocalStep",
    "Method",
    "Release",
    "Script",
    "Step",
    "UserCode",
    "Variables",
]


class Estimate(BaseModel):
    """A point estimate with its standard error and 95% confidence interval."""

    estimate: float
    std_error: float
    interval: tuple[float, float]
    """The lower and upper bound of the 95% confidence interval."""
