"""The `Script` hooks of a Star script."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from wardstar.engine.script import Aggregator, Analyzer, SandboxFactory
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import Analysis, Budget
from wardstar.star.flame_api import AGGREGATOR, PartyContext, get_node_id
from wardstar.star.settings import ScriptParams, ScriptSettings
lazy from wardstar.data.sources.base import Source
lazy from wardstar.sandbox.handle import Runner
lazy from wardstar.star.remote import WORKER_MODULE, initialize_script, read_settings


@dataclass(frozen=True)
class StarScript:
    """A script's source and the arguments that it passes to its model. `Script` documents the hooks."""

    source: str
    settings: ScriptSettings

    in_memory_hint: ClassVar[str] = "use StarModelTester"

    @classmethod
    def load(cls, params: ScriptParams, runner: Runner) -> Self:
        """Execute the script in a sandbox up to its model's constructor, ignoring any submitted settings."""
        return cls(params.script, read_settings(params.script, runner))

    @classmethod
    def from_params(cls, params: ScriptParams) -> Self:
        """Return the script with the settings that the hub read."""
        if params.settings is None:
            raise InvalidInputError.for_field("params.settings", "the script's settings have not been read")
        return cls(params.script, params.settings)

    def resolve_analysis(self, analysis: Analysis, *, hub_is_trusted: bool = True) -> Analysis:
        """Return a copy of `analysis` with the params, round limit and privacy budget that follow from the settings.

        An explicit `privacy.epsilon` caps the total over all rounds. Raise InvalidInputError if it is less than one
        round's cost, or if it is given although `hub_is_trusted` is false.
        """
        settings = self.settings
        max_rounds = 1 if settings.simple_analysis else settings.max_rounds
        privacy = analysis.privacy
        if settings.can_be_private and settings.epsilon and privacy != "exact":
            if isinstance(privacy, Budget):
                max_rounds = int(min(max_rounds, privacy.epsilon / settings.epsilon + 1e-9))
                if not max_rounds:
                    raise InvalidInputError.for_field(
                        "privacy.epsilon", f"one round costs {settings.epsilon:g}; raise it to that"
                    )
                if not hub_is_trusted:
                    hint = "leave `privacy` out to run it as an exact analysis, or name other `sites`"
                    raise InvalidInputError.for_field(
                        "privacy", f"a site does not trust the hub with its result; {hint}"
                    )
            noise_by = privacy.noise_by if isinstance(privacy, Budget) else None
            total_budget = Budget(epsilon=min(settings.epsilon * max_rounds, 1e9), noise_by=noise_by)
            privacy = total_budget if hub_is_trusted else "exact"
        params = ScriptParams(script=self.source, settings=settings.model_copy(update={"max_rounds": max_rounds}))
        return analysis.model_copy(update={"params": params.model_dump(mode="json"), "privacy": privacy or "exact"})

    def validate_analysis(self, analysis: Analysis) -> None:
        """Raise InvalidInputError if a field of `analysis` conflicts with the script."""
        for field in ("where", "variables", "dropouts"):
            if getattr(analysis, field):
                raise InvalidInputError.for_field(
                    field, "does not apply to a script, which reads its own data; remove it"
                )
        if analysis.sites and (proxy_count := self.settings.num_proxy_nodes) > len(analysis.sites):
            raise InvalidInputError.for_field(
                "sites", f"{proxy_count} proxies need as many sites; lower `num_proxy_nodes`"
            )
        if isinstance(analysis.privacy, Budget):
            if not self.settings.can_be_private:
                hint = "give StarLocalDPModel an epsilon and a sensitivity, or write `privacy: exact`"
                raise InvalidInputError.for_field("privacy", f"the script does not noise every round; {hint}")
            if analysis.privacy.noise_by == "sites":
                raise InvalidInputError.for_field(
                    "privacy.noise_by", "a script's aggregator runs at the hub; remove it"
                )
        if analysis.has_definitions or analysis.predict:
            raise InvalidInputError("a script reads the data itself; remove `cohort`, `derive` and `predict`")

    def get_privacy_hint(self, distrusting_sites: Sequence[str]) -> str:
        """Return advice on making the script private."""
        if self.settings.can_be_private and distrusting_sites:
            names = ", ".join(distrusting_sites)
            return f"a script counts as one when a site does not trust the hub ({names}); name other sites"
        return "use StarLocalDPModel with an epsilon and noise on every round, or ask its steward"

    @property
    def round_epsilon(self) -> float | None:
        """The model's `epsilon`."""
        return self.settings.epsilon

    @property
    def max_rounds(self) -> int:
        """The model's `max_rounds`, which `resolve_analysis` may have lowered."""
        return self.settings.max_rounds

    def build_review_facts(self, analysis: Analysis) -> dict[str, str]:
        """Return the script's query, digest, round limit, storage and noise."""
        settings = self.settings
        default_scope = "every file of the dataset" if self.reads_raw_files else "nothing"
        facts = {
            "It reads": f"{', '.join(settings.query) or default_scope} ({settings.data_type}), with all columns",
            "Code": f"SHA-256 {hashlib.sha256(self.source.encode()).hexdigest()}; it runs in the sandbox",
        }
        if analysis.privacy == "exact":
            facts["Rounds"] = f"up to {settings.max_rounds}"
        facts["It may keep"] = "files here and at the hub, for later scripts of this requester on this dataset"
        if settings.epsilon:
            noised_rounds = "every round's" if settings.can_be_private else "only the last"
            facts["Noise"] = (
                f"the hub adds noise to {noised_rounds} result, for ε = {settings.epsilon:g} and a sensitivity of "
                f"{settings.sensitivity:g}. That is declared by the author, not enforced: check it in the code"
            )
        return facts

    @property
    def reads_raw_files(self) -> bool:
        """Whether the model's `data_type` is `s3`."""
        return self.settings.data_type == "s3"

    def fetch_data(self, source: Source, opted_out_ids: Collection[str] = ()) -> Any:
        """Return the analyzer's `data` argument: a list with one dict per source, or None for FHIR with no query."""
        queries = self.settings.query
        if self.reads_raw_files:
            return [source.read_objects(queries)]
        return [{query: source.search_resources(query, opted_out_ids) for query in queries}] if queries else None

    def get_storage_name(self, site: str | None) -> str:
        """Return the party's FLAME node id."""
        return get_node_id(site or AGGREGATOR)

    def start_analyzer(
        self, start_sandbox: SandboxFactory, analysis_id: str, sites: Sequence[str], site: str, data: Any
    ) -> Analyzer:
        """Instantiate the script's analyzer class in a sandbox."""
        context = PartyContext(analysis_id, site, sites)
        return initialize_script(start_sandbox(WORKER_MODULE), self.source, context, data).analyze

    def start_aggregator(
        self, start_sandbox: SandboxFactory, analysis_id: str, sites: Sequence[str], *, redact_errors: bool
    ) -> Aggregator:
        """Instantiate the script's aggregator class in a sandbox."""
        context = PartyContext(analysis_id, AGGREGATOR, sites)
        return initialize_script(start_sandbox(WORKER_MODULE), self.source, context, redact_errors=redact_errors)
