import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from safetensors.numpy import load, save
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss

from support import requirements
from support.learning_factories import (
    VARIABLES,
    build_raw_inputs,
    get_row_splits,
    make_patients,
    make_ratings,
    make_training_analysis,
    run_training,
    split_unevenly,
)
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar.splitting import split
from wardstar_methods.learning import predict
from wardstar_methods.learning.data.splits import DataSplit

FRAME = make_patients(900, 1500)
SITES = split_unevenly(FRAME)


def test_one_full_batch_step_of_fedavg_is_central_gradient_descent():
    params = {"algorithm": "fedavg", "rounds": 1, "batch_size": "full", "learning_rate": 0.7, "test_share": 0}
    _, model = run_training(make_training_analysis(**params), SITES)
    raw_inputs, died = build_raw_inputs(FRAME), FRAME.died.to_numpy()
    standardized = (raw_inputs - raw_inputs.mean(axis=0)) * np.append(1 / raw_inputs[:, :2].std(axis=0), [2] * 3)
    weights = -0.7 * standardized.T @ (died.mean() - died) / len(died)
    odds = np.log(died.mean() / (1 - died.mean())) + standardized @ weights
    assert len({len(site) for site in SITES}) == 3
    assert predict(model, FRAME).to_numpy() == pytest.approx(1 / (1 + np.exp(-odds)), abs=1e-10)


@pytest.mark.parametrize("model", ["linear", "softmax", "mlp"])
def test_full_batch_fedavg_is_independent_of_site_count(model):
    analysis = make_training_analysis(model, algorithm="fedavg", rounds=3, batch_size="full")
    pooled, divided = (load(run_training(analysis, sites)[1]) for sites in ([FRAME], SITES))
    assert all(divided[name] == pytest.approx(pooled[name], abs=1e-9) for name in pooled)


@pytest.mark.parametrize(("model", "target"), [("linear", "days"), ("logistic", "died"), ("softmax", "grade")])
def test_defaults_reach_pooled_optimum(model, target):
    _, file = run_training(make_training_analysis(model, test_share=0, l2=0), SITES)
    central = (Ridge(1e-6) if model == "linear" else LogisticRegression(C=1e6, solver="newton-cg", tol=1e-9)).fit(
        build_raw_inputs(FRAME), FRAME[target]
    )
    expected = (
        central.predict(build_raw_inputs(FRAME))
        if model == "linear"
        else central.predict_proba(build_raw_inputs(FRAME))
    )
    expected = expected[:, 1] if model == "logistic" else expected
    assert predict(file, FRAME).to_numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedprox", "fedavgm", "fedadam", "scaffold"])
def test_algorithm_defaults_approach_optimum_on_skewed_sites(algorithm):
    _, file = run_training(make_training_analysis(algorithm=algorithm, rounds=30, test_share=0), SITES)
    best = (
        LogisticRegression(solver="newton-cg")
        .fit(build_raw_inputs(FRAME), FRAME.died)
        .predict_proba(build_raw_inputs(FRAME))
    )
    assert log_loss(FRAME.died, predict(file, FRAME)) < 1.01 * log_loss(FRAME.died, best)


