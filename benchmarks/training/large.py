"""Measure the hub's peak memory during FedAvg of a 100-million-parameter model on real nodes. Linux only."""

import argparse

import numpy as np
import pandas as pd
import torch
from harness import reporting
from harness.federation import BenchmarkFederation
from harness.system import create_work_directory, get_peak_mib
from safetensors import safe_open

MODEL_TEMPLATE = """
from torch import nn

def model():
    return nn.Sequential(nn.Linear(1, {0}), nn.Tanh(), nn.Linear({0}, {0}), nn.Tanh(), nn.Linear({0}, 1))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=10_000, help="Layer width; there are about width² parameters.")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    x = np.random.default_rng(0).normal(size=(2, 32))
    tables = {
        site: pd.DataFrame({"x": values, "y": (values > 0).astype(int)}) for site, values in zip("ab", x, strict=True)
    }
    params = {"target": "y", "features": ["x"], "batch_size": "full", "test_share": 0}
    analysis = {
        "method": "train",
        "variables": {"x": {"range": [-5, 5]}, "y": {"levels": [0, 1]}},
        "params": params | {"rounds": options.rounds},
        "privacy": "exact",
    }
    with create_work_directory() as directory:
        (model_path := directory / "model.py").write_text(source := MODEL_TEMPLATE.format(options.width))
        analysis["params"]["model"] = str(model_path)
        # With their default `min_cohort`, nodes refuse an exact model that has more parameters than rows.
        with BenchmarkFederation(directory, tables, min_cohort=1) as federation:
            analysis_id = federation.run_analysis(analysis).id
            (directory / "model.safetensors").write_bytes(federation.client.file(analysis_id, "model.safetensors"))
            peak_mib = get_peak_mib(federation.processes["hub"])
        exec(source, namespace := {})
        torch.manual_seed(0)
        initial_model = namespace["model"]()
        with safe_open(directory / "model.safetensors", "pt") as trained:
            max_change = float((trained.get_tensor("4.weight") - initial_model[4].weight.detach()).abs().max())
    assert 0 < max_change < 0.1, f"expected one small training step, but a weight changed by {max_change}"
    millions = sum(tensor.numel() for tensor in initial_model.parameters()) / 1e6
    reporting.report_limit(
        f"The hub's memory in a round of {millions:.0f} million parameters", peak_mib, 2048, reporting.format_mib
    )


if __name__ == "__main__":
    main()
