"""Sentences that describe an outcome's privacy guarantee, cost and methods."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_UP, Context

from wardstar.exhibits import Paragraph
from wardstar.outcome import Guarantee, Outcome
from wardstar.privacy.accounting import PrivacyFilter, PureDpCost, ZcdpCost, compute_rdp_limit
from wardstar.report.cost import DEFAULT_LIFETIME, compute_budget_share, format_percent
from wardstar.spec.cohorts.definitions import Definitions
from wardstar.spec.cohorts.descriptions import describe_definitions
from wardstar.spec.predicted import Predicted

_MAX_NAMED_SITES = 12
_PREDICTION_DESCRIPTIONS = {
    "prediction": "predictions",
    "ate_weight": "inverse probability weights for the average treatment effect (ATE)",
    "att_weight": "weights for the average treatment effect on the treated (ATT)",
    "overlap_weight": "overlap weights",
}
_NOISE_DESCRIPTIONS = {
    "hub": "The hub added the noise to each sum before storing or showing it, so its operator was trusted.",
    "sites": "The sites added the noise before anything left them, so the hub saw no sum without it.",
}


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, with an "s" appended unless the count is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_budget(epsilon: float, delta: float) -> str:
    """Format a privacy budget as "ε = …, δ = …"."""
    return f"ε = {epsilon:g}, δ = {delta:g}"


def describe_privacy(outcome: Outcome) -> str:
    """Return a short phrase that states the outcome's privacy guarantee, or that it has none."""
    if not isinstance(guarantee := outcome.privacy, Guarantee):
        return "exact, outside the guarantee" if guarantee else "no guarantee"
    return f"{format_budget(guarantee.epsilon, guarantee.delta)}, noise added by the {guarantee.noise_by}"


def describe_cost(outcomes: Sequence[Outcome]) -> str:
    """Describe the combined privacy cost of `outcomes` at a site that took part in all of them."""
    completed = [outcome for outcome in outcomes if outcome.status == "completed"]
    private = [(outcome.privacy, outcome.rounds) for outcome in completed if isinstance(outcome.privacy, Guarantee)]
    sentences = []
    if private:
        total = format_budget(*_compose_guarantees([guarantee for guarantee, _ in private]))
        share = format_percent(
            sum(_compute_lifetime_share(guarantee, round_count) for guarantee, round_count in private)
        )
        lifetime = format_budget(DEFAULT_LIFETIME.epsilon, DEFAULT_LIFETIME.delta or 0)
        sentences.append(f"At most {total} at each site, or {share} of the default lifetime budget ({lifetime}).")
    if len(private) < len(completed):
        sentences.append("Results outside the guarantee use no budget, and no ε covers them.")
    if len(completed) < len(outcomes):
        sentences.append("What an analysis spent without completing is not counted here.")
    return " ".join(sentences)


def _compose_guarantees(guarantees: Sequence[Guarantee]) -> tuple[float, float]:
    """Return the total (ε, δ): by Rényi composition if all guarantees have δ > 0, and by summation otherwise."""
    if len(guarantees) == 1 or not all(guarantee.delta for guarantee in guarantees):
        return sum(guarantee.epsilon for guarantee in guarantees), sum(guarantee.delta for guarantee in guarantees)
    filters = [PrivacyFilter.from_budget(guarantee.epsilon, guarantee.delta) for guarantee in guarantees]
    delta = max(guarantee.delta for guarantee in guarantees)
    # Each analysis is bounded by its ρ at its own Rényi order, and therefore at every lower order.
    rho = sum(privacy_filter.rho for privacy_filter in filters)
    max_order = int(min(privacy_filter.order for privacy_filter in filters))
    combined = min(order * rho - compute_rdp_limit(order, 0, delta) for order in range(2, min(max_order, 1024) + 1))
    return float(Context(3, ROUND_UP).create_decimal(combined)), delta


