"""Detection of design columns that are linear combinations of others."""

from collections.abc import Iterable

import numpy as np

from wardstar.typing import Floats

_TOLERANCE = 1e-11
"""A column is redundant if the earlier columns leave at most this fraction of its variance unexplained."""


def find_linear_dependencies(gram: Floats, order: Iterable[int]) -> dict[int, list[int]]:
    """Map each redundant column to the columns, earlier in `order`, of which it is a linear combination.

    `gram` is the Gram matrix of columns that are scaled to a variance of about 1.
    """
    independent: list[int] = []
    dependencies = {}
    residual_gram = gram.copy()
    for column in order:
        pivot = residual_gram[column, column]
        if pivot > _TOLERANCE:
            residual_gram -= np.outer(residual_gram[column], residual_gram[column] / pivot)
            independent.append(column)
        else:
            coefficients = np.linalg.solve(gram[np.ix_(independent, independent)], gram[independent, column])
            dependencies[column] = [
                other for other, coefficient in zip(independent, coefficients, strict=True) if abs(coefficient) > 1e-4
            ]
    return dependencies
