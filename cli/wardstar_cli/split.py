"""The `wardstar split` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option
lazy import pyarrow as pa
lazy import pyarrow.csv
lazy import pyarrow.parquet

from wardstar.errors import WardstarError
from wardstar_cli.display import print_stderr, print_table
lazy from wardstar.data.readers.values import to_strings
lazy from wardstar.data.sources.directory import DirectorySource
lazy from wardstar.splitting import split


def command(
    file: Annotated[Path, Argument(help="A table: a file, or a directory of its parts.", show_default=False)],
    sites: Annotated[int | None, Option(help="How many. A split by column needs none.")] = None,
    by: Annotated[
        Literal["random", "column", "modulo", "dirichlet", "clusters"], Option(help="How patients get their site.")
    ] = "random",
    on: Annotated[str, Option(metavar="A,B,…", help="The site, the key, the label, or the columns to cluster.")] = "",
    patient: Annotated[str | None, Option(help="The column of ids. Default: a row is a patient.")] = None,
    alpha: Annotated[float, Option(help="For dirichlet: the smaller, the more skewed.")] = 0.5,
    seed: Annotated[int, Option(min=0, help="Gives the same split again.")] = 0,
    out: Annotated[Path, Option(metavar="DIR", help="Gets one file for each site.")] = Path("sites"),
    suffix: Annotated[Literal["csv", "parquet"], Option("--format", help="Of the sites' files.")] = "csv",
    encoding: Annotated[str, Option(help="Of a text file.")] = "utf-8",
    columns: Annotated[str, Option(metavar="A,B,…", help="The columns' names, for a file with no header.")] = "",
) -> None:
    """Divide one table into site files for `wardstar simulate`, keeping each patient's rows together."""
    # A file left by an earlier split would duplicate some patients.
    if out.exists() and any(out.iterdir()):
        raise WardstarError(f"{out} is not empty; give another --out")
    try:
        source = DirectorySource(file, encoding=encoding, columns=columns.split(",") if columns else ())
        table = source.open_tables().read_patient_table()
    except LookupError:
        raise WardstarError("the encoding is unknown; use one such as utf-8, cp1252 or utf-16") from None
    if suffix == "csv":
        if nested_columns := [field.name for field in table.schema if pa.types.is_nested(field.type)]:
            raise WardstarError(
                f"`{nested_columns[0]}` holds lists or structures, which CSV cannot; add --format parquet"
            )
        table = pa.table({name: to_strings(table[name]) for name in table.column_names})
    parts = split(table, sites, by=by, on=on.split(",") if on else (), patient=patient, alpha=alpha, seed=seed)
    out.mkdir(parents=True, exist_ok=True)
    write_table = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
    files = {out / f"{name}.{suffix}": part for name, part in parts.items()}
    for path, part in files.items():
        write_table(part, path)
    print_table(["file", "rows"], [(path, f"{part.num_rows:,}") for path, part in files.items()])
    print_stderr("Give each to `wardstar simulate` with a --site of its own.")
