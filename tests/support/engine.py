"""An in-process engine, for calling `sum`, `select` and `local` with steps that a test defines."""

from dataclasses import replace

import pyarrow as pa

from support.federation import build_mean_analysis
from wardstar.data.cohorts.encoding import encode_table
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.spec.loading import read_analysis


def build_engine(sites, steps, privacy="exact", bounds=(-1e9, 1e9), seed=None):
    """Return a simulated federation. `sites` holds each site's values of the column `x`, one per patient."""
    names = [f"site-{number:02}" for number in range(len(sites))]
    validated = ValidatedAnalysis.validate_analysis(
        read_analysis(build_mean_analysis("x", bounds, privacy=privacy, sites=names))
    )
    validated = replace(validated, method=replace(validated.method, steps=tuple(steps), max_rounds=None, samples=True))
    tables = (pa.table({"x": pa.array(values, pa.float64())}) for values in sites)
    cohorts = [encode_table(table, None, validated.analysis, ["x"]).cohort for table in tables]
    return build_simulated_federation(validated, dict(zip(names, cohorts, strict=True)), seed=seed)


def contribute_column(cohort, argument):
    return cohort.columns["x"][:, None]
