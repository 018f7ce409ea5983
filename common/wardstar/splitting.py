"""Partitioning of one table into simulated sites. All rows of a patient go to the same site."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy from scipy.cluster.vq import kmeans2

from wardstar.data.readers.values import normalize_column_name, parse_labels, parse_numbers, to_strings
from wardstar.errors import InvalidInputError
from wardstar.spec.analysis import MAX_SITES

Rule = Literal["random", "column", "modulo", "dirichlet", "clusters"]
Codes = NDArray[np.intp]

_MAX_CLUSTERED_LEVELS = 32
"""The number of a category's most frequent levels that get an indicator dimension for clustering."""


def split[Frame](
    table: Frame,
    sites: int | None = None,
    *,
    by: Rule = "random",
    on: str | Sequence[str] = (),
    patient: str | None = None,
    alpha: float = 0.5,
    seed: int = 0,
) -> dict[str, Frame]:
    """Split a pandas or Arrow table into tables of the same type, by site name, for use with `simulate`.

    `on` names the column that gives the site (`column`), the integer key (`modulo`), the label (`dirichlet`), or the
    columns to cluster (`clusters`; default: all). A patient is assigned by their first row. A smaller `alpha` skews the
    labels more. Raise InvalidInputError if the arguments do not suit `by` or the table.
    """
    source_table: Any = table
    arrow = (
        source_table if isinstance(source_table, pa.Table) else pa.Table.from_pandas(source_table, preserve_index=False)
    )
    arrow = arrow.rename_columns([normalize_column_name(name) for name in arrow.column_names])
    names = [normalize_column_name(name) for name in ([on] if isinstance(on, str) else on)]
    patient = patient and normalize_column_name(patient)
    _validate_arguments(arrow, sites, by, names, patient, alpha)
    patient_indices = _get_patient_indices(arrow, patient)
    first_rows = arrow.take(np.unique(patient_indices, return_index=True)[1])
    if by == "column":
        site_names, site_indices = _assign_by_column(first_rows[names[0]], names[0])
    else:
        assert sites is not None
        if sites > len(first_rows):
            raise InvalidInputError.for_field(
                "sites", f"there are only {len(first_rows):,} patients; ask for fewer sites"
            )
        site_names = [f"site-{number:0{len(str(sites - 1))}}" for number in range(sites)]
        rng = np.random.default_rng(seed)
        match by:
            case "random":
                site_indices = rng.permutation(len(first_rows)) % sites
            case "modulo":
                site_indices = _assign_by_modulo(first_rows[names[0]], names[0], sites)
            case "dirichlet":
                site_indices = _assign_by_dirichlet(_encode_labels(first_rows[names[0]]), sites, alpha, rng)
            case "clusters":
                names = names or [name for name in arrow.column_names if name != patient]
                site_indices = _assign_by_clusters([first_rows[name] for name in names], sites, rng)
    end_offsets = np.cumsum(np.bincount(site_indices[patient_indices], minlength=len(site_names)))
    rows_by_site = np.split(np.argsort(site_indices[patient_indices], kind="stable"), end_offsets[:-1])
    return {name: source_table.take(row_indices) for name, row_indices in zip(site_names, rows_by_site, strict=True)}


def _validate_arguments(
    table: pa.Table, sites: int | None, by: str, on: list[str], patient: str | None, alpha: float
) -> None:
    if by not in get_args(Rule):
        raise InvalidInputError.for_field("by", f"must be one of {', '.join(get_args(Rule))}")
    if by == "column" and sites is not None:
        raise InvalidInputError.for_field("sites", "follows from the column's values; leave it out")
    if by != "column" and not (isinstance(sites, int | np.integer) and 1 <= sites <= MAX_SITES):
        raise InvalidInputError.for_field("sites", f"give how many, from 1 to {MAX_SITES:,}")
    if by == "random" and on:
        raise InvalidInputError.for_field(
            "on", "a random split reads no column; leave it out, or say how to split with `by`"
        )
    if by not in ("random", "clusters") and len(on) != 1:
        raise InvalidInputError.for_field("on", f"name the one column that a split by {by} reads")
    if not 1e-3 <= alpha <= 1e6:
        raise InvalidInputError.for_field("alpha", "must be from 0.001 to 1e6, such as 0.5")
    if not table.num_rows:
        raise InvalidInputError("the table has no rows to split")
    for name in (*on, *filter(None, [patient])):
        if table.column_names.count(name) != 1:
            raise InvalidInputError(f"`{name}` must name one column; the columns are: {', '.join(table.column_names)}")


