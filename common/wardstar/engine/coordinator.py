"""The hub's side of a round: send the request, collect the answers, and journal the release for replay."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

from wardstar.engine.aggregation import ResponseAggregator
from wardstar.engine.messages import Participant, RoundMessage, RoundRequest
from wardstar.errors import AnalysisFailedError
from wardstar.privacy.accounting import PrivacyFilter, calibrate_rho, require_positive
from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis, NoiseBy, get_requested_noise_by


class SitesLostError(AnalysisFailedError):
    """The sites in `sites` did not answer before the deadline."""

    def __init__(self, sites: Collection[str]) -> None:
        names = ", ".join(sorted(sites))
        super().__init__(f"{names}: no answer by the deadline; raise `deadline`, or allow `dropouts`")
        self.sites = sites


class Job(Protocol):
    """The part of `ValidatedAnalysis` that the rounds depend on."""

    @property
    def analysis(self) -> Analysis:
        """The analysis."""

    @property
    def privacy_filter(self) -> PrivacyFilter | None:
        """The filter for the analysis's (ε, δ), or None if the analysis is exact."""

    @property
    def round_epsilon(self) -> float | None:
        """The fixed pure ε of each round, or None if the rounds share the budget or are exact."""

    @property
    def runs_code(self) -> bool:
        """Whether the sites run the researcher's code."""

    def run_method(self, federation: Any) -> Any:
        """Run the method on a `Federation` and return its result."""


class Transport(Protocol):
    """The channel between a coordinator and the sites."""

    def exchange_messages(self, message: RoundMessage, aggregator: ResponseAggregator) -> None:
        """Send `message` to its sites, and return once `aggregator` has every answer.

        Raise SitesLostError if the deadline passes first.
        """


class Journal(Protocol):
    """Durable storage for the releases and decisions of one analysis, from which it is replayed."""

    def read(self, key: str) -> wire.Buffer | None:
        """Return the entry stored under `key`, or None."""

    def write(self, key: str, frames: wire.Frames) -> None:
        """Store `frames` under `key`, and return once the entry is durable."""

    def replace_with_checkpoint(self, checkpoint: wire.Frames) -> None:
        """Replace all entries with `checkpoint`, atomically and durably."""

    def read_checkpoint(self) -> wire.Buffer | None:
        """Return the last checkpoint, or None."""


@dataclass(frozen=True)
class Round[AggregatorT: ResponseAggregator]:
    """The description of one round: the step to run, its budget share, and how to aggregate and release the answers."""

    call: Any
    step: str
    argument: Any
    create_aggregator: Callable[[RoundRequest], AggregatorT]
    release: Callable[[RoundRequest, AggregatorT], Any]
    """Converts the aggregated answers into the value that may be stored and shown."""
    share: float = 1.0
    sample_rate: float = 1.0
    sites: Collection[str] | None = None
    repeats: int = 1


