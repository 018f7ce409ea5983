"""Factories for dummy patients with every column type, and helpers for the synthesis tests."""

import io

import numpy as np
import pandas as pd
import pyarrow.parquet

from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.simulation.local_sites import LocalSites
from wardstar.spec.loading import read_analysis

VARIABLES = {
    "sex": {"levels": ["Female", "Male"]},
    "pregnant": {"levels": [0, 1]},
    "age": {"range": [0, 110]},
    "crp": {"range": [0, 5000]},
    "admitted": {"range": ["2000-01-01", "2030-12-31"]},
    "country": {"levels": ["PT"]},
    "ill": {"levels": ["no", "yes"]},
}
CATEGORICAL_VARIABLES = {name: VARIABLES[name] for name in ("sex", "pregnant", "ill")} | {
    "ward": {"levels": list("abcd")}
}


def make_patients(count, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.normal(55, 15, count).clip(18, 95).round().astype(int)
    female, ill = rng.random(count) < 0.5, rng.random(count) < (age - 18) / 80
    crp = rng.lognormal(1 + 2 * ill, 0.5).round(1)
    return pd.DataFrame(
        {
            "sex": np.where(female, "Female", "Male"),
            "pregnant": (female & (age < 50) & (rng.random(count) < 0.5)).astype(int),
            "age": age,
            "crp": np.where(rng.random(count) < 0.2, np.nan, crp),
            "admitted": (np.datetime64("2020-01-01") + rng.integers(0, 700, count).astype("timedelta64[D]")).astype(
                str
            ),
            "country": "PT",
            "ill": np.where(ill, "yes", "no"),
            "ward": np.array(list("abcd"))[2 * ill + rng.integers(0, 2, count)],
        }
    )


def split_into_sites(table, count=3):
    return [table.iloc[start::count] for start in range(count)]


def make_analysis(variables=VARIABLES, epsilon=2, noise_by=None, fields=(), **params):
    privacy = {"epsilon": epsilon, "delta": 1e-6, "noise_by": noise_by}
    return {"method": "synthesize", "variables": variables, "params": params, "privacy": privacy} | dict(fields)


def build_federation(spec, sites, seed=0):
    named_sites = {f"site-{index:02}": table for index, table in enumerate(sites)}
    validated = ValidatedAnalysis.validate_analysis(read_analysis(spec, sites=list(named_sites)))
    return build_simulated_federation(validated, LocalSites(named_sites).load_cohorts(validated)[0], seed=seed)


def run_synthesis(sites, *arguments, seed=0, **options):
    """Return the outcome, and the synthetic rows as an Arrow table."""
    outcome, files = build_federation(make_analysis(*arguments, format="parquet", **options), sites, seed).run()
    return outcome, pyarrow.parquet.read_table(io.BytesIO(files["synthetic.parquet"]))


def compute_total_variation(real, synthetic, columns):
    """Return the total variation distance between the two tables' marginals over `columns`."""
    real, synthetic = (table.value_counts(columns, normalize=True) for table in (real, synthetic))
    return real.sub(synthetic, fill_value=0).abs().sum() / 2
