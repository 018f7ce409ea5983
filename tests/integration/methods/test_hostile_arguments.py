"""Tests that, for any argument from the hub, no patient affects whether a private step fails or exceeds its
sensitivity.
"""

import numpy as np
import pandas as pd
import pytest

from wardstar import simulate
from wardstar.engine.site import Site
from wardstar.method import Step
from wardstar.privacy.fixed_point import FixedPointEncoding

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": RNG.integers(20, size=30),
        "x": np.append(RNG.normal(size=29), np.nan),
        "time": RNG.uniform(0, 12, 30),
        "event": RNG.integers(2, size=30),
        "arm": RNG.choice(["a", "b", "unknown"], 30),
    }
)
VARIABLES = {
    "x": {"range": [0, 2]},
    "time": {"range": [0, 10]},
    "event": {"levels": [0, 1]},
    "arm": {"levels": [*"ab"]},
}
ANALYSES = {
    "cox": {"time": "time", "event": "event", "formula": "x"},
    "kaplan_meier": {"time": "time", "event": "event", "by": "arm", "weights": "x"},
    "correlation": {"columns": ["x", "time"], "by": "arm"},
    "synthesize": {"algorithm": "flaim", "rounds": 2, "columns": ["x", "arm"]},
}


def generate_mutations(value):
    """Yield copies of `value` with one part at a time replaced."""
    if isinstance(value, dict):
        yield from (value | {key: mutation} for key in value for mutation in generate_mutations(value[key]))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value[:3]):
            yield from (
                type(value)([*value[:index], mutation, *value[index + 1 :]]) for mutation in generate_mutations(item)
            )
        yield from (value[:0], value * 2, value[::-1])
    elif isinstance(value, np.ndarray):
        yield from (value * factor for factor in (np.nan, np.inf, 1e300, 1e-300, 0, -1))
        yield from (value[::-1], value[:1], value[..., None], value.astype(np.float16))
    else:
        yield from (0, -1, 0.5, np.nan, np.inf, 1e300, 1e-300, 2**70, None, np.uint64(3), np.ones(2), "arm")


def compute_step_sum(step, cohort, argument):
    """Return the step's sum in units of its sensitivity, or None if the step raises."""
    try:
        argument = step.parse_argument(argument)
        layout = step.layout(cohort.variables, argument)
        scale, summed = FixedPointEncoding.from_layout(layout, 2, rho=0.1).scale, np.zeros(layout.width, np.int64)
        layout.accumulate(step.contribute(cohort, argument), cohort.size, scale, summed, exact=False)
    except Exception:
        return None
    return summed / layout.get_sensitivity(scale)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ANALYSES)
def test_patient_contribution_is_independent_and_bounded(method, monkeypatch):
    recorded_calls, run_step = {}, Site._run_step

    def record_and_run_step(site, request, cohort, argument):
        recorded_calls[site._find_step(Step, request)] = cohort, argument
        return run_step(site, request, cohort, argument)

    monkeypatch.setattr(Site, "_run_step", record_and_run_step)
    analysis = {"method": method, "params": ANALYSES[method], "variables": VARIABLES, "patient": "id"}
    simulate(analysis | {"privacy": {"epsilon": 5, "delta": 1e-6}}, [FRAME], seed=1)
    assert len(recorded_calls) > 1
    for step, (cohort, valid_argument) in recorded_calls.items():
        indices = np.arange(cohort.size)
        subsets = [cohort.subset(mask) for mask in (indices < 0, indices == 0, indices > 0, indices >= 0)]
        assert compute_step_sum(step, cohort, valid_argument).any()
        for argument in generate_mutations(valid_argument):
            _, first_sum, other_sum, full_sum = totals = [
                compute_step_sum(step, subset, argument) for subset in subsets
            ]
            assert len({total is None for total in totals}) == 1, argument
            if first_sum is not None:
                assert np.linalg.norm(first_sum) <= 1 + 1e-9, argument
                assert np.abs(full_sum - other_sum - first_sum).max() < 1e-9, argument
