"""Sequential execution of a study file's analyses, in simulation or on a hub, with one combined report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from wardstar.engine.uploads import replace_files_with_digests, resolve_file_paths
from wardstar.errors import AnalysisFailedError, InvalidInputError, WardstarError
from wardstar.outcome import Outcome, Status
from wardstar.spec.analysis import Analysis
from wardstar.studies.study_file import StudyFile, StudyLike, read_study
lazy from wardstar.client.hub_client import Client
lazy from wardstar.report import render
lazy from wardstar.report.saving import archive_previous_result
lazy from wardstar.simulation.local_sites import LocalSites
lazy from wardstar.simulation.runner import run_simulation

_COMPARED_FIELDS = (
    *("method", "params", "where", "variables", "rows_per_patient"),
    *("events", "cohort", "derive", "predict", "privacy"),
)


class StudyOutcome(BaseModel):
    """The outcome of a study and of each analysis that ran."""

    id: str | None = None
    status: Status
    purpose: str
    analyses: dict[str, Outcome]
    """The outcomes by analysis name, up to and including the first that did not complete."""


def simulate_study(
    study: StudyLike,
    sites: Sequence[Any] | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    seed: int | None = None,
    **options: Any,
) -> StudyOutcome:
    """Simulate a study's analyses in order. It accepts the options of `simulate`, and raises in the same cases."""
    study_file = read_study(study)
    study_file.build_specification()
    reader_options = {field.name: options.pop(field.name) for field in fields(LocalSites) if field.name in options}
    local_sites = LocalSites(sites, **reader_options)

    def simulate_analysis(name: str, analysis: Analysis) -> Outcome:
        analysis_seed = (
            None if seed is None else seed * len(study_file.analyses) + list(study_file.analyses).index(name)
        )
        output_directory = None if out is None else Path(out, name)
        try:
            return run_simulation(
                local_sites, resolve_file_paths(analysis, study), output_directory, analysis_seed, **options
            )
        except WardstarError as error:
            raise AnalysisFailedError(f"analyses.{name}: {error}") from None

    with local_sites.cache_snapshots():
        return _run_in_order(study_file, simulate_analysis, out)


def run_study(
    client: Client,
    study: StudyLike,
    *,
    out: str | Path | None = None,
    resume: str | None = None,
    wait: Callable[[str, str, str], Outcome] | None = None,
    **overrides: Any,
) -> StudyOutcome:
    """Open a study on the hub, run its analyses in order, and close it if all of them complete.

    If `resume` is the id of an open study, its completed and open analyses are reused. `wait` replaces `client.wait`,
    and receives the study's id and the analysis's name and id.
    """
    study_file = read_study(study, **overrides)
    specification = study_file.build_specification()
    study_id = resume or client.open_study(specification.model_dump()).id
    existing_ids = [
        status.id
        for status in reversed(client.analyses(limit=1000) if resume else [])
        if status.study == study_id and (status.is_open or status.status == "completed")
    ]

    def run_analysis(name: str, analysis: Analysis) -> Outcome:
        analysis, files = replace_files_with_digests(analysis.model_copy(update={"study": study_id}), study)
        if existing_ids:
            analysis_id = existing_ids.pop(0)
        else:
            client.upload(files)
            analysis_id = client.submit(analysis).id
        outcome = wait(study_id, name, analysis_id) if wait else client.wait(analysis_id)
        if outcome.provenance and not _is_same_analysis(analysis, Analysis.model_validate(outcome.provenance.analysis)):
            raise InvalidInputError(
                f"analyses.{name}: study {study_id} ran a different analysis; restore the original study file"
            )
        if out is not None and outcome.status == "completed":
            client.save(outcome, Path(out, name))
        return outcome

    outcome = _run_in_order(study_file, run_analysis, out, study_id)
    if outcome.status == "completed":
        client.close_study(study_id)
    return outcome


def _run_in_order(
    study_file: StudyFile,
    run_analysis: Callable[[str, Analysis], Outcome],
    out: str | Path | None,
    id: str | None = None,
) -> StudyOutcome:
    if out is not None:
        archive_previous_result(Path(out), id)
    outcomes: dict[str, Outcome] = {}
    for name in study_file.analyses:
        analysis = study_file.build_analysis(name, outcomes).analysis
        outcomes[name] = run_analysis(name, analysis)
        outcomes[name].warnings.extend(_iter_model_warnings(study_file, analysis, outcomes))
        if outcomes[name].status != "completed":
            break
    outcome = StudyOutcome(id=id, status=outcomes[name].status, purpose=study_file.purpose, analyses=outcomes)
    if out is not None:
        Path(out, "outcome.json").write_text(outcome.model_dump_json(indent=2), encoding="utf-8")
        Path(out, "report.html").write_text(render(outcomes, study_file.purpose, study_file.ethics), encoding="utf-8")
    return outcome


def _iter_model_warnings(study_file: StudyFile, analysis: Analysis, outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    """Yield a warning for each undetermined or unconverged model whose predictions `analysis` uses."""
    for column in analysis.predict:
        model = study_file.predict[column].model
        fit, origin = outcomes[model].result, f"`{column}` comes from the model `{model}`, which"
        hint = "so this result may be wrong; simplify that model, or check how its columns are coded."
        if fit["undetermined"]:
            yield f"{origin} could not determine {', '.join(f'`{term}`' for term in fit['undetermined'])}, {hint}"
        elif not fit["converged"]:
            yield f"{origin} did not converge, {hint}"


def _is_same_analysis(requested: Analysis, executed: Analysis) -> bool:
    return all(getattr(requested, field) == getattr(executed, field) for field in _COMPARED_FIELDS)
