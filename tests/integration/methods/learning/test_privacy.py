import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from support import requirements
from support.learning_factories import (
    VARIABLES,
    build_cohort,
    get_row_splits,
    make_patients,
    make_ratings,
    make_training_analysis,
    run_training,
    split_unevenly,
)
from wardstar.engine.site import Site
from wardstar.errors import InvalidInputError, SiteRefusedError
from wardstar.privacy.accounting import PrivacyFilter
from wardstar.privacy.fixed_point import FixedPointEncoding
from wardstar_methods.learning import predict, steps
from wardstar_methods.learning.data.examples import InputEncoder
from wardstar_methods.learning.data.splits import DataSplit
from wardstar_methods.learning.feature_statistics_steps import private_step
from wardstar_methods.learning.models.factory import build_model
from wardstar_methods.learning.params import BaseTrainParams
from wardstar_methods.learning.strategies.local_training import (
    LocalTrainingConfig,
    LocalTrainingStats,
    compute_local_update,
)

FRAME = make_patients(6000, 6600)
SITES = split_unevenly(FRAME)


@pytest.fixture
def recorded_requests(monkeypatch):
    """The requests that the first site answers."""
    requests, original_answer = [], Site.answer_request

    def record_request(site, message):
        if site._secrets.public_key.site == message.request.sites[0]:
            requests.append(message.request)
        return original_answer(site, message)

    monkeypatch.setattr(Site, "answer_request", record_request)
    return requests


@pytest.mark.parametrize("params", [{"batch_size": 500}, {"algorithm": "scaffold", "local_epochs": 2}])
def test_opacus_accountant_matches_requested_epsilon(params, recorded_requests):
    rdp = requirements.require_module("opacus.accountants.analysis.rdp")
    run_training(make_training_analysis(epsilon=2, rounds=12, **params), SITES)
    orders, runs = [PrivacyFilter.from_budget(2, 1e-6).order], Counter()
    for request in recorded_requests:
        runs[request.sample_rate, (2 * request.privacy_parameter) ** -0.5] += request.repeats
    curve = sum(rdp.compute_rdp(q=q, noise_multiplier=z, steps=n, orders=orders) for (q, z), n in runs.items())
    assert any(rate < 1 for rate, _ in runs)
    # Opacus warns that another order might give a smaller epsilon.
    with warnings.catch_warnings(action="ignore"):
        assert 1.999 < rdp.get_privacy_spent(orders=orders, rdp=curve, delta=1e-6)[0] <= 2


@pytest.mark.parametrize("noise_by", ["hub", "sites"])
@pytest.mark.parametrize("params", [{}, {"local_epochs": 1}])
def test_private_fedsgd_and_fedavg_converge_with_defaults(params, noise_by, recorded_requests):
    analysis = make_training_analysis(epsilon=2, **params)
    outcome, file = run_training(analysis | {"privacy": analysis["privacy"] | {"noise_by": noise_by}}, SITES)
    best = predict(run_training(make_training_analysis(rounds=60), SITES)[1], FRAME)
    assert log_loss(FRAME.died, predict(file, FRAME)) < 1.02 * log_loss(FRAME.died, best)
    assert ("local_sum" in {request.call for request in recorded_requests}) == bool(params)
    assert outcome.result["history"][-1]["loss"] == pytest.approx(log_loss(FRAME.died, best), abs=0.3)


def test_reported_test_noise_matches_observed_error():
    frame = make_patients(4000)
    test, errors = frame[get_row_splits(make_training_analysis(), frame) == DataSplit.TEST], []
    for seed in range(25):
        outcome, file = run_training(make_training_analysis(epsilon=2, rounds=5), [frame], seed=seed)
        scores, risks = outcome.result["test"], predict(file, test)
        expected = {"auc": roc_auc_score(test.died, risks), "loss": log_loss(test.died, risks)}
        errors.append([(scores[name] - expected[name]) / scores["noise"][name] for name in expected])
    assert np.sqrt(np.mean(np.square(errors), axis=0)) == pytest.approx([1, 1], abs=0.4)


def test_second_pass_recovers_variance_in_wide_range():
    wide_range_analysis = make_training_analysis(epsilon=3) | {"variables": VARIABLES | {"dose": {"range": [0, 1000]}}}
    risks = [
        predict(run_training(analysis, SITES)[1], FRAME)
        for analysis in (wide_range_analysis, make_training_analysis(epsilon=3))
    ]
    assert log_loss(FRAME.died, risks[0]) < 1.02 * log_loss(FRAME.died, risks[1])


