"""AIM (McKenna et al. 2022) and DistAIM. The hub selects marginals on exact sums, so the sites must trust it."""

from wardstar_methods.synthesis.algorithms.budget_schedule import BudgetSchedule
from wardstar_methods.synthesis.counting import count_step
from wardstar_methods.synthesis.params import SynthesisParams
from wardstar_methods.synthesis.scoring import MarginalScorer
from wardstar_methods.synthesis.site_sampler import SiteSampler
from wardstar_methods.synthesis.state import SynthesisState

ROUNDS_PER_COLUMN = 16


def run_aim(sampler: SiteSampler, params: SynthesisParams) -> SynthesisState:
    """Run DistAIM, in which a site joins the pool when it is first sampled.

    With full participation this is central AIM.
    """
    federation, measurement_fraction = sampler.federation, params.measuring
    column_count = len(params.get_column_names(federation.analysis))
    rounds = params.rounds if isinstance(params.rounds, int) else (ROUNDS_PER_COLUMN - 1) * column_count
    state = SynthesisState(sampler, params, measurement_fraction * column_count / (rounds + column_count))
    schedule = BudgetSchedule(sampler, rounds, is_adaptive=not isinstance(params.rounds, int))
    pool: list[str] = []
    for share in schedule:
        pool = sorted({*pool, *sampler.sample_sites()} & set(federation.sites))
        noise_sd = sampler.compute_noise_sd(share * measurement_fraction)
        scopes = state.sample_candidates(noise_sd, size_fraction=1 - sampler.remaining_share + share)
        # The pool's patient count is known only once the pool holds every site.
        patient_count = state.patient_count if len(pool) == sampler.site_count else None
        scorer = MarginalScorer(state.model, scopes, state.get_weights(scopes), noise_sd, patient_count)
        scope = scopes[select_marginal(state, scorer, share * (1 - measurement_fraction), pool)]
        previous_counts = state.compute_expected_counts(scope)
        (measurement,) = state.measure_marginals([scope], share * measurement_fraction, pool)
        state.add_measurements([measurement])
        schedule.anneal_share([state.compute_expected_counts(scope) - previous_counts], measurement.noise_sd)
        state.report_progress()
    return state


def select_marginal(state: SynthesisState, scorer: MarginalScorer, share: float, sites: list[str]) -> int:
    """Return the index into `scorer.scopes` that the exponential mechanism selects with budget fraction `share`."""
    return state.federation.select(
        count_step,
        state.build_count_argument(scorer.required_scopes),
        score=scorer,
        sensitivity=scorer.sensitivity,
        share=state.sampler.spend_share(share),
        sites=sites,
    )
