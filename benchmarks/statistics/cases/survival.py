"""Coverage cases for Kaplan-Meier curves and log-rank tests, with censoring that differs between the arms."""

import numpy as np
from scipy.optimize import brentq

MAX_FOLLOW_UP = 1000
HAZARD = 1 / 500
WEIBULL_SHAPE = 1.3
FRAIL_HAZARD_RATIO = 2.5
"""The hazard ratio of the frail half, in the confounded cohorts."""


def compute_survival(time, hazard_ratio=1.0):
    """Return the true Weibull survival probability at `time`."""
    return np.exp(-hazard_ratio * (HAZARD * time) ** WEIBULL_SHAPE)


def compute_mixture_survival(time):
    """Return the true survival probability at `time` in a population of which half is frail."""
    return (compute_survival(time) + compute_survival(time, FRAIL_HAZARD_RATIO)) / 2


def sample_outcomes(rng, arm, hazard_ratio):
    """Sample censored event times for patients in `arm`."""
    event_time = (rng.exponential(size=len(arm)) / hazard_ratio) ** (1 / WEIBULL_SHAPE) / HAZARD
    censoring_time = rng.exponential(np.where(arm == 0, 2000, 700))
    return {
        "time": np.minimum(event_time, censoring_time),
        "died": (event_time <= censoring_time).astype(int),
        "arm": arm,
    }


def make_trial_generator(arm_probabilities, hazard_ratios):
    """Return a table generator for a randomised trial, with one probability and hazard ratio per arm."""

    def generate_table(rng, count):
        arm = rng.choice(len(arm_probabilities), count, p=arm_probabilities)
        return sample_outcomes(rng, arm, np.array(hazard_ratios)[arm])

    return generate_table


def generate_confounded_cohort(rng, count):
    """Generate a cohort in which frail patients are treated more often. After weighting, treatment has no effect."""
    is_frail = rng.random(count) < 0.5
    propensity = np.where(is_frail, 0.75, 0.25)
    arm = (rng.random(count) < propensity).astype(int)
    return sample_outcomes(rng, arm, np.where(is_frail, FRAIL_HAZARD_RATIO, 1)) | {
        "weight": 1 / np.where(arm, propensity, 1 - propensity)
    }


def make_analysis(method, arm_count=2, max_time=MAX_FOLLOW_UP, **params):
    """Return an analysis by arm. Any `params` also declare the `weight` variable."""
    variables = {
        "time": {"range": [0, max_time]},
        "died": {"levels": [0, 1]},
        "arm": {"levels": list(range(arm_count))},
    }
    weights = {"weight": {"range": [0, 5]}} if params else {}
    params = {"time": "time", "event": "died", "by": "arm"} | params
    return {"method": method, "variables": variables | weights, "params": params}


def make_curve_checker(*true_curves):
    """Return a function that pairs each arm's intervals with values of its true survival function."""

    def get_intervals(result):
        intervals = {}
        for arm, true_curve in enumerate(true_curves):
            curve = result["curves"][str(arm)]
            # The time grid depends on the cohort size, so use the first grid point at or after each time.
            for time in (1, 300, 600):
                point = next((point for point in curve["survival"] if point["time"] >= time), None)
                intervals[f"arm {arm} from {time}"] = (
                    (point["interval"], true_curve(point["time"])) if point else ((0, 1), 0)
                )
            # The last time point depends on the noise, so it is the most likely to be undercovered.
            last_point = curve["survival"][-1]
            intervals[f"arm {arm} last"] = last_point["interval"], true_curve(last_point["time"])
            median = brentq(lambda time, true_curve=true_curve: true_curve(time) - 0.5, 0, 1e6)
            intervals[f"arm {arm} median"] = curve["median"]["interval"], median
        return intervals

    return get_intervals


def get_null_interval(result):
    """Pair the non-rejection region at the 5% level with the p-value."""
    return {"level": ((0.05, 1), result["p_value"])}


def make_case(name, generate_table, analysis, get_intervals):
    """Return the fields of a `Case`."""
    return {"name": name, "generate_table": generate_table, "analysis": analysis, "get_intervals": get_intervals}


CASES = [
    make_case(
        "curves",
        make_trial_generator([0.5, 0.5], [1, 0.6]),
        make_analysis("kaplan_meier"),
        make_curve_checker(compute_survival, lambda t: compute_survival(t, 0.6)),
    ),
    make_case(
        "small arm, rare events",
        make_trial_generator([0.1, 0.9], [1, 0.03]),
        make_analysis("kaplan_meier"),
        make_curve_checker(compute_survival, lambda t: compute_survival(t, 0.03)),
    ),
    make_case(
        "generous range",
        make_trial_generator([0.5, 0.5], [1, 1]),
        make_analysis("kaplan_meier", max_time=5000),
        make_curve_checker(compute_survival, compute_survival),
    ),
    make_case(
        "weighted curves",
        generate_confounded_cohort,
        make_analysis("kaplan_meier", weights="weight"),
        make_curve_checker(compute_mixture_survival, compute_mixture_survival),
    ),
    make_case("logrank", make_trial_generator([0.5, 0.5], [1, 1]), make_analysis("logrank"), get_null_interval),
    make_case(
        "logrank, four arms",
        make_trial_generator([0.6, 0.35, 0.05, 0], [1] * 4),
        make_analysis("logrank", arm_count=4),
        get_null_interval,
    ),
    make_case(
        "logrank, rare events",
        make_trial_generator([0.1, 0.9], [0.03, 0.03]),
        make_analysis("logrank"),
        get_null_interval,
    ),
    make_case(
        "logrank, generous range",
        make_trial_generator([0.5, 0.5], [1, 1]),
        make_analysis("logrank", max_time=5000),
        get_null_interval,
    ),
    make_case(
        "logrank, weighted", generate_confounded_cohort, make_analysis("logrank", weights="weight"), get_null_interval
    ),
]
