"""The `wardstar run` command."""

from functools import partial
from typing import Annotated

from typer import Option

from wardstar.client.hub_client import Client
from wardstar.client.progress import follow_analysis
from wardstar.engine.uploads import resolve_file_paths
from wardstar.errors import InvalidInputError
from wardstar.outcome import Outcome
from wardstar.spec.loading import read_analysis
from wardstar.studies.runner import run_study
from wardstar.studies.study_file import is_study_file
from wardstar_cli.display import print_json, print_stderr, print_stdout, report_study_outcome
from wardstar_cli.options import AnalysisFileArgument, JsonOption, OutOption
from wardstar_cli.result import output_result


def command(
    file: AnalysisFileArgument,
    as_json: JsonOption = False,
    out: OutOption = None,
    dataset: Annotated[str | None, Option(envvar="WARDSTAR_DATASET", help="Overrides the file's.")] = None,
    site: Annotated[list[str] | None, Option(metavar="NAME", help="Overrides the file's; repeat it.")] = None,
    study: Annotated[str | None, Option(metavar="ID", help="Run it within this study, or resume it.")] = None,
    purpose: Annotated[str | None, Option(help="Shown to the stewards.")] = None,
    detach: Annotated[bool, Option("--detach", help="Print its id, and do not wait.")] = False,
) -> None:
    """Run an analysis or a whole study on the hub that you are logged in to."""
    if is_study_file(file):
        if detach:
            raise InvalidInputError("this command runs a study's analyses one by one, so it must wait; remove --detach")
        with Client() as client:
            options = {"dataset": dataset, "sites": site or None, "purpose": purpose}
            outcome = run_study(
                client, file, out=out, resume=study, wait=partial(_follow_study_analysis, client), **options
            )
        report_study_outcome(outcome, as_json)
        return
    analysis = read_analysis(file, dataset=dataset, sites=site or None, study=study, purpose=purpose)
    analysis = resolve_file_paths(analysis, file)
    with Client() as client:
        status = client.submit(analysis)
        if detach:
            print_json(status) if as_json else print_stdout(status.id)
        else:
            output_result(client, follow_analysis(client, status.id), as_json, out)


def _follow_study_analysis(client: Client, study_id: str, name: str, analysis_id: str) -> Outcome:
    print_stderr(f"{name} (if the study stops here, go on with `--study {study_id}`)")
    return follow_analysis(client, analysis_id)
