"""Wardstar's implementation of the averaging rounds: a method that the hub and nodes load by entry point."""

import time

import numpy as np

from wardstar.document import Section
from wardstar.method import Method, Step
from wardstar.privacy.layouts import Total


class AveragingParams(Section):
    """The number of weights, and the number of rounds."""

    floats: int
    rounds: int


def shift_weights(cohort, weights):
    """Add `cohort.size / 1000` to `weights`. Site k has k patients, so each site's update differs."""
    return weights + np.float32(cohort.size / 1000)


update_step = Step(shift_weights, lambda variables, weights: Total(len(weights), bound=8))


def run_averaging(federation, params):
    """Run the rounds. Return their end times, and the total change of the last weight."""
    weights = np.random.default_rng(0).uniform(-1, 1, params.floats).astype(np.float32)
    initial_weight, end_times = float(weights[-1]), []
    for _ in range(params.rounds):
        weights = federation.sum(update_step, weights, share=1 / params.rounds).astype(np.float32)
        weights /= len(federation.sites)
        end_times.append(time.perf_counter())
    return {"end_times": end_times, "weight_change": float(weights[-1]) - initial_weight}


method = Method(
    "Rounds of averaging.", "a masked share of random weights", AveragingParams, run_averaging, (update_step,)
)
