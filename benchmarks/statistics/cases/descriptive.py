"""Coverage cases for descriptive statistics: normal populations, and skewed ones whose tails a sample may miss."""

import numpy as np
from scipy import stats

ARMS = {"levels": ["a", "b"]}
NON_REJECTION_INTERVAL = (0.05, 1)


class Population:
    """A distribution clipped to its declared range. Its true moments are computed from a fine grid of quantiles."""

    def __init__(self, distribution, low, high):
        self.variable = {"range": [low, high]}
        self.sample = lambda rng, count: np.clip(distribution.rvs(count, random_state=rng), low, high)
        self.values = np.clip(distribution.ppf((np.arange(400_000) + 0.5) / 400_000), low, high)
        self.mean, self.variance = self.values.mean(), self.values.var()


POPULATIONS = {
    "normal": Population(stats.norm(60, 10), 20, 100),
    "skewed": Population(stats.lognorm(1), 0, 20),
}


def assign_arms(rng, count, b_probability=0.4):
    """Assign `count` patients to arms at random, with probability `b_probability` for arm "b"."""
    return np.array(ARMS["levels"])[(rng.random(count) < b_probability).astype(int)]


def get_interval(estimate):
    """Return the interval of `estimate`, or None if there is no estimate."""
    return estimate and estimate["interval"]


def make_case(name, generate_table, variables, params, get_intervals):
    """Return the fields of a `Case`. The first word of `name` is the method."""
    analysis = {"method": name.split()[0], "variables": variables, "params": params}
    return {"name": name, "generate_table": generate_table, "analysis": analysis, "get_intervals": get_intervals}


def make_single_column_cases(shape, population):
    """Yield a case for each single-column method on `population`."""

    def make_column_case(method, get_intervals, **params):
        def generate_table(rng, count):
            return {"x": population.sample(rng, count), "arm": assign_arms(rng, count, 0.2)}

        return make_case(
            f"{method} {shape}",
            generate_table,
            {"x": population.variable, "arm": ARMS},
            {"column": "x", **params},
            get_intervals,
        )

    probabilities = [0.05, 0.5, 0.9]
    quantiles = np.quantile(population.values, probabilities)
    bin_proportions = np.histogram(population.values, 10, population.variable["range"])[0] / len(population.values)
    yield make_column_case(
        "mean",
        lambda result: {
            f"mean in {arm}": (get_interval(estimate), population.mean) for arm, estimate in result["groups"].items()
        },
        by="arm",
    )
    yield make_column_case("variance", lambda result: {"variance": (get_interval(result), population.variance)})
    yield make_column_case(
        "quantiles",
        lambda result: {
            f"at {probabilities[i]}": (get_interval(estimate), quantiles[i])
            for i, estimate in enumerate(result["quantiles"])
        },
        at=probabilities,
    )
    yield make_column_case(
        "histogram",
        lambda result: {
            f"bin {i + 1}": (get_interval([*result["bins"].values()][i]["proportion"]), bin_proportions[i])
            for i in (0, 4)
        },
    )
    yield make_column_case(
        "compare",
        lambda result: {
            "difference": (get_interval(result["difference"]), 0),
            "null p": (NON_REJECTION_INTERVAL, result["p_value"]),
        },
        group="arm",
    )


def make_table1_case(shape, population):
    """Return a Table 1 case in which arm b has more smokers, and smokers have a higher `x`.

    Weighting by the true propensity balances both columns.
    """
    smoking_rates = {"a": 0.2, "b": 0.5}
    low, high = population.variable["range"]

    def generate_table(rng, count):
        arm = assign_arms(rng, count, 0.5)
        smokes = rng.random(count) < np.where(arm == "a", smoking_rates["a"], smoking_rates["b"])
        b_propensity = np.where(smokes, 0.5 / 0.7, 0.5 / 1.3)
        values = np.where(
            rng.random(count) < 0.1, np.nan, population.sample(rng, count) + smokes * np.sqrt(population.variance)
        )
        return {
            "arm": arm,
            "x": values,
            "smokes": smokes * 1,
            "w": 1 / np.where(arm == "a", 1 - b_propensity, b_propensity),
        }

    sd = np.sqrt(population.variance)
    smoking_variances = {arm: rate * (1 - rate) for arm, rate in smoking_rates.items()}

    def get_intervals(result):
        arm_b = result["groups"]["b"]
        x_summary, smoker_summary = arm_b["columns"]["x"], arm_b["columns"]["smokes"]["levels"]["1"]
        x_difference, smoking_difference = arm_b["differences"]["x"], arm_b["differences"]["smokes[1]"]
        estimates = {
            "mean": (x_summary["mean"], population.mean + 0.5 * sd),
            "sd": (x_summary["sd"], sd * np.sqrt(1 + smoking_variances["b"])),
            "missing": (x_summary["missing"]["proportion"], 0.1),
            "proportion": (smoker_summary["proportion"], 0.5),
            "weighted mean": (x_summary["weighted_mean"], population.mean + 0.35 * sd),
            "weighted proportion": (smoker_summary["weighted_proportion"], 0.35),
            "x before": (x_difference["before"], 0.3 / np.sqrt(1 + sum(smoking_variances.values()) / 2)),
            "x after": (x_difference["after"], 0),
            "smokes before": (smoking_difference["before"], 0.3 / np.sqrt(sum(smoking_variances.values()) / 2)),
            "smokes after": (smoking_difference["after"], 0),
        }
        return {name: (get_interval(estimate), true_value) for name, (estimate, true_value) in estimates.items()}

    variables = {"arm": ARMS, "x": {"range": [low, high + sd]}, "smokes": {"levels": [0, 1]}, "w": {"range": [0, 4]}}
    params = {"columns": ["x", "smokes"], "by": "arm", "weights": "w"}
    return make_case(f"table1 {shape}", generate_table, variables, params, get_intervals)


