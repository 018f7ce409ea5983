"""The outputs of a fitted model: tables, forest plots and a methods paragraph."""

import math
from collections.abc import Iterator, Mapping

lazy from scipy.special import stdtr

from wardstar.exhibits import Cell, Chart, Exhibit, Paragraph, Series, Table
from wardstar.method import Estimate
from wardstar_methods.regression.fit_result import FitResult
from wardstar_methods.regression.heterogeneity import Heterogeneity
from wardstar_methods.regression.model import RegressionModel

_MODEL_LABELS = {
    "gaussian": ("Linear regression", None),
    "binomial": ("Logistic regression", "odds_ratio"),
    "poisson": ("Poisson regression", "rate_ratio"),
    "cox": ("Cox regression", "hazard_ratio"),
}
_MAX_LOG_RATIO = 700


def build_outputs(
    model: RegressionModel,
    fit: FitResult,
    coefficients: Mapping[str, Estimate],
    heterogeneity: Heterogeneity | None,
    exact: bool,
) -> Iterator[Exhibit]:
    """Yield the coefficient table, its forest plot, any heterogeneity outputs, and the methods paragraph."""
    model_name, ratio_name = _MODEL_LABELS["cox" if model.time else model.family]
    columns = ["term", "estimate", "std_error", "low", "high", "p_value"]
    columns += [ratio_name, "ratio_low", "ratio_high"] if ratio_name else []
    determined = {name: estimate for name, estimate in coefficients.items() if name not in fit.undetermined}
    rows: list[list[Cell]] = []
    for name, estimate in coefficients.items():
        cells = [
            *_to_cells(estimate),
            _compute_p_value(estimate, fit.degrees_of_freedom),
            *(_to_display_scale(estimate, ratio_name) if ratio_name else ()),
        ]
        rows.append([name, *(cells if name in determined else [None] * len(cells))])
    prefix = "" if exact else "About "
    note = (
        f"{prefix}{fit.row_count:,} rows of {fit.patient_count:,} patients; {fit.status}; "
        f"{_describe_std_errors(fit)} standard errors."
    )
    if model.time and exact:
        note += " Stratified by site."
    yield Table(
        name="coefficients", title=f"{model_name} of {_format_outcome(model)}", columns=columns, rows=rows, note=note
    )
    if effects := {name: estimate for name, estimate in determined.items() if name != "intercept"}:
        yield _build_forest_plot("Coefficients, with 95% intervals", effects, ratio_name)
    if heterogeneity:
        yield from _build_heterogeneity_outputs(heterogeneity, ratio_name)
    yield Paragraph(text=" ".join(_describe_method(model, fit, model_name, heterogeneity, exact)))


def _format_outcome(model: RegressionModel) -> str:
    levels = model.variables[model.outcome].levels
    return f"{model.outcome} = {levels[1]}" if levels else model.outcome


def _to_cells(estimate: Estimate) -> list[float]:
    return [estimate.estimate, estimate.std_error, *estimate.interval]


def _to_display_scale(estimate: Estimate, ratio_name: str | None) -> list[float]:
    values = [estimate.estimate, *estimate.interval]
    return [math.exp(max(min(value, _MAX_LOG_RATIO), -_MAX_LOG_RATIO)) for value in values] if ratio_name else values


def _compute_p_value(estimate: Estimate, degrees_of_freedom: int | None) -> float | None:
    if not estimate.std_error:
        return None
    statistic = abs(estimate.estimate) / estimate.std_error
    if degrees_of_freedom:
        return 2 * float(stdtr(degrees_of_freedom, -statistic))
    return math.erfc(statistic / math.sqrt(2))


def _describe_std_errors(fit: FitResult) -> str:
    if not fit.robust:
        return "model-based"
    return "patient-clustered robust" if fit.row_count > fit.patient_count else "robust"


def _build_forest_plot(title: str, estimates: Mapping[str, Estimate], ratio_name: str | None) -> Chart:
    values, low, high = zip(*(_to_display_scale(estimate, ratio_name) for estimate in estimates.values()), strict=True)
    series = Series(x=list(estimates), y=list(values), low=list(low), high=list(high))
    label = (ratio_name or "coefficient").replace("_", " ")
    return Chart(
        kind="forest", title=title, y_label=label, series=[series], log=bool(ratio_name), reference=bool(ratio_name)
    )


def _build_heterogeneity_outputs(heterogeneity: Heterogeneity, ratio_name: str | None) -> Iterator[Exhibit]:
    measures = heterogeneity.model_dump(include={"sites", "q", "p_value", "i_squared", "tau_squared"})
    title = f"Heterogeneity of {heterogeneity.term} between sites"
    yield Table(name="heterogeneity", title=title, columns=list(measures), rows=[list(measures.values())])
    estimates = {**heterogeneity.by_site, "random effects": heterogeneity.random_effects}
    title = f"{heterogeneity.term} by site"
    rows: list[list[Cell]] = [[name, *_to_cells(estimate)] for name, estimate in estimates.items()]
    yield Table(name="by_site", title=title, columns=["site", "estimate", "std_error", "low", "high"], rows=rows)
    if heterogeneity.by_site:
        yield _build_forest_plot(title, estimates, ratio_name)


def _describe_method(
    model: RegressionModel, fit: FitResult, model_name: str, heterogeneity: Heterogeneity | None, exact: bool
) -> Iterator[str]:
    params = model.params
    outcome = (
        f" of the time `{model.time}` to `{_format_outcome(model)}`"
        if model.time
        else f" of `{_format_outcome(model)}`"
    )
    yield f"{model_name}{outcome} used the formula `{params.formula}`."
    if model.time and exact:
        yield "The partial likelihood was stratified by site, with Efron's method for tied times."
    elif model.time:
        yield "The log baseline hazard was a polynomial on a time scale set by noisy quantiles of the event times."
    if fit.site_effects and not (model.time and exact):
        yield "Each site had an intercept of its own."
    for role, column in (("weight", params.weights), ("offset", model.offset), ("exposure", model.exposure)):
        if column:
            yield f"The {role} was `{column}`."
    missing_text = "had indicators of their own" if params.missing == "indicator" else "excluded a row"
    filled = [name for name in model.covariates if model.variables[name].fill is not None]
    yield f"Missing covariates {missing_text}{', but a fixed value filled ' + ', '.join(filled) if filled else ''}."
    if exact:
        yield (
            f"Estimates equal maximum likelihood on the pooled rows, with {_describe_std_errors(fit)} standard errors."
        )
    else:
        yield (
            "Estimates came from noisy Newton steps in which rows with unusual covariates were weighted down, and "
            "each patient's influence was bounded. Sandwich intervals count both sampling error and privacy noise."
        )
    if heterogeneity:
        yield (
            f"Heterogeneity of `{heterogeneity.term}` was measured by Cochran's Q, "
            "I² and the DerSimonian-Laird τ², and the "
            "random-effects estimate has a modified Hartung-Knapp interval."
        )
