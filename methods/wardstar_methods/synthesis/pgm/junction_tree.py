"""The junction tree of a set of marginals. Its cell count determines a model's memory and time cost."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations

from wardstar_methods.synthesis.pgm.factors import Scope, Sizes, count_cells

Edges = frozenset[tuple[int, int]]


@dataclass(frozen=True)
class Clique:
    """A node of a junction tree."""

    residual: Scope
    """The attributes that no earlier clique contains."""
    separator: Scope
    """The attributes that the clique shares with its parent."""
    parent: int

    @cached_property
    def scope(self) -> Scope:
        """All attributes of the clique: the residual, followed by the separator."""
        return self.residual + self.separator


class JunctionTree:
    """A tree of maximal cliques in topological order. The first clique is the root."""

    def __init__(self, sizes: Sizes, marginals: Iterable[Scope]) -> None:
        self.sizes = sizes
        self._edges = _collect_edges(marginals)
        self.cliques = _build_cliques(sizes, self._edges)
        self.cell_count = sum(count_cells(clique.scope, sizes) for clique in self.cliques)

    def can_add_marginal(self, marginal: Scope, max_cells: float) -> bool:
        """Return whether adding `marginal` keeps the tree within `max_cells` cells, or at least does not enlarge it."""
        added_edges = _collect_edges([marginal]) - self._edges
        return not added_edges or _count_graph_cells(self.sizes, self._edges, added_edges) <= max(
            max_cells, self.cell_count
        )

    def find_smallest_clique(self, marginal: Scope) -> int:
        """Return the index of the smallest clique that contains `marginal`."""
        containing_cliques = set.intersection(*(self._cliques_by_attribute[attribute] for attribute in marginal))
        return min(containing_cliques, key=lambda index: (count_cells(self.cliques[index].scope, self.sizes), index))

    @cached_property
    def children(self) -> list[list[int]]:
        """The indices of each clique's children."""
        children: list[list[int]] = [[] for _ in self.cliques]
        for index, clique in enumerate(self.cliques[1:], 1):
            children[clique.parent].append(index)
        return children

    @cached_property
    def subtree_attributes(self) -> list[set[int]]:
        """For each clique, the union of its residual and those of its descendants."""
        attributes = [set(clique.residual) for clique in self.cliques]
        for index in range(len(attributes) - 1, 0, -1):
            attributes[self.cliques[index].parent] |= attributes[index]
        return attributes

    @cached_property
    def _cliques_by_attribute(self) -> list[set[int]]:
        clique_indices: list[set[int]] = [set() for _ in self.sizes]
        for index, clique in enumerate(self.cliques):
            for attribute in clique.scope:
                clique_indices[attribute].add(index)
        return clique_indices


def _collect_edges(marginals: Iterable[Scope]) -> Edges:
    return frozenset(edge for marginal in marginals for edge in combinations(marginal, 2))


@lru_cache(maxsize=1 << 10)
def _count_graph_cells(sizes: Sizes, edges: Edges, added_edges: Edges) -> int:
    return sum(count_cells(clique.scope, sizes) for clique in _build_cliques(sizes, edges | added_edges))


def _build_cliques(sizes: Sizes, edges: Edges) -> list[Clique]:
    cliques = [Clique((), (), 0)]
    clique_by_attribute: dict[int, int] = {}
    for attribute, neighbours in reversed(list(_eliminate_attributes(sizes, edges))):
        # The clique of the most recently added neighbour contains all the other neighbours.
        parent = max((clique_by_attribute[neighbour] for neighbour in neighbours), default=0)
        parent_clique = cliques[parent]
        if len(parent_clique.residual) + len(parent_clique.separator) == len(neighbours):
            residual = (attribute, *parent_clique.residual)
            cliques[parent] = Clique(residual, parent_clique.separator, parent_clique.parent)
            clique_by_attribute[attribute] = parent
        else:
            clique_by_attribute[attribute] = len(cliques)
            cliques.append(Clique((attribute,), tuple(sorted(neighbours, key=lambda a: (sizes[a], a))), parent))
    return cliques


def _eliminate_attributes(sizes: Sizes, edges: Edges) -> Iterator[tuple[int, set[int]]]:
    """Yield each attribute with its remaining neighbours, in greedy order of smallest table."""
    neighbours: dict[int, set[int]] = {attribute: set() for attribute in range(len(sizes))}
    for a, b in edges:
        neighbours[a].add(b)
        neighbours[b].add(a)

    def compute_table_size(attribute: int) -> int:
        return sizes[attribute] * math.prod(map(sizes.__getitem__, neighbours[attribute]))

    table_sizes = {attribute: compute_table_size(attribute) for attribute in neighbours}
    queue = sorted((size, attribute) for attribute, size in table_sizes.items())
    while neighbours:
        size, attribute = heapq.heappop(queue)
        if attribute in neighbours and size == table_sizes[attribute]:
            adjacent = neighbours.pop(attribute)
            for other in adjacent:
                neighbours[other] |= adjacent
                neighbours[other] -= {attribute, other}
                table_sizes[other] = compute_table_size(other)
                heapq.heappush(queue, (table_sizes[other], other))
            yield attribute, adjacent
