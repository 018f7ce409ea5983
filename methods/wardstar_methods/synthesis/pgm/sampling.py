"""Sample rows by randomised rounding: each group of rows gets each value within one of its expected count."""

import numpy as np
from numpy.typing import NDArray

from wardstar.typing import Floats
from wardstar_methods.synthesis.pgm.model import GraphicalModel

Codes = NDArray[np.intp]

_STRATA_BITS = 10


def sample_codes(model: GraphicalModel, row_count: int, rng: np.random.Generator) -> list[Codes]:
    """Return a column of `row_count` codes for each attribute of `model`."""
    columns: dict[int, Codes] = {}
    similarity_ranks = np.zeros(row_count, np.intp)
    for clique, conditional in zip(model.tree.cliques, model.conditionals, strict=True):
        sampled_attributes = clique.separator
        for attribute in sorted(clique.residual, key=model.sizes.__getitem__):
            groups = np.zeros(row_count, np.intp)
            for parent in sampled_attributes:
                groups = groups * model.sizes[parent] + columns[parent]
            sampled_attributes += (attribute,)
            weights = conditional.project_to_scope(sampled_attributes).reshape(-1, model.sizes[attribute])
            columns[attribute] = sample_stratified(weights, groups, similarity_ranks, rng)
            similarity_ranks = np.unique(columns[attribute] * row_count + similarity_ranks, return_inverse=True)[1]
    permutation = rng.permutation(row_count)
    return [columns[attribute][permutation] for attribute in range(len(model.sizes))]


def sample_stratified(weights: Floats, groups: Codes, similarity_ranks: Codes, rng: np.random.Generator) -> Codes:
    """Return one value per row, in proportion to the row of `weights` for that row's group.

    Rows that are adjacent in `similarity_ranks` get distant quantiles. The new column is therefore closer to
    conditional independence from the earlier ones than it would be after a random shuffle.
    """
    row_count, group_count, value_count = len(groups), len(weights), weights.shape[1]
    group_sizes = np.bincount(groups, minlength=group_count)
    order = np.argsort(groups * row_count + similarity_ranks, kind="stable")
    group = groups[order]
    rank = np.arange(row_count) - (np.cumsum(group_sizes) - group_sizes)[group]
    order = order[np.argsort(group + _clip_below_one(_sample_stratified_uniforms(row_count, rng)))]
    quantiles = _clip_below_one((rank + rng.random(size=group_count)[group]) / group_sizes[group])

    cumulative = np.cumsum(weights, axis=1)
    totals = cumulative[:, -1:]
    offset_cdf = cumulative / np.where(totals > 0, totals, 1) + np.arange(group_count)[:, None]
    sampled = np.empty(row_count, np.intp)
    sampled[order] = np.searchsorted(offset_cdf.ravel(), group + quantiles, side="right") - group * value_count
    return sampled


def _sample_stratified_uniforms(count: int, rng: np.random.Generator) -> Floats:
    """Return stratified uniform variates: each aligned run of 2^k has one in each of 2^k equal parts of [0, 1)."""
    uniforms: Floats = rng.random(count)
    for bit in reversed(range(_STRATA_BITS)):
        block_indices = np.arange(count) >> bit
        flips = rng.integers(2, size=(count >> (bit + 1)) + 1)
        uniforms = (uniforms + ((block_indices ^ flips[block_indices >> 1]) & 1)) / 2
    return uniforms


def _clip_below_one(fractions: Floats) -> Floats:
    """Clip `fractions` far enough below 1 that adding a group index cannot round up to the next integer."""
    return np.minimum(fractions, 1 - 1e-7)
