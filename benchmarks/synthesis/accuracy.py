"""Measure the accuracy of synthetic tables: python benchmarks/synthesis/accuracy.py [EXPERIMENT ...] [--seeds N]"""

import argparse

import evaluation
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

PUBLISHED_NLL = {"aim": 19.2, "flaim": 20.87, "flaim-naive": 29.4, "flaim-random": 83.9, "naive-bayes": 25.33}


def compute_mean_metrics(data, runs):
    """Return the mean of each metric over `runs`."""
    metrics = [
        {
            "model error": evaluation.compute_model_error(data, run.synthesizer),
            "rows error": evaluation.compute_rows_error(data, run.rows),
            "NLL": evaluation.compute_nll(data, run.synthesizer),
            "CPU s": run.seconds,
        }
        for run in runs
    ]
    return pd.DataFrame(metrics).mean().to_dict()


def run_central(seeds):
    """Adult, ε = 1, δ = 1e-9. Target for aim: an error of at most 0.18 for the model and 0.19 for the rows."""
    data, sites = evaluation.load_dataset("adult"), evaluation.partition_dataset("adult", 1)
    for pool_rare in (True, False):
        runs = (
            evaluation.synthesize_dataset(data, sites, 1, 1e-9, seed, algorithm="aim", pool_rare=pool_rare)
            for seed in seeds
        )
        yield {"pool_rare": pool_rare} | compute_mean_metrics(data, runs)


def run_skewed(seeds):
    """Model error with 10 skewed sites, ε = 1, δ = 1e-9. Target on Adult: ratios of at most 1.15 and 0.8."""
    for name in ("adult", "magic", "mushroom", "nursery", "diabetes"):
        data, sites, errors = evaluation.load_dataset(name), evaluation.partition_dataset(name, 10), {}
        for algorithm, noise_by in (("aim", "hub"), ("scout", "sites"), ("flaim", "sites")):
            runs = (
                evaluation.synthesize_dataset(data, sites, 1, 1e-9, seed, noise_by, algorithm=algorithm)
                for seed in seeds
            )
            errors[algorithm] = np.mean([evaluation.compute_model_error(data, run.synthesizer) for run in runs])
        yield (
            {"dataset": name}
            | errors
            | {f"scout/{other}": errors["scout"] / errors[other] for other in ("aim", "flaim")}
        )


def run_paper(seeds):
    """Adult, ε = 5, δ = 1e-5, 100 sites, participation 0.1 (aim is central). Target: aim 19.2, scout under 20.87."""
    data = evaluation.load_dataset("adult")
    for algorithm in ("aim", "distaim", "scout", "flaim", "flaim-naive", "flaim-random", "naive-bayes"):
        sites = evaluation.partition_dataset("adult", 1 if algorithm == "aim" else 100)
        params = {"algorithm": algorithm, "participation": 1 if algorithm == "aim" else 0.1}
        params |= {"rounds": 20} if algorithm == "distaim" else {"noise_by": "hub" if algorithm == "aim" else "sites"}
        runs = (evaluation.synthesize_dataset(data, sites, 5, 1e-5, seed, **params) for seed in seeds)
        yield (
            {"algorithm": algorithm}
            | compute_mean_metrics(data, runs)
            | {"published NLL": PUBLISHED_NLL.get(algorithm)}
        )


def run_classifier(seeds):
    """Gradient boosting for Adult's income, tested on real held-out rows; ε = 1, δ = 1e-9. Target: within 0.03."""
    data, target = evaluation.load_dataset("adult"), "income>50k"

    def compute_auc(rows):
        model = HistGradientBoostingClassifier(random_state=0).fit(rows.drop(columns=target), rows[target])
        return roc_auc_score(data.test[target], model.predict_proba(data.test.drop(columns=target))[:, 1])

    real_auc, sites = compute_auc(data.train), evaluation.partition_dataset("adult", 10)
    for noise_by in ("hub", "sites"):
        for target_param in (None, target):
            runs = (
                evaluation.synthesize_dataset(data, sites, 1, 1e-9, seed, noise_by, workload=[], target=target_param)
                for seed in seeds
            )
            synthetic_auc = np.mean([compute_auc(evaluation.to_codes(data, run.rows)) for run in runs])
            yield {
                "noise_by": noise_by,
                "target": target_param,
                "AUC": synthetic_auc,
                "real AUC": real_auc,
                "gap": real_auc - synthetic_auc,
            }


def run_large(seeds):
    """Tables whose counts exceed 65,535, over 10 sites at ε = 5, δ = 1e-5. One seed."""
    for name in ("covtype", "credit"):
        data, sites = evaluation.load_dataset(name), evaluation.partition_dataset(name, 10)
        max_cell_count = max(data.train[column].value_counts().max() for column in data.sizes)
        for noise_by in ("hub", "sites"):
            run = evaluation.synthesize_dataset(data, sites, 5, 1e-5, seeds[0], noise_by)
            counts = {
                "largest cell": max_cell_count,
                "patients": len(data.train),
                "noisy": run.outcome.result["patients"],
            }
            yield (
                {"dataset": name, "algorithm": run.outcome.result["algorithm"]}
                | counts
                | compute_mean_metrics(data, [run])
            )


EXPERIMENTS = {
    "central": run_central,
    "skewed": run_skewed,
    "paper": run_paper,
    "classifier": run_classifier,
    "large": run_large,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "experiments", nargs="*", metavar="EXPERIMENT", help=f"Any of {', '.join(EXPERIMENTS)}. Default: all."
    )
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for run_experiment in [EXPERIMENTS[name] for name in options.experiments or EXPERIMENTS]:
        table = pd.DataFrame(run_experiment(range(options.seeds)))
        print(f"\n{run_experiment.__doc__}\n{table.to_string(index=False, float_format='{:.3f}'.format)}", flush=True)
