"""The settings, command-line options and result cache that the scripts for the FLAIM paper's tables share."""

import argparse
import hashlib
import time
from dataclasses import replace
from pathlib import Path

import bandwidth
import evaluation
import numpy as np
import pandas as pd
from joblib import Memory

import wardstar_methods.synthesis

CLIENT_COUNT = 100
PARTICIPATION = 0.1
DELTA = 1e-5

_SCRIPT_DIRECTORY = Path(__file__).parent


def build_parser(description, datasets, rounds):
    """Return an argument parser with the shared options. `datasets` and `rounds` are the defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--datasets", nargs="+", choices=evaluation.FILE_STEMS, default=datasets, help="Datasets to use."
    )
    parser.add_argument(
        "--rounds", nargs="+", type=_parse_rounds, default=rounds, metavar="T", help="Round counts, or adaptive."
    )
    parser.add_argument("--repeats", type=make_positive_type(int), default=2, help="Seeds per run; the paper uses 10.")
    parser.add_argument("--epsilon", type=make_positive_type(float), default=5.0, help=f"With δ = {DELTA}.")
    parser.add_argument(
        "--cache", type=Path, default=Path.home() / ".cache/wardstar/synthesis", help="Cache directory."
    )
    return parser


def make_positive_type(convert):
    """Return an argparse type that applies `convert`, and accepts only finite positive values."""

    def parse_number(text):
        if not 0 < (value := convert(text)) < np.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return parse_number


class Sweep:
    """Runs methods, and prints and returns the mean metrics over the repeats.

    Each run is cached on disk until the source code of its method changes.
    """

    def __init__(self, options):
        self._options = options
        method_directory = Path(wardstar_methods.synthesis.__file__).parent
        self._synthesize = self._add_cache(
            _synthesize, *sorted(method_directory.rglob("*.py")), _SCRIPT_DIRECTORY / "bandwidth.py"
        )
        self._train_gan = self._add_cache(_train_gan, _SCRIPT_DIRECTORY / "dpctgan.py")

    def run_method(self, dataset, method, **params):
        """Run `synthesize` with `params`, and label the result `method`."""
        return self._run_repeats(self._synthesize, dataset, method, params.get("rounds"), params)

    def run_round_sweep(self, dataset, method, **params):
        """Return a result for each value of `--rounds` that the algorithm supports."""
        round_counts = [
            rounds for rounds in self._options.rounds if (params["algorithm"], rounds) != ("flaim-random", "adaptive")
        ]
        return [self.run_method(dataset, method, **params, rounds=rounds) for rounds in round_counts]

    def run_gan(self, dataset, method, is_federated):
        """Train the central or the federated DP-CTGAN, and label the result `method`."""
        return self._run_repeats(self._train_gan, dataset, method, None, is_federated, self._options.epochs)

    def _run_repeats(self, run, dataset, method, rounds, *arguments):
        seeds = range(self._options.repeats)
        runs = pd.DataFrame([run(dataset, self._options.epsilon, seed, *arguments) for seed in seeds])
        means = runs.mean().to_dict()
        label = f"{dataset}, {method}" + (f", T = {rounds}" if rounds else "")
        print(f"{label}:", ", ".join(f"{name} {value:.3f}" for name, value in means.items()), flush=True)
        return {"dataset": dataset, "method": method, "T": rounds, "NLL sd": runs["NLL"].std()} | means

    def _add_cache(self, run, *source_paths):
        code = b"".join(
            path.read_bytes()
            for path in (*source_paths, _SCRIPT_DIRECTORY / "evaluation.py", _SCRIPT_DIRECTORY / "sweep.py")
        )
        return Memory(self._options.cache / hashlib.sha256(code).hexdigest()[:16], verbose=0).cache(run)


def print_table(title, options, rows, notes):
    """Print `rows` as a table, with the settings above it and `notes` below it."""
    table = pd.DataFrame([{name: _format_cell(value) for name, value in row.items()} for row in rows])
    setting = f"ε = {options.epsilon:g}, δ = {DELTA}, {CLIENT_COUNT} clients, p = {PARTICIPATION}"
    print(f"\n{title}\n{setting}, {options.repeats} repeat(s), T in {', '.join(map(str, options.rounds))}\n")
    print(table.to_string(index=False), "", *(f"- {note}" for note in notes), sep="\n")


def _synthesize(dataset, epsilon, seed, params):
    """Return the metrics of one run. `aim` runs on one site, and other algorithms on `CLIENT_COUNT` sites."""
    data, is_central = evaluation.load_dataset(dataset), params["algorithm"] == "aim"
    sites = evaluation.partition_dataset(dataset, 1 if is_central else CLIENT_COUNT)
    with bandwidth.measure_traffic() as (received, sent):
        run = evaluation.synthesize_dataset(
            data, sites, epsilon, DELTA, seed, participation=1 if is_central else PARTICIPATION, **params
        )
    return {
        "NLL": evaluation.compute_nll(data, run.synthesizer),
        "error": evaluation.compute_rows_error(data, run.rows, data.candidates),
        "kB received": received.total() / len(received) / 1000,
        "kB sent": sent.total() / len(sent) / 1000,
        "CPU s": run.seconds,
    }


def _train_gan(dataset, epsilon, seed, is_federated, epochs):
    import dpctgan

    data = evaluation.load_dataset(dataset)
    tables = [
        frame.to_numpy(int)
        for frame in evaluation.partition_dataset(dataset, CLIENT_COUNT if is_federated else 1).values()
    ]
    settings = replace(dpctgan.CENTRAL, epochs=epochs)
    if is_federated:
        settings = replace(dpctgan.FEDERATED, epochs=epochs, participation=PARTICIPATION)
    start = time.process_time()
    generator, clients = dpctgan.train_gan(tables, list(data.sizes.values()), epsilon, DELTA, settings, seed)
    rows = generator.sample(len(data.train))
    seconds = time.process_time() - start
    return {
        "NLL": dpctgan.compute_kernel_nll(rows, data.test),
        "error": evaluation.compute_rows_error(data, pd.DataFrame(rows, columns=list(data.sizes)), data.candidates),
        "ε spent": max(client.accountant.get_epsilon(DELTA, alphas=dpctgan.RENYI_ORDERS) for client in clients),
        "CPU s": seconds,
    }


def _parse_rounds(text):
    return text if text == "adaptive" else make_positive_type(int)(text)


def _format_cell(value):
    return "-" if pd.isna(value) else f"{value:.3f}" if isinstance(value, float) else str(value)
