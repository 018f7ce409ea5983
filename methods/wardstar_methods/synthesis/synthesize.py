"""The `synthesize` method: a synthetic table that represents the pooled patients of all sites."""

import math
from collections.abc import Callable, Mapping

from pydantic import BaseModel

from wardstar.engine.federation import Federation
from wardstar.errors import AnalysisFailedError, InvalidInputError
from wardstar.exhibits import Paragraph
from wardstar.method import Declaration, Method
from wardstar.spec.analysis import Analysis, get_requested_noise_by
from wardstar_methods.synthesis import counting, quality
from wardstar_methods.synthesis.algorithms.aim import run_aim
from wardstar_methods.synthesis.algorithms.flaim import run_flaim, run_flaim_random, run_naive_bayes
from wardstar_methods.synthesis.algorithms.local_selection import local_selection_step
from wardstar_methods.synthesis.algorithms.scout import run_scout
from wardstar_methods.synthesis.one_way_marginals import build_initial_column
from wardstar_methods.synthesis.params import MAX_DRAWS, MAX_VALUES, Algorithm, SynthesisParams
from wardstar_methods.synthesis.rules import Rules
from wardstar_methods.synthesis.site_sampler import SiteSampler
from wardstar_methods.synthesis.state import FINAL_ITERATIONS, SynthesisState
from wardstar_methods.synthesis.synthesizer import Synthesizer, serialize_table

MODEL_FILE = "model.safetensors"

ALGORITHMS: dict[Algorithm, tuple[Callable[[SiteSampler, SynthesisParams], SynthesisState], str]] = {
    "scout": (run_scout, "chosen from a first, rough measurement of the candidates"),
    "aim": (run_aim, "chosen by AIM's exponential mechanism on the counts over all sites"),
    "distaim": (run_aim, "chosen by DistAIM's exponential mechanism on the counts over the sites drawn so far"),
    "flaim": (run_flaim, "chosen by each site's own exponential mechanism, less its estimated skew (AugFLAIM)"),
    "flaim-naive": (run_flaim, "chosen by each site's own exponential mechanism (NaiveFLAIM)"),
    "flaim-oracle": (run_flaim, "chosen by each site with the exact counts over all sites, which is not private"),
    "flaim-random": (run_flaim_random, "chosen at random"),
    "naive-bayes": (run_naive_bayes, "of single columns only"),
}
_TRUSTED_HUB_ALGORITHMS = ("aim", "distaim", "flaim-oracle")
_TRUSTED_HUB_MESSAGE = "shows the hub exact sums, so it needs `noise_by: hub` at every site; leave `algorithm` out"
_MIN_SIGNAL_TO_NOISE = 10
"""If the patient count is below this multiple of the noise per cell, the table is mostly noise."""


class SynthesisResult(BaseModel):
    """The result of the `synthesize` method."""

    algorithm: Algorithm
    rows: int
    patients: int
    """The noisy number of patients."""
    columns: list[str]
    marginals: list[list[str]]
    """The measured marginals of two or more columns."""
    model_cells: int


def synthesize_table(federation: Federation, params: SynthesisParams) -> SynthesisResult:
    """Run the chosen algorithm, attach the synthetic table and its model file, and return a summary.

    Raise AnalysisFailedError if the algorithm needs a trusted hub and the sites add the noise.
    """
    algorithm = params.algorithm or ("aim" if federation.noise_by == "hub" else "scout")
    if algorithm in _TRUSTED_HUB_ALGORITHMS and federation.noise_by == "sites":
        raise AnalysisFailedError(f"`{algorithm}` {_TRUSTED_HUB_MESSAGE}")
    default_draws = min(math.ceil(1 / params.participation), MAX_DRAWS) if algorithm == "scout" else 1
    sampler = SiteSampler(federation, params.participation, params.draws or default_draws)
    run_algorithm, selection_description = ALGORITHMS[algorithm]
    state = run_algorithm(sampler, params)
    state.add_measurements([], FINAL_ITERATIONS)

    names = [column.name for column in state.columns]
    synthesizer = Synthesizer(state.columns, state.model, round(state.patient_count))
    table = synthesizer.sample(params.rows or min(synthesizer.patients, MAX_VALUES // len(names)), sampler.rng)
    federation.attach(f"synthetic.{params.format}", serialize_table(table, params.format))
    federation.attach(MODEL_FILE, synthesizer.to_bytes())

    scopes = dict.fromkeys(measurement.scope for measurement in state.measurements)
    if state.patient_count < _MIN_SIGNAL_TO_NOISE * min(measurement.noise_sd for measurement in state.measurements):
        federation.warn("There are too few patients for this epsilon: the synthetic rows are mostly noise.")
    text = (
        f"We drew {table.num_rows:,} synthetic rows of {len(names)} columns from a graphical model (Private-PGM with "
        f"shrinkage), fitted to {len(scopes)} marginals with Gaussian noise. "
        f"The marginals were {selection_description}. A row stands "
        "for a patient; one with several rows counted once, by a row drawn at random. Numbers were binned on noisy "
        "counts and drawn within their bins."
    )
    federation.show(*quality.build_outputs(state), Paragraph(text=text))
    return SynthesisResult(
        algorithm=algorithm,
        rows=table.num_rows,
        patients=synthesizer.patients,
        columns=names,
        marginals=[[names[position] for position in scope] for scope in scopes if len(scope) > 1],
        model_cells=state.model.tree.cell_count,
    )


def _get_required_columns(params: SynthesisParams, analysis: Analysis) -> Mapping[str, Declaration]:
    params.validate_for_analysis(analysis)
    if params.algorithm in _TRUSTED_HUB_ALGORITHMS and get_requested_noise_by(analysis) == "sites":
        raise InvalidInputError.for_field("params.algorithm", f"`{params.algorithm}` {_TRUSTED_HUB_MESSAGE}")
    names = params.get_column_names(analysis)
    if set(names) <= set(analysis.variables):
        _validate_rules(params, analysis)
    return dict.fromkeys(names, "range or levels")


def _validate_rules(params: SynthesisParams, analysis: Analysis) -> None:
    """Check the rules against the declarations alone, to reject unsatisfiable rules before any budget is spent."""
    (rules := Rules(params, analysis)).validate_conditions()
    constrained_names = {name for rule in (analysis.where, *params.impossible) for name in rule}
    names = [name for name in params.get_column_names(analysis) if name in constrained_names]
    initial_columns = [
        build_initial_column(name, analysis.variables[name], params.decimals.get(name), rules) for name in names
    ]
    for column in initial_columns:
        rules.compute_allowed_slots(column)
    rules.build_potentials([rules.build_coarsest_column(column) for column in initial_columns])


method = Method(
    summary="A synthetic table that stands for every site's patients together.",
    leaves="masked shares of tables of counts, each over a few columns; under FLAIM, also its private picks of tables",
    params=SynthesisParams,
    run=synthesize_table,
    steps=(counting.count_step, counting.count_selected_step, counting.precision_step, local_selection_step),
    columns=_get_required_columns,
    needs_keys=True,
    has_predictable_precision=False,
)
