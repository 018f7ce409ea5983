"""A noisy histogram at three resolutions, from which any quantile can be estimated at no further privacy cost."""

from dataclasses import dataclass

import numpy as np

from wardstar.method import Estimate
from wardstar.typing import Floats
from wardstar_methods.shared.intervals import clip_estimate, is_above_noise, make_uninformative_estimate
from wardstar_methods.shared.reporting import Z_95

NODE_COUNTS = (16, 256, 4096)
"""The number of nodes at each level. A cumulative count is the sum of a few nodes, so its noise stays small."""
LEAF_COUNT = NODE_COUNTS[-1]

_CERTAIN_Z_SCORE = 4.2
"""A z-score that noise alone rarely reaches at any of the leaf edges."""
_LEAVES_PER_NODE = [LEAF_COUNT // nodes for nodes in NODE_COUNTS]
_PRECISIONS = np.cumsum(_LEAVES_PER_NODE[::-1])[::-1]
"""The precision of the detail that each level adds to the coarser ones. That level and all finer ones measure it."""


@dataclass(frozen=True)
class HierarchicalHistogram:
    """The cumulative distribution fitted to the noisy node counts of one group."""

    cumulative_counts: Floats
    """The number of patients below each leaf edge."""
    noise_variance: float
    """The noise variance of one node."""

    @classmethod
    def fit(cls, node_counts: Floats, noise_variance: float) -> HierarchicalHistogram:
        """Fit the leaf counts to `node_counts` by least squares, in closed form because the levels are orthogonal."""
        levels = np.split(node_counts, np.cumsum(NODE_COUNTS)[:-1])
        ancestor_sums = np.sum(
            [np.repeat(level, span) for level, span in zip(levels, _LEAVES_PER_NODE, strict=True)], axis=0
        )
        averages = [np.repeat(ancestor_sums.reshape(-1, span).mean(axis=1), span) for span in _LEAVES_PER_NODE]
        leaves = (1 / _PRECISIONS) @ np.diff(averages, axis=0, prepend=0)
        return cls(np.append(0, np.cumsum(leaves)), noise_variance)

    @property
    def patient_count(self) -> float:
        """The fitted total number of patients."""
        return float(self.cumulative_counts[-1])

    def compute_noise_variances(self, probability: float) -> Floats:
        """Return, for each edge, the noise variance of its cumulative count minus `probability` times the total."""
        edge = np.arange(LEAF_COUNT + 1)
        explained = np.array([edge - edge % span + (edge % span) ** 2 / span for span in _LEAVES_PER_NODE])
        explained += probability**2 * LEAF_COUNT - 2 * probability * edge
        variance: Floats = self.noise_variance * (1 / _PRECISIONS) @ np.diff(explained, axis=0, prepend=0)
        return variance

    def estimate_quantile(self, probability: float, bounds: tuple[float, float]) -> Estimate:
        """Estimate the quantile at `probability` of a column with the range `bounds`.

        The interval spans the edges at which the cumulative count is consistent with `probability`.
        """
        if not is_above_noise(self.patient_count, self.compute_noise_variances(0)[-1]):
            return make_uninformative_estimate(*bounds)
        edges = np.linspace(*bounds, LEAF_COUNT + 1)
        excess = self.cumulative_counts - probability * self.patient_count
        z_scores = excess / np.sqrt(
            self.patient_count * probability * (1 - probability) + self.compute_noise_variances(probability)
        )
        low, high = sorted(
            (edges[_find_last_rejected_edge(z_scores)], edges[LEAF_COUNT - _find_last_rejected_edge(-z_scores[::-1])])
        )
        value = float(np.interp(0, np.sort(excess), edges))
        return clip_estimate(value, (high - low) / (2 * Z_95), (low, high), (low, high))


def _find_last_rejected_edge(z_scores: Floats) -> int:
    """Return the last index of the initial run of edges whose cumulative count is significantly too low.

    The true cumulative count never decreases, so a z-score below -_CERTAIN_Z_SCORE also rejects every earlier edge.
    """
    is_rejected = np.logical_or.accumulate(z_scores[::-1] < -_CERTAIN_Z_SCORE)[::-1]
    return max(int(np.append(is_rejected | (z_scores < -Z_95), False).argmin()) - 1, 0)
