"""The `wardstar sample` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wardstar.errors import WardstarError
from wardstar_cli.display import print_stdout
lazy from wardstar_methods.synthesis.synthesizer import Synthesizer, serialize_table


def command(
    model: Annotated[Path, Argument(help="The model.safetensors that `synthesize` wrote, or its directory.")],
    rows: Annotated[int | None, Option(min=1, help="How many. Default: the noisy number of patients.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A .csv or .parquet. Default: CSV on stdout.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Gives the same rows again. It does not affect privacy.")] = None,
) -> None:
    """Draw more synthetic rows from a saved model. This asks no site and spends no budget."""
    suffix = out.suffix.lower() if out else ".csv"
    if suffix not in (".csv", ".parquet"):
        raise WardstarError(f"{out} has no known format; end its name in .csv or .parquet")
    if out and out.exists():
        raise WardstarError(f"{out} exists; give another --out")
    content = serialize_table(Synthesizer.load(model).sample(rows, seed), "csv" if suffix == ".csv" else "parquet")
    if out:
        out.write_bytes(content)
        print_stdout(out)
    else:
        sys.stdout.buffer.write(content)
