"""Factories for dummy patients whose outcomes follow known models, and for `train` analyses of them."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from wardstar import simulate
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.simulation.local_sites import LocalSites
from wardstar.spec.loading import read_analysis
from wardstar_methods.learning.data.examples import find_usable_rows

WARDS = ["heart", "lung", "bone"]
VARIABLES = {
    "age": {"range": [0, 120]},
    "dose": {"range": [0, 100]},
    "ward": {"levels": WARDS},
    "died": {"levels": [0, 1]},
    "days": {"range": [-100, 100]},
    "grade": {"levels": ["a", "b", "c"]},
    "ring": {"levels": [0, 1]},
}
FEATURES = ["age", "dose", "ward"]
TARGETS = {"linear": "days", "logistic": "died", "softmax": "grade", "mlp": "ring"}


def make_patients(count=1500, row_count=None, seed=0, age_offset=0):
    """Return `count` patients, sorted by id. If `row_count` is larger, some patients have several rows."""
    rng, row_count = np.random.default_rng(seed), row_count or count
    ids = np.sort(np.append(np.arange(count), rng.integers(count, size=row_count - count)))
    age, dose, ward = rng.normal(size=row_count), rng.normal(size=row_count), rng.choice(WARDS, row_count)
    risk = 1.2 * age - 0.8 * dose + (ward == "lung") - 1
    return pd.DataFrame(
        {
            "id": ids,
            "age": 55 + age_offset + 10 * age,
            "dose": 40 + 8 * dose,
            "ward": ward,
            "died": (risk + rng.logistic(size=row_count) > 0).astype(int),
            "days": 10 + 4 * risk + rng.normal(0, 3, row_count),
            "grade": np.take([*"abc"], (np.c_[age, dose, 0 * age] * 2 + rng.gumbel(size=(row_count, 3))).argmax(1)),
            "ring": (age**2 + dose**2 > 1.4).astype(int),
        }
    )


def split_unevenly(frame):
    """Split `frame` by age into three sites with 10%, 30% and 60% of the patients."""
    rank = frame.groupby("id").age.transform("first").rank(pct=True)
    return [part for _, part in frame.groupby(np.digitize(rank, [0.1, 0.4]))]


def make_training_analysis(model="logistic", epsilon=None, **params):
    return {
        "method": "train",
        "patient": "id",
        "variables": VARIABLES,
        "params": {"model": model, "target": TARGETS[model], "features": FEATURES} | params,
        "privacy": {"epsilon": epsilon, "delta": 1e-6} if epsilon else "exact",
    }


def run_training(analysis, sites, **options):
    """Simulate `analysis`, and return the outcome and the model file's bytes, or None if there is no file."""
    with tempfile.TemporaryDirectory() as output_directory:
        outcome = simulate(analysis, sites, out=output_directory, **{"seed": 0} | options)
        file = Path(output_directory, "model.safetensors")
        return outcome, file.read_bytes() if file.exists() else None


def build_cohort(analysis, frame):
    validated = ValidatedAnalysis.validate_analysis(read_analysis(analysis, sites=["all"]))
    return replace(LocalSites({"all": frame}).load_cohorts(validated)[0]["all"], params=validated.params)


def get_row_splits(analysis, frame):
    """Return the DataSplit of each row of `frame`, which must have only complete rows."""
    rows, splits = find_usable_rows(build_cohort(analysis, frame))
    return splits[np.argsort(rows)]


def build_raw_inputs(frame):
    return np.column_stack([frame.age, frame.dose, np.equal.outer(frame.ward.to_numpy(), WARDS)]).astype(float)


def make_ratings(user_count=300, item_count=40, seed=0):
    rng = np.random.default_rng(seed)
    true_ratings = (
        3 + rng.normal(0, 0.7, (user_count, 2)) @ rng.normal(0, 0.7, (2, item_count)) + rng.normal(0, 0.4, item_count)
    )
    user, item = np.nonzero(rng.random(true_ratings.shape) < 0.6)
    frame = pd.DataFrame({"id": user, "item": item, "stars": true_ratings[user, item] + rng.normal(0, 0.2, len(user))})
    variables = {"item": {"levels": list(range(item_count))}, "stars": {"range": [-3, 9]}}

    def make_analysis(**params):
        default_params = {"model": "factorisation", "target": "stars", "features": "item"}
        return make_training_analysis() | {"variables": variables, "params": default_params | params}

    return frame, make_analysis
