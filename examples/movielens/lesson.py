"""FedAvg on MovieLens 100K: a central baseline, eight sites by `user_id % 8`, and four sweeps, with plots.

python examples/movielens/lesson.py [--ratings FILE] [--out DIR]

The ratings (Harper and Konstan, 2015) are for research only, and may not be passed on.
"""

import argparse
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from central import tuned_rmse

from wardstar import simulate
from wardstar.splitting import split
from wardstar_methods.learning import is_held_out, predict

ARCHIVE = "https://files.grouplens.org/datasets/movielens/ml-100k.zip"
FILMS = 1682
SITES = 8


def read_ratings(path):
    """Tab-separated user, item, rating and time, as in `u.data`. A header is skipped."""
    if path is None:
        import httpx

        archive = httpx.get(ARCHIVE, timeout=60, follow_redirects=True).raise_for_status().content
        path = io.BytesIO(zipfile.ZipFile(io.BytesIO(archive)).read("ml-100k/u.data"))
    table = pd.read_csv(path, sep="\t", names=["user_id", "item_id", "rating"], usecols=range(3), dtype=str)
    return table[table.user_id.str.isdigit()].astype({"user_id": int, "item_id": int, "rating": float})


def analysis(epsilon=None, **params):
    return {
        "method": "train",
        "patient": "user_id",
        "rows_per_patient": 1000,
        "variables": {"item_id": {"levels": list(range(1, FILMS + 1))}, "rating": {"range": [1, 5]}},
        "params": {"model": "factorisation", "target": "rating", "features": ["item_id"]} | params,
        "privacy": {"epsilon": epsilon, "delta": 1e-6} if epsilon else "exact",
    }


def by_taste(ratings):
    """Sites whose users watch the same films, which is far from IID."""
    popular = ratings[ratings.item_id.isin(ratings.item_id.value_counts().index[:200])]
    watched = pd.crosstab(popular.user_id, popular.item_id).reindex(ratings.user_id.unique(), fill_value=0)
    clusters = split(watched.rename(columns=str), SITES, by="clusters")
    return {site: ratings[ratings.user_id.isin(users.index)] for site, users in clusters.items()}


def study(ratings, out):
    is_test = is_held_out(analysis(), ratings)
    sites = split(ratings, SITES, by="modulo", on="user_id")

    def fedavg(sites=sites, algorithm="fedavg", **params):
        result = simulate(analysis(algorithm=algorithm, **params), sites).result
        print(f"{algorithm} {params or ''}: RMSE {result['test']['rmse']:.4f}", flush=True)
        return [entry["loss"] ** 0.5 for entry in result["history"]]

    def private(epsilon, **params):
        """The released model's true error. The figure that the analysis itself reports is noisy."""
        simulate(analysis(epsilon, **params), sites, seed=0, out=out / "private")
        known = ratings.assign(rating=ratings.rating.mask(is_test))
        errors = predict(out / "private/model.safetensors", known, patient="user_id") - ratings.rating
        print(f"ε = {epsilon} {params or ''}: RMSE {(rmse := np.sqrt((errors[is_test] ** 2).mean())):.4f}", flush=True)
        return rmse

    print(f"central: RMSE {(central := tuned_rmse(ratings, is_test)):.4f}", flush=True)
    usual, epsilons, skewed = fedavg(), (1, 3, 8, 20), by_taste(ratings)
    return {
        "central": central,
        "federated": usual[-1],
        "rounds": {rounds: fedavg(rounds=rounds)[-1] for rounds in (2, 5, 10, 20)} | {len(usual): usual[-1]},
        "local epochs": {f"{epochs} a round": fedavg(rounds=20, local_epochs=epochs) for epochs in (1, 2, 5)},
        "sites": {
            "users at random (IID)": fedavg(split(ratings, SITES, patient="user_id")),
            "user_id % 8": usual,
            "by taste": fedavg(skewed),
            "by taste, SCAFFOLD": fedavg(skewed, "scaffold"),
        },
        "epsilon": {
            "one step a round": {epsilon: private(epsilon) for epsilon in epsilons},
            "local DP-SGD": {epsilon: private(epsilon, algorithm="fedavg") for epsilon in epsilons},
        },
    }


def plot(results, path):
    from matplotlib.figure import Figure

    def by_round(curves):
        return {label: dict(enumerate(curve, 1)) for label, curve in curves.items()}

    panels = [
        ("More rounds", "rounds in all", {"FedAvg": results["rounds"]}),
        ("More local epochs", "round", by_round(results["local epochs"])),
        ("IID against non-IID sites", "round", by_round(results["sites"])),
        ("Privacy for each user", "ε, at δ = 1e-6", results["epsilon"]),
    ]
    figure = Figure((11, 8), layout="constrained")
    for axes, (title, label, curves) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        for name, curve in curves.items():
            axes.plot(list(curve), list(curve.values()), marker="" if label == "round" else "o", label=name)
        if label != "round":
            axes.set_xscale("log")
            axes.set_xticks(list(curve), map(str, curve))
            axes.minorticks_off()
        else:
            axes.locator_params(axis="x", integer=True)
        axes.axhline(results["central"], color="grey", linestyle="--", label="central, tuned")
        axes.set(title=title, xlabel=label, ylabel="test RMSE")
        axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ratings", type=Path, help="u.data. Default: download it from GroupLens.")
    parser.add_argument("--out", type=Path, default=Path("movielens-results"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = study(read_ratings(options.ratings), options.out)
    (options.out / "results.json").write_text(json.dumps(results, indent=2))
    plot(results, options.out / "sweeps.png")
    gap = results["federated"] / results["central"] - 1
    print(f"Federated {results['federated']:.4f}, central {results['central']:.4f}: {gap:+.2%}. See {options.out}.")
