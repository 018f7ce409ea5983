"""Coverage cases with known regression coefficients, wide declared ranges, and skewed or rare covariates."""

import numpy as np

BINARY = {"levels": [0, 1]}
COVARIATES = {"age": {"range": [0, 120]}, "crp": {"range": [0, 5000]}, "male": BINARY, "rare": BINARY}
FORMULA_TERMS = "age + crp + male + rare"
SLOPES = {"age": 0.04, "crp": 0.02, "male[1]": -0.5, "rare[1]": 0.7}
INTERCEPT = -2.5
"""The intercept at which the linear predictor is about 0."""
WEIGHTED_VARIABLES = {"treated": BINARY, "weight": {"range": [0, 100]}}


def generate_covariates(rng, count):
    """Return the covariate columns of `count` patients, and their linear predictor."""
    age, male, rare = rng.normal(60, 12, count).clip(18, 100), rng.binomial(1, 0.5, count), rng.binomial(1, 0.08, count)
    crp = np.exp(rng.normal(2 + (age - 60) / 40, 0.7)).clip(max=150)
    columns = {"age": age, "crp": crp, "male": male, "rare": rare}
    return columns, INTERCEPT + np.column_stack(list(columns.values())) @ list(SLOPES.values())


def sample_bernoulli(rng, predictor):
    """Sample a binary outcome with log-odds `predictor`."""
    return rng.binomial(1, 1 / (1 + np.exp(-predictor)))


def sample_survival(rng, predictor, shape=1.5, end_day=2000):
    """Sample Weibull event times in whole days, censored by dropout and at `end_day`."""
    event_times = 700 * (rng.exponential(size=len(predictor)) / np.exp(predictor)) ** (1 / shape)
    censoring_times = np.minimum(rng.exponential(2500, len(predictor)), end_day)
    return {
        "days": np.ceil(np.minimum(event_times, censoring_times)),
        "y": (event_times <= censoring_times).astype(int),
    }


def sample_monthly_survival(rng, predictor):
    """Sample survival outcomes with times rounded up to 30 days, which produces many ties."""
    outcome = sample_survival(rng, predictor)
    return outcome | {"days": 30 * np.ceil(outcome["days"] / 30)}


def make_generator(sample_outcome):
    """Return a table generator with the standard covariates, and outcomes from `sample_outcome`."""

    def generate_table(rng, count):
        columns, predictor = generate_covariates(rng, count)
        outcome = sample_outcome(rng, predictor)
        return columns | (outcome if isinstance(outcome, dict) else {"y": outcome})

    return generate_table


def generate_confounded_treatment(rng, count):
    """Return treatment and inverse propensity weights, and the severity that raises the chance of treatment."""
    severity = rng.normal(size=count)
    propensity = 1 / (1 + np.exp(0.5 - 0.8 * severity))
    treated = rng.binomial(1, propensity)
    return {"treated": treated, "weight": 1 / np.where(treated, propensity, 1 - propensity)}, severity


def make_weighted_generator(sample_outcome):
    """Return a table generator with a confounded treatment.

    `sample_outcome` maps a uniform rank that is correlated with severity, so the weighted model holds exactly.
    """

    def generate_table(rng, count):
        from scipy.special import ndtr

        columns, severity = generate_confounded_treatment(rng, count)
        rank = ndtr(0.6 * severity + 0.8 * rng.normal(size=count))
        outcome = sample_outcome(rng, rank, -0.5 * columns["treated"])
        return columns | (outcome if isinstance(outcome, dict) else {"y": outcome})

    return generate_table


def rank_to_survival(rng, rank, predictor):
    """Map the uniform `rank` to censored exponential event times."""
    event_times, censoring_times = -700 * np.log(rank) / np.exp(predictor), rng.uniform(0, 3000, len(rank))
    return {"days": np.minimum(event_times, censoring_times), "y": (event_times <= censoring_times).astype(int)}


def rank_to_counts(rng, rank, predictor):
    """Map the uniform `rank` to Poisson counts."""
    from scipy.stats import poisson

    return poisson.ppf(rank, np.exp(1 + predictor))


def sample_overdispersed_counts(rng, predictor):
    """Sample gamma-Poisson counts, with exposure in `years`."""
    years = rng.uniform(0.2, 4, len(predictor))
    return {"years": years, "y": rng.poisson(years * np.exp(predictor - 1) * rng.gamma(2, 0.5, len(predictor)))}


def generate_visits(rng, count):
    """Generate one to six rows per patient, with a random intercept for each patient."""
    patient = np.repeat(np.arange(count), rng.integers(1, 7, count))
    columns, predictor = generate_covariates(rng, count)
    errors = rng.normal(size=count)[patient] + rng.normal(size=len(patient))
    return {name: values[patient] for name, values in columns.items()} | {
        "id": patient,
        "y": predictor[patient] + errors,
    }


def generate_with_site_effect(rng, count):
    """Generate one site's table, with a random site intercept that is correlated with age."""
    columns, predictor = generate_covariates(rng, count)
    shift = rng.normal(0, 0.5)
    return columns | {"age": columns["age"] + 8 * shift, "y": sample_bernoulli(rng, predictor + shift)}


