"""Detection of differencing risks: two exact results on nearly the same patients reveal those who differ."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pandas as pd

from wardstar.data.cohorts.cohort import Cohort, Mask
from wardstar.data.cohorts.encoding import EncodedCohort, rank_within_groups
from wardstar.data.cohorts.patient_keys import PATIENT_KEY_COLUMN
from wardstar_node.store.cohorts import CohortFingerprint, CohortRepository

EMPTY_COHORT_ID = "nobody"
"""The id of the empty cohort, whose results are known to everyone."""

_EMPTY_COHORT = CohortFingerprint(np.empty(0, np.uint64), np.empty(0, np.uint64))
_MISSING, _UNKNOWN, _ALTERED = "missing values", "unknown levels", "clipped or filled values"


@dataclass(frozen=True)
class Overlap:
    """An earlier cohort that differs from a new one in fewer patients than the minimum cohort size."""

    earlier_analysis_id: str
    shared_count: int
    differing_count: int
    data_issues: frozenset[str]
    """The data-quality issues that may have caused the difference."""

    def __str__(self) -> str:
        hint = f" (see {' and '.join(sorted(self.data_issues))})" if self.data_issues else ""
        if self.earlier_analysis_id == EMPTY_COHORT_ID:
            return f"it rests on only {self.differing_count} of this site's patients{hint}"
        shared_text = f"it shares {self.shared_count} patients with analysis {self.earlier_analysis_id}"
        return f"{shared_text} and differs in only {self.differing_count}{hint}"


def compute_cohort_fingerprints(encoded: EncodedCohort, table: pa.Table) -> list[CohortFingerprint]:
    """Return the fingerprint of the analysed patients, followed by those of all other groups that a result may reveal.

    A method may use the rows that are complete in all its columns or in each single column, with or without unknown
    levels. It also reports how many values were altered and how many patients were excluded.
    """
    cohort, all_keys = encoded.cohort, table[PATIENT_KEY_COLUMN].to_numpy()
    unique_keys, patient_index = np.unique(all_keys[encoded.table_rows], return_inverse=True)
    base_hashes = pd.util.hash_array(rank_within_groups(all_keys)[encoded.table_rows] + 1)
    issue_masks = _find_issue_masks(encoded)
    by_digest: dict[bytes, CohortFingerprint] = {}

    def add_fingerprint(rows: Mask, row_hashes: NDArray[np.uint64], data_issues: Iterable[str] = ()) -> None:
        np.add.at(patient_hashes := np.zeros(len(unique_keys), np.uint64), patient_index[rows], row_hashes[rows])
        has_rows = np.bincount(patient_index[rows], minlength=len(unique_keys)) > 0
        by_digest.setdefault(
            hashlib.sha256(patient_hashes.data).digest(),
            CohortFingerprint(unique_keys[has_rows], patient_hashes[has_rows], data_issues=frozenset(data_issues)),
        )

    for names in dict.fromkeys([tuple(cohort.columns), *((name,) for name in cohort.columns)]):
        row_hashes = base_hashes.copy()
        for name in names:
            if (changed := issue_masks.get((name, _ALTERED))) is not None:
                row_hashes[changed] += pd.util.hash_array(cohort.columns[name][changed]) | np.uint64(1)
        relevant_issues = [(name, kind) for name, kind in issue_masks if name in names]
        for dropped_kinds in ({_MISSING}, {_MISSING, _UNKNOWN}, {_MISSING, _ALTERED}, {_MISSING, _UNKNOWN, _ALTERED}):
            rows = np.ones(len(patient_index), bool)
            for name, kind in relevant_issues:
                if kind in dropped_kinds:
                    rows &= ~issue_masks[name, kind]
            add_fingerprint(
                rows,
                row_hashes,
                (f"the {kind} of `{name}`" for name, kind in relevant_issues if kind in (*dropped_kinds, _ALTERED)),
            )
    for rows in encoded.stages:
        add_fingerprint(rows, base_hashes)
    fingerprints = list(by_digest.values())
    for group in _find_excluded_groups(cohort):
        patient_keys = np.unique(all_keys[np.append(group, False)[encoded.table_patients]])
        fingerprints.append(CohortFingerprint(patient_keys, np.zeros_like(patient_keys), is_excluded=True))
    return fingerprints


def _find_issue_masks(encoded: EncodedCohort) -> dict[tuple[str, str], Mask]:
    """Return a mask of the affected rows for each (column, issue kind) that affects any row."""
    cohort, issue_masks = encoded.cohort, {}
    empty_mask = np.zeros(len(cohort.patient), bool)
    for name, has_value in zip(cohort.columns, cohort.has_values(), strict=True):
        issue_masks[name, _MISSING] = ~has_value
        issue_masks[name, _ALTERED] = cohort.clipped.get(name, empty_mask) | encoded.filled.get(name, empty_mask)
        if (variable := cohort.variables.get(name)) and variable.levels:
            issue_masks[name, _UNKNOWN] = cohort.columns[name] == len(variable.levels)
    return {issue: rows for issue, rows in issue_masks.items() if rows.any()}


def drop_small_excluded_groups(cohort: Cohort, min_cohort_size: int) -> Cohort:
    """Remove each group of fewer than `min_cohort_size` patients who would contribute only to a data-quality count."""
    suppressed = sum(
        (group for group in _find_excluded_groups(cohort) if group.sum() < min_cohort_size), np.zeros(cohort.size, bool)
    )
    return cohort.subset(~suppressed) if suppressed.any() else cohort


def _find_excluded_groups(cohort: Cohort) -> list[Mask]:
    if not cohort.columns:
        return [cohort.undecided]
    return [cohort.undecided, ~cohort.undecided & (cohort.per_patient(cohort.has_values().sum(axis=0)) == 0)]


def find_overlaps(
    repository: CohortRepository, dataset: str, fingerprints: list[CohortFingerprint], min_cohort_size: int
) -> list[Overlap]:
    """Return the earlier analyses of `dataset` with a cohort that differs in 1 to `min_cohort_size - 1` patients.

    The empty cohort counts as an earlier analysis, so a very small cohort is reported too.
    """
    overlaps: dict[str, Overlap] = {}
    for new in fingerprints:
        candidates = repository.iter_similar_in_size(dataset, new.size, min_cohort_size)
        for analysis_id, earlier in chain([(EMPTY_COHORT_ID, _EMPTY_COHORT)], candidates):
            if (new.is_excluded or earlier.is_excluded) and max(new.size, earlier.size) < min_cohort_size:
                continue
            shared_keys, new_indices, earlier_indices = np.intersect1d(
                new.patient_keys, earlier.patient_keys, True, return_indices=True
            )
            unshared_count = new.size + earlier.size - 2 * len(shared_keys)
            differing_count = unshared_count
            if not unshared_count:
                differing_count = int((new.row_hashes[new_indices] != earlier.row_hashes[earlier_indices]).sum())
            if 0 < differing_count < min_cohort_size:
                # Identical patient sets can differ through an issue that both share but fill or clip differently.
                shared_issues = frozenset() if unshared_count else new.data_issues
                data_issues = (new.data_issues ^ earlier.data_issues) or shared_issues
                known_issues = overlaps[analysis_id].data_issues if analysis_id in overlaps else frozenset()
                overlaps[analysis_id] = Overlap(
                    analysis_id, len(shared_keys), differing_count, data_issues | known_issues
                )
    return list(overlaps.values())
