"""The definition of a method, and the hooks through which the hub and the nodes use it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from wardstar.data.cohorts.cohort import Cohort
from wardstar.document import Section
from wardstar.engine.local_query import LocalStep
from wardstar.engine.script import Script
from wardstar.engine.step import Step
from wardstar.spec.analysis import Analysis
lazy from wardstar.data.cohorts import builder
lazy from wardstar.engine.federation import Federation
lazy from wardstar.sandbox.handle import Sandbox

Declaration = Literal["range", "levels", "range or levels", "levels or range"]
# `dataclass` evaluates annotations but not the value of an alias, so this keeps pyarrow from being imported.
type CohortEncoder = builder.CohortEncoder


@dataclass(frozen=True)
class UserCode:
    """A researcher's source code, which each steward reviews and which runs in a sandbox at each site."""

    source: str
    module: str
    """The installed module that serves as its worker in the sandbox."""
    initialize_worker: Callable[[Sandbox, Cohort], Any]
    """Sends the cohort's params and variables, but no rows, to a started sandbox, and returns the worker handle that
    steps receive from the cohort.
    """

    @property
    def digest(self) -> str:
        """The hexadecimal SHA-256 of the source."""
        return hashlib.sha256(self.source.encode()).hexdigest()


@dataclass(frozen=True)
class Method[P: Section]:
    """An analysis method: its parameter model, the function that the hub runs, and the steps that sites may run."""

    summary: str
    leaves: str
    """A description, for stewards, of what leaves a site."""
    params: type[P]
    run: Callable[[Federation, P], Any]
    steps: tuple[Step | LocalStep, ...] = ()
    columns: Callable[[P, Analysis], Mapping[str, Declaration]] = lambda params, analysis: {}
    """Returns the columns that the method reads and the declaration that each needs.

    It may reject the analysis by raising InvalidInputError, before any budget is spent.
    """
    max_rounds: int | Callable[[P], int] | None = None
    """The limit on the number of rounds. Exact rounds cost no budget, so nothing else bounds them."""
    samples: bool = False
    """Whether the method runs private steps on Poisson samples."""
    needs_keys: bool = False
    """Whether its steps read `Cohort.keys`."""
    files: tuple[str, ...] = ()
    """The names of the params that hold the path of a local file, which is uploaded to the hub with the analysis."""
    code: Callable[[P], UserCode | None] = lambda params: None
    """Returns the user code that the params contain, if any. With user code, sensitivity is declared, not enforced."""
    pack: Callable[[Analysis, Path], Analysis] = lambda analysis, directory: analysis
    """Prepares the analysis on the researcher's machine, given the base directory of relative paths.

    It must be idempotent.
    """
    script: type[Script] | None = None
    """The hooks of a method that runs a researcher's script on the sites' raw data, in place of `steps`."""
    has_predictable_precision: bool = True
    """Whether `wardstar plan` can estimate the widths of the result's intervals from dummy data."""
    encode_cohort: CohortEncoder | None = None
    """Builds the cohort from a site's patient table, for a method that also needs the excluded rows."""

    def get_round_limit(self, params: P) -> int | None:
        """Return the maximum number of rounds for `params`, or None if there is no limit."""
        return self.max_rounds(params) if callable(self.max_rounds) else self.max_rounds
