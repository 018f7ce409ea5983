import math

import numpy as np
import opendp.prelude as dp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import requirements
from wardstar.errors import InvalidInputError
from wardstar.privacy.accounting import PrivacyFilter, PureDpCost, ZcdpCost, calibrate_rho


def test_costs_as_fractions_of_the_default_lifetime_budget():
    lifetime = PrivacyFilter.from_budget(10, 1e-6)
    assert lifetime.order == 4
    assert ZcdpCost(PrivacyFilter.from_budget(1, 1e-6).rho).compute_rdp(4) / lifetime.limit == pytest.approx(
        0.016, abs=0.0005
    )
    assert PureDpCost(1).compute_rdp(4) / lifetime.limit == pytest.approx(0.15, abs=0.005)


@pytest.mark.parametrize("epsilon", [0.01, 0.3, 1, 3])
@pytest.mark.parametrize("delta", [1e-9, 1e-6])
def test_gaussian_at_the_filter_limit_meets_the_budget_tightly(epsilon, delta):
    rho = PrivacyFilter.from_budget(epsilon, delta).rho
    dp.enable_features("contrib")
    gaussian = dp.m.make_gaussian(dp.atom_domain(T=float, nan=False), dp.absolute_distance(T=float), (2 * rho) ** -0.5)
    assert epsilon * 0.99 < dp.c.make_zCDP_to_approxDP(gaussian).map(1.0).epsilon(delta) <= epsilon * (1 + 1e-9)
    dp_accounting = requirements.require_module("dp_accounting")
    event = dp_accounting.GaussianDpEvent((2 * rho) ** -0.5)
    assert dp_accounting.pld.PLDAccountant().compose(event).get_epsilon(delta) <= epsilon


@given(st.floats(0.5, 30), st.floats(0.001, 0.99), st.integers(2, 64))
def test_subsampled_rdp_matches_dp_accounting(multiplier, rate, order):
    dp_accounting = requirements.require_module("dp_accounting")
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    expected = dp_accounting.rdp.RdpAccountant([order]).compose(event).rdp[0]
    assert ZcdpCost(1 / (2 * multiplier**2), rate).compute_rdp(order) == pytest.approx(expected, rel=1e-5)


@given(st.floats(1e-6, 20), st.integers(2, 30))
def test_pure_dp_rdp_matches_randomised_response(epsilon, order):
    truth_probability = np.longdouble(1) / (1 + np.exp(np.longdouble(-epsilon)))
    moment = truth_probability**order * (1 - truth_probability) ** (1 - order) + (
        1 - truth_probability
    ) ** order * truth_probability ** (1 - order)
    assert PureDpCost(epsilon).compute_rdp(order) == pytest.approx(float(np.log(moment) / (order - 1)), rel=1e-4, abs=0)


@given(st.floats(1e-6, 10), st.integers(2, 64), st.floats(0.001, 1))
def test_calibrated_rho_nearly_exhausts_and_never_exceeds_the_budget(budget, order, rate):
    assert (
        budget * 0.999 < ZcdpCost(calibrate_rho(budget, order, rate), rate).compute_rdp(order) <= budget * (1 + 1e-15)
    )


@pytest.mark.parametrize("invalid_value", [0, -1, math.nan, math.inf, None, True])
def test_cost_rejects_invalid_parameter(invalid_value):
    for cost in (ZcdpCost, PureDpCost):
        with pytest.raises(InvalidInputError, match="above zero"):
            cost(invalid_value)
