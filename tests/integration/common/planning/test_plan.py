import json
import math
import subprocess
import sys

import numpy as np
import pytest

from support import requirements
from wardstar import simulate
from wardstar.errors import InvalidInputError
from wardstar.planning import plan

EXAMPLES = requirements.REPOSITORY_ROOT / "examples"
PRIVATE = {"epsilon": 1, "delta": 1e-6}
MEAN = {"method": "mean", "variables": {"x": {"range": [0, 60]}}, "params": {"column": "x"}, "privacy": PRIVATE}


def run_plan_command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "wardstar_cli", "plan", *map(str, arguments)], text=True)


def test_planned_widths_match_a_simulated_cohort():
    widths = plan(MEAN, 600, 2).widths["mean"]
    assert widths["exact"] == pytest.approx(2 * 1.96 * 10 / math.sqrt(600), rel=0.05)
    sites = [{"x": np.random.default_rng(seed).normal(30, 10, 300)} for seed in range(2)]
    for noise_by in ("hub", "sites"):
        low, high = simulate(MEAN | {"privacy": PRIVATE | {"noise_by": noise_by}}, sites, seed=1).result["interval"]
        assert widths[noise_by] == pytest.approx(high - low, rel=0.15)
    assert widths["exact"] < widths["hub"] < widths["sites"]


def test_the_cost_is_a_share_of_the_lifetime_budget():
    assert plan(MEAN).cost.share == pytest.approx(0.016, abs=0.0005)
    assert plan(MEAN, lifetime=PRIVATE).cost.share == pytest.approx(1)
    higher_epsilon_plan = plan(MEAN, epsilon=3)
    assert (higher_epsilon_plan.cost.epsilon, higher_epsilon_plan.cost.delta) == (3, 1e-6)
    assert higher_epsilon_plan.widths["mean"]["hub"] < plan(MEAN).widths["mean"]["hub"]


def test_a_filter_does_not_shrink_the_assumed_cohort():
    assert plan(MEAN | {"where": {"x": {"above": 59}, "ward": "icu"}}).widths == plan(MEAN).widths


def test_exact_plan_has_no_cost_and_warns_about_small_cohorts():
    exact = MEAN | {"privacy": "exact", "sites": ["a", "b"]}
    assert (plan(exact).cost, plan(exact).sites, list(plan(exact).widths["mean"])) == (None, 2, ["exact"])
    assert "at least 5" in plan(exact, patients=3).warnings[0]


def test_curves_are_compared_at_the_same_times():
    widths = plan(EXAMPLES / "kaplan_meier.yaml").widths
    survival_widths = [width for name, width in widths.items() if name.startswith("curves, new, survival at ")]
    assert 2 <= len(survival_widths) <= 5
    assert all(width["exact"] < width["hub"] < 0.4 for width in survival_widths)


@pytest.mark.parametrize(
    ("method", "params"),
    [("logrank", {"time": "x", "event": "y", "by": "z"}), ("synthesize", {"rows": 10})],
)
def test_a_method_without_intervals_has_only_a_cost(method, params):
    variables = MEAN["variables"] | {name: {"levels": [0, 1]} for name in "yz"}
    planned = plan(MEAN | {"method": method, "params": params, "variables": variables})
    assert (planned.cost.epsilon, planned.widths, planned.assumptions) == (1, {}, "")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"patients": 0}, "patients"),
        ({"patients": 10**9}, "patients"),
        ({"sites": 0}, "sites"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"lifetime": {"epsilon": 1}}, "lifetime.delta"),
    ],
)
def test_a_bad_assumption_is_refused(options, field):
    with pytest.raises(InvalidInputError, match=field):
        plan(MEAN, **options)


def test_the_command_needs_no_hub():
    output = run_plan_command(EXAMPLES / "mean_age.yaml", "--patients", 5000, "--sites", 4)
    assert all(
        fragment in output for fragment in ("1.6% of a lifetime budget", "noise by sites", "5,000 made-up patients")
    )
    cost = json.loads(run_plan_command(EXAMPLES / "count_patients.py", "--json"))["cost"]
    assert (cost["epsilon"], cost["share"]) == (1, pytest.approx(0.146, abs=0.001))


def test_study_plan_prints_assumptions_and_scale_once(tmp_path):
    study = {"purpose": "Balance", "ethics": "EC-1", "expires": "2099-12-31", "privacy": "exact"}
    study["variables"] = MEAN["variables"] | {name: {"levels": [0, 1]} for name in ("arm", "sex")}
    study["analyses"] = {
        "table": {"method": "table1", "params": {"by": "arm", "columns": ["x", "sex"]}},
        "model": {"method": "glm", "params": {"family": "binomial", "formula": "arm ~ x"}},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    output = run_plan_command(tmp_path / "study.yaml")
    assert output.count("Widths are the median") == output.count("log scale") == 1
    assert "arm = 0, x, mean" in output and "missing" not in output and ", count" not in output


def test_curves_are_planned_at_the_requested_times():
    variables = {"years": {"range": [0, 10]}, "died": {"levels": [0, 1]}}
    params = {"time": "years", "event": "died", "times": [4, 5]}
    widths = plan({"method": "kaplan_meier", "variables": variables, "params": params, "privacy": "exact"}).widths
    assert list(widths) == ["curves, all, median", "curves, all, survival at 4", "curves, all, survival at 5"]
    assert 0 < widths["curves, all, survival at 4"]["exact"] < widths["curves, all, survival at 5"]["exact"] < 0.1
