"""Compare the CPU time and peak memory of Wardstar's AIM with an AIM loop built on mbi.

The setting is Adult, ε = 1, δ = 1e-9, the 64 triples, and an 80 MiB model size limit. Each implementation runs in its
own process, and is timed from the table in memory to the sampled rows. Wardstar's time includes secure aggregation
and serialisation. The peer fits with mbi's defaults, and scores in NumPy to avoid JIT-compiling each candidate.
"""

import argparse
import math
import multiprocessing
import resource
import time
from itertools import pairwise

import evaluation
import numpy as np
import pandas as pd
from harness import reporting

from wardstar.privacy.accounting import PrivacyFilter
from wardstar_methods.synthesis.pgm.model import GraphicalModel

EPSILON, DELTA, MODEL_SIZE_MIB = 1, 1e-9, 80


def run_wardstar(data, options, **params):
    """Run Wardstar's AIM. Return the CPU seconds, the model error and the synthetic rows."""
    sites = {"all": data.train}
    run = evaluation.synthesize_dataset(
        data, sites, EPSILON, DELTA, options.seed, algorithm="aim", model_size=MODEL_SIZE_MIB, **params
    )
    return run.seconds, evaluation.compute_model_error(data, run.synthesizer), run.rows


def run_unpooled(data, options):
    """Run Wardstar's AIM without pooling rare levels, like the peer."""
    return run_wardstar(data, options, pool_rare=False)


def run_mbi(data, options):
    """Run AIM on mbi. Return the CPU seconds, the model error and the synthetic rows."""
    import mbi

    start, rng = time.process_time(), np.random.default_rng(options.seed)
    names, sizes = list(data.sizes), tuple(data.sizes.values())
    domain = mbi.Domain(names, sizes)
    exact_counts = {
        columns: evaluation.compute_marginal(data, data.train, columns) * len(data.train) for columns in data.candidates
    }
    weights = {columns: sum(len({*columns} & {*triple}) for triple in data.workload) for columns in exact_counts}
    rho, measurements = PrivacyFilter.from_budget(EPSILON, DELTA).rho, []

    def measure_marginal(columns, cost):
        sigma = math.sqrt(1 / (2 * cost))
        measurements.append(mbi.LinearMeasurement(rng.normal(exact_counts[columns], sigma).ravel(), columns, sigma))

    def fit_model(previous_model):
        model = mbi.estimation.MirrorDescent().estimate(
            domain, measurements, iters=options.iterations, warm_start=previous_model
        )
        potentials = {
            tuple(map(names.index, columns)): np.asarray(model.potentials[columns].values, float)
            for columns in model.cliques
        }
        numpy_model = GraphicalModel(sizes, potentials)
        return model, lambda columns: numpy_model.compute_marginal(tuple(map(names.index, columns)))

    def is_within_size_limit(columns, limit):
        size = mbi.junction_tree.hypothetical_model_size(domain, [*model.cliques, columns])
        return size <= limit or any({*columns} <= {*clique} for clique in model.cliques)

    def compute_score(columns, total, expected_noise):
        error = np.abs(exact_counts[columns] - total * get_marginal(columns)).sum()
        return weights[columns] * (error - expected_noise * exact_counts[columns].size)

    cost = rho / (16 * len(names))
    for name in names:
        measure_marginal((name,), 0.9 * cost)
    remaining_rho, (model, get_marginal) = rho - 0.9 * cost * len(names), fit_model(None)
    while remaining_rho > 0:
        cost = remaining_rho if remaining_rho < 2 * cost else cost
        remaining_rho -= cost
        total, expected_noise = float(model.total), math.sqrt(2 / math.pi / (2 * 0.9 * cost))
        candidates = [
            columns
            for columns in exact_counts
            if expected_noise * exact_counts[columns].size <= 2 * total
            and is_within_size_limit(columns, MODEL_SIZE_MIB * (1 - remaining_rho / rho))
        ]
        scores = [compute_score(columns, total, expected_noise) for columns in candidates]
        scale = 2 * max(map(weights.get, candidates)) / math.sqrt(8 * 0.1 * cost)
        selected = candidates[np.argmax(rng.gumbel(scores, scale))]
        previous_marginal = get_marginal(selected)
        measure_marginal(selected, 0.9 * cost)
        model, get_marginal = fit_model(model)
        if total * np.abs(get_marginal(selected) - previous_marginal).mean() <= expected_noise:
            cost *= 4
    rows = pd.DataFrame(model.synthetic_data(len(data.train)).to_dict())
    return time.process_time() - start, evaluation.compute_mean_error(data, get_marginal), rows


def run_wide(options):
    """Time synthesis of 100 columns and 50,000 rows with the defaults. The error is over adjacent column pairs."""
    rng, columns = np.random.default_rng(0), []
    for _ in range(100):
        independent = rng.integers(4, size=50_000)
        columns.append(
            np.where(rng.random(len(independent)) < 0.7, columns[-1], independent) if columns else independent
        )
    table = pd.DataFrame(columns).T.add_prefix("c")
    data = evaluation.Dataset(table, table, dict.fromkeys(table, 4), list(pairwise(table)))
    for noise_by in ("hub", "sites"):
        run = evaluation.synthesize_dataset(data, {"all": table}, EPSILON, DELTA, options.seed, noise_by, workload=[])
        error, result = evaluation.compute_model_error(data, run.synthesizer), run.outcome.result
        print(f"{result['algorithm']}: {run.seconds:.0f} s, error {error:.3f}, {result['model_cells']:,} cells")


def measure_implementation(name, options):
    """Run implementation `name` on Adult, and return its metrics. Call it in a new process, for the peak memory."""
    data = evaluation.load_dataset("adult")
    seconds, error, rows = IMPLEMENTATIONS[name](data, options)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {
        "CPU s": seconds,
        "peak MiB": peak_mib,
        "model error": error,
        "rows error": evaluation.compute_rows_error(data, rows),
    }


IMPLEMENTATIONS = {"wardstar": run_wardstar, "unpooled": run_unpooled, "mbi": run_mbi}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=list(IMPLEMENTATIONS), help=f"Any of {', '.join(IMPLEMENTATIONS)}, or only wide."
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=1000, help="Iterations per mbi fit.")
    options = parser.parse_args()
    if options.names == ["wide"]:
        run_wide(options)
    else:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            table = pd.DataFrame(
                {name: pool.apply(measure_implementation, (name, options)) for name in options.names}
            ).T
        print(table.to_string(float_format="{:.3f}".format))
        if len(table) == len(IMPLEMENTATIONS):
            peer_metrics = table.loc["mbi"]
            for name, label in {"wardstar": "by default", "unpooled": "over every level"}.items():
                errors = f"{table['model error'][name]:.3f} against {peer_metrics['model error']:.3f}"
                workload = f"AIM on Adult {label}, in CPU time, to an error of {errors}"
                reporting.report_speedup(workload, table["CPU s"][name], "mbi", peer_metrics["CPU s"], 50)
            reporting.report_limit("Its memory", table["peak MiB"].drop("mbi").max(), 1024, reporting.format_mib)
