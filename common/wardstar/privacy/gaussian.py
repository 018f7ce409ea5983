"""A rejection sampler for the discrete Gaussian, with millions of draws per second from any source of random bytes.

Candidates are built from random bits, so every integer can occur however large σ is. Only the acceptance test uses
floating point, with a relative error below 1e-12, also far into the tails.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

RandomBytes = Callable[[int], bytes]

_BATCH_SIZE = 1 << 13
_LN2 = math.log(2)


def sample_discrete_gaussian(sigma: float, size: int, random_bytes: RandomBytes) -> NDArray[np.int64]:
    """Return `size` independent draws of the discrete Gaussian with mean zero and scale `sigma`."""
    draws, filled_count = np.empty(size, np.int64), 0
    while filled_count < size:
        remaining_count = size - filled_count
        accepted = _sample_accepted(sigma, min(3 * remaining_count + 8, _BATCH_SIZE), random_bytes)[:remaining_count]
        draws[filled_count : filled_count + len(accepted)] = accepted
        filled_count += len(accepted)
    return draws


def _sample_accepted(sigma: float, candidate_count: int, random_bytes: RandomBytes) -> NDArray[np.int64]:
    """Draw `candidate_count` candidates and return those that are accepted.

    The proposal is symmetric and piecewise constant: each bucket of `width` integers is half as likely as the one
    before.
    """
    width = 2 ** max(0, round(math.log2(0.75 * sigma)))
    max_log_ratio = max(bucket * _LN2 - (bucket * width / sigma) ** 2 / 2 for bucket in range(8))
    bits, fractions = np.frombuffer(random_bytes(16 * candidate_count), np.int64).reshape(2, candidate_count)
    buckets, halvings = _sample_geometric(2 * candidate_count, random_bytes).reshape(2, candidate_count)
    offsets, negative = bits & (width - 1), bits >> 63

    distance = (buckets * float(width) + (offsets - negative)) / sigma
    exponential = halvings * _LN2 - np.log(0.75 + fractions * 2.0**-65)
    accepted: NDArray[np.bool_] = exponential > distance * distance / 2 - buckets * _LN2 + max_log_ratio
    samples: NDArray[np.int64] = ((buckets * width + offsets) ^ negative)[accepted]
    return samples


def _sample_geometric(size: int, random_bytes: RandomBytes) -> NDArray[np.int64]:
    random_bits = np.frombuffer(random_bytes(2 * size), np.uint16)
    failure_counts: NDArray[np.int64] = np.bitwise_count(~random_bits & (random_bits - np.uint16(1))).astype(np.int64)
    if len(unfinished := np.flatnonzero(random_bits == 0)):
        failure_counts[unfinished] += _sample_geometric(len(unfinished), random_bytes)
    return failure_counts
