"""Overlap detection for pairs of exact analyses whose difference reveals one patient's value."""

import sqlite3
from types import SimpleNamespace

import pyarrow as pa
import pytest

from support.cohort_factories import build_analysis
from wardstar.data.cohorts.encoding import encode_table
from wardstar.data.cohorts.patient_keys import PATIENT_KEY_COLUMN, compute_patient_keys
from wardstar_node.governance import overlap
from wardstar_node.store.cohorts import CohortRepository

TABLE = pa.table(
    {
        "id": range(40),
        "x": range(40),
        "gap": [None, *range(39)],
        "sparse": [None] * 10 + [1] * 30,
        "whole": ["a", "b"] * 20,
        "odd": ["c", *"ab" * 19, "a"],
    }
)
NUMBER, LEVELS = {"range": [0, 99]}, {"levels": ["a", "b"]}


def build_member_sets(variables, **fields):
    encoded = encode_table(TABLE, "id", build_analysis("{}", variables=variables, **fields), list(variables))
    return overlap.compute_cohort_fingerprints(
        encoded, TABLE.append_column(PATIENT_KEY_COLUMN, compute_patient_keys(TABLE, "id"))
    )


def find_pair_overlaps(earlier, later):
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE cohorts (analysis, dataset, size, is_left_out, members, gaps)")
    database = SimpleNamespace(execute=lambda statement, *values: connection.execute(statement, values))
    repository = CohortRepository(database)
    repository.add_fingerprints("earlier", "ward", earlier)
    return overlap.find_overlaps(repository, "ward", later, 5)


@pytest.mark.parametrize(
    ("earlier", "later", "differing", "hint"),
    [
        ({"x": NUMBER}, {"x": NUMBER, "whole": LEVELS}, [], None),
        ({"x": NUMBER}, {"x": NUMBER, "odd": LEVELS}, [1], "the unknown levels of `odd`"),
        ({"x": NUMBER}, {"gap": NUMBER, "sparse": NUMBER}, [1], "the missing values of `gap`"),
        ({"x": NUMBER, "gap": NUMBER, "sparse": NUMBER}, {"whole": LEVELS}, [1], "the missing values of `gap`"),
        ({"gap": NUMBER | {"fill": 0}}, {"gap": NUMBER | {"fill": 50}}, [1], "the clipped or filled values of `gap`"),
    ],
)
def test_overlap_compares_every_group_that_a_method_may_use(earlier, later, differing, hint):
    detected_overlaps = find_pair_overlaps(build_member_sets(earlier), build_member_sets(later))
    assert [detected.differing_count for detected in detected_overlaps] == differing
    assert all(str(detected).endswith(f"(see {hint})") for detected in detected_overlaps)


def test_shared_filter_on_incomplete_column_removes_overlap():
    where = {"gap": {"at_least": 0}}
    assert not find_pair_overlaps(
        build_member_sets({"x": NUMBER, "gap": NUMBER}, where=where), build_member_sets({"x": NUMBER}, where=where)
    )


def test_patient_key_is_independent_of_other_patients():
    def compute_keys(table, patient_column, where):
        table = table.append_column(PATIENT_KEY_COLUMN, compute_patient_keys(table, patient_column))
        return encode_table(
            table, patient_column, build_analysis("{}", where=where), [], keyed=True
        ).cohort.keys.tolist()

    for patient_column in ("id", None):
        all_keys = compute_keys(TABLE, patient_column, {})
        assert len(set(all_keys)) == 40
        assert compute_keys(TABLE.slice(5), patient_column, {"x": {"at_least": 30}}) == all_keys[30:]
