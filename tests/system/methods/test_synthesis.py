"""Synthesis through a real hub and real nodes."""

import io

import pandas as pd

from support.synthesis_factories import (
    CATEGORICAL_VARIABLES,
    compute_total_variation,
    make_analysis,
    make_patients,
    split_into_sites,
)

REAL = make_patients(3000)


def test_all_call_types_run_on_real_nodes(federation):
    variables = CATEGORICAL_VARIABLES | {"age": {"range": [0, 110]}}
    for site, table in zip(("berlin", "lyon"), split_into_sites(REAL[list(variables)], 2), strict=True):
        federation.add_site(site, table.itertuples(), ",".join(["id", *variables]))
    federation.wait_until_online()
    for options in (
        {"algorithm": "aim", "rounds": 5},
        {"noise_by": "sites"},
        {"noise_by": "sites", "algorithm": "flaim", "rounds": 3, "local_steps": 2},
    ):
        outcome = federation.run(make_analysis(variables, 3, workload=[["ill", "ward"], ["ill", "age"]], **options))
        assert outcome.status == "completed", outcome.error
        rows = pd.read_csv(io.BytesIO(federation.client.file(outcome.id, "synthetic.csv")))
        assert compute_total_variation(REAL, rows, ["ill", "ward"]) < 0.15
    refused = federation.run(make_analysis(variables, algorithm="flaim-oracle"))
    assert (refused.status, refused.rounds) == ("failed", 0)
