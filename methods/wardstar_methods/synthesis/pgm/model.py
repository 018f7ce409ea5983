"""A distribution p(x) ∝ exp Σ θ(x), with exact inference of marginals and likelihoods."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from wardstar.typing import Floats
from wardstar_methods.synthesis.pgm.factors import Factor, Scope, Sizes, get_shape
from wardstar_methods.synthesis.pgm.junction_tree import JunctionTree

Tables = Mapping[Scope, Floats]

IMPOSSIBLE_POTENTIAL = -1e9
"""A potential whose exponential is exactly zero, and which unlike −∞ can be subtracted from itself."""


class Inference:
    """Message passing on a junction tree.

    The assignment of potentials to cliques is computed once, and reused in each pass.
    """

    def __init__(self, sizes: Sizes, scopes: list[Scope]) -> None:
        self.tree = JunctionTree(sizes, scopes)
        self.clique_by_scope = {scope: self.tree.find_smallest_clique(scope) for scope in scopes}
        self._shapes = [get_shape(clique.scope, sizes) for clique in self.tree.cliques]

    def compute_conditionals(self, potentials: Tables) -> tuple[list[Factor], float]:
        """Run the upward pass. Return each clique's p(residual | separator), and log Z."""
        cliques = self.tree.cliques
        terms: list[list[Floats]] = [[] for _ in cliques]
        for scope, potential in potentials.items():
            clique_index = self.clique_by_scope[scope]
            terms[clique_index].append(Factor(scope, potential).expand_to_scope(cliques[clique_index].scope))
        conditionals = []
        for index in reversed(range(len(cliques))):
            clique, shape = cliques[index], self._shapes[index]
            table = _sum_terms(terms[index], shape)
            separator_shape = shape[len(clique.residual) :]
            columns = table.reshape(-1, *separator_shape)
            columns -= (maxima := columns.max(axis=0))
            np.exp(columns, out=columns)
            columns /= (totals := columns.sum(axis=0))
            message = np.asarray(maxima + np.log(totals))
            terms[clique.parent].append(Factor(clique.separator, message).expand_to_scope(cliques[clique.parent].scope))
            conditionals.append(Factor(clique.scope, table))
        return conditionals[::-1], float(message)

    def compute_beliefs(self, conditionals: list[Factor]) -> list[Factor]:
        """Run the downward pass, and return each clique's marginal."""
        beliefs = conditionals[:1]
        for clique, conditional in zip(self.tree.cliques[1:], conditionals[1:], strict=True):
            beliefs.append(
                Factor(clique.scope, conditional.values * beliefs[clique.parent].project_to_scope(clique.separator))
            )
        return beliefs


def _sum_terms(terms: list[Floats], shape: tuple[int, ...]) -> Floats:
    """Return the sum of `terms`, broadcast to `shape`.

    Small terms are added first, so that few additions are full-size.
    """
    total: Floats = np.zeros(())
    for term in sorted(terms, key=np.size):
        total = total + term
    return np.ascontiguousarray(total) if total.shape == shape else np.broadcast_to(total, shape).copy()


class GraphicalModel:
    """A Markov random field over attributes with `sizes` values, defined by its log `potentials`."""

    def __init__(self, sizes: Sizes, potentials: Tables) -> None:
        self.sizes = sizes
        self.potentials = potentials
        inference = Inference(sizes, list(potentials))
        self.tree = inference.tree
        self.conditionals, self.log_partition = inference.compute_conditionals(potentials)
        self._beliefs = inference.compute_beliefs(self.conditionals)
        self._messages: dict[tuple[int, Scope], Factor] = {}
        self._projections: dict[tuple[int, bool, frozenset[int]], Factor] = {}

    def compute_marginal(self, scope: Scope) -> Floats:
        """Return the probability of each cell over `scope`, which need not lie within one clique."""
        tree, query_attributes, top = self.tree, set(scope), 0
        while covering_children := [
            child
            for child in tree.children[top]
            if query_attributes - tree.subtree_attributes[child] <= set(tree.cliques[child].separator)
        ]:
            top = covering_children[0]
        return self._compute_subtree_factor(top, query_attributes, is_top=True).project_to_scope(scope)

    def compute_log_likelihood(self, rows: NDArray[np.intp]) -> Floats:
        """Return the log-probability of each row of attribute codes in `rows`."""
        total = np.full(len(rows), -self.log_partition)
        for scope, potential in self.potentials.items():
            total += potential[tuple(rows[:, attribute] for attribute in scope)]
        return total

    def _compute_subtree_factor(self, index: int, query_attributes: set[int], is_top: bool) -> Factor:
        """Return the joint of `query_attributes` in the subtree at `index`.

        Unless `is_top`, it is conditional on the separator.
        """
        tree = self.tree
        keep = query_attributes if is_top else query_attributes | set(tree.cliques[index].separator)
        parts = [
            (child, part)
            for child in tree.children[index]
            if (part := query_attributes & tree.subtree_attributes[child])
        ]
        separators = [tree.cliques[child].separator for child, _ in parts]

        key = index, is_top, frozenset(keep.union(*separators).intersection(tree.cliques[index].scope))
        if key not in self._projections:
            self._projections[key] = (self._beliefs if is_top else self.conditionals)[index].keep_attributes(
                set(key[2])
            )
        product = self._projections[key]
        for processed_count, (child, part) in enumerate(parts, 1):
            product = product.contract_with(self._get_message(child, part), keep.union(*separators[processed_count:]))
        return product

    def _get_message(self, index: int, query_attributes: set[int]) -> Factor:
        if len(query_attributes) > 1:  # Such messages are large and rarely reused, so do not cache them.
            return self._compute_subtree_factor(index, query_attributes, is_top=False)
        key = index, tuple(query_attributes)
        if key not in self._messages:
            self._messages[key] = self._compute_subtree_factor(index, query_attributes, is_top=False)
        return self._messages[key]
