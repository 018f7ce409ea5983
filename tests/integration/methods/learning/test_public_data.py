"""Small versions of benchmarks/training, and the MovieLens lesson on dummy ratings."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from support import requirements
from support.learning_factories import make_ratings


@pytest.fixture(scope="module")
def cases():
    requirements.require_shared_path("data/tabular/diabetes130.csv.gz")
    spec = importlib.util.spec_from_file_location(
        "cases", requirements.REPOSITORY_ROOT / "benchmarks/training/cases.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def compute_central_auc(case, row_mask=True):
    (inputs, target), train = case.arrays, ~case.is_test & row_mask
    model = LogisticRegression(max_iter=500).fit(inputs[train], target[train])
    return roc_auc_score(target[case.is_test], model.decision_function(inputs[case.is_test]))


def test_diabetes_over_eight_skewed_sites_matches_central_training(cases, tmp_path):
    case = cases.load_diabetes()
    central, readmitted = compute_central_auc(case), case.frame.readmitted[case.is_test]
    assert case.train(tmp_path, algorithm="fedavg", rounds=10)[0]["test"]["auc"] > central - 0.005
    assert roc_auc_score(readmitted, case.train(tmp_path, 3, rounds=100)[1]) > central - 0.005


def test_federated_heart_auc_exceeds_mean_single_site_auc(cases, tmp_path):
    case = cases.load_heart()
    federated_auc = case.train(tmp_path)[0]["test"]["auc"]
    site_aucs = [compute_central_auc(case, case.frame.site.to_numpy() == site) for site in case.sites]
    assert federated_auc == pytest.approx(compute_central_auc(case), abs=0.005) and federated_auc > np.mean(site_aucs)


def test_movielens_lesson_writes_results_and_plots(tmp_path):
    frame, _ = make_ratings(user_count=80, item_count=30)
    frame.assign(item=frame.item + 1, stars=frame.stars.clip(1, 5), at=0).to_csv(tmp_path / "u", sep="\t", index=False)
    lesson = requirements.REPOSITORY_ROOT / "examples/movielens/lesson.py"
    subprocess.run([sys.executable, lesson, "--ratings", tmp_path / "u", "--out", tmp_path], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["federated"] == pytest.approx(results["central"], rel=0.1)
    assert (tmp_path / "sweeps.png").stat().st_size > 10_000