@pytest.mark.parametrize("model", ["linear", "softmax", "mlp"])
@pytest.mark.parametrize("params", [{}, {"algorithm": "scaffold"}])
def test_near_empty_cohort_gives_finite_model(model, params):
    with warnings.catch_warnings(action="error"):
        outcome, file = run_training(
            make_training_analysis(model, epsilon=0.5, rounds=6, **params), [FRAME[:0], FRAME[:1]]
        )
    assert np.isfinite(predict(file, FRAME[:20]).to_numpy()).all()
    assert any("The test says little" in warning for warning in outcome.warnings)


def make_step_arguments(model_type, rng, magnitude):
    """Return a cohort, and an arbitrary hub argument for each private step, with values of about `magnitude`."""
    if model_type == "factorisation":
        frame, analysis = make_ratings(12, 6)
        cohort = build_cohort(analysis(), frame)
    else:
        cohort = build_cohort(make_training_analysis(model_type), make_patients(12, 50))
    params = cohort.params
    width = InputEncoder(params.features, cohort.variables).width
    model_config = {
        "features": list(params.features),
        "target": params.target,
        "hidden": [5] if model_type == "mlp" else [],
        "rank": 2 if model_type == "factorisation" else None,
        "l2": magnitude,
        "centre": rng.normal(size=width),
        "scale": rng.normal(size=width) * rng.choice([0.1, magnitude]),
        "alias": np.arange(width),
        "energy": 1.0,
        "target_centre": 0.0,
        "target_sd": rng.choice([1, magnitude]),
    }
    model = build_model(model_config, cohort.variables)
    argument = {"blueprint": model_config, "weights": rng.normal(size=model.size) * magnitude, "clip": 2.0}
    curve_count = model.task.output_count if cohort.variables[params.target].levels else 0
    statistics_argument = {
        "columns": params.features,
        "centre": model_config["centre"],
        "radius": model_config["scale"],
    }
    return cohort, [
        (steps.gradient_step, argument | {"watches": True}),
        (steps.scores_step, argument | {"is_test": True, "edges": np.sort(rng.normal(size=(curve_count, 3)))}),
        (private_step, statistics_argument | {"rows_per_patient": 100}),
    ]


@given(
    st.sampled_from(["linear", "logistic", "softmax", "mlp", "factorisation"]),
    st.sampled_from([0.0, 0.3, 1e4, 1e160, np.nan]),
    st.integers(0, 11),
    st.integers(0, 999),
)
def test_patient_contribution_is_bounded_and_independent_for_any_argument(model_type, magnitude, patient, seed):
    cohort, step_arguments = make_step_arguments(model_type, np.random.default_rng(seed), magnitude)
    is_patient = np.arange(cohort.size) == patient
    for step, raw_argument in step_arguments:
        argument = step.parse_argument(raw_argument)
        layout = step.layout(cohort.variables, argument)
        scale = FixedPointEncoding.from_layout(layout, 3, rho=0.1).scale
        totals = np.zeros((3, layout.width), np.int64)
        with warnings.catch_warnings(action="error"):
            for total, part in zip(
                totals, (cohort, cohort.subset(~is_patient), cohort.subset(is_patient)), strict=True
            ):
                layout.accumulate(step.contribute(part, argument), part.size, scale, total, exact=False)
        difference = (totals[0] - totals[1]).astype(float)
        assert np.linalg.norm(difference) <= layout.get_sensitivity(scale)
        assert np.linalg.norm(difference - totals[2]) <= 1e-9 * layout.get_sensitivity(scale)


@pytest.mark.parametrize("change", [{"hidden": [3]}, {"target": "ring"}, {"features": ["dose", "age", "ward"]}])
def test_site_refuses_unapproved_model(change):
    cohort, ((step, argument), *_) = make_step_arguments("logistic", np.random.default_rng(0), 1.0)
    model_config = argument["blueprint"] | change
    weights = np.zeros(build_model(model_config, cohort.variables).size)
    with pytest.raises(SiteRefusedError, match="not the approved one"):
        step.contribute(cohort, argument | {"blueprint": model_config, "weights": weights})


