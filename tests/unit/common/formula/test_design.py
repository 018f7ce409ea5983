import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from support.regression_models import (
    FAMILIES,
    VARIABLES,
    fit_model,
    get_coefficient_field,
    make_params,
    make_patients,
    split_by_site,
)
from wardstar.errors import InvalidInputError
from wardstar.formula import Design, Formula, predict
from wardstar.spec.analysis import Variable

DESIGN_VARIABLES = {
    "a": Variable(levels=("p", "q", "r")),
    "b": Variable(levels=("u", "v")),
    "x": Variable(range=(1, 100)),
    "z": Variable(range=(-5, 5)),
    "body mass": Variable(range=(0, 300)),
}
ROW_COUNT = 200
RNG = np.random.default_rng(0)
COLUMNS = {"a": RNG.integers(3, size=ROW_COUNT), "b": RNG.integers(2, size=ROW_COUNT)}
COLUMNS |= {"x": RNG.uniform(1, 100, ROW_COUNT), "z": RNG.uniform(-5, 5, ROW_COUNT)}


def build_design_matrix(formula):
    design = Design.from_formula(formula, DESIGN_VARIABLES)
    columns = [design.evaluate_regressor(regressor, COLUMNS) * np.ones(ROW_COUNT) for regressor in design.regressors]
    return np.reshape(columns, (-1, ROW_COUNT)).T


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ X * B", ["intercept", "x", "b[v]", "x:b[v]"]),
        ("a - 1", ["a[p]", "a[q]", "a[r]"]),
        ("b + x:b", ["intercept", "b[v]", "x:b[u]", "x:b[v]"]),
        ("0 + (x + z) * b - b:z - b", ["x", "z", "x:b[v]"]),
        ("0 + `Body Mass` + scale(x, 50, 1e1)", ["body mass", "scale(x, 50, 10)"]),
        ("cut(x, [40, 60.5])", ["intercept", "x[40 to <60.5]", "x[60.5+]"]),
        ("x + spline(x, 10, 20, 40, 80)", ["intercept", "x", "spline(x)[10]", "spline(x)[20]"]),
    ],
)
def test_coefficient_names(formula, names):
    assert Design.from_formula(formula, DESIGN_VARIABLES).names == names


TERMS = st.lists(st.lists(st.sampled_from("abxz"), min_size=1, max_size=3).map(":".join), min_size=1, max_size=5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(TERMS, st.sampled_from(["0", "1"]))
def test_design_has_full_rank_and_same_span_as_patsy(terms, intercept):
    formula = " + ".join([intercept, *terms])
    actual = build_design_matrix(formula)
    expected = patsy.dmatrix(formula, pd.DataFrame(COLUMNS).astype({"a": str, "b": str}))
    rank = np.linalg.matrix_rank
    assert actual.shape[1] == rank(actual) == rank(expected) == rank(np.hstack([actual, expected]))


def test_a_spline_spans_the_natural_cubic_splines_on_its_knots():
    knots, x = [10, 30, 55, 90], COLUMNS["x"]
    natural, inside = CubicSpline(knots, [3, -1, 4, 2], bc_type="natural"), x.clip(10, 90)
    curve = natural(inside) + natural(inside, 1) * (x - inside)
    basis = build_design_matrix(f"spline(x, {knots})")
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, curve)[0], curve, atol=1e-9)


def test_transforms_and_their_bounds():
    formula, x, z = "0 + log(x) + log1p(x) + sqrt(x) + pow(z, 2) + scale(x, -3, 2) + x:z", COLUMNS["x"], COLUMNS["z"]
    expected = np.array([np.log(x), np.log1p(x), np.sqrt(x), z**2, (x + 3) / 2, x * z]).T
    np.testing.assert_allclose(build_design_matrix(formula), expected)
    assert [regressor.bounds for regressor in Design.from_formula(formula, DESIGN_VARIABLES).regressors[2:]] == [
        (1, 10),
        (0, 25),
        (2, 51.5),
        (-500, 500),
    ]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ ", "ends too soon"),
        ("y ~ x ** 2", "cannot be read from `\\* 2`"),
        ("y ~ log(x + 1)", "cannot be read"),
        ("y ~ print('x')", "cannot be read"),
        ("y ~ eval(x)", "there is no transform `eval`"),
        ("y ~ 2 * x", "`2` is not a term"),
        ("y ~ x - z", "cannot take out `z`"),
        ("y ~ w", "variables.w: needs its range or levels"),
        ("y ~ log(a)", "variables.a: needs a range"),
        ("y ~ log(z)", "not finite over the whole range"),
        ("y ~ pow(z, -1)", "not finite over the whole range"),
        ("y ~ pow(x, 100)", "narrow the ranges"),
        ("y ~ spline(x, 3, 2, 1)", "rising knots"),
        ("y ~ cut(x, 1e999)", "wrong numbers"),
        ("y ~ spline(x, 1, 2, 3) + spline(x, 1, 5, 9)", "two coefficients would be named"),
        ("y ~ " + "(" * 3000 + "x" + ")" * 3000, "deep"),
        ("y ~ " + "x + " * 3000 + "x", "longer than"),
        ("y ~ " + " * ".join(f"c{number}" for number in range(99)), "interaction of more than"),
        ("y ~ cut(x, {0}) : cut(z, {0})".format(list(range(40))), "more than 500 coefficients"),
    ],
    ids=lambda text: text[:25],
)
def test_invalid_formula_is_rejected(formula, message):
    with pytest.raises(InvalidInputError, match=message):
        Design.from_formula(formula, DESIGN_VARIABLES)


TOKENS = [*"~+-*:()[],`01 .", "x", "a", "z", "log", "pow", "cut", "spline", "2", "1e308", "\0"]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join))
def test_arbitrary_formula_is_rejected_or_gives_finite_values(text):
    try:
        design_matrix = build_design_matrix(Formula.parse(text))
    except InvalidInputError as error:
        assert str(error).startswith(("params.formula", "variables."))
    else:
        assert np.isfinite(design_matrix).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_prediction_residuals_sum_to_zero_in_each_subgroup(family):
    frame = make_patients()
    frame.loc[:50, "x"] = np.nan
    params = make_params(family, "x * arm")
    coefficients = get_coefficient_field(
        fit_model(split_by_site(frame), VARIABLES, **params, missing="indicator"), "estimate"
    ).to_dict()
    variables = {name: Variable(**declared) for name, declared in VARIABLES.items()}
    columns = {"x": frame.x.to_numpy(), "arm": frame.arm.map("abc".index).to_numpy()}
    design = Design.from_formula(params["formula"], variables, "indicator")
    residuals = frame[family] - predict(design, family, coefficients, columns, len(frame))
    np.testing.assert_allclose(residuals.groupby([frame.arm, frame.x.isna()]).sum(skipna=False), 0, atol=1e-8)

    complete = Design.from_formula(params["formula"], variables)
    assert (np.isnan(predict(complete, family, {"x": 1}, columns, len(frame))) == frame.x.isna()).all()
    with pytest.raises(InvalidInputError, match="has no coefficient"):
        predict(complete, family, coefficients, columns, len(frame))
