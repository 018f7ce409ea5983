"""Regression through a real hub and real nodes."""

import pytest

from support.regression_models import (
    VARIABLES,
    assert_coefficients_match,
    fit_model,
    get_coefficient_field,
    make_budget,
    make_params,
    make_patients,
    split_by_site,
)


def test_exact_and_private_fits_release_only_permitted_site_estimates(federation):
    sites = split_by_site(make_patients(3000))
    for site, frame in sites.items():
        rows, header = frame.itertuples(), ",".join(["id", *frame.columns])
        federation.add_site(site, rows, header, allow_exact=True, site_estimates=site != "s2")
    federation.wait_until_online()
    analysis = {"variables": VARIABLES, "privacy": "exact"}
    cox = make_params("cox") | {"heterogeneity": "x"}
    exact, simulated = federation.run(analysis | {"method": "cox", "params": cox}), fit_model(sites, VARIABLES, **cox)
    assert_coefficients_match(
        exact, get_coefficient_field(simulated, "estimate"), get_coefficient_field(simulated, "std_error")
    )
    assert exact.result["heterogeneity"]["q"] == pytest.approx(simulated.result["heterogeneity"]["q"])

    logistic = make_params("binomial", "x") | {"heterogeneity": "x"}
    private = federation.run(analysis | {"method": "glm", "params": logistic, "privacy": make_budget(4, "sites")})
    assert get_coefficient_field(private, "estimate").x == pytest.approx(0.5, abs=0.25)
    for outcome in (exact, private):
        heterogeneity = outcome.result["heterogeneity"]
        assert (heterogeneity["sites"], list(heterogeneity["by_site"])) == (3, ["s0", "s1"])