def _get_patient_indices(table: pa.Table, patient: str | None) -> Codes:
    """Return the index of each row's patient, numbered in order of first appearance."""
    if patient is None:
        return np.arange(table.num_rows)
    return np.asarray(to_strings(table[patient]).fill_null("").combine_chunks().dictionary_encode().indices, np.intp)


def _encode_labels(column: pa.ChunkedArray) -> Codes:
    return np.asarray(parse_labels(column).fill_null("").combine_chunks().dictionary_encode().indices, np.intp)


def _assign_by_column(column: pa.ChunkedArray, name: str) -> tuple[list[str], Codes]:
    values = parse_labels(column).fill_null("missing")
    distinct = sorted(values.unique().to_pylist())
    if len(distinct) > MAX_SITES:
        raise InvalidInputError.for_field(
            "on", f"`{name}` has more than {MAX_SITES:,} values; split by modulo or by clusters"
        )
    names = [re.sub(r"[^a-z0-9_-]+", "-", value).strip("-_")[:60] for value in distinct]
    if not all(names) or len(set(names)) < len(names):
        names = [f"{number}-{site_name}".rstrip("-") for number, site_name in enumerate(names)]
    return names, np.asarray(pc.index_in(values, pa.array(distinct)), np.intp)


def _assign_by_modulo(column: pa.ChunkedArray, name: str, site_count: int) -> Codes:
    # Parse the keys as text, because a float would round a long key.
    keys = [re.fullmatch(r"(-?[0-9]{1,100})(\.0*)?", key or "") for key in parse_labels(column).to_pylist()]
    if not all(keys):
        raise InvalidInputError.for_field("on", f"`{name}` must hold an integer in every row; or split at random")
    return np.array([int(key[1]) % site_count for key in keys if key], np.intp)


def _assign_by_dirichlet(label_codes: Codes, site_count: int, alpha: float, rng: np.random.Generator) -> Codes:
    if label_codes.max() >= MAX_SITES:
        raise InvalidInputError.for_field("on", f"has more than {MAX_SITES:,} labels; name a category")
    site_indices = np.empty(len(label_codes), np.intp)
    for code in range(label_codes.max() + 1):
        patient_indices = np.flatnonzero(label_codes == code)
        proportions = rng.dirichlet(np.full(site_count, alpha))
        site_indices[patient_indices] = rng.choice(site_count, len(patient_indices), p=proportions)
    return _fill_empty_sites(site_indices, site_count, rng)


def _assign_by_clusters(columns: list[pa.ChunkedArray], site_count: int, rng: np.random.Generator) -> Codes:
    if not columns:
        raise InvalidInputError.for_field("on", "there is no column to cluster; split at random")
    points = np.column_stack([_encode_for_clustering(column) for column in columns])
    # kmeans2 warns about empty clusters, which are filled below.
    with warnings.catch_warnings(action="ignore"):
        centroids = points[rng.choice(len(points), site_count, replace=False)]
        _, site_indices = kmeans2(points, centroids, iter=20, minit="matrix")
    return _fill_empty_sites(site_indices.astype(np.intp), site_count, rng)


def _encode_for_clustering(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Return a numeric column standardized, with missing values at the mean, or a category as indicator columns."""
    values = parse_numbers(column)
    present = ~np.isnan(values)
    if present.any() and present.sum() >= len(column) - parse_labels(column).null_count:
        return np.asarray(np.nan_to_num((values - values[present].mean()) / (values[present].std() or 1)))
    codes = _encode_labels(column)
    frequent_codes = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_CLUSTERED_LEVELS]
    return np.asarray(np.equal.outer(codes, frequent_codes), np.float64)


def _fill_empty_sites(site_indices: Codes, site_count: int, rng: np.random.Generator) -> Codes:
    """Move one random patient from the largest site to each empty site."""
    for empty in np.flatnonzero(np.bincount(site_indices, minlength=site_count) == 0):
        site_indices[rng.choice(np.flatnonzero(site_indices == np.bincount(site_indices).argmax()))] = empty
    return site_indices
