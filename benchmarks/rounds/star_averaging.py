"""The averaging rounds as a Star script. run.py substitutes the values of FLOAT_COUNT and ROUND_COUNT."""

import time

import numpy as np

from flame.star import StarAggregator, StarAnalyzer, StarModel

FLOAT_COUNT, ROUND_COUNT = 10, 10
QUERY = "Patient?_summary=count"


def make_initial_weights():
    """Return the same random weights on every call."""
    return np.random.default_rng(0).uniform(-1, 1, FLOAT_COUNT).astype(np.float32)


class ShiftAnalyzer(StarAnalyzer):
    """Adds a thousandth of the site's patient count to the weights."""

    def analysis_method(self, data, aggregator_results):
        weights = make_initial_weights() if aggregator_results is None else aggregator_results
        return weights + np.float32(data[0][QUERY]["total"] / 1000)


class MeanAggregator(StarAggregator):
    """Averages the sites' weights, and records when each round ends."""

    def __init__(self, flame):
        super().__init__(flame)
        self.end_times = []

    def aggregation_method(self, analysis_results):
        weights = sum(analysis_results) / len(analysis_results)
        self.end_times.append(time.perf_counter())
        if len(self.end_times) < ROUND_COUNT:
            return weights
        return {"end_times": self.end_times, "weight_change": float(weights[-1] - make_initial_weights()[-1])}

    def has_converged(self, result, last_result):
        return isinstance(result, dict)


if __name__ == "__main__":
    StarModel(
        ShiftAnalyzer, MeanAggregator, data_type="fhir", query=QUERY, simple_analysis=False, max_rounds=ROUND_COUNT
    )