def make_matrix_cases(shape, sample_factors, low, high):
    """Yield correlation and PCA cases for four linear mixtures of independent factors.

    The last two principal components have equal variance.
    """
    mixing = np.array([[0.7, 0.3, 0, 0, 0], [0.7, 0, 0.3, 0, 0], [0.7, 0, 0, 0.3, 0], [0, 0, 0, 0, 1]])
    scales = np.linalg.norm(mixing, axis=1)
    true_correlations = mixing @ mixing.T / np.outer(scales, scales)
    variances, loadings = np.linalg.eigvalsh(true_correlations)[::-1], np.array([1, 1, 1, 0]) / np.sqrt(3)
    names = ["w", "x", "y", "z"]

    def generate_table(rng, count):
        return dict(zip(names, mixing @ sample_factors(rng, (5, count)), strict=True))

    def get_correlation_intervals(result):
        return {
            f"w with {names[i]}": (get_interval(result["matrix"]["w"][names[i]]), true_correlations[0, i])
            for i in (1, 3)
        }

    def get_pca_intervals(result):
        components = result["components"]
        first_loadings = components[0]["loadings"]
        return {f"variance {k + 1}": (get_interval(components[k]["variance"]), variances[k]) for k in range(4)} | {
            f"loading of {names[i]}": (get_interval(first_loadings[names[i]]), loadings[i]) for i in (0, 3)
        }

    variables = {name: {"range": [low, high]} for name in names}
    yield make_case(f"correlation {shape}", generate_table, variables, {"columns": names}, get_correlation_intervals)
    yield make_case(f"pca {shape}", generate_table, variables, {"columns": names}, get_pca_intervals)


STAGES = {"levels": [1, 2, 3, 4]}

CASES = [
    make_case(
        "count by",
        lambda rng, count: {"arm": np.where(np.arange(count) < 25, "b", "a")},
        {"arm": ARMS},
        {"by": "arm"},
        lambda result: {"25 at each site": (get_interval(result["groups"]["b"]), 100)},
    ),
    # 62.9% of the values are at most 4, so the CDF is flat from 4 to 5, just above the quantile 0.628.
    make_case(
        "quantiles tied",
        lambda rng, count: {"x": rng.poisson(4, count)},
        {"x": {"range": [0, 30]}},
        {"column": "x", "at": [0.628, 0.8]},
        lambda result: {
            f"at {at}": (get_interval(estimate), true_value)
            for at, estimate, true_value in zip((0.628, 0.8), result["quantiles"], (4, 6), strict=True)
        },
    ),
    make_case(
        "crosstab rare levels",
        lambda rng, count: {
            "arm": assign_arms(rng, count, 0.2),
            "stage": rng.choice(STAGES["levels"], count, p=[0.7, 0.25, 0.045, 0.005]),
        },
        {"arm": ARMS, "stage": STAGES},
        {"rows": "arm", "columns": "stage"},
        lambda result: {
            "common": (get_interval(result["cells"]["b"]["1"]["proportion"]), 0.7),
            "rare": (get_interval(result["cells"]["b"]["4"]["proportion"]), 0.005),
            "null p": (NON_REJECTION_INTERVAL, result["test"]["p_value"]),
        },
    ),
    make_case(
        "compare proportions",
        lambda rng, count: {
            "arm": (arm := assign_arms(rng, count)),
            "dies": 1 * (rng.random(count) < np.where(arm == "a", 0.02, 0.1)),
        },
        {"arm": ARMS, "dies": {"levels": [0, 1]}},
        {"column": "dies", "group": "arm"},
        lambda result: {"difference": (get_interval(result["difference"]), 0.08)},
    ),
    make_case(
        "compare equal proportions",
        lambda rng, count: {"arm": assign_arms(rng, count, 0.2), "dies": 1 * (rng.random(count) < 0.05)},
        {"arm": ARMS, "dies": {"levels": [0, 1]}},
        {"column": "dies", "group": "arm"},
        lambda result: {"null p": (NON_REJECTION_INTERVAL, result["p_value"])},
    ),
    *(
        case
        for shape, population in POPULATIONS.items()
        for case in (*make_single_column_cases(shape, population), make_table1_case(shape, population))
    ),
    *make_matrix_cases("normal", lambda rng, size: rng.normal(size=size), -4, 4),
    *make_matrix_cases("skewed", lambda rng, size: rng.beta(0.3, 2, size), 0, 1),
]