def test_mlp_learns_ring_and_loads_in_torch():
    torch = requirements.require_module("torch")
    outcome, file = run_training(make_training_analysis("mlp", hidden=[12, 6], rounds=150), SITES)
    assert outcome.result["test"]["auc"] > 0.98
    layers = torch.nn.ModuleList(torch.nn.Linear(*shape, dtype=torch.float64) for shape in [(6, 12), (12, 6), (6, 1)])
    torch.nn.ModuleDict({"layers": layers}).load_state_dict({k: torch.tensor(v) for k, v in load(file).items()})
    raw_inputs = torch.tensor(np.pad(build_raw_inputs(FRAME), ((0, 0), (0, 1))))
    risks = layers[2](layers[1](layers[0](raw_inputs).relu()).relu()).sigmoid().detach().numpy()[:, 0]
    assert predict(file, FRAME).to_numpy() == pytest.approx(risks)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_factorisation_fits_and_releases_no_patient_factors(algorithm):
    frame, analysis = make_ratings()
    outcome, file = run_training(analysis(algorithm=algorithm, rank=3, l2=1, rounds=60), split(frame, 3, patient="id"))
    assert {name: tensor.shape for name, tensor in load(file).items()} == {
        "items.factors": (41, 3),
        "items.bias": (41,),
        "target.standard": (2,),
    }
    is_test = get_row_splits(analysis(), frame) == DataSplit.TEST
    predicted = predict(file, frame.assign(stars=frame.stars.mask(is_test)), patient="id")
    assert outcome.result["test"]["rmse"] == pytest.approx(np.sqrt(((predicted - frame.stars)[is_test] ** 2).mean()))
    assert outcome.result["test"]["rmse"] < 0.27 < 0.6 < frame.stars.std()


def test_predict_preserves_index_and_parses_values_like_training():
    _, file = run_training(make_training_analysis("softmax", rounds=20), SITES)
    frame = pd.DataFrame({"Age": ["120", "500", None], "dose": 40, "ward": ["LUNG ", "lung", "lung"]}, list("xyz"))
    probabilities = predict(file, frame)
    assert list(probabilities) == ["a", "b", "c"] and probabilities.loc["x"].sum() == pytest.approx(1)
    assert probabilities.loc["x"].tolist() == probabilities.loc["y"].tolist() and probabilities.loc["z"].isna().all()
    assert predict(file, pa.table(frame)).iloc[0].tolist() == probabilities.loc["x"].tolist()
    assert predict(file, frame[:0]).empty
    with pytest.raises(InvalidInputError, match="no column `dose`"):
        predict(file, frame.drop(columns="dose"))
    for invalid_content in (b"", file[:-3], save({"weight": np.ones(3)})):
        with pytest.raises(InvalidInputError, match="give one that `train` saved"):
            predict(invalid_content, frame)


def test_training_handles_incomplete_rows_empty_sites_and_constant_columns():
    frame = FRAME.assign(dose=40.0, age=FRAME.age.mask(FRAME.id < 100))
    outcome, file = run_training(make_training_analysis(rounds=40, test_share=0), [frame, frame[:0]])
    assert (outcome.result["patients"], outcome.result["rows"]) == (800, (frame.id >= 100).sum())
    assert any(warning.startswith("100 patient(s) have no complete row") for warning in outcome.warnings)
    assert predict(file, FRAME).between(0, 1).all()
    with pytest.raises(AnalysisFailedError, match="no patient has a complete row"):
        run_training(make_training_analysis(), [frame[:0], frame[frame.id < 100]])


def test_wide_range_does_not_change_exact_loss():
    wide = make_training_analysis("linear", rounds=30) | {"variables": VARIABLES | {"age": {"range": [-1e12, 1e12]}}}
    losses = [
        run_training(analysis, SITES)[0].result["test"]["loss"]
        for analysis in (wide, make_training_analysis("linear", rounds=30))
    ]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"target": "grade"}, "use `softmax`"),
        ({"target": "days"}, "variables.days: needs its levels"),
        ({"features": ["age", "died"]}, "names the target"),
        ({"hidden": 4}, "belongs to `model: mlp`"),
        ({"proximal": 0.1}, "set `algorithm` to fedprox"),
        ({"algorithm": "fedsgd", "local_epochs": 2}, "is not used by fedsgd"),
        ({"clip": 1}, "does not clip gradients"),
        ({"test_share": 0.21}, "multiple of 0.05"),
        ({"rounds": 0}, "name it in `start_from`"),
        ({"batch_size": "all"}, "whole number, or `full`"),
        ({"model": "factorisation"}, "only the column of items"),
    ],
)
def test_invalid_params_raise_with_hint(params, message):
    analysis = make_training_analysis()
    with pytest.raises(InvalidInputError, match=message):
        run_training(analysis | {"params": analysis["params"] | params}, SITES)
