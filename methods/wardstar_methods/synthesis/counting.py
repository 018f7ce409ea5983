"""The site-side counting steps. For any argument from the hub, each puts a patient in at most one cell per table."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import MISSING_CODE, Cohort
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.method import Step
from wardstar.privacy.layouts import Cells, Tally
from wardstar.serialization import wire
from wardstar.typing import Floats
from wardstar_methods.synthesis.pgm.factors import Scope, Sizes, count_cells, get_shape
from wardstar_methods.synthesis.pgm.sampling import Codes

OTHER_SLOT, MISSING_SLOT, UNDECIDED_SLOT = -3, -2, -1
"""The last slots of every column: an unknown level, a missing value, and a patient whom `where` could not decide."""
EXTRA_SLOT_COUNT = 3

MAX_DETECTED_DECIMALS = 4
CLIPPED_CODE = MAX_DETECTED_DECIMALS + 2
"""A value's precision code is its number of decimals, MAX_DETECTED_DECIMALS + 1 if it has more, or this if it was
clipped.
"""

MAX_CELLS = 1 << 24
"""The limit on the total cell count of one response."""
_MAX_CACHED_TABLES, _MAX_CACHED_CELLS = 5000, 1 << 22
_EXCLUDED_CODE = -2 * MAX_CELLS
"""A code so negative that the cell index stays negative for any codes of the other attributes."""


class ColumnCoding(NamedTuple):
    """Maps a column to a model attribute.

    Each value falls in a slot, which is a level or an interval between `cuts`.
    """

    name: str
    cuts: Floats
    bins: NDArray[np.int16]
    """The attribute's value for each slot, or -1 if the slot is not counted."""

    @property
    def size(self) -> int:
        """The number of values of the attribute."""
        return int(self.bins.max()) + 1


class CountArgument(TypedDict):
    """The marginals to count. A scope holds indices into `codings`."""

    codings: list[ColumnCoding]
    scopes: list[Scope]


class SelectedCountArgument(CountArgument):
    """The marginals to count, and those that the sites selected."""

    steps: list[tuple[list[Scope], dict[str, int]]]
    """For each local step: the distinct selected scopes, and each site's index into them."""


def require_valid_request(condition: object, problem: str) -> None:
    """Raise SiteRefusedError with `problem` unless `condition` is true."""
    if not condition:
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, f"the hub's request was refused: {problem}")


def build_count_argument(codings: Sequence[ColumnCoding], scopes: Sequence[Scope]) -> CountArgument:
    """Return the step argument that requests the marginals over `scopes` under `codings`."""
    return {"codings": list(codings), "scopes": list(scopes)}


def get_attribute_sizes(argument: CountArgument) -> Sizes:
    """Return the number of values of each attribute in the step `argument`."""
    return tuple(coding.size for coding in argument["codings"])


def split_tables(values: Floats, scopes: Sequence[Scope], sizes: Sizes) -> list[Floats]:
    """Split the flat vector `values` into one table per scope."""
    parts = np.split(values, np.cumsum([count_cells(scope, sizes) for scope in scopes])[:-1])
    return [part.reshape(get_shape(scope, sizes)) for part, scope in zip(parts, scopes, strict=True)]


def count_marginals(cohort: Cohort, argument: CountArgument) -> Iterator[Tally]:
    """Yield the cell counts of each scope in `argument`.

    Selection requests the same candidates in every round, so the counts are cached until the codings change.
    """
    find_cells, sizes = _build_cell_finder(cohort, argument), get_attribute_sizes(argument)
    cache = cohort.cached("tallies", lambda: lru_cache(1)(_create_count_cache))(wire.dumps(argument["codings"]))
    free_cell_count = _MAX_CACHED_CELLS - sum(len(cell_counts.counts) for cell_counts in cache.values())
    for scope in argument["scopes"]:
        cell_counts = cache.get(scope) or Tally(find_cells(scope), count_cells(scope, sizes))
        if scope not in cache and len(cell_counts.counts) <= free_cell_count and len(cache) < _MAX_CACHED_TABLES:
            cache[scope] = cell_counts
            free_cell_count -= len(cell_counts.counts)
        yield cell_counts


def count_selected_marginals(cohort: Cohort, argument: SelectedCountArgument) -> Iterator[Codes]:
    """Yield each patient's cell index in one table per local step, and then in each of `argument["scopes"]`.

    A step's table concatenates the marginals that all sites selected. A site counts only in the one that it selected.
    """
    find_cells, sizes = _build_cell_finder(cohort, argument), get_attribute_sizes(argument)
    for scopes, choices in argument["steps"]:
        local_choice = choices.get(cohort.site)
        cell_indices = np.full(cohort.size, -1) if local_choice is None else find_cells(scopes[local_choice])
        yield np.where(
            cell_indices < 0, -1, cell_indices + sum(count_cells(scope, sizes) for scope in scopes[:local_choice])
        )
    yield from map(find_cells, argument["scopes"])


