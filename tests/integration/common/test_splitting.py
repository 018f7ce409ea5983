import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.federation import build_mean_analysis, run_cli
from wardstar import simulate
from wardstar.errors import InvalidInputError
from wardstar.splitting import split

COLUMN_BY_STRATEGY = {"random": (), "modulo": "id", "dirichlet": "label", "clusters": ()}


def make_visits(patient_count=400, row_count=1200, seed=0):
    rng = np.random.default_rng(seed)
    ids = np.concatenate([np.arange(patient_count), rng.integers(patient_count, size=row_count - patient_count)])
    return pd.DataFrame({"id": ids, "Label": np.where(ids % 3, "no", "yes"), "x": ids % 2 * 50 + rng.random(row_count)})


@given(st.sampled_from(list(COLUMN_BY_STRATEGY)), st.integers(1, 12), st.integers(0, 99))
def test_split_assigns_each_row_and_patient_to_one_site(by, sites, seed):
    table = make_visits(12, 40, seed)
    parts = split(table, sites, by=by, on=COLUMN_BY_STRATEGY[by], patient="id", alpha=0.05, seed=seed)
    assert len(parts) == sites and all(len(part) for part in parts.values())
    assert pd.concat(parts.values()).sort_index().equals(table)
    assert sum(part.id.nunique() for part in parts.values()) == 12


def test_random_split_is_balanced_and_seeded():
    first, again, other = (split(make_visits(), 4, patient="id", seed=seed) for seed in (1, 1, 2))
    assert {part.id.nunique() for part in first.values()} == {100}
    assert first["site-0"].equals(again["site-0"]) and not first["site-0"].equals(other["site-0"])


def test_modulo_is_exact_for_long_keys():
    parts = split(pa.table({"id": [str(10**30 + n) for n in range(6)]}), 3, by="modulo", on="id")
    assert [[int(id) % 3 for id in part["id"].to_pylist()] for part in parts.values()] == [[0, 0], [1, 1], [2, 2]]


def test_smaller_alpha_increases_label_skew():
    def compute_label_sd(alpha):
        parts = split(make_visits(4000, 4000), 8, by="dirichlet", on="label", alpha=alpha)
        return np.std([(part.Label == "yes").mean() for part in parts.values()])

    assert compute_label_sd(1000) < 0.05 < 0.2 < compute_label_sd(0.3)


def test_clusters_find_the_groups():
    parts = split(make_visits(), 2, by="clusters", on="x", patient="id")
    assert sorted(round(part.x.mean()) // 50 for part in parts.values()) == [0, 1]
    assert all(part.x.std() < 1 for part in parts.values())


def test_column_split_gives_safe_distinct_site_names():
    assert list(split(pd.DataFrame({"at": ["Lyon", "St. Anne", None]}), by="column", on="at")) == [
        "lyon",
        "missing",
        "st-anne",
    ]
    assert list(split(pd.DataFrame({"at": ["../a", "a", "東京"]}), by="column", on="at")) == ["0-a", "1-a", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give how many"),
        ({"sites": 401, "patient": "id"}, "only 400 patients"),
        ({"sites": 2, "by": "modulo", "on": "x"}, "must hold an integer"),
        ({"sites": 2, "by": "dirichlet"}, "name the one column"),
        ({"sites": 2, "by": "dirichlet", "on": "label", "alpha": float("nan")}, "alpha"),
        ({"sites": 2, "on": "x"}, "reads no column"),
        ({"sites": 2, "patient": "who"}, "the columns are: id, label, x"),
        ({"by": "column", "on": "x"}, "more than 1,024 values"),
    ],
)
def test_invalid_options_raise_with_hint(options, message):
    with pytest.raises(InvalidInputError, match=message):
        split(make_visits(), **options)


def test_split_command_writes_files_that_simulate_reads(tmp_path):
    table = make_visits()
    table.to_csv(tmp_path / "all.csv", index=False)
    arguments = ("split", tmp_path / "all.csv", "--sites", 3, "--patient", "id", "--out", tmp_path / "sites")
    assert "site-2.csv" in run_cli(*arguments).stdout
    outcome = simulate(build_mean_analysis("x", privacy="exact", patient="id"), sorted((tmp_path / "sites").iterdir()))
    assert outcome.result["estimate"] == pytest.approx(table.groupby("id").x.mean().mean())
    assert "is not empty" in run_cli(*arguments, check=False).stderr
