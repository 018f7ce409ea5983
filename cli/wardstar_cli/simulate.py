"""The `wardstar simulate` command."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from wardstar_cli.display import print_progress_line, report_outcome, report_study_outcome
from wardstar_cli.options import AnalysisFileArgument, JsonOption, OutOption
from wardstar_cli.startup import defer_pandas_import
lazy from wardstar.simulation.runner import simulate
lazy from wardstar.studies.runner import simulate_study
lazy from wardstar.studies.study_file import is_study_file


def command(
    file: AnalysisFileArgument,
    site: Annotated[list[Path], Option(metavar="PATH", help="A file or directory; repeat it for each site.")],
    as_json: JsonOption = False,
    out: OutOption = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the noise repeatable, and so not private.")] = None,
    min_cohort: Annotated[int, Option(min=1, help="Simulate a steward's limit on exact results.")] = 1,
    encoding: Annotated[str, Option(help="Of the sites' text files.")] = "utf-8",
    decimal: Annotated[Literal[".", ","] | None, Option(help="Disambiguates numbers such as 1,234.")] = None,
    dates: Annotated[
        Literal["day-first", "month-first"] | None, Option(help="Disambiguates dates such as 03/04/2020.")
    ] = None,
    sheet: Annotated[str | None, Option(help="The sheet with the data, in a workbook of several.")] = None,
    columns: Annotated[str, Option(metavar="A,B,…", help="The columns' names, for files with no header.")] = "",
    view: Annotated[list[Path] | None, Option(metavar="PATH", help="A ViewDefinition that the sites have.")] = None,
    image: Annotated[str | None, Option(help="Run your own code in this container image.")] = None,
) -> None:
    """Simulate an analysis or a study on local files, with stewards who approve everything."""
    defer_pandas_import()
    options: dict[str, Any] = {
        "out": out,
        "seed": seed,
        "min_cohort": min_cohort,
        "encoding": encoding,
        "decimal": decimal,
        "dates": dates,
        "sheet": sheet,
        "columns": columns.split(",") if columns else (),
        "views": view or (),
        "image": image,
        "progress": print_progress_line,
    }
    if is_study_file(file):
        report_study_outcome(simulate_study(file, site, **options), as_json)
    else:
        report_outcome(simulate(file, site, **options), as_json)
