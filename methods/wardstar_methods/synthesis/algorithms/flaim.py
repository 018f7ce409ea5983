"""FLAIM (Maddock, Cormode and Maple 2024) and its baselines. Each site selects locally, so no trusted hub is needed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from wardstar.typing import Floats
from wardstar_methods.synthesis import counting
from wardstar_methods.synthesis.algorithms.budget_schedule import BudgetSchedule
from wardstar_methods.synthesis.algorithms.local_selection import SelectionArgument, local_selection_step
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.pgm.estimation import Measurement
from wardstar_methods.synthesis.pgm.factors import Scope
from wardstar_methods.synthesis.pgm.junction_tree import JunctionTree
from wardstar_methods.synthesis.pgm.model import Tables
from wardstar_methods.synthesis.site_sampler import SiteSampler
from wardstar_methods.synthesis.state import SynthesisState

DEFAULT_ROUNDS = 10
ADAPTIVE_ROUNDS_PER_COLUMN = 8

Selections = Mapping[str, list[Scope]]


def run_flaim(sampler: SiteSampler, params: SynthesisParams) -> SynthesisState:
    """Run AugFLAIM, NaiveFLAIM or the non-private oracle variant, as `params.algorithm` specifies."""
    federation, measurement_fraction, is_augmented = sampler.federation, params.measuring, params.algorithm == "flaim"
    if params.algorithm == "flaim-oracle":
        federation.forgo_privacy("flaim-oracle shows every site the exact counts over all of them")
    column_count = len(params.get_column_names(federation.analysis))
    rounds = (
        ADAPTIVE_ROUNDS_PER_COLUMN * column_count if params.rounds == "adaptive" else params.rounds or DEFAULT_ROUNDS
    )
    table_count = (
        rounds * (params.local_steps + column_count) if is_augmented else rounds * params.local_steps + column_count
    )
    state = SynthesisState(sampler, params, measurement_fraction * column_count / table_count)
    one_way_history = [[measurement.counts] for measurement in state.measurements]
    min_order = 2 if (is_augmented if params.filter is None else params.filter) else 1

    schedule = BudgetSchedule(sampler, rounds, is_adaptive=params.rounds == "adaptive")
    for share in schedule:
        sites = sampler.sample_sites()
        one_way_scopes: list[Scope] = (
            [(position,) for position in range(column_count)] if is_augmented and not schedule.is_last_round else []
        )
        noise_sd = sampler.compute_noise_sd(share * measurement_fraction / (params.local_steps + len(one_way_scopes)))
        scopes = state.sample_candidates(noise_sd, 1 - sampler.remaining_share + share, min_order)
        global_marginals: Tables = (
            {(position,): np.mean(history, axis=0) for position, history in enumerate(one_way_history)}
            if is_augmented
            else {}
        )
        if params.algorithm == "flaim-oracle":
            global_marginals = _read_exact_counts(state, scopes, share)

        selections = _filter_by_model_size(
            state,
            _request_selections(state, scopes, noise_sd, global_marginals, sites, share * (1 - measurement_fraction)),
        )
        selected_measurements, one_way_measurements = _measure_selections(
            state, selections, one_way_scopes, sites, min(share * measurement_fraction, sampler.remaining_share)
        )
        for measurement in one_way_measurements:
            one_way_history[measurement.scope[0]].append(measurement.counts)
        previous_counts = {
            measurement.scope: state.compute_expected_counts(measurement.scope) for measurement in selected_measurements
        }
        state.add_measurements(
            _apply_weighting(
                state, [*selected_measurements, *(one_way_measurements if params.combine else ())], noise_sd
            )
        )
        schedule.anneal_share(
            [state.compute_expected_counts(scope) - counts for scope, counts in previous_counts.items()], noise_sd
        )
        state.report_progress()
    return state


def run_flaim_random(sampler: SiteSampler, params: SynthesisParams) -> SynthesisState:
    """Run the baseline that measures one uniformly random candidate per round."""
    column_count = len(params.get_column_names(sampler.federation.analysis))
    rounds = params.rounds if isinstance(params.rounds, int) else DEFAULT_ROUNDS
    state = SynthesisState(sampler, params, column_count / (rounds + column_count))
    for share in BudgetSchedule(sampler, rounds, is_adaptive=False):
        scopes = state.sample_candidates(0, 1 - sampler.remaining_share + share)
        noise_sd = sampler.compute_noise_sd(share)
        state.add_measurements(
            _apply_weighting(
                state, state.measure_marginals([scopes[sampler.rng.integers(len(scopes))]], share), noise_sd
            )
        )
        state.report_progress()
    return state


def run_naive_bayes(sampler: SiteSampler, params: SynthesisParams) -> SynthesisState:
    """Spend the whole budget on one-way marginals, so that the columns are modelled as independent."""
    return SynthesisState(sampler, params, 1.0)


def _request_selections(
    state: SynthesisState,
    scopes: list[Scope],
    noise_sd: float,
    global_marginals: Tables,
    sites: list[str],
    share: float,
) -> Selections:
    # Journal the model: a replica that takes over may round the fit differently, and sites reject a changed request.
    model = state.federation.remember(lambda: list(state.model.potentials.items()))
    argument: SelectionArgument = {
        **state.build_count_argument(scopes),
        "model": model,
        "deviation": noise_sd,
        "everyone": list(global_marginals.items()),
    }
    selections: Selections = state.federation.local(
        local_selection_step, argument, share=state.sampler.spend_share(share), sites=sites
    )
    return dict(sorted(selections.items()))


def _filter_by_model_size(state: SynthesisState, selections: Selections) -> Selections:
    """Drop the selections that would together exceed the model's size limit.

    The most frequently selected have priority.
    """
    votes = [scope for scopes in selections.values() for scope in scopes]
    accepted = list(state.model.potentials)
    for scope in sorted(set(votes), key=lambda scope: (-votes.count(scope), scope)):
        if JunctionTree(state.sizes, accepted).can_add_marginal(scope, state.params.max_cells):
            accepted.append(scope)
    return {site: [scope for scope in scopes if scope in accepted] for site, scopes in selections.items()}


def _measure_selections(
    state: SynthesisState, selections: Selections, one_way_scopes: list[Scope], sites: list[str], share: float
) -> tuple[list[Measurement], list[Measurement]]:
    """Return the measurements of the selected marginals, and those of `one_way_scopes`.

    All are in one secure sum, so that a marginal that only one site selected still has every site's masks and noise.
    """
    steps: list[tuple[list[Scope], dict[str, int]]] = []
    for step in range(max(map(len, selections.values()))):
        scope_by_site = {site: scopes[step] for site, scopes in selections.items() if step < len(scopes)}
        distinct = sorted(set(scope_by_site.values()))
        steps.append((distinct, {site: distinct.index(scope) for site, scope in scope_by_site.items()}))
    argument: counting.SelectedCountArgument = {**state.build_count_argument(one_way_scopes), "steps": steps}
    noisy_sum = state.sampler.query_sum(counting.count_selected_step, argument, share, sites)
    tables = iter(
        counting.split_tables(
            noisy_sum.values, [*(scope for scopes, _ in steps for scope in scopes), *one_way_scopes], state.sizes
        )
    )

    measurements = []
    for scopes, choices in steps:
        active_choices = [choice for site, choice in choices.items() if site in state.federation.sites]
        for index, (scope, table) in enumerate(zip(scopes, tables, strict=False)):
            if index in active_choices:
                measurements += state.scale_measurements(
                    [scope], [table], noisy_sum.variance, active_choices.count(index)
                )
    return measurements, state.scale_measurements(
        one_way_scopes, list(tables), noisy_sum.variance, noisy_sum.site_count
    )


def _apply_weighting(state: SynthesisState, measurements: list[Measurement], noise_sd: float) -> list[Measurement]:
    default_weighting = "equal" if state.params.algorithm in ("flaim-naive", "flaim-random") else "size"
    if (state.params.weighting or default_weighting) == "size":
        return measurements
    return [
        replace(measurement, variances=np.full(measurement.counts.shape, noise_sd**2)) for measurement in measurements
    ]


def _read_exact_counts(state: SynthesisState, scopes: list[Scope], share: float) -> Tables:
    """Return the exact pooled counts for the oracle variant.

    Only a score function sees an exact sum, so this one captures it.
    """
    exact_counts: dict[Scope, Any] = {}

    def capture_counts(counts: Floats) -> Floats:
        exact_counts.update(zip(scopes, counting.split_tables(counts, scopes, state.sizes), strict=True))
        return np.zeros(1)

    nominal_share = state.sampler.spend_share(share * 1e-4)
    state.federation.select(
        counting.count_step,
        state.build_count_argument(scopes),
        score=capture_counts,
        sensitivity=1,
        share=nominal_share,
    )
    return exact_counts
