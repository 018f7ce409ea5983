import io
import json
import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from support import requirements
from support.federation import run_cli
from support.synthesis_factories import (
    CATEGORICAL_VARIABLES,
    build_federation,
    compute_total_variation,
    make_analysis,
    make_patients,
    split_into_sites,
)
from wardstar import simulate
from wardstar.errors import InvalidInputError
from wardstar_methods.synthesis import synthesizer
from wardstar_methods.synthesis.synthesizer import Synthesizer

REAL = make_patients(3000)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    path.write_bytes(
        build_federation(make_analysis(CATEGORICAL_VARIABLES, 4), split_into_sites(REAL)).run()[1][path.name]
    )
    return path


def test_the_example_writes_rows_a_model_and_a_report(tmp_path):
    sites = sorted(requirements.REPOSITORY_ROOT.glob("examples/sites/*.csv"))
    outcome = simulate(requirements.REPOSITORY_ROOT / "examples/synthesize.yaml", sites, out=tmp_path, seed=0)
    rows, real = pd.read_csv(tmp_path / "synthetic.csv"), pd.concat(map(pd.read_csv, sites)).drop(columns="id")
    assert (len(rows), dict(rows.dtypes)) == (1000, dict(real.dtypes))
    assert rows.age.mean() == pytest.approx(real.age.mean(), abs=3)
    assert Synthesizer.load(tmp_path / "model.safetensors").sample(5).column_names == list(real)
    assert {exhibit.kind for exhibit in outcome.exhibits} == {"table", "bar", "heatmap", "paragraph"}
    quality = pd.read_csv(tmp_path / "quality.csv")
    assert (quality["distance"] < 3 * quality["distance from noise alone"]).all()


def test_saved_model_samples_reproducibly(model_path):
    model = Synthesizer.load(model_path)
    assert compute_total_variation(REAL, model.sample(20_000).to_pandas(), ["ill", "ward"]) < 0.03
    assert model.sample(50, seed=1) == model.sample(50, seed=1) != model.sample(50, seed=2)


def test_sample_command_prints_csv_writes_parquet_and_refuses_overwrite(model_path, tmp_path):
    printed = pd.read_csv(io.StringIO(run_cli("sample", model_path, "--rows", 7, "--seed", 1).stdout))
    run_cli("sample", model_path.parent, "--rows", 7, "--seed", 1, "--out", out := tmp_path / "more.parquet")
    assert printed.values.tolist() == pd.read_parquet(out).values.tolist()
    assert "exists" in run_cli("sample", model_path, "--out", out, check=False).stderr


def test_a_damaged_or_foreign_file_is_refused(model_path, tmp_path):
    valid_content, path = model_path.read_bytes(), tmp_path / "bad"
    foreign = safetensors.numpy.save({"weights": REAL.age.to_numpy()})
    for content in (
        b"",
        valid_content[:-8],
        foreign,
        valid_content.replace(b"[[0]", b"[[9]"),
        valid_content[:-8] + b"\xff" * 8,
    ):
        path.write_bytes(content)
        with pytest.raises(InvalidInputError, match="not a model from `synthesize`"):
            Synthesizer.load(path)


VALID_COLUMN = {"name": "a", "levels": ["x"], "bins": [0, -1, -1, -1], "weights": [1] * 4}


def write_model_file(path, columns, scopes=()):
    header = json.dumps({"patients": 2, "columns": columns, "scopes": scopes})
    tensors = {str(index): np.zeros([1] * len(scope)) for index, scope in enumerate(scopes)}
    safetensors.numpy.save_file(tensors, path, {"wardstar.synthesizer": header})
    return path


@pytest.mark.parametrize(
    ("columns", "scopes"),
    [
        ([VALID_COLUMN | {"bins": [-1] * 4}], []),
        ([VALID_COLUMN, VALID_COLUMN], []),
        ([VALID_COLUMN | {"levels": ["x" * 10_000]}], []),
        ([VALID_COLUMN | {"levels": [], "edges": [2**31 - 5, 2**31 + 5], "dated": True}], []),
        ([VALID_COLUMN | {"name": f"c{n}"} for n in range(70)], list(combinations(range(70), 2))),
    ],
    ids=["no bin", "a name twice", "a label that rows would multiply", "no such day", "too many axes"],
)
def test_inconsistent_model_header_is_refused(columns, scopes, tmp_path):
    assert Synthesizer.load(write_model_file(tmp_path / "good", [VALID_COLUMN], [[0]])).sample().to_pydict() == {
        "a": ["x", "x"]
    }
    with pytest.raises(InvalidInputError, match="not a model from `synthesize`"):
        Synthesizer.load(write_model_file(tmp_path / "bad", columns, scopes))


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_sampling_peak_memory_is_below_output_size(model_path, monkeypatch):
    monkeypatch.setattr(synthesizer, "ROWS_PER_BATCH", 3000)
    model = Synthesizer.load(model_path)
    model.sample(1)
    rows, peak = measure_peak_bytes(lambda: model.sample(100_000))
    assert rows.num_rows == 100_000
    assert peak < rows.nbytes
    assert compute_total_variation(REAL, rows.to_pandas(), ["ill", "ward"]) < 0.03


def test_heatmap_skips_high_cardinality_columns():
    variables = {name: {"levels": list(range(3000))} for name in ("icd", "atc")} | CATEGORICAL_VARIABLES
    real = REAL.assign(icd=REAL.index, atc=REAL.index)
    federation = build_federation(make_analysis(variables, algorithm="naive-bayes", pool_rare=False), [real])
    (outcome, _), peak = measure_peak_bytes(federation.run)
    assert peak < 8 * 3000**2
    assert [list(output.rows) for output in outcome.exhibits if output.kind == "heatmap"] == [
        list(CATEGORICAL_VARIABLES)
    ]


def test_single_column_csv_preserves_missing_values():
    _, files = build_federation(make_analysis({"crp": {"range": [0, 100]}}, 8, rows=1000), [REAL]).run()
    rows = pd.read_csv(io.BytesIO(files["synthetic.csv"]))
    assert (len(rows), rows.crp.dtype) == (1000, float)
    assert rows.crp.isna().mean() == pytest.approx(0.2, abs=0.03)


def test_formula_labels_are_escaped_in_csv_but_not_parquet():
    real, variables = pd.DataFrame({"=dip": ["++", "=1+1"] * 200}), {"=dip": {"levels": ["++", "=1+1"]}}
    csv, parquet = (
        build_federation(make_analysis(variables, format=f), [real]).run()[1][f"synthetic.{f}"]
        for f in ("csv", "parquet")
    )
    assert set(pd.read_csv(io.BytesIO(csv))["'=dip"]) == {"'++", "'=1+1"}
    assert set(pd.read_parquet(io.BytesIO(parquet))["=dip"]) == {"++", "=1+1"}