class Coordinator:
    """The driver of one analysis's rounds, which allocates the budget, retries after dropouts and journals releases."""

    def __init__(
        self,
        job: Job,
        analysis_digest: bytes,
        participants: Mapping[str, Participant],
        transport: Transport,
        journal: Journal,
    ) -> None:
        self.job = job
        self.participants = dict(sorted(participants.items()))
        self.lost_sites: list[str] = []
        self.round_count = 0
        self._analysis_digest = analysis_digest
        self._transport = transport
        self._journal = journal
        self._decision_count = 0
        self._remaining_share = 1.0
        self._remaining_budget = job.privacy_filter.limit * (1 - 1e-9) if job.privacy_filter else 0.0
        self._remaining_retries = job.analysis.dropouts

        required_noise_by = [participant.policy.noise_by for participant in participants.values()]
        self.noise_by: NoiseBy = (
            "sites" if "sites" in (get_requested_noise_by(job.analysis), *required_noise_by) else "hub"
        )

    def run_round[AggregatorT: ResponseAggregator](self, round: Round[AggregatorT]) -> Any:
        """Run the next round and return its release, which comes from the journal during a replay.

        Retry without the lost sites as often as `dropouts` allows. Raise SitesLostError beyond that, or if all are
        lost.
        """
        broadcast = wire.encode(round.argument)
        round_number, digest = self.round_count + 1, wire.compute_digest(broadcast)
        for attempt in count():
            request = self._build_request(round, round_number, attempt, digest)
            self._remaining_budget -= self._compute_attempt_budget(round)
            lost = self._read_entry(f"lost/{round_number}/{attempt}")
            if lost is None:
                try:
                    release = self._run_attempt(round, RoundMessage(request, broadcast))
                    break
                except SitesLostError as error:
                    if not self._remaining_retries or len(error.sites) == len(request.public_keys):
                        raise
                    lost = self._write_entry(f"lost/{round_number}/{attempt}", sorted(error.sites))
            self._remaining_retries -= 1
            self.lost_sites += lost[0]
        self.round_count = round_number
        self._remaining_share -= round.share
        return release

    def journal_decision(self, decide: Callable[[], Any]) -> Any:
        """Return the journalled result of the next decision. Call `decide` and store its result if there is none."""
        self._decision_count += 1
        key = f"decision/{self._decision_count}"
        return (self._read_entry(key) or self._write_entry(key, decide()))[0]

    def write_checkpoint(self, state: Any) -> None:
        """Replace the journal with a checkpoint of the coordinator's counters and the method's `state`."""
        counters = [
            self.round_count,
            self.lost_sites,
            self._decision_count,
            self._remaining_share,
            self._remaining_budget,
            self._remaining_retries,
        ]
        self._journal.replace_with_checkpoint(wire.encode([counters, state]))

    def restore_checkpoint(self) -> Any:
        """Restore the counters from the last checkpoint and return the method's state, or None if there is none."""
        if (entry := self._journal.read_checkpoint()) is None:
            return None
        counters, state = wire.decode(entry)
        (
            self.round_count,
            self.lost_sites,
            self._decision_count,
            self._remaining_share,
            self._remaining_budget,
            self._remaining_retries,
        ) = counters
        return state

    def preview_request(self, round: Round[Any]) -> RoundRequest:
        """Return the request that `round` would send next, without its argument digest. Spends no budget."""
        return self._build_request(round, self.round_count + 1, 0, b"")

    def _run_attempt[AggregatorT: ResponseAggregator](self, round: Round[AggregatorT], message: RoundMessage) -> Any:
        key = f"release/{message.request.round}"
        stored = self._read_entry(key)
        # A script's aggregator is stateful, so a replay must pass the sites' stored answers through it again.
        if stored is None or round.call == "gather":
            aggregator = round.create_aggregator(message.request)
            self._transport.exchange_messages(message, aggregator)
            release = round.release(message.request, aggregator)
            stored = stored or self._write_entry(key, release)
        return stored[0]

    def _read_entry(self, key: str) -> list[Any] | None:
        entry = self._journal.read(key)
        return None if entry is None else list(wire.decode(entry))

    def _write_entry(self, key: str, value: Any) -> list[Any]:
        self._journal.write(key, wire.encode([value]))
        return [value]

    def _build_request(
        self, round: Round[Any], round_number: int, attempt: int, argument_digest: bytes
    ) -> RoundRequest:
        requested_sites = self.participants.keys() if round.sites is None else set(round.sites)
        active_sites = requested_sites - set(self.lost_sites)
        participants = {name: participant for name, participant in self.participants.items() if name in active_sites}
        if not participants:
            raise AnalysisFailedError("a round has no site left to ask")
        colluder_count = None
        if self.noise_by == "sites":
            colluder_count = max(
                participant.policy.count_colluders(participants.keys() - {name}, participant.confirmed_peers)
                for name, participant in participants.items()
            )
        public_keys = tuple(participant.public_key for participant in participants.values())
        return RoundRequest(
            self._analysis_digest,
            round_number,
            attempt,
            round.call,
            round.step,
            argument_digest,
            public_keys,
            self._compute_privacy_parameter(round),
            float(round.sample_rate),
            colluder_count,
            round.repeats,
        )

    def _compute_privacy_parameter(self, round: Round[Any]) -> float | None:
        if self.job.privacy_filter is None:
            return None
        if self.job.round_epsilon:
            return self.job.round_epsilon
        require_positive("share", round.share)
        if round.share > self._remaining_share + 1e-9:
            raise AnalysisFailedError("the method asked for more than its whole budget")
        analysis_order = self.job.privacy_filter.order
        rho = self._compute_attempt_budget(round) / analysis_order / round.repeats
        # Each site reserved the cost of an unsampled Gaussian at its ledger's order. A sampled Gaussian's cost grows
        # faster with the order, so calibrate at every order in use and take the smallest ρ.
        orders = {
            analysis_order,
            *(participant.ledger_order for participant in self.participants.values() if participant.ledger_order),
        }
        return min(calibrate_rho(rho * order, order, round.sample_rate) for order in orders)

    def _compute_attempt_budget(self, round: Round[Any]) -> float:
        """Return the budget of one attempt at `round`, reserving enough for all retries, since each is charged."""
        share_with_retries = max(self._remaining_share, round.share) + self._remaining_retries * round.share
        return self._remaining_budget * round.share / share_with_retries
