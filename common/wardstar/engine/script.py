"""The hooks of a method that runs a researcher's script on each site's raw data, through `Federation.gather`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Protocol, Self

from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis
lazy from wardstar.data.sources.base import Source
lazy from wardstar.sandbox.handle import Runner, Sandbox

type Analyzer = Callable[[wire.Buffer], wire.Buffer]
"""A script's part at a site, which maps the encoded broadcast to its encoded result."""

type SandboxFactory = Callable[[str], Sandbox]
"""Starts a sandbox that runs the named module. The sandbox's storage and lifetime belong to the factory."""


class Aggregator(Protocol):
    """A script's part at the hub."""

    def resume(self) -> Any:
        """Return the aggregate to broadcast in the first round, or None."""

    def aggregate(self, results: list[bytearray]) -> Any:
        """Return the aggregate of the sites' encoded results."""

    def has_converged(self, released: Any) -> bool:
        """End the round with the `released` aggregate, and return whether the analysis is finished."""


class Script(Protocol):
    """The script of one analysis, as the hub, the nodes and a simulation use it.

    A resolved analysis has exactly two params: `script`, the source, and `settings`, which the hub read from it.
    Reports recognize a script by these, so they need no installed method.
    """

    in_memory_hint: ClassVar[str]
    """The advice for a user who simulates a script on in-memory tables, which a script cannot read."""

    # Submission and validation

    @classmethod
    def load(cls, params: Any, runner: Runner) -> Self:
        """Return the script of submitted `params`, reading its settings in a sandbox from `runner`.

        Raise InvalidInputError if it fails to load.
        """

    @classmethod
    def from_params(cls, params: Any) -> Self:
        """Return the script of resolved `params` without executing it. Raise InvalidInputError if they are not."""

    def resolve_analysis(self, analysis: Analysis, *, hub_is_trusted: bool = True) -> Analysis:
        """Return `analysis` with the params and privacy that follow from the script.

        `hub_is_trusted` is whether every site lets the hub add the noise.
        """

    def validate_analysis(self, analysis: Analysis) -> None:
        """Raise InvalidInputError if a field of `analysis` conflicts with the script."""

    def get_privacy_hint(self, distrusting_sites: Sequence[str]) -> str:
        """Return advice on making the script private, for when a site allows no exact analysis."""

    # Cost

    @property
    def round_epsilon(self) -> float | None:
        """The pure ε of each noisy result, or None if the script asks for no noise."""

    @property
    def max_rounds(self) -> int:
        """The limit on the number of rounds."""

    # The steward's review

    @property
    def source(self) -> str:
        """The source code."""

    def build_review_facts(self, analysis: Analysis) -> dict[str, str]:
        """Return labelled statements of what the script reads, keeps and releases."""

    # Execution

    @property
    def reads_raw_files(self) -> bool:
        """Whether the script reads whole files, which a FHIR server lacks and to which no opt-out can be applied."""

    def fetch_data(self, source: Source, opted_out_ids: Collection[str] = ()) -> Any:
        """Return the analyzer's input from a site's `source`, as a value that the wire format can encode."""

    def get_storage_name(self, site: str | None) -> str:
        """Return the name of the storage directory of `site`, or of the aggregator if None, in a simulation."""

    def start_analyzer(
        self, start_sandbox: SandboxFactory, analysis_id: str, sites: Sequence[str], site: str, data: Any
    ) -> Analyzer:
        """Start the analyzer of `site` on the result of `fetch_data`."""

    def start_aggregator(
        self, start_sandbox: SandboxFactory, analysis_id: str, sites: Sequence[str], *, redact_errors: bool
    ) -> Aggregator:
        """Start the aggregator. With `redact_errors`, its errors omit any text that could quote a site's result."""
