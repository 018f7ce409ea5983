"""Compare federated with central training, on the same held-out patients.

python benchmarks/training/quality.py diabetes | heart | defaults [CASE ...]
"""

import itertools
import sys
import tempfile

import cases
import numpy as np
from central import train_with_opacus, train_with_scikit_learn
from sklearn.metrics import r2_score, roc_auc_score

TUNING_CASES = ("heart", "adult", "magic", "nursery", "elevation", "diabetes")
HELD_OUT_CASES = ("stay", "credit", "mushroom", "covertype")
SEEDS = range(5)


def compute_score(case, predicted, row_mask=slice(None)):
    """Return R² for a numeric target, AUC for a binary one, and otherwise accuracy."""
    expected, predicted = case.arrays[1][case.is_test][row_mask], predicted[row_mask]
    if case.model == "linear":
        return r2_score(expected, predicted)
    return roc_auc_score(expected, predicted) if predicted.ndim == 1 else (predicted.argmax(axis=1) == expected).mean()


def train_federated(case, epsilon=None, seed=0, **params):
    """Train `case` over its sites, and return predictions for the test rows."""
    with tempfile.TemporaryDirectory() as output_directory:
        return case.train(output_directory, epsilon, seed, **params)[1]


def print_scores(label, *scores):
    """Print the mean of `scores`, and their range if there are several."""
    score_range = f" ({min(scores):.4f} to {max(scores):.4f})" if len(scores) > 1 else ""
    print(f"{label:44} {np.mean(scores):.4f}{score_range}", flush=True)


def compare_on_diabetes():
    """Compare each algorithm with scikit-learn and Opacus on Diabetes-130."""
    case = cases.load_diabetes()
    print(case.frame.groupby("site").readmitted.agg(["size", "mean"]).round(3).T.to_string())
    print_scores("central, scikit-learn", compute_score(case, train_with_scikit_learn(case)))
    for algorithm in ("fedsgd", "fedavg", "scaffold"):
        print_scores(f"exact, {algorithm}", compute_score(case, train_federated(case, algorithm=algorithm)))
    for algorithm in ("fedsgd", "fedavg"):
        print_scores(
            f"ε = 3, {algorithm}",
            *(compute_score(case, train_federated(case, 3, seed, algorithm=algorithm)) for seed in SEEDS),
        )

    def score_opacus(clip, learning_rate, seed=0):
        return compute_score(case, train_with_opacus(case, 3, 300, 0.05, clip, learning_rate, seed=seed))

    best_settings = max(itertools.product((1, 4), (0.01, 0.03, 0.1)), key=lambda settings: score_opacus(*settings))
    print_scores(
        f"ε = 3, central Opacus, best of 6: {best_settings}", *(score_opacus(*best_settings, seed) for seed in SEEDS)
    )


def compare_on_heart():
    """Compare federated training with single-site and central training on Heart Disease."""
    case = cases.load_heart()
    site = case.frame.site.to_numpy()
    predictions = {f"{name} alone": train_with_scikit_learn(case, site == name) for name in case.sites}
    predictions |= {"central": train_with_scikit_learn(case), "federated, exact": train_federated(case)}
    predictions["federated, exact, fedavg"] = train_federated(case, algorithm="fedavg")
    for label, predicted in predictions.items():
        print_scores(label, compute_score(case, predicted))
    for epsilon in (1, 3):
        print_scores(
            f"federated, ε = {epsilon}",
            *(compute_score(case, train_federated(case, epsilon, seed)) for seed in range(10)),
        )


def evaluate_defaults(*names):
    """Score the default settings on the cases in `names`, or on all cases."""
    print("case | model | rows | central | exact | exact fedavg | ε = 3 | ε = 1 | ε = 3 fedavg")
    for name in names or (*TUNING_CASES, *HELD_OUT_CASES):
        case = getattr(cases, f"load_{name}")()
        runs = [(None, None), (None, "fedavg"), (3, None), (1, None), (3, "fedavg")]
        predictions = [
            train_with_scikit_learn(case),
            *(train_federated(case, epsilon, algorithm=algorithm) for epsilon, algorithm in runs),
        ]
        scores = (f"{compute_score(case, predicted):.3f}" for predicted in predictions)
        print(name, case.model, f"{len(case.frame):,}", *scores, sep=" | ", flush=True)


if __name__ == "__main__":
    commands = {"diabetes": compare_on_diabetes, "heart": compare_on_heart, "defaults": evaluate_defaults}
    commands[sys.argv[1]](*sys.argv[2:])
