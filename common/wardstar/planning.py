"""Estimation of an analysis's privacy cost and precision, without a hub or patient data."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from wardstar.data.cohorts.cohort import Cohort
from wardstar.document import Section, validate_document
from wardstar.engine.in_memory import build_simulated_federation
from wardstar.engine.messages import DEFAULT_MIN_COHORT
from wardstar.engine.registry import is_script_method
from wardstar.engine.uploads import replace_files_with_digests, resolve_file_paths
from wardstar.engine.validation import ValidatedAnalysis, load_script
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar.exhibits import Table
from wardstar.report.cost import DEFAULT_LIFETIME, compute_budget_share
from wardstar.report.descriptions import format_count
from wardstar.simulation.local_code import select_runner
from wardstar.spec.analysis import Analysis, Budget, Variable
from wardstar.spec.loading import AnalysisLike, read_analysis
from wardstar.studies.study_file import StudyLike, read_study

NoiseMode = Literal["exact", "hub", "sites"]
IntervalWidths = dict[str, dict[float | None, float]]
"""The interval widths of one simulation, by estimate name and then by time, which is None except along a curve."""

MAX_PATIENTS = 2_000_000
MAX_SITES = 200
_DEFAULT_SITE_COUNT = 3
_SIMULATION_COUNT = 5
_MAX_TIMES_SHOWN = 5
_LARGE_PATIENT_COUNT = 100_000
"""From this many patients on, widths vary so little that one simulation suffices."""
_CONTAINER_KEYS = ("groups", "columns", "levels")
"""Result keys whose value maps user-defined names to nested results."""
_RATIO_NAMES = {"binomial": "odds", "poisson": "rate", "cox": "hazard"}


class PrivacyCost(BaseModel):
    """The privacy cost of an analysis or study, and the fraction of a lifetime budget that it uses."""

    epsilon: float
    delta: float
    lifetime: Budget
    share: float = Field(description="The fraction of `lifetime` used at each site.")


class Plan(BaseModel):
    """The privacy cost and expected precision of an analysis, for an assumed number of patients and sites."""

    method: str
    patients: int
    sites: int
    cost: PrivacyCost | None = Field(description="Null if the analysis is exact.")
    widths: dict[str, dict[NoiseMode, float | None]] = Field(
        {}, description="The width of each 95% interval, by who adds noise. Null if unbounded or unavailable."
    )
    scale: str = Field("", description="The scale of the widths, if it differs from that of the data.")
    assumptions: str = ""
    warnings: list[str] = []

    @property
    def table(self) -> Table:
        """The expected widths as a table, with one row per estimate and one column per noise mode."""
        headers = {"exact": "exact", "hub": "noise by hub", "sites": "noise by sites"}
        modes: Mapping[NoiseMode, Any] = next(iter(self.widths.values()), {})
        has_dashes = any(None in by_mode.values() for by_mode in self.widths.values())
        dash_note = "A dash is an unbounded interval, or none." if has_dashes else ""
        return Table(
            name="widths",
            title="Expected width of each 95% interval",
            columns=["estimate", *(headers[mode] for mode in modes)],
            rows=[[name, *widths.values()] for name, widths in self.widths.items()],
            note=f"{self.scale} {dash_note}".strip(),
        )


class StudyPlan(BaseModel):
    """The total privacy cost of a study, and the plan of each of its analyses."""

    cost: PrivacyCost | None
    analyses: dict[str, Plan]


class _PlanAssumptions(Section):
    patients: int = Field(ge=1, le=MAX_PATIENTS)
    sites: int = Field(ge=1, le=MAX_SITES)
    lifetime: Budget


def plan(
    analysis: AnalysisLike,
    patients: int = 1000,
    sites: int | None = None,
    *,
    epsilon: float | None = None,
    lifetime: Budget | Mapping[str, float] = DEFAULT_LIFETIME,
) -> Plan:
    """Return the privacy cost and expected interval widths of `analysis`, by simulating it on dummy data.

    `patients` is the total over all sites. `epsilon` overrides that of the analysis, and `lifetime` is the site budget
    against which the cost is expressed.
    """
    spec, _ = replace_files_with_digests(read_analysis(analysis), analysis)
    sites = len(spec.sites or ()) or _DEFAULT_SITE_COUNT if sites is None else sites
    assumed = validate_document(_PlanAssumptions, {"patients": patients, "sites": sites, "lifetime": lifetime})
    if assumed.lifetime.delta is None:
        raise InvalidInputError.for_field("lifetime.delta", "is missing; add one, such as 1.0e-6")
    if epsilon is not None:
        spec = read_analysis(spec, privacy=_override_epsilon(epsilon, spec.privacy))
    if is_script_method(spec.method):
        spec = load_script(spec, select_runner()).resolve_analysis(spec)
    job = ValidatedAnalysis.validate_analysis(spec)
    planned = Plan(method=spec.method, patients=assumed.patients, sites=assumed.sites, cost=_compute_cost(job, assumed))
    return _add_interval_widths(planned, job) if job.method.has_predictable_precision else planned


def plan_study(
    study: StudyLike,
    patients: int = 1000,
    sites: int | None = None,
    *,
    epsilon: float | None = None,
    lifetime: Budget | Mapping[str, float] = DEFAULT_LIFETIME,
) -> StudyPlan:
    """Return the plan of each analysis in `study`, and their total cost. The other parameters are those of `plan`."""
    study_file = read_study(study)
    if epsilon is not None:
        study_file = read_study(study_file, privacy=_override_epsilon(epsilon, study_file.privacy))
    analyses = {
        name: resolve_file_paths(study_file.build_analysis(name).analysis, study) for name in study_file.analyses
    }
    plans = {name: plan(analysis, patients, sites, lifetime=lifetime) for name, analysis in analyses.items()}
    costs = [analysis_plan.cost for analysis_plan in plans.values() if analysis_plan.cost]
    if not isinstance(budget := study_file.privacy, Budget):
        return StudyPlan(cost=None, analyses=plans)
    total = {"epsilon": budget.epsilon, "share": sum(cost.share for cost in costs)}
    return StudyPlan(cost=costs[0].model_copy(update=total), analyses=plans)


def _override_epsilon(epsilon: float, privacy: object) -> dict[str, Any]:
    fields = privacy.model_dump() if isinstance(privacy, Budget) else {"delta": DEFAULT_LIFETIME.delta}
    return fields | {"epsilon": epsilon}


def _compute_cost(job: ValidatedAnalysis, assumed: _PlanAssumptions) -> PrivacyCost | None:
    if not (job.max_cost and isinstance(budget := job.analysis.privacy, Budget)):
        return None
    share = compute_budget_share(assumed.lifetime, *job.max_cost)
    return PrivacyCost(epsilon=budget.epsilon, delta=budget.delta or 0, lifetime=assumed.lifetime, share=share)


def _add_interval_widths(planned: Plan, job: ValidatedAnalysis) -> Plan:
    sizes = {f"site-{index + 1}": len(range(index, planned.patients, planned.sites)) for index in range(planned.sites)}
    privacies: dict[NoiseMode, Any] = {"exact": "exact"}
    if isinstance(budget := job.analysis.privacy, Budget):
        privacies |= {noise_by: budget.model_copy(update={"noise_by": noise_by}) for noise_by in ("hub", "sites")}
    simulation_count = 1 if planned.patients >= _LARGE_PATIENT_COUNT else _SIMULATION_COUNT
    widths_by_mode: dict[NoiseMode, list[IntervalWidths]] = defaultdict(list)
    warnings_by_mode: dict[NoiseMode, list[list[str]]] = defaultdict(list)
    for seed in range(simulation_count):
        rng = np.random.default_rng(seed)
        cohorts = {name: _generate_dummy_cohort(job, size, rng) for name, size in sizes.items()}
        for mode, privacy in privacies.items():
            analysis = read_analysis(job.analysis, sites=list(sizes), privacy=privacy)
            widths, run_warnings = _simulate_widths(analysis, cohorts, seed)
            widths_by_mode[mode].append(widths)
            warnings_by_mode[mode].append(run_warnings)
    warnings = [
        f"{'Exact' if mode == 'exact' else f'With noise by the {mode}'}: {warning}"
        for mode, (first, *others) in warnings_by_mode.items()
        for warning in first
        if all(warning in run_warnings for run_warnings in others)
    ]
    median_widths = _summarize_widths(widths_by_mode, getattr(job.params, "times", None))
    assumptions = _describe_assumptions(planned, simulation_count) if median_widths or warnings else ""
    update = {
        "widths": median_widths,
        "warnings": warnings,
        "assumptions": assumptions,
        "scale": _describe_scale(job.analysis),
    }
    return planned.model_copy(update=update)


def _describe_scale(analysis: Analysis) -> str:
    ratio = _RATIO_NAMES.get(str(analysis.params.get("family", analysis.method)))
    return f"Coefficients are on the log scale: a width of 0.7 is a factor of 2 in the {ratio} ratio." if ratio else ""


def _simulate_widths(analysis: Analysis, cohorts: Mapping[str, Cohort], seed: int) -> tuple[IntervalWidths, list[str]]:
    try:
        job = ValidatedAnalysis.validate_analysis(analysis)
        outcome, _ = build_simulated_federation(job, cohorts, seed=seed, min_cohort=DEFAULT_MIN_COHORT).run()
    except (AnalysisFailedError, InvalidInputError) as error:
        return {}, [str(error)]
    widths_by_name = {", ".join(path) or analysis.method: widths for path, widths in _iter_widths(outcome.result)}
    return widths_by_name, outcome.warnings


def _iter_widths(
    result: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[float | None, float]]]:
    """Yield the path and interval widths of every estimate nested in `result`.

    Estimates of missing values are skipped, because dummy data has none.
    """
    match result:
        case {"interval": [_, _]}:
            yield path, {None: _compute_width(result)}
        case [{"time": _, "interval": [_, _]}, *_]:
            yield path, {point["time"]: _compute_width(point) for point in result}
            return
        case {"at": list(probabilities), "quantiles": list(quantiles)}:
            result = {
                f"quantile {probability:g}": quantile
                for probability, quantile in zip(probabilities, quantiles, strict=True)
            }
        case {"count": _, "proportion": _}:  # The count is redundant with the proportion.
            result = {name: part for name, part in result.items() if name != "count"}
    parts = result.items() if isinstance(result, dict) else enumerate(result, 1) if isinstance(result, list) else ()
    for name, part in parts:
        if name in _CONTAINER_KEYS and isinstance(part, dict):
            prefix = f"{result['by']} = " if name == "groups" and result.get("by") else ""
            for child_name, child in part.items():
                yield from _iter_widths(child, (*path, f"{prefix}{child_name}"))
        elif name != "missing":
            yield from _iter_widths(part, (*path, str(name)))


def _compute_width(estimate: Mapping[str, Any]) -> float:
    low, high = estimate["interval"]
    return math.inf if low is None or high is None else float(high - low)


def _summarize_widths(
    widths_by_mode: Mapping[NoiseMode, list[IntervalWidths]], requested_times: list[float] | None
) -> dict[str, dict[NoiseMode, float | None]]:
    """Return the median width of each estimate, by noise mode.

    Simulations can have different time grids, so a curve is evaluated at `requested_times`, or else at a few points of
    one simulation's grid.
    """
    times: dict[str, list[float | None]] = {}
    for widths in (*widths_by_mode["exact"], *widths_by_mode.get("hub", ())):
        times |= {name: list(by_time) for name, by_time in widths.items() if len(by_time) > 1 or name not in times}
    return {
        name if time is None else f"{name} at {time:g}": {
            mode: _compute_median_width(runs, name, time) for mode, runs in widths_by_mode.items()
        }
        for name, time_grid in times.items()
        for time in _select_times(time_grid, requested_times)
    }


def _select_times(time_grid: list[float | None], requested_times: list[float] | None) -> Sequence[float | None]:
    if requested_times and None not in time_grid:
        return requested_times
    return time_grid[:: math.ceil(len(time_grid) / _MAX_TIMES_SHOWN)][1:] or time_grid


def _compute_median_width(runs: list[IntervalWidths], name: str, time: float | None) -> float | None:
    def interpolate_width(widths: Any) -> float:
        if time is None or not widths:
            return float(widths.get(None, math.inf))
        return float(np.interp(time, list(widths), list(widths.values()), right=math.inf))

    width = median(interpolate_width(run.get(name, {})) for run in runs)
    return width if math.isfinite(width) else None


def _generate_dummy_cohort(job: ValidatedAnalysis, size: int, rng: np.random.Generator) -> Cohort:
    """Return a random cohort of `size` patients, treated as having passed `where` and any cohort definition."""
    variables, all_false = job.analysis.variables, np.zeros(size, bool)
    columns = {name: _generate_column(variables[name], size, rng) for name in job.method_columns}
    keys = rng.integers(2**64, size=size, dtype=np.uint64)
    return Cohort(variables, columns, dict.fromkeys(columns, all_false), np.arange(size), all_false, all_false, keys)


def _generate_column(variable: Variable, size: int, rng: np.random.Generator) -> NDArray[Any]:
    if not variable.range:
        return rng.integers(len(variable.levels or ()), size=size)
    # Use a bell shape: uniform values would understate the noise relative to the spread of real data.
    low, high = variable.range
    return low + (high - low) * rng.beta(4, 4, size)


def _describe_assumptions(planned: Plan, simulation_count: int) -> str:
    return (
        f"Widths are the median of {format_count(simulation_count, 'rehearsal')} on "
        f"{format_count(planned.patients, 'made-up patient')}, "
        f"spread evenly over {format_count(planned.sites, 'site')}. "
        "They stand for those who pass `where` and any cohort definition. "
        "Each has one complete row. Columns are independent, levels are equally common, and numbers form a bell "
        "whose standard deviation is a sixth of their range. Rare levels, correlated columns and generous ranges "
        "will widen the intervals, private ones most. Noise by the sites assumes that they have confirmed each "
        "other's keys."
    )
