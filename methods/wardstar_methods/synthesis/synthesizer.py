"""Sample from, save and load a fitted model. The model is already private, so sampling spends no budget."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.numpy
from pydantic import BaseModel, Field
lazy import pyarrow.csv
lazy import pyarrow.parquet

from wardstar.errors import InvalidInputError
from wardstar.report.spreadsheet import escape_formulas
from wardstar_methods.synthesis.columns import DiscretizedColumn
from wardstar_methods.synthesis.params import MAX_COLUMNS, MAX_MODEL_SIZE, Format, validate_row_count
from wardstar_methods.synthesis.pgm import sampling
from wardstar_methods.synthesis.pgm.factors import Scope, is_valid_table
from wardstar_methods.synthesis.pgm.junction_tree import JunctionTree
from wardstar_methods.synthesis.pgm.model import GraphicalModel, Tables

ROWS_PER_BATCH = 1_000_000
"""Rows are sampled in batches, because sampling needs many times the memory of the resulting rows."""

_METADATA_KEY = "wardstar.synthesizer"
_MAX_AXES = 60
"""numpy supports at most 64 axes."""


class _Header(BaseModel):
    version: Literal[1] = 1
    patients: int = Field(ge=1)
    columns: list[DiscretizedColumn] = Field(min_length=1, max_length=MAX_COLUMNS)
    scopes: list[Scope]


class Synthesizer:
    """A fitted graphical model and the columns that decode its samples."""

    def __init__(self, columns: Sequence[DiscretizedColumn], model: GraphicalModel, patients: int) -> None:
        self.columns = list(columns)
        self.model = model
        self.patients = patients
        """The noisy patient count that the model was fitted to."""

    def sample(self, rows: int | None = None, seed: int | np.random.Generator | None = None) -> pa.Table:
        """Return `rows` synthetic rows, by default as many as there were patients. The same `seed` gives the same rows.

        Raise InvalidInputError if `rows` is not positive or the table would be too large.
        """
        rows = self.patients if rows is None else rows
        validate_row_count(rows, len(self.columns), "rows")
        rng = np.random.default_rng(seed)
        return pa.concat_tables(
            self._sample_batch(min(remaining_count, ROWS_PER_BATCH), rng)
            for remaining_count in range(rows, 0, -ROWS_PER_BATCH)
        )

    def _sample_batch(self, row_count: int, rng: np.random.Generator) -> pa.Table:
        codes = sampling.sample_codes(self.model, row_count, rng)
        return pa.table(
            {
                column.name: column.sample_values(column_codes, rng)
                for column, column_codes in zip(self.columns, codes, strict=True)
            }
        )

    def to_bytes(self) -> bytes:
        """Serialise the model in the safetensors format that `load` reads."""
        header = _Header(patients=self.patients, columns=self.columns, scopes=list(self.model.potentials))
        tensors = {
            str(index): np.ascontiguousarray(table) for index, table in enumerate(self.model.potentials.values())
        }
        return safetensors.numpy.save(tensors, {_METADATA_KEY: header.model_dump_json()})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a model from its file or from a result directory.

        Raise InvalidInputError if the file is not a valid model.
        """
        path = Path(path, "model.safetensors") if Path(path).is_dir() else path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = _Header.model_validate_json((file.metadata() or {})[_METADATA_KEY])
                potentials = {
                    scope: file.get_tensor(str(index)).astype(float) for index, scope in enumerate(header.scopes)
                }
            is_valid = _is_valid_model(header.columns, potentials)
        except safetensors.SafetensorError, KeyError, TypeError, ValueError:
            is_valid = False
        if not is_valid:
            raise InvalidInputError(
                f"{path} is damaged, or is not a model from `synthesize`; give the file that it wrote"
            )
        sizes = tuple(column.size for column in header.columns)
        return cls(header.columns, GraphicalModel(sizes, potentials), header.patients)


def serialize_table(table: pa.Table, format: Format) -> bytes:
    """Return `table` as the contents of a CSV or Parquet file.

    In CSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe. Parquet keeps all labels
    unchanged.
    """
    file = io.BytesIO()
    if format == "csv":
        table = escape_formulas(table)
        if table.num_columns == 1 and table[0].null_count:  # CSV readers skip blank lines, but not a quoted "".
            table = pa.table([table[0].cast(pa.large_string()).fill_null("")], table.column_names)
        pyarrow.csv.write_csv(table, file)
    else:
        pyarrow.parquet.write_table(table, file)
    return file.getvalue()


def _is_valid_model(columns: Sequence[DiscretizedColumn], potentials: Tables) -> bool:
    if len({column.name for column in columns if column.bins}) < len(columns):
        return False
    sizes = tuple(column.size for column in columns)
    if not all(is_valid_table(scope, table, sizes) for scope, table in potentials.items()):
        return False
    tree = JunctionTree(sizes, potentials)
    return tree.cell_count <= MAX_MODEL_SIZE * 2**20 // 8 and all(
        len(clique.scope) <= _MAX_AXES for clique in tree.cliques
    )