def describe_methods(outcome: Outcome, definitions: bool = True) -> str:
    """Return a paragraph for a paper's methods section. `definitions` includes the cohort and derived columns."""
    paragraphs = [exhibit.text for exhibit in outcome.exhibits if isinstance(exhibit, Paragraph)]
    software = f"Wardstar {outcome.provenance.version}" if outcome.provenance else "Wardstar"
    names = f" ({', '.join(outcome.sites)})" if len(outcome.sites) <= _MAX_NAMED_SITES else ""
    sites = format_count(len(outcome.sites), "site") + names
    if outcome.id:
        execution_sentence = f"The analysis ran with {software} across {sites}."
    else:
        execution_sentence = (
            f"The analysis was rehearsed with {software} on one machine, which played the hub and {sites}."
        )
    definition_sentences = _describe_definitions(outcome) if definitions else []
    return " ".join(
        [
            *definition_sentences,
            *_describe_predictions(outcome),
            *paragraphs,
            execution_sentence,
            _describe_disclosure(outcome),
            _describe_guarantee(outcome),
        ]
    )


def get_shared_definitions(outcomes: Sequence[Outcome]) -> list[str]:
    """Return the definition sentences if two or more outcomes completed and all have the same ones, or else []."""
    sentence_lists = [_describe_definitions(outcome) for outcome in outcomes if outcome.status == "completed"]
    are_shared = len(sentence_lists) > 1 and all(sentences == sentence_lists[0] for sentences in sentence_lists)
    return sentence_lists[0] if are_shared else []


def _describe_definitions(outcome: Outcome) -> list[str]:
    """Return sentences that describe the cohort and the derived columns."""
    analysis = outcome.provenance.analysis if outcome.provenance else {}
    definitions = Definitions.model_validate({key: analysis[key] for key in Definitions.model_fields & analysis.keys()})
    return [f"{heading}: {description}." for heading, description in describe_definitions(definitions).items()]


def _describe_predictions(outcome: Outcome) -> Iterator[str]:
    analysis = outcome.provenance.analysis if outcome.provenance else {}
    for column, fields in analysis.get("predict", {}).items():
        model = Predicted.model_validate(fields)
        yield (
            f"`{column}` held {_PREDICTION_DESCRIPTIONS[model.gives]}, from the {model.family} model `{model.formula}`."
        )


def _describe_disclosure(outcome: Outcome) -> str:
    if outcome.provenance and outcome.provenance.script_source:
        return "Each site ran an approved script on its own records, and the script's aggregator saw each one's result."
    if outcome.privacy is None:
        return "This is a baseline for comparison, which nodes would not run."
    unmasked_output = (
        "an estimate that its steward allowed" if outcome.privacy == "exact" else "an output that it had noised"
    )
    return (
        "Records stayed at the sites. Their contributions were added by a secure sum, which masks each site's part, "
        f"and nothing else could leave a site but {unmasked_output}."
    )


def _describe_guarantee(outcome: Outcome) -> str:
    if not isinstance(guarantee := outcome.privacy, Guarantee):
        return "The results are not differentially private."
    declared = (
        ", if the sensitivity that the researcher's code declares is right"
        if guarantee.sensitivity == "declared"
        else ""
    )
    return (
        f"The results are differentially private at {format_budget(guarantee.epsilon, guarantee.delta)} "
        f"for adding or removing one patient at one site{declared}. {_NOISE_DESCRIPTIONS[guarantee.noise_by]}"
    )


def _compute_lifetime_share(guarantee: Guarantee, round_count: int) -> float:
    if not guarantee.delta:  # Only a script's Laplace noise has δ = 0, and it is charged per round.
        return compute_budget_share(DEFAULT_LIFETIME, PureDpCost(guarantee.epsilon / round_count), round_count)
    rho = PrivacyFilter.from_budget(guarantee.epsilon, guarantee.delta).rho
    return compute_budget_share(DEFAULT_LIFETIME, ZcdpCost(rho))
