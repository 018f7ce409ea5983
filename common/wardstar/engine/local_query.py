"""A local step and its query interface: noisy queries on its site's cohort, within the round's cost."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.messages import DEFAULT_MIN_COHORT
from wardstar.engine.step import BaseStep, Step, Variables
from wardstar.errors import AnalysisFailedError
from wardstar.privacy.accounting import ZcdpCost, is_within_budget, require_positive
from wardstar.privacy.fixed_point import FixedPointEncoding, dequantize
from wardstar.privacy.layouts import Total
from wardstar.privacy.mechanisms import Score, add_noise, select_candidate
from wardstar.privacy.noise import NoiseSource
from wardstar.typing import Floats

Memory = dict[str, NDArray[Any]]


class LocalQueryContext:
    """A local step's access to its site's data, at a total cost of `rho` times `repeats`, or exact if `rho` is None."""

    def __init__(
        self,
        cohort: Cohort,
        rho: float | None,
        noise: NoiseSource,
        sample_rate: float = 1.0,
        repeats: int = 1,
        min_cohort: int = DEFAULT_MIN_COHORT,
    ) -> None:
        self.variables = cohort.variables
        self.params = cohort.params
        self.site = cohort.site
        self.sandbox_worker = cohort.sandbox_worker
        """The handle of the user code in its sandbox, if the method has any."""
        self.exact = rho is None
        self.min_cohort = min_cohort
        """The site's minimum cohort size, which the hub cannot lower."""
        self.memory: Memory = {}
        """State that persists at the site between rounds and across restarts."""
        self.variance = 0.0
        """The per-entry noise variance of the last noisy sum."""
        self.has_read_data = False
        self._cohort = cohort
        self._cost = None if rho is None else ZcdpCost(rho, sample_rate, repeats)
        self._sample_rate = sample_rate
        self._repeats = repeats
        self._noise = noise
        self._spent_share = 0.0

    @property
    def exact_cohort(self) -> Cohort:
        """The raw cohort. Access raises AnalysisFailedError unless the analysis is exact."""
        if not self.exact:
            raise AnalysisFailedError("a private local step sees its patients only through noise")
        return self._cohort

    def sum(self, step: Step, argument: Any = None, *, share: float) -> Floats:
        """Return the noisy sum of `step` over the full cohort, spending the fraction `share` of the round's budget."""
        return self._compute_sum(step, argument, self._cohort, self._allocate_rho(share))

    def sampled_sum(self, step: Step, argument: Any = None) -> Floats:
        """Return the noisy sum of `step` over a new Poisson sample, spending one of the round's repeats."""
        self._spend_share(1 / self._repeats)
        sample = self._cohort.sample(self._sample_rate, self._noise)
        return self._compute_sum(step, argument, sample, self._cost.rho if self._cost else None)

    def select(self, step: Step, argument: Any = None, *, score: Score, sensitivity: float, share: float) -> int:
        """Return the index that the exponential mechanism selects from `score` of the exact sum of `step`.

        `sensitivity` bounds one patient's effect on a score, and `share` is the fraction of the round's budget to
        spend.
        """
        rho = self._allocate_rho(share)
        exact_sum = self._compute_sum(step, argument, self._cohort, None)
        return select_candidate(score(exact_sum), sensitivity, rho, self._noise)

    def _compute_sum(self, step: Step, argument: Any, cohort: Cohort, rho: float | None) -> Floats:
        argument = step.parse_argument(argument)
        layout = step.layout(self.variables, argument)
        encoding = FixedPointEncoding.from_layout(layout, 1, rho)
        total = np.zeros(layout.width, encoding.dtype)
        self.has_read_data = True
        layout.accumulate(step.contribute(cohort, argument), cohort.size, encoding.scale, total, self.exact)
        if encoding.draw_count:
            add_noise(total, encoding, self._noise)
            self.variance = encoding.variance
        return dequantize(total, encoding.scale)

    def _allocate_rho(self, share: float) -> float | None:
        """Spend `share` and return the ρ of a query on the full cohort, or None if exact."""
        self._spend_share(share)
        if self._cost is None:
            return None
        if self._sample_rate < 1:
            raise AnalysisFailedError("a local step that was charged for samples may ask about samples only")
        return self._cost.rho * self._repeats * share

    def _spend_share(self, share: float) -> None:
        require_positive("share", share)
        self._spent_share += share
        if not is_within_budget(self._spent_share * (1 - 1e-10), 1.0):
            raise AnalysisFailedError("a local step asked for more than its whole budget")


@dataclass(frozen=True)
class LocalStep[A = Any](BaseStep[A]):
    """A function that runs at one site and reads its patients only through noisy queries, so its output is private."""

    run: Callable[[LocalQueryContext, A], Any]
    layout: Callable[[Variables, A], Total] | None = None
    """The layout of the output. It is required if the outputs are summed."""
    version: int = 1
    is_estimate: bool = False
    """Whether the output is shown under the site's name, which requires the steward's permission."""
    name: str | None = None
    """The name in requests and audit logs. It defaults to the name of `run`; set it to allow renaming that."""

    @property
    def wire_name(self) -> str:
        """The name and version that identify this step in a request."""
        return f"{self.name or self.run.__name__}/{self.version}"
