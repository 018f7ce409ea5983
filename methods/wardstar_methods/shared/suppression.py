"""Primary and complementary cell suppression, so that no small count can be read or derived from an exact table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Mask
from wardstar.engine.federation import Federation
from wardstar_methods.shared.grouped_query import AlteredCounts, QueryResult, format_column_alternatives


def find_suppressed_cells(counts: NDArray[Any], min_count: int) -> Mask:
    """Return the mask of the cells to suppress so that nonzero counts below `min_count` stay ambiguous.

    The axes of `counts` run from the outermost grouping to the cells. A reader who knows every marginal total still
    finds several possible values for each small count.
    """
    suppressed = np.zeros(1, bool)
    for axis, size in enumerate(counts.shape):
        rows = counts.reshape(len(suppressed), size, -1).sum(axis=2)
        # The marginal totals reveal the sum of the suppressed groups, so that sum is protected as an extra row.
        rows = np.vstack([np.where(suppressed[:, None], 0, rows), rows[suppressed].sum(axis=0)])
        suppressed_columns = _select_suppressed_columns(rows, min_count)
        suppressed_rows = (
            _select_suppressed_columns(rows[:, suppressed_columns].T, min_count) if axis else np.ones(len(rows), bool)
        )
        suppressed = (suppressed[:, None] | np.outer(suppressed_rows[:-1], suppressed_columns)).ravel()
    return suppressed.reshape(counts.shape)


def suppress_small_cells(federation: Federation, counts: NDArray[Any]) -> Mask:
    """Return the mask of suppressed cells, and warn if there are any. A private table has none: noise protects it."""
    if not federation.exact:
        return np.zeros(counts.shape, bool)
    suppressed = find_suppressed_cells(counts, federation.min_cohort)
    if suppressed.any():
        warn_about_suppression(federation)
    return suppressed


def select_reportable_groups(query_result: QueryResult, counts: NDArray[Any]) -> Mask:
    """Enforce the minimum cohort size, warn about data quality, and return the mask of groups that may be reported.

    `counts` holds each group's number of patients.
    """
    federation = query_result.federation
    federation.require_cohort(counts.sum())
    query_result.warn_about_data_quality(counts.sum())
    return ~suppress_small_cells(federation, counts) & ((counts > 0) | (not federation.exact))


def exclude_disclosive_groups(query_result: QueryResult, columns: tuple[str, ...], visible: Mask) -> Mask:
    """Return `visible` without the groups whose exact sums would disclose individual values.

    That is the case if all but fewer than `min_cohort` patients have one of `columns` at a bound of its range.
    """
    federation = query_result.federation
    if not federation.exact:
        return visible
    off_bound_counts = query_result.sums[AlteredCounts(columns)][..., 1:]
    is_disclosive = ((off_bound_counts > 0) & (off_bound_counts < federation.min_cohort)).any(axis=-1)
    if (visible & is_disclosive).any():
        federation.warn(
            "Figures are withheld where all but a few patients have "
            f"{format_column_alternatives(columns)} at an end of its range; "
            "widen the range, or give an epsilon."
        )
    reportable: Mask = visible & ~is_disclosive
    return reportable


def warn_about_suppression(federation: Federation) -> None:
    """Warn that figures based on fewer than `min_cohort` patients are suppressed."""
    federation.warn(
        f"Figures that rest on fewer than {federation.min_cohort} patients are withheld, with others from which they "
        "could be worked out; use fewer groups, levels or bins, or give an epsilon."
    )


def _select_suppressed_columns(rows: NDArray[Any], min_count: int) -> Mask:
    """Select the columns with a small count, plus neighbours until each small count could have any small value.

    Neighbours are chosen by position. Choosing the smallest would reveal that the suppressed counts are below the
    visible ones.
    """
    is_small = (rows > 0) & (rows < min_count)
    selected: Mask = is_small.sum(axis=0) > 0
    if selected.any():
        # The suppressed total must allow every small count in the row to be `min_count - 1`, plus one count of
        # `min_count`.
        required_totals = np.where(is_small.any(axis=1), is_small.sum(axis=1) * (min_count - 1) + min_count, 0)
        indices = np.arange(len(selected))
        for column in np.argsort(np.abs(indices[:, None] - indices[selected]).min(axis=1), kind="stable"):
            if (rows[:, selected].sum(axis=1) >= required_totals).all():
                break
            selected[column] = True
    return selected
