"""Simulation of a researcher's script or model, in the strongest sandbox available on this machine."""

import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from wardstar.data.cohorts.cohort import Cohort
from wardstar.data.sources.directory import DirectorySource
from wardstar.engine.federation import Federation
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.script import SandboxFactory
from wardstar.engine.validation import ValidatedAnalysis, load_script
from wardstar.errors import InvalidInputError, SandboxError
from wardstar.paths import get_simulation_storage_directory
from wardstar.sandbox.handle import Runner, Sandbox
from wardstar.sandbox.process import UnconfinedRunner
from wardstar.sandbox.settings import SandboxSettings
from wardstar.spec.analysis import Analysis

_UNSANDBOXED_WARNING = "This machine has no sandbox, so your code ran unsandboxed. A node would confine it."


def build_script_federation(
    spec: Analysis, sites: Mapping[str, Any], sandboxes: ExitStack, seed: int | None, image: str | None
) -> Federation:
    """Start a sandbox for each site's analyzer and for the aggregator, and return their simulated federation.

    The sandboxes stop when `sandboxes` closes. Raise InvalidInputError if a site is not a file or directory.
    """
    runner = select_runner(image)
    script = load_script(spec, runner)
    if not all(isinstance(site, DirectorySource) for site in sites.values()):
        raise InvalidInputError(
            f"a script's sites are files or directories; for data in memory, {script.in_memory_hint}"
        )
    job = ValidatedAnalysis.validate_analysis(script.resolve_analysis(spec))
    run_id, names = secrets.token_hex(4), list(sites)

    def make_sandbox_factory(site: str | None) -> SandboxFactory:
        storage = get_simulation_storage_directory() / script.get_storage_name(site)
        return partial(_start_sandbox, runner, sandboxes, storage=storage)

    analyzers = {
        name: script.start_analyzer(make_sandbox_factory(name), run_id, names, name, script.fetch_data(source))
        for name, source in sites.items()
    }
    aggregator = script.start_aggregator(make_sandbox_factory(None), run_id, names, redact_errors=False)
    federation = build_simulated_federation(job, analyzers, aggregator, seed=seed)
    if isinstance(runner, UnconfinedRunner):
        federation.warn(_UNSANDBOXED_WARNING)
    return federation


def attach_sandbox_workers(
    job: ValidatedAnalysis, cohorts: Mapping[str, Cohort], sandboxes: ExitStack, image: str | None
) -> tuple[dict[str, Cohort], list[str]]:
    """Return the cohorts with a sandbox worker attached for the user's model, and a warning if it runs unconfined."""
    runner = select_runner(image, for_training=True)
    cohorts_with_workers = {
        name: job.attach_sandbox_worker(cohort, partial(_start_sandbox, runner, sandboxes))
        for name, cohort in cohorts.items()
    }
    return cohorts_with_workers, [_UNSANDBOXED_WARNING] * isinstance(runner, UnconfinedRunner)


def _start_sandbox(runner: Runner, sandboxes: ExitStack, module: str, storage: Path | None = None) -> Sandbox:
    return sandboxes.enter_context(runner.start(module, storage=storage, echo=True))


def select_runner(image: str | None = None, *, for_training: bool = False) -> Runner:
    """Return a container runner for `image` if given, else the default sandbox or, failing that, no confinement."""
    if image:
        return SandboxSettings(runner="container", image=image).build_runner(for_training=for_training)
    try:
        (runner := SandboxSettings().build_runner(for_training=for_training)).check_available()
    except SandboxError:
        return UnconfinedRunner()
    return runner
