import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load
from sklearn import metrics

from support.learning_factories import (
    VARIABLES,
    WARDS,
    get_row_splits,
    make_patients,
    make_training_analysis,
    run_training,
    split_unevenly,
)
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar_methods.learning import predict
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.learning.model_file import ModelFile
from wardstar_methods.learning.models.tasks import Classification
from wardstar_methods.learning.scores import ScoreCodec

FRAME = make_patients(2000, 3000)
SITES = split_unevenly(FRAME)
TEST = FRAME[get_row_splits(make_training_analysis(), FRAME) == DataSplit.TEST]


def test_split_depends_only_on_patient_key():
    splits = pd.Series(get_row_splits(make_training_analysis(), FRAME), FRAME.id)
    assert splits.groupby("id").nunique().max() == 1
    assert (splits == DataSplit.TEST).mean() == pytest.approx(0.2, abs=0.03)
    later = make_patients(3000, 3500, seed=1).sample(frac=0.5, random_state=0)
    later_splits = pd.Series(
        get_row_splits(make_training_analysis("linear", epsilon=1, seed=5, patience=3), later), later.id
    )
    both = pd.concat([splits.groupby("id").first(), later_splits.groupby("id").first()], axis=1).dropna()
    assert len(both) > 900 and ((both[0] == DataSplit.TEST) == (both[1] == DataSplit.TEST)).all()
    assert (later_splits == DataSplit.VALIDATION).mean() == pytest.approx(0.1, abs=0.03)


def test_exact_scores_match_released_model():
    lines = []
    outcome, file = run_training(make_training_analysis(algorithm="fedavg", rounds=8), SITES, progress=lines.append)
    test, risks = outcome.result["test"], predict(file, TEST)
    assert (test["rows"], test["loss"]) == (len(TEST), pytest.approx(metrics.log_loss(TEST.died, risks)))
    assert test["auc"] == pytest.approx(metrics.roc_auc_score(TEST.died, risks), abs=2e-4)
    assert test["accuracy"] == pytest.approx(((risks > 0.5) == TEST.died).mean())
    groups, ordered = pd.DataFrame(test["calibration"]), TEST.assign(risk=risks).sort_values("risk")
    expected = ordered.groupby(np.repeat(groups.index, groups.rows.round().astype(int)))[["risk", "died"]].mean()
    assert len(groups) >= 8 and groups[["predicted", "observed"]].to_numpy() == pytest.approx(expected.to_numpy())
    history = outcome.result["history"]
    assert [entry["round"] for entry in history] == list(range(1, 9))
    assert history[-1]["loss"] == pytest.approx(test["loss"])
    assert lines[-1] == f"round 8 of 8: loss {test['loss']:.4g}"
    assert [output.title for output in outcome.exhibits[1:4]] == [
        "Loss by round",
        "Divergence between sites",
        "Calibration",
    ]


def test_regression_and_multiclass_scores_match_sklearn():
    outcome, file = run_training(make_training_analysis("linear", rounds=20), SITES)
    test, days = outcome.result["test"], predict(file, TEST)
    assert test["rmse"] == pytest.approx(metrics.root_mean_squared_error(TEST.days, days))
    assert test["mae"] == pytest.approx(metrics.mean_absolute_error(TEST.days, days))
    assert test["r2"] == pytest.approx(metrics.r2_score(TEST.days, days), abs=0.01)
    outcome, file = run_training(make_training_analysis("softmax", rounds=20), SITES)
    area = metrics.roc_auc_score(TEST.grade, predict(file, TEST), multi_class="ovr")
    assert outcome.result["test"]["auc"] == pytest.approx(area, abs=2e-4)


@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_heterogeneous_sites_have_higher_divergence(algorithm):
    def compute_divergence(sites):
        outcome, _ = run_training(make_training_analysis(algorithm=algorithm, rounds=10), sites)
        return outcome.result["history"][-1]["divergence"]

    first, second = FRAME[FRAME.id < 1000], FRAME[FRAME.id >= 1000]
    assert (
        0 < 3 * compute_divergence([first, second]) < compute_divergence([first, second.assign(died=1 - second.died)])
    )


def test_early_stopping_keeps_the_best_round():
    frame = make_patients(400)
    analysis = make_training_analysis(
        "mlp", target="died", hidden=64, l2=0, rounds=300, learning_rate=0.05, patience=20
    )
    outcome, file = run_training(analysis, split_unevenly(frame))
    history = outcome.result["history"]
    best = min(history, key=lambda entry: entry["loss"])
    assert outcome.result["kept_round"] == best["round"] <= history[-1]["round"] - 20 < 200
    validation = frame[get_row_splits(analysis, frame) == DataSplit.VALIDATION]
    assert metrics.log_loss(validation.died, predict(file, validation)) == pytest.approx(best["loss"])


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_warm_start_preserves_predictions_on_new_data(model, tmp_path):
    _, file = run_training(make_training_analysis(model, rounds=30), SITES)
    (path := tmp_path / "model.safetensors").write_bytes(file)
    later = split_unevenly(make_patients(2000, seed=3, age_offset=15))
    _, continued_file = run_training(
        make_training_analysis(model, start_from=str(path), rounds=1, learning_rate=1e-12), later
    )
    assert predict(continued_file, FRAME).to_numpy() == pytest.approx(predict(file, FRAME).to_numpy(), abs=1e-8)
    with pytest.raises(
        InvalidInputError, match=r"params.features: the model in `start_from` has \['age', 'dose', 'ward'\]"
    ):
        run_training(make_training_analysis(model, start_from=str(path), features=["age"]), later)
    with pytest.raises(InvalidInputError, match="has other levels"):
        run_training(
            make_training_analysis(model, start_from=str(path))
            | {"variables": VARIABLES | {"ward": {"levels": WARDS[::-1]}}},
            later,
        )


