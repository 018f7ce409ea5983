"""Sample the sites that take part in each round, and track the remaining budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wardstar.engine.federation import Federation
from wardstar.method import Step
from wardstar.privacy.layouts import Cells
from wardstar.typing import Floats


@dataclass(frozen=True)
class NoisySum:
    """A noisy sum over one or more samples of sites, with the per-entry variance of its noise."""

    values: Floats
    variance: float
    site_count: int
    """The number of sites that contributed. A site that was sampled twice counts twice."""


class SiteSampler:
    """Runs secure sums over random samples of sites, and tracks the remaining budget fraction."""

    def __init__(self, federation: Federation, participation: float, draw_count: int = 1) -> None:
        """Sample each site with probability `participation`.

        Each sum adds up `draw_count` samples, which averages out site heterogeneity at the same noise per patient.
        """
        self.federation = federation
        self.rng = np.random.default_rng(federation.seed())
        self.site_count = len(federation.sites)
        self.remaining_share = 1.0
        self.participation = participation
        self.draw_count = draw_count

    def sample_sites(self) -> list[str]:
        """Return a Poisson sample of the sites, extended if necessary to the smallest size that the nodes accept."""
        sites = self.federation.sites
        uniforms = self.rng.random(len(sites))
        sample_size = max(int((uniforms < self.participation).sum()), self.federation.min_sites)
        return sorted(sites[index] for index in np.argsort(uniforms)[:sample_size])

    def spend_share(self, share: float) -> float:
        """Subtract `share` from the remaining budget fraction, and return it."""
        self.remaining_share -= share
        return share

    def query_sum(self, step: Step, argument: Any, share: float, sites: Sequence[str] | None = None) -> NoisySum:
        """Spend `share` on a sum of `step` over `sites` or, by default, over `draw_count` samples of sites."""
        groups = [sites] if sites else [None] * self.draw_count
        releases = [
            self.federation.sum(
                step, argument, share=self.spend_share(share / len(groups)), sites=group or self.sample_sites()
            )
            for group in groups
        ]
        return NoisySum(
            np.sum([release.values for release in releases], axis=0),
            sum(release.variance for release in releases),
            sum(len(release.sites) for release in releases),
        )

    def compute_noise_sd(self, share: float) -> float:
        """Return the per-cell noise deviation of one table, measured over all sites with the budget fraction `share`.

        `share` is capped at the remaining budget. Nothing is spent.
        """
        return math.sqrt(self.federation.variance_of(Cells((1,)), min(share, self.remaining_share)))
