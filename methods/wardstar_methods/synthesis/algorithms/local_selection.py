"""The site's side of FLAIM: select marginals on the local patients, and reveal only the selections."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from wardstar.engine.local_query import LocalQueryContext
from wardstar.method import LocalStep
from wardstar.typing import Floats
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.pgm.estimation import Measurement, fit_model
from wardstar_methods.synthesis.pgm.factors import Scope, get_shape, is_valid_table
from wardstar_methods.synthesis.pgm.junction_tree import JunctionTree
from wardstar_methods.synthesis.pgm.model import GraphicalModel, Tables
from wardstar_methods.synthesis.scoring import MarginalScorer
from wardstar_methods.synthesis.workload import compute_candidate_weights

_LOCAL_ITERATIONS = 10


class SelectionArgument(counting.CountArgument):
    """The candidate marginals, and the hub's estimates against which a site scores them."""

    model: list[tuple[Scope, Floats]]
    """The potentials of the hub's model."""
    deviation: Annotated[float, Meta(ge=0)]
    """The standard deviation of a measurement's noise."""
    everyone: list[tuple[Scope, Floats]]
    """The global marginals."""


def choose_marginals(query_context: LocalQueryContext, argument: SelectionArgument) -> list[Scope]:
    """Return up to `local_steps` distinct marginals, selected with the exponential mechanism.

    Between selections, the site spends budget to measure the last one, and refits its local copy of the model.
    """
    params: SynthesisParams = query_context.params
    names = [coding.name for coding in argument["codings"]]
    counting.require_valid_request(
        len(set(names) & set(query_context.variables)) == len(names), "it has a column twice, or an unknown one"
    )
    model, global_marginals = _parse_distributions(argument, params)
    weights = compute_candidate_weights(params, names)
    scopes, noise_sd = argument["scopes"], argument["deviation"]
    share = 1 / (2 * params.local_steps - 1)
    selections: list[Scope] = []
    while scopes:
        scorer = MarginalScorer(
            model, scopes, np.array([weights[scope] for scope in scopes]), noise_sd, None, global_marginals
        )
        count_argument = counting.build_count_argument(argument["codings"], scorer.required_scopes)
        index = query_context.select(
            counting.count_step, count_argument, score=scorer, sensitivity=scorer.sensitivity, share=share
        )
        selections.append(selected := scopes[index])
        # Running out of memory for some selections only would reveal the selection without a budget charge.
        if len(selections) == params.local_steps or not model.tree.can_add_marginal(selected, params.max_cells):
            break
        counts = query_context.sum(
            counting.count_step, counting.build_count_argument(argument["codings"], [selected]), share=share
        )
        counts = counts.reshape(get_shape(selected, model.sizes))
        measurement = Measurement(selected, counts, np.full(counts.shape, query_context.variance))
        model = fit_model(
            model.sizes, [measurement], max(counts.sum(), 1), prior=model.potentials, iterations=_LOCAL_ITERATIONS
        )
        scopes = [
            scope for scope in scopes if scope != selected and model.tree.can_add_marginal(scope, params.max_cells)
        ]
    return selections


local_selection_step = LocalStep(choose_marginals, name="choose_marginals", argument_type=SelectionArgument)


def _parse_distributions(argument: SelectionArgument, params: SynthesisParams) -> tuple[GraphicalModel, Tables]:
    """Validate the hub's model and global marginals, and normalise them.

    The score's sensitivity holds only if they are probability distributions, so the site must enforce that.
    """
    sizes = counting.get_attribute_sizes(argument)
    potentials = dict(argument["model"])
    global_marginals = dict(argument["everyone"])
    for scope, table in (*potentials.items(), *global_marginals.items()):
        counting.require_valid_request(is_valid_table(scope, table, sizes), "its model is malformed")
    counting.require_valid_request(
        JunctionTree(sizes, potentials).cell_count <= max(params.max_cells, sum(sizes)), "its model is too large"
    )
    nonnegative_tables = {scope: np.maximum(table, 0) for scope, table in global_marginals.items()}
    return GraphicalModel(sizes, potentials), {
        scope: table / max(table.sum(), 1) for scope, table in nonnegative_tables.items()
    }
