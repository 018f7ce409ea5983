import numpy as np
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st

from support import requirements
from support.study_factories import STUDY, generate_patients, split_by_site
from wardstar import simulate_study
from wardstar.errors import InvalidInputError
from wardstar.privacy.accounting import PrivacyFilter
from wardstar.studies.study_file import read_study


def test_simulated_study_reads_each_site_once(tmp_path):
    files = [tmp_path / "berlin.csv", tmp_path / "lyon.csv"]
    for file, site in zip(files, split_by_site(generate_patients()), strict=True):
        site.to_csv(file)
    first = {"method": "train", "params": {"model": "logistic", "target": "died", "features": ["age"], "rounds": 1}}
    study = STUDY | {"privacy": "exact", "predict": {}, "analyses": {"first": first, "count": {"method": "count"}}}
    outcome = simulate_study(study, files, progress=lambda line: files[0].unlink(missing_ok=True))
    assert outcome.analyses["count"].result["estimate"] == 900
    assert not files[0].exists()


@pytest.mark.parametrize("gives", ["overlap_weight", "ate_weight", "att_weight"])
def test_a_weighted_cox_model_equals_the_pooled_one(gives):
    frame = generate_patients()
    propensity = smf.logit("treated ~ age", frame).fit(disp=0).predict()
    tilt = {"overlap_weight": propensity * (1 - propensity), "ate_weight": 1, "att_weight": propensity}[gives]
    frame["truth"] = (tilt / np.where(frame.treated, propensity, 1 - propensity)).clip(max=5)
    pooled = requirements.require_module("lifelines").CoxPHFitter()
    pooled.fit(frame, "years", "died", formula="treated", weights_col="truth", strata="site", robust=True)
    study = STUDY | {
        "privacy": "exact",
        "predict": {"weight": {"model": "propensity", "gives": gives}},
        "variables": STUDY["variables"] | {"weight": {"range": [0, 5]}},
    }
    coefficient = simulate_study(study, split_by_site(frame)).analyses["effect"].result["coefficients"]["treated[1]"]
    assert coefficient["estimate"] == pytest.approx(pooled.params_["treated"], abs=1e-5)


@given(st.floats(0.3, 30), st.lists(st.floats(0.1, 10), min_size=1, max_size=6))
def test_analyses_nearly_exhaust_and_never_exceed_the_study_budget(epsilon, shares):
    analyses = {f"count-{index}": {"method": "count", "share": share} for index, share in enumerate(shares)}
    study = read_study(STUDY | {"privacy": {"epsilon": epsilon, "delta": 1e-6}, "analyses": analyses, "predict": {}})
    assert (
        0.995
        < sum(study.build_analysis(name).privacy_filter.rho for name in analyses)
        / PrivacyFilter.from_budget(epsilon, 1e-6).rho
        <= 1
    )


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"analyses": dict(reversed(STUDY["analyses"].items()))}, "list that analysis before this one"),
        ({"analyses": STUDY["analyses"] | {"last": {"method": "mean"}}}, "analyses.last: params.column"),
        ({"predict": {"weight": {"model": "balance", "gives": "prediction"}}}, "whose method is `glm`"),
        ({"predict": {"weight": {"model": "propensity", "gives": "ate_weight"}}}, r"variables.weight: needs its range"),
        ({"analyses": STUDY["analyses"] | {"report.html": {"method": "count"}}}, "own files"),
        ({"where": {"weight": {"above": 0.1}}}, "no filter"),
    ],
)
def test_error_in_any_analysis_is_reported_before_execution(change, error):
    with pytest.raises(InvalidInputError, match=error):
        read_study(STUDY | change).build_specification()


def test_undetermined_model_adds_a_warning_to_dependent_analyses():
    frame = generate_patients()
    frame["ward"] = np.where((frame.index < 60) & (frame.treated == 1), "icu", "general")
    model = {"method": "glm", "params": {"family": "binomial", "formula": "treated ~ age + ward"}}
    study = STUDY | {"privacy": "exact", "analyses": STUDY["analyses"] | {"propensity": model}}
    study["variables"] = STUDY["variables"] | {"ward": {"levels": ["general", "icu"]}}
    analyses = simulate_study(study, split_by_site(frame)).analyses
    warned = [name for name, outcome in analyses.items() if "could not determine `ward[icu]`" in str(outcome.warnings)]
    assert warned == ["balance", "effect"]


def test_report_collapses_specifications_and_describes_ethics_and_derivations(tmp_path):
    study = STUDY | {"privacy": "exact", "derive": {"decades": {"formula": "age / 10"}}}
    simulate_study(study, split_by_site(generate_patients()), out=tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert report.count("<details>") == 3 and f"Ethics approval: {STUDY['ethics']}" in report
    assert report.count("<code>weight</code> held overlap weights") == 2
    assert report.count("Derived <code>decades</code>") == 1


def test_simulation_warning_names_the_miscoded_site_and_column():
    berlin, lyon = split_by_site(generate_patients())
    sites = {"berlin": berlin, "lyon": lyon.assign(treated=lyon.treated.map({0: "no", 1: "yes"}))}
    warnings = simulate_study(STUDY, sites, seed=1).analyses["propensity"].warnings
    assert [warning[:54] for warning in warnings if "Site" in warning] == [
        "Site lyon, treated: unknown level in 450 of 450 rows; "
    ]
