"""A site's table as a step receives it: filtered, typed, clipped and grouped by patient."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardstar.privacy.noise import NoiseSource
from wardstar.spec.analysis import Variable

MISSING_CODE = -1
"""The code of a missing level. The code of an unknown level ("other") equals the number of levels."""

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Cohort:
    """The encoded rows that an analysis uses at one site, with per-row and per-patient metadata."""

    variables: Mapping[str, Variable]
    columns: Mapping[str, NDArray[Any]]
    """Per row: a number within the variable's range, NaN, or a level code."""
    clipped: Mapping[str, Mask]
    """Per row, for each numeric column: whether the value was clipped to its range."""
    patient: NDArray[np.intp]
    """Per row: the patient's index, in `range(size)`."""
    undecided: Mask
    """Per patient: whether `where` excluded the patient only for a missing or unknown value. If so, there are no rows.
    """
    capped: Mask
    """Per patient: whether the row count exceeded `rows_per_patient`."""
    keys: NDArray[np.uint64] | None = None
    """Per patient, if the method sets `needs_keys`: a hash that is stable across analyses and snapshots."""
    site: str = ""
    params: Any = None
    """The method's parameters, as approved by the steward."""
    sandbox_worker: Callable[[], Any] | None = None
    """Returns the sandboxed worker for the researcher's code, if the method has any. It sees only the rows sent to it.
    """
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def size(self) -> int:
        """The number of patients, including undecided ones."""
        return len(self.undecided)

    def cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `compute` on first use.

        The cache persists between rounds but not across a restart, so the value must depend only on the cohort and
        `key`.
        """
        if key not in self._cache:
            self._cache[key] = compute()
        value: T = self._cache[key]
        return value

    def per_patient(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum of the per-row `values` for each patient."""
        return np.bincount(self.patient, weights=values, minlength=self.size).astype(np.float64, copy=False)

    def has_values(self) -> Mask:
        """Return a mask of shape (columns, rows) that is true where a value is not missing."""
        masks = [
            ~np.isnan(values) if values.dtype.kind == "f" else values != MISSING_CODE
            for values in self.columns.values()
        ]
        return np.array(masks, bool).reshape(len(masks), len(self.patient))

    def sample(self, rate: float, noise: NoiseSource) -> Cohort:
        """Return a Poisson sample, which includes each patient independently with probability `rate`."""
        return self if rate == 1 else self.subset(noise.sample_bernoulli(rate, self.size))

    def subset(self, patients: Mask) -> Cohort:
        """Return the cohort restricted to the patients for whom the mask `patients` is true."""
        selected, rows = np.flatnonzero(patients), np.flatnonzero(patients.take(self.patient))
        new_index = np.empty(self.size, np.intp)
        new_index[selected] = np.arange(len(selected))
        return Cohort(
            self.variables,
            {name: values.take(rows) for name, values in self.columns.items()},
            {name: values.take(rows) for name, values in self.clipped.items()},
            new_index[self.patient[rows]],
            self.undecided[selected],
            self.capped[selected],
            None if self.keys is None else self.keys[selected],
            self.site,
            self.params,
            self.sandbox_worker,
        )
