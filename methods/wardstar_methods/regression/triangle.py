"""Packing of a symmetric matrix's upper triangle into a vector with the same Euclidean norm as the matrix."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from wardstar.typing import Floats


def compute_packed_size(dimension: int) -> int:
    """Return the length of the packed form of a `dimension` × `dimension` matrix."""
    return dimension * (dimension + 1) // 2


def pack_matrix(matrix: Floats) -> Floats:
    """Return the upper triangle of `matrix` by rows, with the off-diagonal entries multiplied by √2."""
    rows, columns, factors = _get_indices_and_factors(len(matrix))
    packed: Floats = matrix[rows, columns] * factors
    return packed


def unpack_matrix(packed: Floats) -> Floats:
    """Return the symmetric matrix from which `pack_matrix` produced `packed`."""
    dimension = math.isqrt(2 * len(packed))
    rows, columns, factors = _get_indices_and_factors(dimension)
    matrix = np.empty((dimension, dimension))
    matrix[rows, columns] = matrix[columns, rows] = packed / factors
    return matrix


def add_outer_products(vectors: Floats, weights: Floats | float, output: Floats) -> None:
    """Add the packed, weighted outer product of each column of `vectors` with itself to that column of `output`."""
    start = 0
    for index, values in enumerate(vectors):
        weighted, end = values * weights, start + len(vectors) - index
        output[start] += weighted * values
        output[start + 1 : end] += weighted * math.sqrt(2) * vectors[index + 1 :]
        start = end


@lru_cache(maxsize=8)
def _get_indices_and_factors(dimension: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    rows, columns = np.triu_indices(dimension)
    return rows, columns, np.where(rows == columns, 1, math.sqrt(2))
