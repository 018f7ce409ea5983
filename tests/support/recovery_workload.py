"""Multi-round analyses with known expected results."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from support.federation import build_script_analysis, build_totals_analysis

AGES = {"berlin": range(20, 32), "lyon": range(40, 57), "porto": range(60, 69)}
HUB_NOISE_SITES = ["berlin", "lyon"]
"""The sites that accept `noise_by: hub`. Porto requires `noise_by: sites`."""
LOW_NOISE_PRIVACY = {"epsilon": 2000, "delta": 1e-6}
"""The noise is so small that one extra or missing patient is detectable."""
TOLERANCE_SIGMAS = 7

STATEFUL_SCRIPT = """
import time
from flame.star import StarAggregator, StarAnalyzer, StarLocalDPModel

class Counting(StarAnalyzer):
    calls = 0

    def analysis_method(self, data, aggregator_results):
        self.calls += 1
        (content,) = data[0].values()
        return self.calls * (len(content.splitlines()) - 1)

class Adding(StarAggregator):
    so_far = verdicts = 0

    def aggregation_method(self, analysis_results):
        time.sleep({pause})
        self.so_far += sum(analysis_results)
        return self.so_far

    def has_converged(self, result, last_result):
        self.verdicts += 1
        return self.verdicts == {rounds}

StarLocalDPModel(Counting, Adding, data_type="s3", simple_analysis=False, max_rounds=100, {noise})
"""


@dataclass
class Task:
    analysis: dict
    is_correct: Callable


def compute_expected_totals(sites, rounds):
    return [sum(age + shift for site in sites for age in AGES[site]) for shift in range(rounds)]


def build_totals_task(sites, privacy, rounds, method="relay", **params):
    def is_correct(result):
        variances = result["variances"]
        tolerance = TOLERANCE_SIGMAS * math.sqrt(max(variances)) + 1e-3
        errors = [
            abs(actual - expected)
            for actual, expected in zip(result["totals"], compute_expected_totals(sites, rounds), strict=True)
        ]
        return max(*errors, result.get("max_residual", 0)) <= tolerance and any(variances) == (privacy != "exact")

    analysis = build_totals_analysis(privacy=privacy, rounds=rounds, **params) | {"method": method, "sites": sites}
    return Task(analysis, is_correct)


def build_stateful_script_task(sites, private, rounds, pause):
    source = STATEFUL_SCRIPT.format(rounds=rounds, pause=pause, noise="epsilon=50, sensitivity=1" if private else "")
    expected = sum(len(AGES[site]) for site in sites) * rounds * (rounds + 1) // 2
    return Task(
        build_script_analysis(source, sites=sites), lambda result: abs(result - expected) <= (0.5 if private else 0)
    )


def build_mixed_workload(rounds=12, pause=0.1):
    """Return tasks that also cover file-backed answers and streamed round messages.

    The wide private tasks have fewer rounds, because sampling their noise is slow.
    """
    all_sites = list(AGES)
    return [
        build_stateful_script_task(HUB_NOISE_SITES, True, rounds, pause),
        build_totals_task(all_sites, LOW_NOISE_PRIVACY, rounds // 2, width=17_000),
        build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, rounds, pause=pause),
        build_totals_task(all_sites, "exact", rounds, pause=pause, width=150_000),
        build_totals_task(all_sites, LOW_NOISE_PRIVACY, rounds, pause=pause, method="totals"),
        build_stateful_script_task(all_sites, False, rounds, pause),
        build_totals_task(HUB_NOISE_SITES, LOW_NOISE_PRIVACY, rounds // 2, width=17_000),
        build_totals_task(all_sites, "exact", rounds, pause=pause, method="totals"),
    ]
