"""Tests that exact results equal the same computation on the pooled patients."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.multivariate.pca import PCA
from statsmodels.stats import proportion
from statsmodels.stats.weightstats import DescrStatsW

from support import clinical_datasets
from support.descriptive_statistics import approx_array, flatten_estimate, simulate_method
from support.requirements import REPOSITORY_ROOT
from wardstar import simulate


@dataclass
class DatasetCase:
    """A dataset with uniform column names: numeric x, y and z, the weight w, and categorical arm, ill and kind."""

    patients: pd.DataFrame
    sites: dict
    variables: dict
    fields: dict

    def run_method(self, method, **params):
        return simulate_method(method, self.sites, self.variables, params, **self.fields).result


def build_case(load_dataset, patient=None, **sources):
    frame, _ = load_dataset()
    rows = pd.DataFrame({name: frame[source] for name, source in sources.items()})
    rows = rows.assign(site=frame.site, id=frame[patient] if patient else frame.index)
    rows["w"] = 0.5 + rows.id % 7 / 3
    for name in ("arm", "ill", "kind"):
        rows[name] = rows[name].map(lambda value: value if isinstance(value, str) else f"{value:g}", na_action="ignore")
    rows = rows[rows.arm != "Unknown/Invalid"]
    rows["arm"] = rows.groupby("id").arm.transform("first")
    numeric_columns, categorical_columns = ["x", "y", "z", "w"], ["arm", "ill", "kind"]
    by_patient = rows.groupby("id")
    variables = {name: (min(rows[name].min(), 0), 1.37 * rows[name].max()) for name in numeric_columns}
    variables |= {name: sorted(rows[name].dropna().unique()) for name in categorical_columns}
    patients = by_patient[numeric_columns].mean().join(by_patient[categorical_columns].first())
    return DatasetCase(patients, dict(list(rows.groupby("site"))), variables, {"patient": "id"})


CASES = {
    "heart": lambda: build_case(
        clinical_datasets.load_heart, x="chol", y="age", z="thalach", arm="sex", ill="disease", kind="thal"
    ),
    "lung": lambda: build_case(
        clinical_datasets.load_lung, x="meal_cal", y="age", z="wt_loss", arm="sex", ill="status", kind="ph_ecog"
    ),
    "brca": lambda: build_case(
        clinical_datasets.load_brca,
        x="time",
        y="age",
        z="morphology_8500_3",
        arm="ajcc_pathologic_t_t2",
        ill="event",
        kind="race_asian",
    ),
    "diabetes": lambda: build_case(
        clinical_datasets.load_diabetes,
        "patient_nbr",
        x="num_lab_procedures",
        y="time_in_hospital",
        z="num_medications",
        arm="gender",
        ill="diabetesmed",
        kind="race",
    ),
}


@pytest.fixture(scope="module", params=CASES)
def dataset_case(request):
    return CASES[request.param]()


def test_datasets_include_empty_column_and_absent_level():
    assert clinical_datasets.load_heart()[1]["switzerland"].chol.isna().all()
    assert [(site.ph_ecog == 3).any() for site in clinical_datasets.load_lung()[1].values()].count(True) == 1


def test_grouped_counts_means_and_variances_match_pooled(dataset_case):
    counts = dataset_case.run_method("count", by="kind")
    assert {level: actual["estimate"] for level, actual in counts["groups"].items()} == dict(
        dataset_case.patients.kind.value_counts()
    )
    assert counts["missing"]["estimate"] == dataset_case.patients.kind.isna().sum()
    means, variances = (
        dataset_case.run_method(method, column="x", by="arm")["groups"] for method in ("mean", "variance")
    )
    for arm, x in dataset_case.patients.dropna(subset="x").groupby("arm").x:
        expected, n = DescrStatsW(x), len(x)
        assert flatten_estimate(means[arm]) == approx_array(
            [expected.mean, expected.std_mean, *expected.tconfint_mean()]
        )
        error = np.sqrt((stats.moment(x, 4) - x.var() ** 2 * (n - 3) / (n - 1)) / n)
        assert (*flatten_estimate(variances[arm])[:2], variances[arm]["sd"]["estimate"]) == approx_array(
            [x.var(), error, x.std()]
        )
        assert means[arm]["patients"] == variances[arm]["patients"] == n


def test_quantiles_match_pooled(dataset_case):
    probabilities, (low, high) = [0.9, 0.1, 0.5, 0.333], dataset_case.variables["x"]
    groups = dataset_case.run_method("quantiles", column="x", at=probabilities, by="arm")["groups"]
    for arm, x in dataset_case.patients.dropna(subset="x").groupby("arm").x:
        for probability, actual in zip(probabilities, groups[arm]["quantiles"], strict=True):
            expected = x.quantile(probability), *stats.quantile_test(x, p=probability).confidence_interval()
            assert (actual["estimate"], *actual["interval"]) == pytest.approx(expected, abs=(high - low) / 4000)


def test_histogram_matches_pooled(dataset_case):
    groups = dataset_case.run_method("histogram", column="x", bins=7, by="arm")["groups"]
    for arm, x in dataset_case.patients.groupby("arm").x:
        counts = np.array([*np.histogram(x.dropna(), 7, dataset_case.variables["x"])[0], x.isna().sum()])
        actual = [*groups[arm]["bins"].values(), groups[arm]["missing"]]
        assert [cell["count"]["estimate"] for cell in actual] == counts.tolist()
        wilson = np.transpose(proportion.proportion_confint(counts, len(x), method="wilson"))
        assert np.array([cell["proportion"]["interval"] for cell in actual]) == approx_array(wilson)


def test_crosstab_matches_pooled(dataset_case):
    groups = dataset_case.run_method("crosstab", rows="kind", columns="ill", by="arm")["groups"]
    for arm, patients in dataset_case.patients.groupby("arm"):
        table, actual = pd.crosstab(patients.kind, patients.ill), groups[arm]
        for (kind, ill), count in table.stack().items():
            assert actual["cells"][kind][ill]["count"]["estimate"] == count
        expected = stats.chi2_contingency(table, correction=False)
        assert list(actual["test"].values()) == approx_array([expected.statistic, expected.dof, expected.pvalue])


def test_comparisons_match_pooled(dataset_case):
    (_, first), (_, second) = dataset_case.patients.groupby("arm")
    means = dataset_case.run_method("compare", column="x", group="arm")
    welch = stats.ttest_ind(second.x.dropna(), first.x.dropna(), equal_var=False)
    difference = second.x.mean() - first.x.mean()
    assert flatten_estimate(means["difference"]) == approx_array(
        [difference, difference / welch.statistic, *welch.confidence_interval()]
    )
    assert means["p_value"] == pytest.approx(welch.pvalue, rel=1e-6)

    proportions = dataset_case.run_method("compare", column="ill", group="arm")
    events, sizes = zip(
        *(((arm.ill == dataset_case.variables["ill"][1]).sum(), len(arm)) for arm in (second, first)), strict=True
    )
    counts = events[0], sizes[0], events[1], sizes[1]
    wald = proportion.test_proportions_2indep(*counts, method="wald")
    newcombe = proportion.confint_proportions_2indep(*counts, method="newcomb")
    assert flatten_estimate(proportions["difference"]) == approx_array([wald.diff, np.sqrt(wald.variance), *newcombe])
    assert proportions["p_value"] == pytest.approx(
        proportion.proportions_ztest(np.array(events), np.array(sizes))[1], rel=1e-6
    )


def test_correlations_and_pca_match_pooled(dataset_case):
    names = ["x", "y", "z"]
    matrices, components = (
        dataset_case.run_method(method, columns=names, by="arm")["groups"] for method in ("correlation", "pca")
    )
    for arm, patients in dataset_case.patients.dropna(subset=names).groupby("arm"):
        for first, second in combinations(names, 2):
            expected, actual = stats.pearsonr(patients[first], patients[second]), matrices[arm]["matrix"][second][first]
            assert (actual["estimate"], *actual["interval"]) == approx_array(
                [expected.statistic, *expected.confidence_interval()]
            )
        expected, actual = PCA(patients[names].to_numpy(), method="eig"), components[arm]["components"]
        assert [component["variance"]["estimate"] for component in actual] == approx_array(
            expected.eigenvals / len(patients)
        )
        loadings = np.array(
            [[loading["estimate"] for loading in component["loadings"].values()] for component in actual]
        )
        assert np.abs(loadings @ expected.loadings) == approx_array(np.eye(3))


def test_table1_before_and_after_weighting(dataset_case):
    groups = dataset_case.run_method("table1", columns=["x", "kind"], by="arm", weights="w")["groups"]
    level = dataset_case.variables["kind"][1]
    patients = dataset_case.patients.assign(has=(dataset_case.patients.kind == level) * 1.0)

    def fit_weighted_mean(arm, column):
        arm = arm.dropna(subset=column)
        fit = sm.WLS(arm[column], np.ones(len(arm)), arm.w).fit(cov_type="HC0")
        return fit.params.item(), fit.bse.item()

    for name, arm in patients.groupby("arm"):
        x, kind = groups[name]["columns"].values()
        assert groups[name]["patients"]["estimate"] == len(arm)
        assert (*flatten_estimate(x["mean"])[:2], x["sd"]["estimate"]) == approx_array(
            [arm.x.mean(), arm.x.sem(), arm.x.std()]
        )
        assert [summary["missing"]["count"]["estimate"] for summary in (x, kind)] == approx_array(
            arm[["x", "kind"]].isna().sum()
        )
        assert kind["levels"][level]["proportion"]["estimate"] == approx_array(arm.has.mean())
        assert flatten_estimate(x["weighted_mean"])[:2] == approx_array(fit_weighted_mean(arm, "x"))
        assert flatten_estimate(kind["levels"][level]["weighted_proportion"])[:2] == approx_array(
            fit_weighted_mean(arm, "has")
        )

    (_, first), (name, second) = patients.groupby("arm")
    for characteristic, column, ddof in (("x", "x", 1), (f"kind[{level}]", "has", 0)):
        sd = np.sqrt((first[column].var(ddof=ddof) + second[column].var(ddof=ddof)) / 2)
        before = second[column].mean() - first[column].mean()
        after = fit_weighted_mean(second, column)[0] - fit_weighted_mean(first, column)[0]
        assert [
            difference["estimate"] for difference in groups[name]["differences"][characteristic].values()
        ] == approx_array([before / sd, after / sd])


@pytest.mark.parametrize("high", [300, 1000, 10_000])
def test_median_is_computed_over_pooled_patients(high):
    sites = [{"x": [1, 2, 3]}, {"x": [4, 5, 100, 200, 300]}]
    (median,) = simulate_method("quantiles", sites, {"x": (0, high)}, {"column": "x", "at": 0.5}).result["quantiles"]
    assert median["estimate"] == 4.5


def test_correlation_uses_complete_cases():
    sites = [{"x": [0, 10], "y": [0, 10]}, {"x": [5, 5], "y": ["NA", "NA"]}]
    result = simulate_method("correlation", sites, {"x": (0, 10), "y": (0, 10)}, {"columns": ["x", "y"]}).result
    assert (result["matrix"]["x"]["y"]["estimate"], result["patients"]) == (1, 2)


def test_constant_column_has_no_correlation_or_components():
    sites, variables = [{"x": [0.1] * 3, "y": [1, 2, 4]}] * 2, {"x": (0, 7), "y": (0, 10)}
    outcome = simulate_method("correlation", sites, variables, {"columns": ["x", "y"]})
    assert outcome.result["matrix"]["x"]["y"] is None
    assert "`x`, which does not vary" in outcome.warnings[-1]
    assert simulate_method("pca", sites, variables, {"columns": ["x", "y"]}).result is None


def test_wide_range_loses_no_precision():
    x, y = np.random.default_rng(0).normal(50, 0.01, (2, 60))
    sites, variables = [{"x": x[:9], "y": y[:9]}, {"x": x[9:], "y": y[9:]}], {"x": (0, 1e15), "y": (-1e12, 1e12)}
    wide, narrow = (simulate_method("variance", sites, v, {"column": "x"}).result for v in (variables, {"x": (49, 51)}))
    assert flatten_estimate(wide) == pytest.approx(flatten_estimate(narrow), rel=1e-9)
    matrix = simulate_method("correlation", sites, variables, {"columns": ["x", "y"]}).result["matrix"]
    assert matrix["x"]["y"]["estimate"] == approx_array(np.corrcoef(x, y)[0, 1])


def test_patient_is_assigned_to_first_group_with_only_its_rows():
    visits = {"id": [1, 1, 1, 1, 2], "arm": [None, "a", "b", "a", "b"], "x": [1, 2, 90, 6, 7]}
    outcome = simulate_method(
        "mean", [visits], {"x": (0, 99), "arm": ["a", "b"]}, {"column": "x", "by": "arm"}, patient="id"
    )
    assert [actual["estimate"] for actual in outcome.result["groups"].values()] == [3, 7]
    assert any("in another group" in warning for warning in outcome.warnings)


def test_bin_includes_its_lower_edge():
    result = simulate_method("histogram", [{"x": [0, 0.3, 0.7, 1]}], {"x": (0, 1)}, {"column": "x"}).result
    nonempty_labels = [label for label, frequency in result["bins"].items() if frequency["count"]["estimate"]]
    assert nonempty_labels == ["0 to 0.1", "0.3 to 0.4", "0.7 to 0.8", "0.9 to 1"]


@given(
    st.lists(st.lists(st.integers(-50, 50), max_size=6), min_size=2, max_size=3).filter(lambda s: sum(map(len, s)) > 1)
)
def test_results_do_not_depend_on_how_patients_are_split(split):
    sites, x = [{"x": np.array(values, float)} for values in split], np.concatenate(split)
    assert simulate_method("variance", sites, {"x": (-50.3, 77)}, {"column": "x"}).result["estimate"] == approx_array(
        x.var(ddof=1)
    )
    quartiles = simulate_method("quantiles", sites, {"x": (-50.3, 77)}, {"column": "x"}).result["quantiles"]
    assert [actual["estimate"] for actual in quartiles] == approx_array(np.quantile(x, [0.25, 0.5, 0.75]))


def test_table1_example_runs():
    outcome = simulate(
        REPOSITORY_ROOT / "examples/table1.yaml", sorted((REPOSITORY_ROOT / "examples/sites").glob("*.csv")), seed=1
    )
    assert sum(group["patients"]["estimate"] for group in outcome.result["groups"].values()) == pytest.approx(
        900, abs=40
    )


def test_headers_stay_unique_when_column_names_collide():
    table = {"low": [0, 1] * 20, "patients": [0, 0, 1, 1] * 10}
    outcome = simulate_method(
        "crosstab", [table, table], {key: [0, 1] for key in table}, {"rows": "low", "columns": "patients"}
    )
    frame = outcome.frames["crosstab"]
    assert frame.columns.is_unique and list(frame["patients"]) == [20] * 4


@pytest.mark.parametrize(
    ("values", "upper_bound", "expected"), [([40] * 30, 100, [40, 40]), (range(30, 49), 1e6, [0, 50])]
)
def test_quantile_interval_includes_rounding_error(values, upper_bound, expected):
    outcome = simulate_method(
        "quantiles", [{"x": list(values)}] * 2, {"x": (0, upper_bound)}, {"column": "x", "at": 0.5}
    )
    assert list(outcome.result["quantiles"][0]["interval"]) == expected


def test_entirely_missing_column_warns():
    site = {"smoking": ["8517006"] * 10, "age": range(10)}
    variables = {"smoking": ["never", "former"], "age": (0, 100)}
    (warning,) = simulate_method("table1", [site, site], variables, {"columns": list(variables)}, min_cohort=5).warnings
    assert warning.startswith("No patient has a usable `smoking`")
