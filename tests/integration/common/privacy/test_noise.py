"""Distribution tests of the samplers. The secure one has no seed, so each test has a false failure rate of 1e-5."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from support.engine import build_engine
from wardstar.method import Step
from wardstar.privacy.accounting import PrivacyFilter
from wardstar.privacy.gaussian import sample_discrete_gaussian
from wardstar.privacy.laplace import Laplace
from wardstar.privacy.layouts import Rows
from wardstar.privacy.noise import SecureNoise, SeededNoise, sample_opendp_gaussian

SIGNIFICANCE_LEVEL = 1e-5

parametrize_samplers = pytest.mark.parametrize("noise", [SecureNoise(), SeededNoise(1)], ids=["secure", "seeded"])


@pytest.mark.parametrize(
    ("draw", "sigma", "size"),
    [
        (sample_opendp_gaussian, 4.0, 40_000),
        *((SecureNoise().sample_gaussian, sigma, 2_000_000) for sigma in (0.6, 4, 5.5, 7.6)),
    ],
)
def test_discrete_gaussian_matches_its_mass_function(draw, sigma, size):
    support, edge = np.arange(-100, 101), int(3.5 * sigma)
    expected = np.bincount(np.clip(support, -edge, edge) + edge, softmax(-(support**2) / (2 * sigma**2)))
    observed = np.bincount(np.clip(draw(sigma, size), -edge, edge) + edge)
    assert stats.chisquare(observed, expected * size).pvalue > SIGNIFICANCE_LEVEL


@parametrize_samplers
@pytest.mark.parametrize("sigma", [3e11, 2e17])
def test_fast_gaussian_matches_opendp_at_large_sigma_with_uniform_low_bits(noise, sigma):
    draws = noise.sample_gaussian(sigma, 200_000)
    assert stats.ks_2samp(sample_opendp_gaussian(sigma, 20_000), draws).pvalue > SIGNIFICANCE_LEVEL
    assert stats.chisquare(np.bincount(draws & 1023)).pvalue > SIGNIFICANCE_LEVEL


def test_fast_gaussian_has_unbounded_support():
    """Force eight consecutive all-zero 16-bit draws in the geometric sampler, an event of probability 2^-128."""
    rng, calls = np.random.default_rng(1), iter(range(99))

    def generate_extreme_bytes(size):
        call = next(calls)
        if call == 1:
            return np.repeat(np.array([1 << 12, 0], np.uint16), size // 4).tobytes()
        return bytes(size) if 2 <= call <= 8 else rng.bytes(size)

    assert (np.abs(sample_discrete_gaussian(64.0, 10, generate_extreme_bytes)) >= 12 * 64).all()


@parametrize_samplers
def test_laplace_scale_is_sensitivity_over_epsilon(noise):
    draws = Laplace(epsilon=0.5, sensitivity=3).perturb_result(np.full(10_000, 7), noise)
    assert stats.kstest(draws, stats.laplace(7, 6).cdf).pvalue > SIGNIFICANCE_LEVEL


@parametrize_samplers
def test_sampled_index_follows_the_exponential_mechanism(noise):
    scores = np.array([0.0, 2.0, 3.0])
    observed = np.bincount([noise.sample_index(scores, 2.0) for _ in range(3000)])
    assert stats.chisquare(observed, softmax(scores / 2) * 3000).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(("noise_by", "variance_factor"), [("hub", 1), ("sites", 3 / 2)])
def test_release_noise_matches_its_reported_variance_and_budget(noise_by, variance_factor):
    """With `noise_by: sites`, three sites each add half of the variance, so that any two suffice."""

    def contribute_zeros(cohort, argument):
        return np.zeros((cohort.size, 10_000))

    step = Step(contribute_zeros, lambda variables, argument: Rows(10_000, clip=5))
    release = build_engine([[1], [2], []], [step], {"epsilon": 1, "delta": 1e-6, "noise_by": noise_by}).sum(
        step, share=1
    )
    assert release.variance == pytest.approx(
        variance_factor * 5**2 / (2 * PrivacyFilter.from_budget(1, 1e-6).rho), rel=1e-6
    )
    assert stats.kstest(release.values, stats.norm(0, release.variance**0.5).cdf).pvalue > SIGNIFICANCE_LEVEL