def compute_step_total(step, cohort, argument):
    """Return the step's sum over `cohort`, in units of its sensitivity."""
    argument = step.parse_argument(argument)
    layout = step.layout(cohort.variables, argument)
    scale, total = FixedPointEncoding.from_layout(layout, 3, rho=0.1).scale, np.zeros(layout.width, np.int64)
    layout.accumulate(step.contribute(cohort, argument), cohort.size, scale, total, exact=False)
    return total / layout.get_sensitivity(scale)


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        # Would raise only if some patient's ward were unknown.
        ("logistic", {"alias": np.array([0, 1, 2, 3, 4, 99])}),
        ("logistic", {"alias": np.arange(5)}),
        ("logistic", {"alias": np.array([0, 1, -2, -2, -2, -2])}),  # Would write into another patient's row.
        ("logistic", {"centre": np.zeros((6, 1))}),
        ("linear", {"target_centre": np.zeros(40)}),  # Would broadcast against only one row count.
        ("linear", {"target_sd": np.ones(40)}),
        ("factorisation", {"scale": np.ones(1)}),
        ("factorisation", {"rank": 65}),
        ("mlp", {"hidden": [1025]}),
    ],
)
def test_malformed_model_config_is_refused_for_any_cohort(model_type, change):
    cohort, step_arguments = make_step_arguments(model_type, np.random.default_rng(0), 1.0)
    for step, argument in step_arguments[:2]:
        model_config = argument["blueprint"] | change
        weights = np.zeros(build_model(model_config, cohort.variables).size)
        for part in (cohort.subset(np.zeros(cohort.size, bool)), cohort):
            with pytest.raises(SiteRefusedError, match="the hub's"):
                compute_step_total(step, part, argument | {"blueprint": model_config, "weights": weights})


@pytest.mark.parametrize("change", [{"centre": np.zeros((6, 1))}, {"radius": np.ones(5)}, {"rows_per_patient": -1}])
def test_malformed_statistics_argument_is_refused_for_any_cohort(change):
    cohort, (*_, (step, statistics_argument)) = make_step_arguments("logistic", np.random.default_rng(0), 1.0)
    for part in (cohort.subset(np.zeros(cohort.size, bool)), cohort):
        with pytest.raises(SiteRefusedError, match="the hub's"):
            compute_step_total(step, part, statistics_argument | change)


@pytest.mark.parametrize(("model_type", "change"), [("linear", "target_sd"), ("factorisation", "scale")])
def test_clip_that_would_underflow_is_refused(model_type, change):
    cohort, ((step, argument), *_) = make_step_arguments(model_type, np.random.default_rng(0), 0.0)
    model_config = argument["blueprint"] | {"target_sd": 1.0, "scale": np.ones_like(argument["blueprint"]["scale"])}
    model_config[change] *= 1e165 if model_type == "linear" else 1e-165
    with pytest.raises(InvalidInputError, match="clip"):
        compute_step_total(step, cohort, argument | {"blueprint": model_config, "clip": 1e-170})


def test_unsorted_bin_edges_keep_contributions_independent():
    rng = np.random.default_rng(0)
    _, (_, (step, argument), _) = make_step_arguments("logistic", rng, 0.3)
    argument["blueprint"] |= {"centre": np.array([55.0, 40, 0, 0, 0, 0]), "scale": np.full(6, 0.3)}
    cohort = build_cohort(make_training_analysis(), make_patients(400))
    argument = argument | {"edges": rng.normal(size=(1, 40))}
    odd = np.arange(cohort.size) % 2 == 1
    halves = sum(compute_step_total(step, cohort.subset(mask), argument) for mask in (odd, ~odd))
    assert compute_step_total(step, cohort, argument) == pytest.approx(halves, abs=1e-9)


def test_overflowing_site_weight_gives_zero_update():
    config = {"batches": 1, "batch_size": None, "sample_rate": 1.0, "learning_rate": 1.0, "proximal": 0.0}
    config |= {"seed": (0, 0), "unit": 1e-320, "buffers": 0, "bound": 16.0, "era": 0}
    stub_learner = SimpleNamespace(example_count=100.0, fit=lambda *arguments: LocalTrainingStats(1, 0.0))
    assert not compute_local_update(
        stub_learner,
        {"weights": np.ones(3), "control": None, "work": LocalTrainingConfig(epochs=1, **config)},
        BaseTrainParams(),
        {},
    ).any()