@pytest.mark.parametrize("epsilon", [None, 3])
def test_drift_reports_shifted_columns_and_score_change(epsilon, tmp_path):
    first, file = run_training(make_training_analysis(rounds=40), SITES)
    (path := tmp_path / "model.safetensors").write_bytes(file)
    later = make_patients(4000, seed=4, age_offset=8)
    later = later.assign(died=later.died.where(later.id % 2 == 0, later.died.to_numpy()[::-1]))
    outcome, released = run_training(
        make_training_analysis(epsilon=epsilon, start_from=str(path), rounds=0), split_unevenly(later)
    )
    drift = outcome.result["drift"]
    assert released is None and drift["then"] == first.result["test"]
    assert [
        (column_shift["column"], column_shift["shift"]) for column_shift in drift["columns"] if column_shift["drifted"]
    ] == [("age", pytest.approx(0.8, abs=0.1))]
    test = later[get_row_splits(make_training_analysis(), later) == DataSplit.TEST]
    assert drift["now"]["auc"] == pytest.approx(metrics.roc_auc_score(test.died, predict(file, test)), abs=0.04)
    assert drift["now"]["auc"] < drift["then"]["auc"] - 0.1


def test_exact_model_merges_rare_level():
    frame = FRAME.assign(ward=FRAME.ward.replace("bone", "heart").mask(FRAME.id < 4, "bone"))
    _, file = run_training(make_training_analysis(rounds=20, test_share=0), split_unevenly(frame), min_cohort=5)
    heart, lung, bone, other = load(file)["layers.0.weight"][0, 2:]
    assert heart == bone == other != lung
    proportions = ModelFile.from_bytes(file).card.summaries["ward"].mean
    assert proportions == pytest.approx([(frame.ward != "lung").mean(), (frame.ward == "lung").mean(), 0, 0])


def test_exact_results_enforce_min_cohort_and_cell_size():
    def train_with_min_cohort(frame, model="logistic", **params):
        return run_training(make_training_analysis(model, rounds=5, **params), split_unevenly(frame), min_cohort=20)[0]

    with pytest.raises(AnalysisFailedError, match="at least 20 patient"):
        train_with_min_cohort(make_patients(15, 300))
    with pytest.raises(AnalysisFailedError, match="a level of `died` has fewer than 20"):
        train_with_min_cohort(FRAME.assign(died=(FRAME.id < 10).astype(int)))
    with pytest.raises(AnalysisFailedError, match="one parameter for every three training rows"):
        train_with_min_cohort(FRAME, "mlp", hidden=200)
    small_test_outcome = train_with_min_cohort(make_patients(120, 600), "linear", test_share=0.05)
    assert small_test_outcome.result["test"] is None
    assert {entry["loss"] for entry in small_test_outcome.result["history"]} == {None}
    groups = pd.DataFrame(train_with_min_cohort(FRAME).result["test"]["calibration"])
    assert len(groups) > 1 and (groups.rows * np.minimum(groups.observed, 1 - groups.observed)).min() > 19.5
    assert train_with_min_cohort(FRAME.assign(died=(FRAME.id < 50).astype(int))).result["test"]["auc"] is None


@pytest.mark.parametrize("epsilon", [None, 5])
@pytest.mark.parametrize(
    ("name", "declared", "raw_value", "expected_warning"),
    [
        ("dose", {"fill": 40}, "40 mg", "`dose` seems to hold nothing but its `fill`"),
        ("ward", {"fill": "bone"}, None, "`ward` seems to hold nothing but its `fill`"),
        ("ward", {}, "W1", "`ward` is none of its levels in most rows"),
    ],
)
def test_miscoded_feature_warns_even_if_rows_are_complete(name, declared, raw_value, expected_warning, epsilon):
    analysis = make_training_analysis(epsilon=epsilon, rounds=1) | {
        "variables": VARIABLES | {name: VARIABLES[name] | declared}
    }
    for frame, is_miscoded in ((FRAME, False), (FRAME.assign(**{name: raw_value}), True)):
        assert (
            any(expected_warning in warning for warning in run_training(analysis, [frame])[0].warnings) == is_miscoded
        )


def test_private_calibration_is_sorted_and_reports_its_noise():
    rng, codec = np.random.default_rng(0), ScoreCodec(Classification(2), 1.0, np.array([[-0.4, -0.2, 0, 0.2]]))
    odds, sigma = np.linspace(-0.6, 0.4, 1000), 8.0
    _, column, value = codec.encode(np.arange(1000), odds[:, None], (np.arange(1000) % 3 == 0) * 1)
    total = np.bincount(column.ravel(), value.ravel(), codec.layout.width)
    calibrations = [codec.decode(total + rng.normal(0, sigma, len(total)), sigma**2, 5).calibration for _ in range(200)]
    assert all(np.diff([group.predicted for group in groups]).min() >= 0 for groups in calibrations)
    z_scores = [(group.observed - 1 / 3) / group.noise for groups in calibrations for group in groups]
    assert np.std(z_scores) == pytest.approx(1, abs=0.1)
