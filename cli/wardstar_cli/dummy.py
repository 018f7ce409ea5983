"""The `wardstar dummy` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option
lazy import pyarrow.csv
lazy import pyarrow.parquet

from wardstar.client.hub_client import Client
from wardstar.errors import WardstarError
from wardstar.spec.analysis import Analysis
from wardstar_cli.display import print_stderr, print_stdout
lazy from wardstar.data.snapshot import PATIENT_TABLE
lazy from wardstar.data.sources.files import EVENTS_DIRECTORY
lazy from wardstar.simulation.dummy_data import generate_dummy_table
lazy from wardstar.simulation.dummy_events import generate_dummy_dataset
lazy from wardstar.spec.loading import read_analysis
lazy from wardstar.studies.study_file import is_study_file, read_study
lazy from wardstar.views.streams import is_formula

MAX_ROWS_WITH_EVENTS = 100_000


def command(
    dataset: Annotated[str, Argument(help="As `wardstar sites` lists it.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets one file, or one directory, for each site.")] = Path("dummy"),
    rows: Annotated[int, Option(min=1, max=10_000_000, help="At each site.")] = 1000,
    patient: Annotated[str | None, Option(help="The column of ids. Default: the analysis's, or id.")] = None,
    file: Annotated[
        Path | None,
        Option("--for", metavar="FILE", help="An analysis or a study, for its event tables."),
    ] = None,
) -> None:
    """Write dummy site files in each site's published coding, for `wardstar simulate`."""
    if file and is_study_file(file):
        study = read_study(file)
        # All of a study's analyses share its definitions.
        analysis: Analysis | None = study.build_analysis(next(iter(study.analyses))).analysis
    else:
        analysis = read_analysis(file) if file else None
    if analysis and rows > MAX_ROWS_WITH_EVENTS:
        raise WardstarError(f"event tables are made for at most {MAX_ROWS_WITH_EVENTS:,} patients; lower --rows")
    patient = patient or (analysis and analysis.patient) or "id"
    with Client() as client:
        sites = [site for site in client.sites() if dataset.lower() in site.datasets]
    published = {
        site.name: site_dictionary for site in sites if (site_dictionary := site.dictionaries.get(dataset.lower()))
    }
    usable_dictionaries = {
        site: site_dictionary
        for site, site_dictionary in published.items()
        if site_dictionary.variables or (analysis and site_dictionary.tables)
    }
    if not usable_dictionaries:
        raise WardstarError(
            f"no site publishes a dictionary of `{dataset}`; its stewards can run `wardstar node describe`"
        )
    site_paths = (out / (site + suffix) for site in usable_dictionaries for suffix in ("", ".csv", ".parquet"))
    if existing_paths := [path for path in site_paths if path.exists()]:
        raise WardstarError(f"{existing_paths[0]} exists; give another --out")
    out.mkdir(parents=True, exist_ok=True)
    for site, dictionary in usable_dictionaries.items():
        seed = list(site.encode())
        if analysis:
            (out / site / EVENTS_DIRECTORY).mkdir(parents=True)
            for name, table in generate_dummy_dataset(dictionary, analysis, rows, patient, seed).items():
                directory = out / site if name == PATIENT_TABLE else out / site / EVENTS_DIRECTORY
                pyarrow.parquet.write_table(table, directory / f"{name}.parquet")
            for name in sorted(set(analysis.tables_read) - dictionary.tables.keys()):
                print_stderr(f"{site} publishes no table `{name}`, so the real analysis may be refused there.")
            print_stdout(out / site)
            continue
        table = generate_dummy_table(dictionary, rows, patient, seed)
        texts = (
            text
            for name, variable in dictionary.variables.items()
            for text in (name, *(variable.levels or ()), *variable.missing)
        )
        # Use Parquet: a level such as `++` must stay unescaped, and a spreadsheet would evaluate it in a CSV file.
        if any(map(is_formula, texts)):
            pyarrow.parquet.write_table(table, path := out / f"{site}.parquet")
        else:
            pyarrow.csv.write_csv(table, path := out / f"{site}.csv")
        print_stdout(path)
    if skipped_sites := [site.name for site in sites if site.name not in usable_dictionaries]:
        print_stderr(f"No file for {', '.join(skipped_sites)}: no dictionary is published there.")
