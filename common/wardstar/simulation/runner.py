"""Local simulation of an analysis, with sites that approve every request and allow exact analyses."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from wardstar.data.readers.dates import DateOrder
from wardstar.data.readers.delimited import DecimalMark
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.messages import DEFAULT_MIN_SITES
from wardstar.engine.registry import is_script_method
from wardstar.engine.uploads import replace_files_with_digests
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import InvalidInputError
from wardstar.outcome import Outcome
from wardstar.simulation.local_sites import LocalSites
from wardstar.spec.loading import AnalysisLike, read_analysis
lazy from wardstar.report.saving import save_outcome
lazy from wardstar.simulation.local_code import attach_sandbox_workers, build_script_federation


def simulate(
    analysis: AnalysisLike,
    sites: Sequence[Any] | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    seed: int | None = None,
    min_cohort: int = 1,
    encoding: str = "utf-8",
    decimal: DecimalMark | None = None,
    sheet: str | None = None,
    columns: Sequence[str] = (),
    dates: DateOrder | None = None,
    views: Sequence[str | Path] = (),
    image: str | None = None,
    progress: Callable[[str], None] | None = None,
    executor: Executor | None = None,
) -> Outcome:
    """Run `analysis` on local data through the production engine, and return its outcome.

    Each site is a file, a directory or, for a built-in method, a pandas or Arrow table. With event tables, a site may
    also be a mapping from names to such tables, with the patient table as `patient`.

    The result's files are written under `out`. A `seed` makes the noise reproducible, and therefore not private. With
    `image`, user code runs in that container. Raise WardstarError wherever a real analysis would fail.
    """
    local_sites = LocalSites(sites, encoding, decimal, sheet, columns, dates, views)
    return run_simulation(local_sites, analysis, out, seed, min_cohort, image, progress, executor)


def run_simulation(
    sites: LocalSites,
    analysis: AnalysisLike,
    out: str | Path | None,
    seed: int | None,
    min_cohort: int = 1,
    image: str | None = None,
    progress: Callable[[str], None] | None = None,
    executor: Executor | None = None,
) -> Outcome:
    """Run `analysis` on `sites` and return its outcome. The other parameters are those of `simulate`."""
    spec, uploads = replace_files_with_digests(read_analysis(analysis, sites=list(sites.by_name)), analysis)
    with ExitStack() as sandboxes:
        if is_script_method(spec.method):
            federation = build_script_federation(spec, sites.open_sources(spec.patient), sandboxes, seed, image)
        else:
            job = ValidatedAnalysis.validate_analysis(spec)
            cohorts, warnings = sites.load_cohorts(job)
            if job.code:
                if executor:
                    raise InvalidInputError("a model of your own runs in sandboxes on this machine; give no executor")
                cohorts, sandbox_warnings = attach_sandbox_workers(job, cohorts, sandboxes, image)
                warnings += sandbox_warnings
            federation = build_simulated_federation(job, cohorts, seed=seed, min_cohort=min_cohort, executor=executor)
            for warning in warnings:
                federation.warn(warning)
        if len(sites.by_name) < DEFAULT_MIN_SITES:
            federation.warn(f"By default, nodes refuse an analysis of fewer than {DEFAULT_MIN_SITES} sites.")
        if seed is not None:
            federation.warn("The noise came from a seed, so this result is not private.")
        federation.uploads = uploads
        if progress:
            federation.on_progress = lambda line, curve: progress(line)
        outcome, files = federation.run()
    if out is not None:
        save_outcome(outcome, Path(out), files.__getitem__)
    return outcome
