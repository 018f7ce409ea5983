"""Allocation of the budget to rounds: uniform, or with AIM's annealing."""

from collections.abc import Iterator

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.synthesis.scoring import MEAN_ABS_NORMAL
from wardstar_methods.synthesis.site_sampler import SiteSampler


class BudgetSchedule:
    """Divides the remaining budget evenly over `rounds`.

    If `is_adaptive`, `anneal_share` may increase the per-round share.
    """

    def __init__(self, sampler: SiteSampler, rounds: int, is_adaptive: bool) -> None:
        self._sampler = sampler
        self._round_share = sampler.remaining_share / rounds
        self._is_adaptive = is_adaptive
        self.is_last_round = False

    def __iter__(self) -> Iterator[float]:
        """Yield each round's budget fraction. The last round takes all that remains."""
        while not self.is_last_round:
            self.is_last_round = self._sampler.remaining_share < self._round_share * (2 - 1e-6)
            yield self._sampler.remaining_share if self.is_last_round else self._round_share

    def anneal_share(self, changes: list[Floats], noise_sd: float) -> None:
        """If adaptive, quadruple the per-round share once any of `changes` is no larger than noise alone.

        That halves the standard deviation of the noise.
        """
        is_stalled = any(np.abs(change).mean() <= MEAN_ABS_NORMAL * noise_sd for change in changes)
        if self._is_adaptive and self._sampler.federation.remember(lambda: is_stalled):
            self._round_share *= 4