def count_precisions(cohort: Cohort, names: list[str]) -> Iterator[Codes]:
    """Yield each patient's precision code for each numeric column in `names`, or -1 if the value is missing."""
    for name in names:
        values = _select_patient_rows(cohort, cohort.columns[name], np.nan)
        codes = np.where(np.isnan(values), -1, MAX_DETECTED_DECIMALS + 1)
        for decimals in range(MAX_DETECTED_DECIMALS, -1, -1):
            codes[np.isclose(values, values.round(decimals), rtol=1e-14, atol=0)] = decimals
        yield np.where(_select_patient_rows(cohort, cohort.clipped[name], False), CLIPPED_CODE, codes)


def _create_count_cache(codings: bytes) -> dict[Scope, Tally]:
    return {}


def _build_cells_layout(argument: CountArgument, selected_scopes: Sequence[list[Scope]] = ()) -> Cells:
    sizes = get_attribute_sizes(argument)
    groups = [*selected_scopes, *([scope] for scope in argument["scopes"])]
    layout = Cells(tuple(sum(count_cells(scope, sizes) for scope in scopes) for scopes in groups))
    require_valid_request(min(sizes) > 0 and layout.width <= MAX_CELLS, "its tables are empty or too large")
    require_valid_request(all(len(set(scope)) == len(scope) for scope in chain(*groups)), "a table has a column twice")
    return layout


count_step = Step(
    count_marginals,
    lambda variables, argument: _build_cells_layout(argument),
    name="marginals",
    argument_type=CountArgument,
)
count_selected_step = Step(
    count_selected_marginals,
    lambda variables, argument: _build_cells_layout(argument, [scopes for scopes, _ in argument["steps"]]),
    name="chosen_marginals",
    argument_type=SelectedCountArgument,
)
precision_step = Step(
    count_precisions,
    lambda variables, names: Cells((CLIPPED_CODE + 1,) * len(names)),
    name="spellings",
    argument_type=list[str],
)


def _build_cell_finder(cohort: Cohort, argument: CountArgument) -> Callable[[Scope], Codes]:
    # Bound the cache, because the hub controls the number of codings.
    encode = cohort.cached("encoder", lambda: lru_cache(len(cohort.columns))(lambda *key: _encode_column(cohort, *key)))
    keys = [(name, cuts.tobytes(), bins.astype(int).tobytes()) for name, cuts, bins in argument["codings"]]
    sizes = get_attribute_sizes(argument)

    def find_cells(scope: Scope) -> Codes:
        cell_indices: Codes = encode(*keys[scope[0]])
        for attribute in scope[1:]:
            cell_indices = cell_indices * sizes[attribute]
            cell_indices += encode(*keys[attribute])
        return cell_indices

    return find_cells


def _encode_column(cohort: Cohort, name: str, cut_bytes: bytes, bin_bytes: bytes) -> Codes:
    cuts, bins, levels = np.frombuffer(cut_bytes), np.frombuffer(bin_bytes, int), cohort.variables[name].levels
    # Without these checks, some data could cause an index error, or make one patient's slot depend on the previous one.
    require_valid_request(
        len(bins) == (len(levels) if levels else len(cuts) + 1) + EXTRA_SLOT_COUNT, "a column's bin count is wrong"
    )
    require_valid_request(
        np.isfinite(cuts).all() and (cuts[1:] >= cuts[:-1]).all(), "a column's cuts are unsorted or not finite"
    )
    values = cohort.columns[name]
    if levels:
        slots = np.where(values == MISSING_CODE, MISSING_SLOT, values)
    else:
        slots = np.where(np.isnan(values), MISSING_SLOT, np.searchsorted(cuts, values, side="right"))
    codes: Codes = np.where(bins < 0, _EXCLUDED_CODE, bins)[_select_patient_rows(cohort, slots, UNDECIDED_SLOT)]
    return codes


def _select_patient_rows(cohort: Cohort, row_values: NDArray[Any], default: Any) -> NDArray[Any]:
    """Return the value of one row per patient, or `default` for a patient with no rows.

    The patient's key selects the row, since taking the first would bias towards first visits.
    """

    def choose_rows() -> Codes:
        assert cohort.keys is not None
        row_counts = np.bincount(cohort.patient, minlength=cohort.size)
        indices = (
            np.cumsum(row_counts)
            - row_counts
            + (cohort.keys % np.maximum(row_counts, 1).astype(np.uint64)).astype(np.intp)
        )
        rows: Codes = np.append(np.argsort(cohort.patient, kind="stable"), -1)[np.where(row_counts > 0, indices, -1)]
        return rows

    by_patient: NDArray[Any] = np.append(row_values, default)[cohort.cached("one row", choose_rows)]
    return by_patient
