"""Convert a cohort's complete rows to training examples, and encode their columns as model inputs."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.method import Variables
from wardstar.typing import Floats
from wardstar_methods.learning.data.splits import DataSplit, assign_splits, hash_keys
from wardstar_methods.learning.params import TrainParams

Indices = NDArray[np.intp]

OTHER_LEVEL = "<other>"
_VALUES_PER_BLOCK = 1 << 18


class InputEncoder:
    """Maps feature columns to model inputs.

    The order is: numeric columns, one indicator per level and one for `<other>`, and finally a constant 1.
    """

    def __init__(self, columns: Sequence[str], variables: Variables) -> None:
        self.numeric_columns = [name for name in columns if variables[name].range]
        self.levels = {name: levels for name in columns if (levels := variables[name].levels)}
        self.column_slices = {name: slice(index, index + 1) for index, name in enumerate(self.numeric_columns)}
        self.width = len(self.numeric_columns)
        """The number of inputs, excluding the constant."""
        for name, levels in self.levels.items():
            self.column_slices[name] = slice(self.width, self.width + len(levels) + 1)
            self.width += len(levels) + 1

    @property
    def names(self) -> list[str]:
        """The name of each input, such as `age` or `sex[male]`."""
        return self.numeric_columns + [
            f"{name}[{level}]" for name, levels in self.levels.items() for level in (*levels, OTHER_LEVEL)
        ]

    def read_features(self, cohort: Cohort, rows: Indices) -> tuple[Floats, Indices]:
        """Return the numeric values of `rows`, and the index of the indicator that each categorical column sets."""
        numeric_values = np.empty((len(self.numeric_columns), len(rows)))
        indicators = np.empty((len(self.levels), len(rows)), np.intp)
        for values, name in zip(numeric_values, self.numeric_columns, strict=True):
            values[:] = cohort.columns[name][rows]
        for codes, name in zip(indicators, self.levels, strict=True):
            np.add(cohort.columns[name][rows], self.column_slices[name].start, out=codes)
        return np.ascontiguousarray(numeric_values.T), np.ascontiguousarray(indicators.T)

    def build_design_matrix(self, numeric_values: Floats, indicators: Indices, centre: Floats, scale: Floats) -> Floats:
        """Return a dense matrix with (x − centre) × scale for each input, followed by a constant column."""
        matrix, numeric_count = np.empty((len(numeric_values), self.width + 1)), len(self.numeric_columns)
        matrix[:], indicator_values = np.append(-centre * scale, 1), (1 - centre) * scale
        matrix[:, :numeric_count] = (numeric_values - centre[:numeric_count]) * scale[:numeric_count]
        np.put(matrix, indicators + np.arange(0, matrix.size, self.width + 1)[:, None], indicator_values[indicators])
        return matrix


@dataclass(frozen=True)
class Examples:
    """Encoded rows, sorted by patient."""

    patient: Indices
    numeric_values: Floats
    indicators: Indices
    target: NDArray[Any]
    split: NDArray[np.int8]

    def __len__(self) -> int:
        return len(self.patient)

    def __getitem__(self, rows: Indices | slice) -> Self:
        parts: tuple[NDArray[Any], ...] = self.patient, self.numeric_values, self.indicators, self.target, self.split
        return type(self)(*(part[rows] if isinstance(rows, slice) else part.take(rows, axis=0) for part in parts))

    def select_rows(self, mask: Mask) -> Self:
        """Return the rows for which `mask` is true."""
        return self if mask.all() else self[np.flatnonzero(mask)]

    @property
    def patient_starts(self) -> Indices:
        """The index of each patient's first row."""
        return np.flatnonzero(np.diff(self.patient, prepend=-1))

    def iter_blocks(self, width: int) -> Iterator[Self]:
        """Yield blocks of about `_VALUES_PER_BLOCK / width` rows, without splitting a patient across blocks."""
        start, rows_per_block = 0, max(_VALUES_PER_BLOCK // width, 1)
        while start < len(self):
            end = int(np.searchsorted(self.patient, self.patient[min(start + rows_per_block, len(self)) - 1], "right"))
            yield self[start:end]
            start = end


def find_usable_rows(cohort: Cohort) -> tuple[Indices, NDArray[np.int8]]:
    """Return the indices of the complete rows with a known target, sorted by patient, and the DataSplit of each."""
    params: TrainParams = cohort.params
    assert cohort.keys is not None
    usable = cohort.has_values().all(axis=0)
    if levels := cohort.variables[params.target].levels:
        usable &= cohort.columns[params.target] < len(levels)
    rows = np.flatnonzero(usable)
    rows = rows[np.argsort(cohort.patient[rows], kind="stable")]
    keys = cohort.keys[cohort.patient[rows]]
    if params.model == "factorisation":
        # A patient without training rows would have no factors, so a factorisation splits by rating instead.
        (item,) = params.features
        keys = (
            hash_keys(keys) ^ cohort.cached("items", lambda: _hash_item_names(cohort, item))[cohort.columns[item][rows]]
        )
    return rows, assign_splits(keys, params)


def get_examples(cohort: Cohort, *splits: DataSplit) -> Examples:
    """Return the examples in `splits`. The result is cached on `cohort`."""

    def build_examples() -> Examples:
        rows, row_splits = find_usable_rows(cohort)
        is_selected = np.isin(np.arange(len(DataSplit)), splits)[row_splits]
        rows, params = rows[is_selected], cohort.params
        numeric_values, indicators = InputEncoder(params.features, cohort.variables).read_features(cohort, rows)
        return Examples(
            cohort.patient[rows],
            numeric_values,
            indicators,
            cohort.columns[params.target][rows],
            row_splits[is_selected],
        )

    return cohort.cached(("examples", splits), build_examples)


def _hash_item_names(cohort: Cohort, item: str) -> NDArray[np.uint64]:
    """Return a key for each item. Keys depend on the name, so that adding items does not change any rating's split."""
    names = (*(cohort.variables[item].levels or ()), OTHER_LEVEL)
    return np.array([zlib.crc32(name.encode()) for name in names], np.uint64)
