"""Time averaging rounds: the server sends float32 weights to its nodes, and averages their updated weights."""

import argparse
import json
import math
import os
import statistics
from itertools import pairwise
from pathlib import Path

import pandas as pd
from harness import reporting
from harness.federation import BenchmarkFederation
from harness.flower import FlowerDeployment
from harness.system import create_work_directory, find_free_port, get_peak_mib, is_listening, measure_medians

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
NODE_COUNT = 4
ROUNDS_BY_FLOAT_COUNT = {10: 500, 1_000_000: 40, 10_000_000: 12}
TARGET_SPEEDUPS = {10: 1, 1_000_000: 2, 10_000_000: 3}


def measure_wardstar(float_count, round_count, node_count=NODE_COUNT, as_script=False):
    """Run the rounds on Wardstar. Return the median seconds per round, and the hub's peak MiB."""
    # Site k has k patients.
    tables = {f"site-{k}": pd.DataFrame({"x": range(k)}) for k in range(1, node_count + 1)}
    analysis = {"method": "averaging", "params": {"floats": float_count, "rounds": round_count}, "privacy": "exact"}
    with create_work_directory() as directory, BenchmarkFederation(directory, tables, min_cohort=1) as federation:
        if as_script:
            template = (SCRIPT_DIRECTORY / "star_averaging.py").read_text()
            analysis = directory / "averaging.py"
            analysis.write_text(template.replace("= 10, 10", f"= {float_count}, {round_count}"))
        seconds = get_median_round_seconds(federation.run_analysis(analysis).result, node_count)
        return seconds, get_peak_mib(federation.processes["hub"])


def measure_flower(float_count, round_count, use_secagg=False):
    """Run the rounds on Flower. Return the median seconds per round, and the legacy server's peak MiB or None."""
    with (
        create_work_directory() as directory,
        FlowerDeployment(directory, SCRIPT_DIRECTORY / "flower_app") as deployment,
    ):
        settings = {"floats": float_count, "rounds": round_count, "nodes": NODE_COUNT}
        (directory / "settings.json").write_text(json.dumps(settings))
        if use_secagg:
            deployment.start_runtime(range(1, NODE_COUNT + 1))
            deployment.run_app()
        else:
            server = deployment.start("python", "-m", "round_benchmark.legacy", directory, port := find_free_port())
            deployment.wait_until(lambda: is_listening(port))
            for site_number in range(1, NODE_COUNT + 1):
                deployment.start("python", "-m", "round_benchmark.legacy", directory, port, site_number)
        deployment.wait_until((result_path := directory / "result.json").exists)
        seconds = get_median_round_seconds(json.loads(result_path.read_text()))
        return seconds, None if use_secagg else get_peak_mib(server)


def get_median_round_seconds(result, node_count=NODE_COUNT):
    """Check the average in `result`, and return the median seconds per round, excluding the first round."""
    change, expected = result["weight_change"], len(result["end_times"]) * (node_count + 1) / 2 / 1000
    assert math.isclose(change, expected, rel_tol=1e-2), f"expected a weight change of {expected}, got {change}"
    return statistics.median(end - start for start, end in pairwise(result["end_times"]))


def run_legacy(options):
    """Compare round time and server memory with Flower's legacy path."""
    for float_count in options.floats or ROUNDS_BY_FLOAT_COUNT:
        sizes = float_count, ROUNDS_BY_FLOAT_COUNT[float_count]
        runs = [(*measure_wardstar(*sizes), *measure_flower(*sizes)) for _ in range(options.repeats)]
        seconds, hub_mib, flower_seconds, flower_mib = map(statistics.median, zip(*runs, strict=True))
        workload, target = f"A round of {float_count:,} floats", TARGET_SPEEDUPS[float_count]
        reporting.report_speedup(workload, seconds, "Flower's legacy path", flower_seconds, target)
        if float_count == max(ROUNDS_BY_FLOAT_COUNT):
            reporting.report_ratio(
                "The hub's memory then", hub_mib, "Flower's server", flower_mib, 1 / 3, reporting.format_mib
            )


def run_secagg(options):
    """Compare round time with Flower's SecAgg+."""
    for float_count in options.floats or (10, 1_000_000):
        seconds, _ = measure_wardstar(float_count, ROUNDS_BY_FLOAT_COUNT[float_count])
        flower_seconds, _ = measure_flower(float_count, 2, use_secagg=True)
        reporting.report_speedup(f"A round of {float_count:,} floats", seconds, "Flower's SecAgg+", flower_seconds, 200)


def run_star(options):
    """Compare the round time of a sandboxed Star script with that of a built-in step."""
    for float_count in options.floats or (10, 1_000_000):
        sizes = float_count, ROUNDS_BY_FLOAT_COUNT[float_count]
        script_seconds, built_in_seconds = measure_medians(
            options.repeats,
            lambda sizes=sizes: measure_wardstar(*sizes, as_script=True)[0],
            lambda sizes=sizes: measure_wardstar(*sizes)[0],
        )
        workload = f"A sandboxed Star round of {float_count:,} floats"
        reporting.report_ratio(workload, script_seconds, "a built-in step", built_in_seconds, 2)


def run_sites(options):
    """Compare the hub's peak memory at `NODE_COUNT` nodes and at ten times as many."""
    for float_count in options.floats or (1_000_000,):
        baseline_mib, scaled_mib = (
            measure_wardstar(float_count, 6, node_count)[1] for node_count in (NODE_COUNT, 10 * NODE_COUNT)
        )
        workload = f"The hub's memory with {10 * NODE_COUNT} sites, at {float_count:,} floats"
        reporting.report_ratio(workload, scaled_mib, f"that with {NODE_COUNT}", baseline_mib, 1.5, reporting.format_mib)


if __name__ == "__main__":
    scenarios = {"legacy": run_legacy, "secagg": run_secagg, "star": run_star, "sites": run_sites}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--floats", type=int, nargs="+", choices=ROUNDS_BY_FLOAT_COUNT)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(SCRIPT_DIRECTORY)  # The hub and nodes load `averaging` from here.
    scenarios[options.scenario](options)
