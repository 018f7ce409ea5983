import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wardstar.privacy.layouts import Entries, Rows

SCALE = 2.0**30


def build_entries_strategy(values):
    return st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 5), values), min_size=1, max_size=30)


def compute_total(layout, output):
    accumulator = np.zeros(layout.width, np.int64)
    layout.accumulate(output, 4, SCALE, accumulator, exact=False)
    return accumulator


def to_arrays(triples):
    patient, column, value = np.array(triples, float).reshape(-1, 3).T
    return patient.astype(int), column.astype(int), value


@given(build_entries_strategy(st.floats()))
def test_one_patient_changes_a_sparse_sum_by_at_most_the_sensitivity(triples):
    layout, others = Entries(5, clip=2), [triple for triple in triples if triple[0]]
    difference = compute_total(layout, to_arrays(triples)) - compute_total(layout, to_arrays(others))
    assert np.linalg.norm(difference) <= layout.get_sensitivity(SCALE) * (1 + 1e-12)


@given(build_entries_strategy(st.floats(-5, 5)))
def test_a_sparse_sum_equals_the_dense_one(triples):
    patient, column, value = to_arrays(triples)
    np.add.at(dense := np.zeros((4, 7)), (patient, column + 1), value)
    assert (
        np.abs(
            compute_total(Entries(5, clip=2), (patient, column, value)) - compute_total(Rows(5, clip=2), dense[:, 1:6])
        ).max()
        <= 8
    )
