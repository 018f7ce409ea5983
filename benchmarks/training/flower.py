"""Time FedAvg of one PyTorch model on real processes over TLS, with Wardstar and with both of Flower's paths.

The time runs from the researcher's command to the trained model. The hub and its nodes, and the SuperLink and its
SuperNodes, start before that. Flower's legacy path has no long-running service, so its time includes process startup.
"""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml
from flower_app.training_benchmark.model import model
from harness import reporting
from harness.federation import BenchmarkFederation
from harness.flower import FlowerDeployment
from harness.system import create_work_directory, find_free_port, is_listening
from safetensors.torch import load_file

from wardstar_methods.learning import predict

APP_DIRECTORY = Path(__file__).resolve().parent / "flower_app"
FEATURES = [f"x{index}" for index in range(16)]
ROW_COUNTS = {"a": 10_000, "b": 20_000, "c": 30_000}


def generate_table(row_count, seed):
    """Return `row_count` random rows with a non-linear binary outcome."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, len(FEATURES))).round(4)
    risk = 2 * x[:, 0] * x[:, 1] + 2 * np.abs(x[:, 2]) - 1.6 + x[:, 3:8].sum(axis=1) / 2
    return pd.DataFrame(x, columns=FEATURES).assign(y=(2 * risk + rng.logistic(size=row_count) > 0).astype(int))


TABLES = {site: generate_table(rows, seed) for seed, (site, rows) in enumerate(ROW_COUNTS.items())}
TEST_TABLE = generate_table(20_000, seed=99)


def standardise_table(table):
    """Return `table` as an array, with the features standardised by the pooled training rows."""
    pooled = pd.concat(TABLES.values())[FEATURES]
    return ((table[FEATURES] - pooled.mean()) / pooled.std(ddof=0)).assign(y=table.y).to_numpy(np.float32)


def measure_wardstar(directory, settings):
    """Train with Wardstar. Return the seconds and the test accuracy."""
    variables = {name: {"range": [-10, 10]} for name in FEATURES} | {"y": {"levels": [0, 1]}}
    params = {
        "model": str(APP_DIRECTORY / "training_benchmark/model.py"),
        "target": "y",
        "features": FEATURES,
        "algorithm": "fedavg",
    }
    params |= settings | {"schedule": "constant", "test_share": 0}
    analysis = {"method": "train", "variables": variables, "params": params, "privacy": "exact"}
    (analysis_path := directory / "analysis.yaml").write_text(yaml.safe_dump(analysis))
    with BenchmarkFederation(directory, TABLES) as federation:
        start = time.time()
        analysis_id = federation.approve_and_wait(federation.run_cli("run", analysis_path, "--detach").strip()).id
        (directory / "model.safetensors").write_bytes(federation.client.file(analysis_id, "model.safetensors"))
        seconds = time.time() - start
    model().load_state_dict(load_file(directory / "model.safetensors"))
    risks = predict(directory / "model.safetensors", TEST_TABLE, code=params["model"])
    return seconds, np.mean((risks > 0.5) == TEST_TABLE.y)


def prepare_flower(directory, settings):
    """Write the settings and the sites' arrays into `directory`, and return a Flower deployment there."""
    (directory / "settings.json").write_text(json.dumps(settings | {"sites": len(TABLES)}))
    for site, table in TABLES.items():
        np.save(directory / f"{site}.npy", standardise_table(table))
    return FlowerDeployment(directory, APP_DIRECTORY)


def wait_for_flower_result(flower, start):
    """Wait for Flower's trained model. Return the seconds since `start`, and the test accuracy."""
    flower.wait_until((model_path := flower.directory / "trained.npz").exists)
    network, saved, rows = model(), np.load(model_path), torch.from_numpy(standardise_table(TEST_TABLE).copy())
    network.load_state_dict(
        {name: torch.tensor(saved[f"arr_{index}"]) for index, name in enumerate(network.state_dict())}
    )
    return saved["end"] - start, float(((network(rows[:, :-1])[:, 0] > 0) == rows[:, -1]).float().mean())


def measure_flower_legacy(directory, settings):
    """Train with Flower's legacy path. Return the seconds and the test accuracy."""
    with prepare_flower(directory, settings) as flower:
        port, start = find_free_port(), time.time()
        flower.start("python", "-m", "training_benchmark.legacy", directory, port)
        clients = [flower.start("python", "-m", "training_benchmark.legacy", directory, port, site) for site in TABLES]
        flower.wait_until(lambda: is_listening(port))
        for client in clients:
            client.stdin.close()
        return wait_for_flower_result(flower, start)


def measure_flower_current(directory, settings):
    """Train with a SuperLink and SuperNodes. Return the seconds and the test accuracy."""
    with prepare_flower(directory, settings) as flower:
        flower.start_runtime(TABLES)
        start = time.time()
        flower.run_app()
        return wait_for_flower_result(flower, start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=3, help="Runs of Wardstar and of Flower's legacy path.")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    settings, runs = {"rounds": options.rounds, "learning_rate": 0.05, "batch_size": 32}, {}
    for measure in [measure_wardstar, measure_flower_legacy] * options.repeats + [measure_flower_current]:
        with create_work_directory() as directory:
            runs.setdefault(measure, []).append(measure(directory, settings))
    (seconds, accuracy), *peers = (np.median(samples, axis=0) for samples in runs.values())
    targets = {"legacy path": 1, "current runtime": 2}
    for (peer_seconds, peer_accuracy), (name, target) in zip(peers, targets.items(), strict=True):
        workload = f"Training a PyTorch model, to an accuracy of {accuracy:.3f} against {peer_accuracy:.3f}"
        reporting.report_speedup(workload, seconds, f"Flower's {name}", peer_seconds, target)


if __name__ == "__main__":
    main()