def make_case(name, generate_table, outcome_variable, true_coefficients, variables=COVARIATES, patient=None, **params):
    """Return the fields of a `Case`: a GLM if `params` has a `family`, and otherwise a Cox model."""

    def get_intervals(result):
        intervals = {
            term: (result["coefficients"][term]["interval"], value) for term, value in true_coefficients.items()
        }
        if term := params.get("heterogeneity"):
            heterogeneity = result["heterogeneity"] or {"p_value": 1, "random_effects": {"interval": None}}
            intervals["Q under no difference"] = (0.05, 1), heterogeneity["p_value"]
            intervals["random effects"] = heterogeneity["random_effects"]["interval"], true_coefficients[term]
        return intervals

    terms = "treated" if "weights" in params else FORMULA_TERMS
    if "family" in params:
        analysis = {"method": "glm", "params": {"formula": f"y ~ {terms}", **params}}
    else:
        analysis = {"method": "cox", "params": {"formula": terms, "time": "days", "event": "y", **params}}
    analysis["variables"] = {
        **variables,
        "y": outcome_variable,
        "days": {"range": [0, 36500]},
        "years": {"range": [0, 100]},
    }
    return {
        "name": name,
        "generate_table": generate_table,
        "analysis": analysis | {"patient": patient},
        "get_intervals": get_intervals,
    }


def get_true_coefficients(intercept_shift=0):
    """Return the true coefficients, with `intercept_shift` added to the intercept."""
    return {"intercept": INTERCEPT + intercept_shift, **SLOPES}


CONTINUOUS, COUNT = {"range": [-1000, 1000]}, {"range": [0, 1000]}
TREATMENT_EFFECT = {"treated[1]": -0.5}
IPW = {"variables": WEIGHTED_VARIABLES, "weights": "weight"}

CASES = [
    make_case(
        "gaussian",
        make_generator(lambda rng, predictor: rng.normal(predictor + 50)),
        CONTINUOUS,
        get_true_coefficients(50),
        family="gaussian",
    ),
    make_case(
        "gaussian skewed",
        make_generator(
            lambda rng, predictor: predictor + (rng.exponential(size=len(predictor)) - 1) * np.exp(predictor / 4)
        ),
        CONTINUOUS,
        get_true_coefficients(),
        family="gaussian",
    ),
    make_case(
        "gaussian clustered", generate_visits, CONTINUOUS, get_true_coefficients(), patient="id", family="gaussian"
    ),
    make_case(
        "gaussian weighted",
        make_weighted_generator(lambda rng, rank, predictor: predictor + 4 * rank),
        CONTINUOUS,
        {"intercept": 2, **TREATMENT_EFFECT},
        family="gaussian",
        **IPW,
    ),
    make_case("binomial", make_generator(sample_bernoulli), BINARY, get_true_coefficients(), family="binomial"),
    make_case(
        "binomial rare",
        make_generator(lambda rng, predictor: sample_bernoulli(rng, predictor - 2.5)),
        BINARY,
        get_true_coefficients(-2.5),
        family="binomial",
    ),
    make_case("binomial site effects", generate_with_site_effect, BINARY, SLOPES, family="binomial", site_effects=True),
    make_case(
        "binomial heterogeneity",
        make_generator(sample_bernoulli),
        BINARY,
        get_true_coefficients(),
        family="binomial",
        heterogeneity="age",
    ),
    make_case(
        "binomial weighted",
        make_weighted_generator(lambda rng, rank, predictor: (rank > 1 / (1 + np.exp(predictor))).astype(int)),
        BINARY,
        {"intercept": 0, **TREATMENT_EFFECT},
        family="binomial",
        **IPW,
    ),
    make_case(
        "poisson",
        make_generator(lambda rng, predictor: rng.poisson(np.exp(predictor))),
        COUNT,
        get_true_coefficients(),
        family="poisson",
    ),
    make_case(
        "poisson overdispersed",
        make_generator(sample_overdispersed_counts),
        COUNT,
        get_true_coefficients(-1),
        family="poisson",
        exposure="years",
    ),
    make_case(
        "poisson weighted",
        make_weighted_generator(rank_to_counts),
        COUNT,
        {"intercept": 1, **TREATMENT_EFFECT},
        family="poisson",
        **IPW,
    ),
    make_case("cox", make_generator(sample_survival), BINARY, SLOPES),
    make_case("cox in months", make_generator(sample_monthly_survival), BINARY, SLOPES),
    make_case(
        "cox few events",
        make_generator(lambda rng, predictor: sample_survival(rng, predictor - 1.5, 0.7, 1000)),
        BINARY,
        SLOPES,
    ),
    make_case("cox heterogeneity", make_generator(sample_survival), BINARY, SLOPES, heterogeneity="age"),
    make_case("cox weighted", make_weighted_generator(rank_to_survival), BINARY, TREATMENT_EFFECT, **IPW),
]
