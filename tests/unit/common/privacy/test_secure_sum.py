import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from support.engine import build_engine, contribute_column
from support.federation import PRIVATE
from wardstar.engine.aggregation import SumAggregator
from wardstar.errors import AnalysisFailedError, InvalidInputError, SiteRefusedError
from wardstar.method import Step
from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar.privacy.keys import Identity, generate_exchange_secret
from wardstar.privacy.layouts import MAX_PATIENTS, Cells, Rows, Total
from wardstar.privacy.secure_sum import Masker, allocate_share, verify_and_strip_checksum


def contribute_site_total(cohort, argument):
    return np.array([cohort.columns["x"].sum()])


def build_rows_step(clip):
    return Step(contribute_column, lambda variables, argument: Rows(1, clip))


def build_total_step(bound):
    return Step(contribute_site_total, lambda variables, argument: Total(1, bound))


@pytest.mark.parametrize("step", [build_rows_step(100), build_total_step(100)])
def test_values_of_different_magnitudes_sum_exactly(step):
    assert build_engine([[0.5], [1], [2], [100]], [step]).sum(step, share=1).values.tolist() == [103.5]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("privacy", ["exact", PRIVATE, PRIVATE | {"noise_by": "sites"}])
def test_fifty_sites_of_sixty_thousand_patients_at_the_bound_do_not_overflow(sign, privacy):
    step = build_rows_step(1000)
    release = build_engine([np.full(60_000, sign * 1000.0)] * 50, [step], privacy, seed=1).sum(step, share=1)
    assert abs(release.values[0] - sign * 3e9) <= 5 * release.variance**0.5 < 3e4


@pytest.mark.parametrize("value", [100.001, -101, np.nan])
def test_a_total_out_of_bounds_is_an_error_and_is_never_clipped(value):
    step = build_total_step(100)
    with pytest.raises(SiteRefusedError, match="outside the bound"):
        build_engine([[1], [value]], [step]).sum(step, share=1)


def test_total_layout_is_rejected_in_a_private_sum():
    step = build_total_step(100)
    with pytest.raises(ValueError, match="cannot be made private"):
        build_engine([[1], [2]], [step], PRIVATE).sum(step, share=1)


@given(st.integers(1, 1024), st.floats(1e-3, 1e3), st.none() | st.floats(1e-6, 1e3), st.booleans())
def test_encoding_holds_the_largest_sum_within_public_limits(sites, clip, rho, by_sites):
    encoding = FixedPointEncoding.from_layout(
        Rows(3, clip, resolution=clip / 2**20), sites, rho, 1 if by_sites else None
    )
    max_sum = sites * MAX_PATIENTS * round(clip * encoding.scale) + 30 * encoding.variance**0.5 * encoding.scale
    assert max_sum < 2 ** (encoding.bits - 1)
    assert encoding.scale >= 2**20 / clip


def test_encoding_uses_32_bits_when_they_suffice():
    assert [FixedPointEncoding.from_layout(Cells((10,)), sites).bits for sites in (4, 127, 128)] == [32, 32, 64]
    with pytest.raises(InvalidInputError, match="do not fit"):
        FixedPointEncoding.from_layout(Rows(1), 4, rho=1e-30)


@given(arrays(np.float64, (5, 3), elements=st.floats()), st.floats(0.1, 100))
def test_one_patient_changes_the_integer_sum_by_at_most_the_sensitivity(rows, clip):
    layout = Rows(3, clip)
    encoding = FixedPointEncoding.from_layout(layout, 2, rho=0.1)
    with_last, without = np.zeros((2, 3), encoding.dtype)
    layout.accumulate(rows, 5, encoding.scale, with_last, exact=False)
    layout.accumulate(rows[:-1], 4, encoding.scale, without, exact=False)
    assert np.linalg.norm(with_last - without) / encoding.sigma <= (2 * 0.1) ** 0.5


@pytest.mark.parametrize(("layout", "output"), [(Rows(1), np.ones((4, 1))), (Cells((2,)), [np.ones(4, int)])])
def test_a_step_cannot_give_a_patient_two_contributions(layout, output):
    with pytest.raises(ValueError, match="for each patient"):
        layout.accumulate(output, 2, 1.0, np.zeros(layout.width, np.int64), exact=False)


def build_masked_zero_shares(contexts, width=200_000):
    secrets = {site: generate_exchange_secret() for site in contexts}
    public_keys = [Identity.generate().sign_exchange_key(site, b"analysis", secret) for site, secret in secrets.items()]
    shares = [allocate_share(width, np.dtype("<i4")) for _ in contexts]
    for (site, context), share in zip(contexts.items(), shares, strict=True):
        Masker(site, secrets[site]).apply_masks(share, [peer for peer in public_keys if peer.site != site], context)
    return shares


def test_masks_cancel_only_in_the_sum_of_all_shares():
    a, b, c = build_masked_zero_shares(dict.fromkeys("abc", b"round 1"))
    assert not verify_and_strip_checksum(a + b + c).any()
    for part in (a, b, a + b, b + c):
        assert stats.chisquare(np.bincount(part.view(np.uint8))).pvalue > 1e-6


def test_mismatched_mask_contexts_fail_the_checksum():
    with pytest.raises(AnalysisFailedError, match="do not cancel"):
        verify_and_strip_checksum(sum(build_masked_zero_shares({"a": b"round 1", "b": b"round 2"}, width=3)))


@given(st.lists(st.integers(0, 80), max_size=4), st.integers(1, 30))
def test_interrupted_and_resent_answer_is_summed_once(interruption_offsets, chunk_size):
    answer = np.arange(1, 11, dtype="<i8").tobytes()
    aggregator = SumAggregator(["a"], np.zeros(10, "<i8"))
    for length in (*interruption_offsets, len(answer)):
        offset = 0
        for end in (*range(chunk_size, length, chunk_size), length):
            offset += aggregator.write("a", offset, answer[offset:end])
    aggregator.finish_answer("a", len(answer))
    assert aggregator.total.tolist() == list(range(1, 11))
    assert not aggregator.pending_sites
