import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar.privacy.products import Products

SHAPES = ((6, 9), (1, 7), (2, 1))


def compute_total(layout, scale, patient, factors, cut=0):
    total = np.zeros(layout.width, np.int64)
    parts = (patient < cut, patient >= cut)
    blocks = [(patient[part], [(left[part], right[part]) for left, right in factors]) for part in parts]
    layout.accumulate(blocks, len(patient), scale, total, exact=False)
    return total


def make_factors(rng, row_count):
    return [(rng.normal(size=(row_count, left)), rng.normal(size=(row_count, right))) for left, right in SHAPES]


@given(
    st.integers(0, 2**32),
    st.lists(st.integers(1, 12), min_size=1, max_size=60),
    st.sampled_from([1e-3, 0.7, 50, 1e6]),
    st.sampled_from([1, 1024]),
    st.sampled_from([1e-200, 1e-9, 1, 1e5, 1e12, 1e200, np.inf, np.nan]),
    st.sampled_from([1e-200, 1e-4, 1, 1e3, 1e9, 1e200, np.nan]),
    st.booleans(),
)
def test_one_patient_changes_sum_by_at_most_sensitivity(seed, counts, clip, sites, left_scale, right_scale, cancels):
    rng, layout = np.random.default_rng(seed), Products(SHAPES, clip)
    scale = FixedPointEncoding.from_layout(layout, sites, rho=0.1).scale
    patient = np.repeat(np.arange(len(counts)), counts)
    factors, is_patient = make_factors(rng, len(patient)), patient == rng.integers(len(counts))
    for left, right in factors:
        if cancels:
            right[is_patient] = right[is_patient][0]
            left[is_patient] -= left[is_patient].mean(axis=0) * (1 - 1e-9)
        left[is_patient] *= left_scale
        right[is_patient] *= right_scale

    def sum_rows(rows, cut):
        return compute_total(layout, scale, patient[rows], [(left[rows], right[rows]) for left, right in factors], cut)

    difference = sum_rows(is_patient | ~is_patient, rng.integers(len(counts))) - sum_rows(
        ~is_patient, rng.integers(len(counts))
    )
    assert np.array_equal(difference, sum_rows(is_patient, 0))
    assert sum(int(step) ** 2 for step in difference) <= layout.get_sensitivity(scale) ** 2


@pytest.mark.parametrize("clip", [0.5, 12, 1000])
def test_products_match_explicit_per_patient_clipping(clip):
    rng, layout = np.random.default_rng(0), Products(SHAPES, clip)
    patient = np.sort(rng.integers(400, size=1000))
    factors, scale = make_factors(rng, 1000), FixedPointEncoding.from_layout(layout, 8, rho=0.1).scale
    rows = np.zeros((400, layout.width))
    np.add.at(rows, patient, np.hstack([np.einsum("ri,rj->rij", *pair).reshape(1000, -1) for pair in factors]))
    rows *= clip / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), clip)
    expected = rows.sum(axis=0)
    assert compute_total(layout, scale, patient, factors) / scale == pytest.approx(expected, abs=2e-3 * expected.std())


@pytest.mark.parametrize("blocks", [[[1, 0]], [[0, 1], [1, 2]]])
def test_patient_split_across_blocks_is_rejected(blocks):
    output = [(np.array(patient), make_factors(np.random.default_rng(0), 2)) for patient in blocks]
    with pytest.raises(ValueError, match="each patient in one block"):
        Products(SHAPES).accumulate(output, 3, 2.0**30, np.zeros(Products(SHAPES).width, np.int64), exact=False)
