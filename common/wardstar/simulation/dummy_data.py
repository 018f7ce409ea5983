"""Random rows in a site's published coding, for simulation. They use no information about its patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wardstar.api.catalogue import Dictionary
from wardstar.spec.variables import Variable

_MISSING_FRACTION = 0.03
_MIN_INTEGER_RANGE_WIDTH = 20


def generate_dummy_table(dictionary: Dictionary, row_count: int, patient_column: str, seed: Sequence[int]) -> pa.Table:
    """Return a table with one row per patient, numbered from 1 in `patient_column`, and independent columns."""
    rng = np.random.default_rng(seed)
    columns = {name: generate_dummy_column(variable, row_count, rng) for name, variable in dictionary.variables.items()}
    return pa.table({patient_column: np.arange(1, row_count + 1)} | columns)


def generate_dummy_column(variable: Variable, row_count: int, rng: np.random.Generator) -> Any:
    """Return uniformly random values of `variable` as strings, with about 3% set to its missing code or `NA`."""
    if variable.range and variable.dated:
        cells = (
            pa.array(rng.uniform(*variable.range, row_count).round().astype(np.int32))
            .cast(pa.date32())
            .cast(pa.string())
        )
    elif variable.range:
        low, high = variable.range
        is_integer = low.is_integer() and high.is_integer() and high - low >= _MIN_INTEGER_RANGE_WIDTH
        decimals = 0 if is_integer else max(0, 2 - int(np.floor(np.log10(high - low))))
        cells = pa.array(np.clip(rng.uniform(low, high, row_count).round(decimals), low, high)).cast(pa.string())
    else:
        cells = pa.array(variable.levels).take(rng.integers(len(variable.levels or ()), size=row_count))
    return pc.if_else(rng.random(row_count) < _MISSING_FRACTION, next(iter(variable.missing), "NA"), cells)
