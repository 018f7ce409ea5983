"""Arrays whose axes are attributes. Sums are matrix products, because numpy sums non-adjacent axes slowly."""

import math
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from wardstar.typing import Floats

Scope = tuple[int, ...]
"""Attribute indices. The scope of a marginal is in ascending order."""
Sizes = tuple[int, ...]
"""The number of values of each attribute."""


def get_shape(scope: Scope, sizes: Sizes) -> tuple[int, ...]:
    """Return the shape of a table over `scope`."""
    return tuple(sizes[attribute] for attribute in scope)


def count_cells(scope: Scope, sizes: Sizes) -> int:
    """Return the number of cells in a table over `scope`."""
    return math.prod(get_shape(scope, sizes))


def is_valid_table(scope: Scope, table: Floats, sizes: Sizes) -> bool:
    """Return whether `scope` is sorted and in range, and `table` is a bounded float64 array of its shape."""
    is_valid_scope = bool(scope) and scope == tuple(sorted(set(scope) & set(range(len(sizes)))))
    has_valid_shape = is_valid_scope and table.dtype == np.float64 and table.shape == get_shape(scope, sizes)
    return has_valid_shape and bool((np.abs(table) < 1e12).all())


class Factor(NamedTuple):
    """An array with one axis per attribute in `scope`."""

    scope: Scope
    values: Floats

    def expand_to_scope(self, scope: Scope) -> Floats:
        """Return a view of the values that broadcasts against an array over the wider `scope`."""
        order, index = _plan_expansion(self.scope, scope)
        return self.values.transpose(order)[index]

    def project_to_scope(self, scope: Scope) -> Floats:
        """Return the values over `scope`, with all other attributes summed out."""
        values = self.values
        sums, shape, order = _plan_projection(self.scope, values.shape, scope)
        for before, length, after in sums:
            ones = np.ones(length)
            values = values.reshape(before, -1) @ ones if after == 1 else ones @ values.reshape(before, -1, after)
        return values.reshape(shape).transpose(order)

    def keep_attributes(self, attributes: set[int]) -> Factor:
        """Return the factor with all attributes that are not in `attributes` summed out."""
        scope = tuple(attribute for attribute in self.scope if attribute in attributes)
        return Factor(scope, self.project_to_scope(scope))

    def contract_with(self, other: Factor, keep: set[int]) -> Factor:
        """Return the product with `other`, summed over the shared attributes that are not in `keep`."""
        shared = [attribute for attribute in self.scope if attribute in other.scope]
        batch = [attribute for attribute in shared if attribute in keep]
        summed = [attribute for attribute in shared if attribute not in keep]
        left, right = ([attribute for attribute in factor.scope if attribute not in shared] for factor in (self, other))
        sizes = dict(zip(self.scope + other.scope, self.values.shape + other.values.shape, strict=True))

        def reshape_by_groups(factor: Factor, *groups: list[int]) -> Floats:
            order = [factor.scope.index(attribute) for group in groups for attribute in group]
            return factor.values.transpose(order).reshape(
                [math.prod(map(sizes.__getitem__, group)) for group in groups]
            )

        product = reshape_by_groups(self, batch, left, summed) @ reshape_by_groups(other, batch, summed, right)
        scope = (*batch, *left, *right)
        return Factor(scope, product.reshape([sizes[attribute] for attribute in scope]))


@lru_cache(maxsize=1 << 14)
def _plan_expansion(scope: Scope, wider_scope: Scope) -> tuple[list[int], tuple[slice | None, ...]]:
    order = [scope.index(attribute) for attribute in wider_scope if attribute in scope]
    return order, tuple(slice(None) if attribute in scope else None for attribute in wider_scope)


@lru_cache(maxsize=1 << 14)
def _plan_projection(
    scope: Scope, shape: tuple[int, ...], target_scope: Scope
) -> tuple[list[tuple[int, int, int]], list[int], list[int]]:
    """Return one reduction per run of dropped axes, the remaining shape, and the axis order of `target_scope`."""
    sizes = dict(zip(scope, shape, strict=True))
    sums, before, after = [], 1, math.prod(shape)
    for is_retained, run in groupby(scope, target_scope.__contains__):
        length = math.prod(sizes[attribute] for attribute in run)
        after //= length
        if is_retained:
            before *= length
        else:
            sums.append((before, length, after))
    remaining = [attribute for attribute in scope if attribute in target_scope]
    return (
        sums,
        [sizes[attribute] for attribute in remaining],
        [remaining.index(attribute) for attribute in target_scope],
    )
