"""In-process execution of a script on in-memory data, so that debuggers and tracebacks work."""

import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import ScriptError
from wardstar.paths import get_simulation_storage_directory
from wardstar.spec.analysis import Analysis
from wardstar.star.flame_api import AGGREGATOR, PartyContext, get_node_id
from wardstar.star.method import run_until_converged
from wardstar.star.party import ScriptDefinition, build_script
from wardstar.star.remote import RemoteParty
from wardstar.star.results import save_output, split_outputs
from wardstar.star.roles import StarAggregator, StarAnalyzer
from wardstar.star.script import StarScript
from wardstar.star.settings import DEFAULT_MAX_ROUNDS, ScriptSettings


class StarModelTester:
    """A local test of a script. The constructor runs it with one node per entry of `data_splits`, and sets `result`."""

    def __init__(
        self,
        data_splits: Sequence[Any],
        analyzer: type[StarAnalyzer],
        aggregator: type[StarAggregator],
        data_type: str,
        node_roles: list[str] | None = None,
        query: str | list[str] | None = None,
        simple_analysis: bool = True,
        output_type: str | list[str] = "str",
        multiple_results: bool = False,
        filename: str | list[str] | None = None,
        stream_log_level: int = 20,
        analyzer_kwargs: dict[str, Any] | None = None,
        aggregator_kwargs: dict[str, Any] | None = None,
        load_checkpoint: int | None = None,
        local_storage_dir: str | Path | None = None,
        epsilon: float | None = None,
        sensitivity: float | None = None,
        result_filepath: str | list[str] | None = None,
        *,
        checkpoint_filter: list[str] | None = None,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
        seed: int | None = None,
    ) -> None:
        filename = filename or result_filepath
        if set(node_roles or ()) - {"default", "aggregator"}:
            raise ScriptError("node_roles in the Star pattern are 'default' and 'aggregator'")
        self.result = run_locally(build_script(locals()), data_splits, local_storage_dir, seed)


def run_locally(
    script: ScriptDefinition, splits: Sequence[Any], storage: str | Path | None, seed: int | None = None
) -> Any:
    """Run `script` in this process with one site per entry of `splits`, and return its result.

    Its outputs are printed or saved. As in FLAME's tester, only the final result is noised. Raise ScriptError if
    `splits` is empty.
    """
    if not len(splits):
        raise ScriptError("data_splits is empty; give one entry for each node")
    sites = tuple(f"node-{index:04}" for index in range(len(splits)))
    analysis_id = secrets.token_hex(4)

    def create_stub(party: str, data: Any = None) -> RemoteParty:
        directory = Path(storage or get_simulation_storage_directory()) / get_node_id(party)
        context = PartyContext(analysis_id, party, sites)
        return RemoteParty(script.create_party(context, directory, data, testing=True).handle_message)

    final_noise_settings = script.settings.model_copy(update={"noise": "final"})
    job = ValidatedAnalysis.validate_analysis(
        StarScript("", final_noise_settings).resolve_analysis(Analysis(method="star", sites=sites))
    )
    site_data = (_filter_by_query(data, script.settings) for data in splits)
    analyzers = {site: create_stub(site, data).analyze for site, data in zip(sites, site_data, strict=True)}
    federation = build_simulated_federation(job, analyzers, create_stub(AGGREGATOR), seed=seed)
    result, stop_warning = run_until_converged(federation, job.params.settings)

    outputs, warnings = split_outputs(result, script.settings)
    for note in filter(None, [stop_warning, *warnings, _describe_production_noise(script.settings, federation.rounds)]):
        print(f"Note: {note}", file=sys.stderr)
    for output in outputs:
        if output.filename:
            save_output(Path(output.filename), output.to_bytes())
        else:
            print(f"Final {output.label}: {output.value}")
    return result


def _filter_by_query(data: Any, settings: ScriptSettings) -> Any:
    """Keep only the queried keys if `data` is a list of dicts.

    Return `data` unchanged otherwise, or if no key matches.
    """
    if not (isinstance(data, list) and all(isinstance(source, dict) for source in data)):
        return data
    filtered = [{key: value for key, value in source.items() if key in settings.query} for source in data]
    return list(filter(None, filtered)) or data


def _describe_production_noise(settings: ScriptSettings, round_count: int) -> str | None:
    if settings.epsilon is None:
        return None
    return (
        "The tester noised the last result only. A real federation noises every round before anyone sees it, "
        f"and would charge ε = {settings.epsilon:g} for each of these {round_count}."
    )
