"""Derive the candidate marginals and their weights from the workload."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.pgm.factors import Scope

_MAX_DEFAULT_TRIPLES = 300


def build_workload(params: SynthesisParams, names: Sequence[str]) -> dict[Scope, float]:
    """Return the weight of each workload scope.

    The scopes that contain the target get at least three quarters of the total.
    """
    positions = range(len(names))
    scopes = [tuple(sorted(set(map(names.index, column_set)))) for column_set in params.workload]
    if not scopes:
        scopes = list(combinations(positions, 3 if 0 < math.comb(len(names), 3) <= _MAX_DEFAULT_TRIPLES else 2))
    if params.target is None:
        return dict.fromkeys(scopes, 1.0)
    target = names.index(params.target)
    others = [position for position in positions if position != target]
    width = 2 if not params.workload and 0 < math.comb(len(others), 2) <= _MAX_DEFAULT_TRIPLES else 1
    scopes = list(dict.fromkeys([*scopes, *(tuple(sorted((target, *rest))) for rest in combinations(others, width))]))
    target_scope_count = sum(target in scope for scope in scopes)
    return {
        scope: max(3 * (len(scopes) - target_scope_count) / target_scope_count, 1) if target in scope else 1.0
        for scope in scopes
    }


def compute_candidate_weights(params: SynthesisParams, names: Sequence[str]) -> dict[Scope, float]:
    """Return every subset of a workload scope, weighted by its total overlap with the workload, as AIM defines it."""
    workload = build_workload(params, names) or {(0,): 1.0}
    importance = np.zeros(len(names))
    for scope, weight in workload.items():
        importance[list(scope)] += weight
    subsets = {
        subset for scope in workload for size in range(1, len(scope) + 1) for subset in combinations(scope, size)
    }
    return {subset: float(importance[list(subset)].sum()) for subset in sorted(subsets)}
