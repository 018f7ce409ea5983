"""Fingerprints of the cohorts of exact analyses, with which the overlap check compares each new cohort."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

lazy import numpy as np
lazy from numpy.typing import NDArray

from wardstar_node.store.database import Database


@dataclass(frozen=True)
class CohortFingerprint:
    """A group of patients on which an exact result depends, with a hash of the data used for each."""

    patient_keys: NDArray[np.uint64]
    row_hashes: NDArray[np.uint64]
    """For each patient, a hash of which rows were used and how their values were clipped or filled."""
    is_excluded: bool = False
    """Whether the analysis excludes these patients. Only their count is disclosed, and only if it is not small."""
    data_issues: frozenset[str] = frozenset()
    """Descriptions of the data-quality issues that caused rows to be dropped or altered."""

    @property
    def size(self) -> int:
        """The number of patients."""
        return len(self.patient_keys)


class CohortRepository:
    """Queries of the `cohorts` table. Writes join the caller's transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def iter_similar_in_size(self, dataset: str, size: int, margin: int) -> Iterator[tuple[str, CohortFingerprint]]:
        """Yield each fingerprint of `dataset` whose size differs from `size` by less than `margin`.

        Each is preceded by the id of its analysis.
        """
        query = "SELECT analysis, members, is_left_out, gaps FROM cohorts WHERE dataset = ? AND abs(size - ?) < ?"
        for analysis_id, members, is_excluded, data_issues in self._database.execute(query, dataset, size, margin):
            keys, hashes = np.frombuffer(members, "<u8").reshape(2, -1)
            yield analysis_id, CohortFingerprint(keys, hashes, bool(is_excluded), frozenset(json.loads(data_issues)))

    def add_fingerprints(self, analysis_id: str, dataset: str, fingerprints: Iterable[CohortFingerprint]) -> None:
        """Store those of `fingerprints` that are not empty."""
        for fingerprint in fingerprints:
            if fingerprint.size:
                members = np.stack([fingerprint.patient_keys, fingerprint.row_hashes]).astype("<u8").tobytes()
                data_issues = json.dumps(sorted(fingerprint.data_issues))
                row = analysis_id, dataset, fingerprint.size, fingerprint.is_excluded, members, data_issues
                self._database.execute("INSERT INTO cohorts VALUES (?, ?, ?, ?, ?, ?)", *row)

    def delete_fingerprints(self, analysis_id: str) -> None:
        """Delete the analysis's fingerprints, so that overlap checks ignore it."""
        self._database.execute("DELETE FROM cohorts WHERE analysis = ?", analysis_id)
