"""Time exact fits over 4 sites against statsmodels and lifelines on the pooled table.

Every fit starts from tables in memory, with its libraries imported, and ends with estimates and standard errors.

Wardstar: `simulate` on one Arrow table per site. The time covers each site's encoding (types, clipping, patient
grouping) and design matrix, each round's serialised masked sum, and the hub's computation, sequentially in this
process. It involves no network and no ledger.

statsmodels: `add_constant` on the pooled frame, then the fastest of `Logit` by Newton's method, `Logit` by L-BFGS and
`GLM`. The "bare" variants start from a prebuilt NumPy matrix and skip the rank check.
lifelines: `CoxPHFitter` on the pooled frame, stratified by site.

Each time is the minimum over the repeats, with one BLAS thread.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from harness import reporting
from threadpoolctl import threadpool_limits

from wardstar.simulation.runner import simulate

SITE_COUNT = 4
Fitter = Callable[[], tuple[Any, Any]]


def generate_patients(row_count: int, column_count: int) -> pd.DataFrame:
    """Return random patients with correlated columns: a quarter binary, a quarter skewed, and half normal."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count)) + 0.5 * rng.normal(size=(row_count, 1))
    x[:, ::4], x[:, 1::4] = x[:, ::4] > 0.5, np.exp(x[:, 1::4] / 2)
    linear_predictor = x @ rng.normal(0, 0.2, column_count)
    event_times, censoring_times = (
        500 * rng.exponential(size=row_count) / np.exp(linear_predictor),
        rng.uniform(0, 2000, row_count),
    )
    return pd.DataFrame(x, columns=[f"x{column}" for column in range(column_count)]).assign(
        y=rng.binomial(1, 1 / (1 + np.exp(0.5 - linear_predictor))),
        days=np.ceil(np.minimum(event_times, censoring_times)),
        event=(event_times <= censoring_times).astype(int),
        site=rng.integers(SITE_COUNT, size=row_count),
    )


def make_wardstar_fitter(frame: pd.DataFrame, method: str, **params: str) -> Fitter:
    """Return a function that fits `method` exactly on `frame`, split by its `site` column."""
    sites = [pa.Table.from_pandas(rows, preserve_index=False) for _, rows in frame.groupby("site")]
    variables: dict[str, Any] = {name: {"range": [-100, 100]} for name in frame.filter(regex="^x")}
    variables |= {"y": {"levels": [0, 1]}, "event": {"levels": [0, 1]}, "days": {"range": [0, 36500]}}
    analysis = {"method": method, "variables": variables, "params": params, "privacy": "exact"}

    def fit() -> tuple[Any, Any]:
        coefficients = simulate(analysis, sites).result["coefficients"].values()
        return [term["estimate"] for term in coefficients], [term["std_error"] for term in coefficients]

    return fit


def build_logistic_fitters(frame: pd.DataFrame) -> tuple[Fitter, dict[str, Fitter]]:
    """Return Wardstar's logistic fitter, and statsmodels' fitters by name."""
    import statsmodels.api as sm

    covariates = list(frame.filter(regex="^x"))
    x, y = sm.add_constant(frame[covariates].to_numpy()), frame.y.to_numpy(float)

    def make_fitter(build_model: Callable[[], Any], **options: Any) -> Fitter:
        return lambda: ((result := build_model().fit(disp=False, **options)).params, result.bse)

    def build_from_frame() -> Any:
        return sm.Logit(frame.y, sm.add_constant(frame[covariates]))

    def build_from_matrix() -> Any:
        return sm.Logit(y, x, check_rank=False)

    return make_wardstar_fitter(frame, "glm", family="binomial", formula="y ~ " + " + ".join(covariates)), {
        "statsmodels' Logit by Newton": make_fitter(build_from_frame),
        "statsmodels' Logit by L-BFGS": make_fitter(build_from_frame, method="lbfgs", maxiter=200),
        "statsmodels' GLM": make_fitter(
            lambda: sm.GLM(frame.y, sm.add_constant(frame[covariates]), sm.families.Binomial())
        ),
        "statsmodels' bare Logit by Newton": make_fitter(build_from_matrix),
        "statsmodels' bare Logit by L-BFGS": make_fitter(build_from_matrix, method="lbfgs", maxiter=200),
    }


def build_cox_fitters(frame: pd.DataFrame) -> tuple[Fitter, dict[str, Fitter]]:
    """Return Wardstar's Cox fitter, and lifelines' fitter by name."""
    from lifelines import CoxPHFitter

    pooled = frame.drop(columns="y")

    def fit_lifelines() -> tuple[Any, Any]:
        fitted = CoxPHFitter().fit(pooled, "days", "event", strata="site")
        return fitted.params_, fitted.standard_errors_

    formula = " + ".join(frame.filter(regex="^x"))
    return make_wardstar_fitter(frame, "cox", time="days", event="event", formula=formula), {"lifelines": fit_lifelines}


def time_fit(fit: Fitter, repeat_count: int) -> tuple[float, Any]:
    """Return the minimum seconds over `repeat_count` calls of `fit`, and its last result."""
    times = []
    for _ in range(repeat_count):
        start, result = time.perf_counter(), fit()
        times.append(time.perf_counter() - start)
    return min(times), np.array(result)


def compare_fitters(workload: str, fit_wardstar: Fitter, peers: Mapping[str, Fitter], repeat_count: int) -> None:
    """Time all fitters, check that they agree, and report the speedup over the fastest peer."""
    seconds, (estimates, standard_errors) = time_fit(fit_wardstar, repeat_count)
    peer_seconds = {}
    for name, fit_peer in peers.items():
        peer_seconds[name], peer_result = time_fit(fit_peer, repeat_count)
        difference = np.max(np.abs(peer_result - [estimates, standard_errors]) / standard_errors)
        assert difference < 0.1, f"{name} differs from Wardstar by {difference:.2g} standard errors"
        print(f"{name}: {peer_seconds[name]:.3f} s; differs by {difference:.0e} standard errors")
    fastest = min(peer_seconds, key=peer_seconds.get)
    reporting.report_speedup(workload, seconds, fastest, peer_seconds[fastest], 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--cox-rows", type=int, default=200_000)
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="lifelines")
    for name, build_fitters, row_count in (
        ("logistic", build_logistic_fitters, options.rows),
        ("cox", build_cox_fitters, options.cox_rows),
    ):
        fitters = build_fitters(generate_patients(row_count, options.columns))
        with threadpool_limits(1):
            workload = f"An exact {name} fit of {row_count:,} rows and {options.columns} columns"
            compare_fitters(workload, *fitters, options.repeats)


if __name__ == "__main__":
    main()
