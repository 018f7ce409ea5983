"""The sources of randomness for privacy mechanisms."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

# Avoid `opendp.prelude`, which imports scikit-learn if it is installed.
lazy import opendp.domains
lazy import opendp.measurements
lazy import opendp.measures
lazy import opendp.metrics
lazy import opendp.mod

from wardstar.privacy.gaussian import RandomBytes, sample_discrete_gaussian
from wardstar.typing import Floats, Integers

_MAX_OPENDP_DRAWS = 64
"""OpenDP draws this many in about a millisecond. Larger requests use the faster sampler."""


class NoiseSource(Protocol):
    """The samplers that privacy mechanisms use."""

    def sample_gaussian(self, sigma: float, size: int) -> Integers:
        """Return `size` draws of the discrete Gaussian with scale `sigma`."""

    def add_laplace_noise(self, values: Floats, scale: float) -> Floats:
        """Return `values` plus independent Laplace noise of the given `scale`."""

    def sample_index(self, scores: Floats, scale: float) -> int:
        """Return an index drawn with probability proportional to exp(score / scale)."""

    def sample_bernoulli(self, rate: float, size: int) -> NDArray[np.bool_]:
        """Return `size` independent booleans, each true with probability `rate`."""


class SecureNoise:
    """Cryptographically secure samplers, which use OpenDP's exact ones wherever those are fast enough."""

    def sample_gaussian(self, sigma: float, size: int) -> Integers:
        """Sample with OpenDP for a small `size`, else by rejection sampling from an AES-CTR keystream."""
        if size <= _MAX_OPENDP_DRAWS:
            return sample_opendp_gaussian(sigma, size)
        return sample_discrete_gaussian(sigma, size, _create_keystream())

    def add_laplace_noise(self, values: Floats, scale: float) -> Floats:
        """Apply OpenDP's Laplace mechanism to `values`."""
        dp = _enable_opendp()
        space = _build_float_vector_domain(dp), dp.metrics.l1_distance(T=float)
        return np.array(dp.measurements.make_laplace(*space, scale=scale)(values.tolist()), np.float64)

    def sample_index(self, scores: Floats, scale: float) -> int:
        """Select an index with OpenDP's noisy max."""
        dp = _enable_opendp()
        space = (
            _build_float_vector_domain(dp),
            dp.metrics.linf_distance(T=float),
            dp.measures.zero_concentrated_divergence(),
        )
        return int(dp.measurements.make_noisy_max(*space, scale=scale)(scores.tolist()))

    def sample_bernoulli(self, rate: float, size: int) -> NDArray[np.bool_]:
        """Compare 64-bit integers from an AES-CTR keystream with `rate`."""
        return np.frombuffer(_create_keystream()(8 * size), np.uint64) < min(int(rate * 2**64), 2**64 - 1)


class SeededNoise:
    """Seeded samplers of the same distributions. They are reproducible and not private, so only for simulation."""

    def __init__(self, seed: int | Sequence[int]) -> None:
        self._rng = np.random.default_rng(seed)

    def sample_gaussian(self, sigma: float, size: int) -> Integers:
        """Sample by rejection from the seeded generator's bytes."""
        return sample_discrete_gaussian(sigma, size, self._rng.bytes)

    def add_laplace_noise(self, values: Floats, scale: float) -> Floats:
        """Add NumPy's floating-point Laplace noise to `values`."""
        return values + self._rng.laplace(0, scale, len(values))

    def sample_index(self, scores: Floats, scale: float) -> int:
        """Return the argmax of `scores` after adding Gumbel noise."""
        return int(np.argmax(scores + self._rng.gumbel(0, scale, len(scores))))

    def sample_bernoulli(self, rate: float, size: int) -> NDArray[np.bool_]:
        """Compare uniform draws with `rate`."""
        return self._rng.random(size) < rate


def sample_opendp_gaussian(sigma: float, size: int) -> Integers:
    """Return `size` draws of the discrete Gaussian with scale `sigma`, from OpenDP's exact sampler."""
    dp = _enable_opendp()
    space = dp.domains.vector_domain(dp.domains.atom_domain(T="i64")), dp.metrics.l2_distance(T="f64")
    return np.array(dp.measurements.make_gaussian(*space, scale=sigma)(np.zeros(size, np.int64)), np.int64)


def _create_keystream() -> RandomBytes:
    """Return an AES-CTR byte generator with a new random key, which is several times as fast as `os.urandom`."""
    stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()
    return lambda size: stream.update(bytes(size))


def _enable_opendp() -> Any:
    opendp.mod.enable_features("contrib")
    return opendp


def _build_float_vector_domain(dp: Any) -> Any:
    return dp.domains.vector_domain(dp.domains.atom_domain(T=float, nan=False))
