"""Simulated sites, and transports that run them in this process or on an executor's workers."""

import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import lru_cache

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.aggregation import ResponseAggregator
from wardstar.engine.messages import RoundMessage, RoundRequest
from wardstar.engine.script import Analyzer
from wardstar.engine.site import ParticipantSecrets, Site
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.privacy.keys import SignedPublicKey
from wardstar.privacy.noise import NoiseSource
from wardstar.serialization import wire
from wardstar.spec.analysis import Analysis


@dataclass
class _InMemoryAnswerStore:
    charged: float = 0.0
    stored_memory: bytes | None = None

    def get_stored_answer(self, request: RoundRequest) -> None:
        return None

    def get_spent_budget(self) -> float:
        return self.charged

    def record_answer(
        self, message: RoundMessage, answer: wire.Buffer, charge: float, memory: wire.Buffer | None
    ) -> None:
        self.charged += charge
        self.stored_memory = self.stored_memory if memory is None else bytes(memory)

    def get_memory(self, before_round: int) -> bytes | None:
        return self.stored_memory

    def iter_broadcasts(self) -> Iterator[wire.Buffer]:
        return iter(())


class _AllPeersConfirmed:
    def is_confirmed(self, public_key: SignedPublicKey) -> bool:
        return True


@dataclass(frozen=True)
class SimulatedSite:
    """The picklable state of a simulated site. `data` is None when it is not being sent to a worker."""

    participant_secrets: ParticipantSecrets
    data: Cohort | Analyzer | None
    noise: NoiseSource
    answer_store: _InMemoryAnswerStore = field(default_factory=_InMemoryAnswerStore)

    def build_site(self, job: ValidatedAnalysis) -> Site:
        """Return a Site for `job` that uses this state. `data` must be set."""
        assert self.data is not None
        return Site(job, self.participant_secrets, self.data, self.answer_store, _AllPeersConfirmed(), self.noise)


class InProcessTransport:
    """A transport that runs each site in turn in the calling thread."""

    def __init__(self, job: ValidatedAnalysis, sites: Mapping[str, SimulatedSite]) -> None:
        self._sites = {name: site.build_site(job) for name, site in sites.items()}

    def exchange_messages(self, message: RoundMessage, aggregator: ResponseAggregator) -> None:
        """Serialize and parse `message`, then pass each site's answer to `aggregator`."""
        received = RoundMessage.from_bytes(b"".join(message.frames))
        for name in message.request.sites:
            _deliver_answer(aggregator, name, self._sites[name].answer_request(received))


class ExecutorTransport:
    """A transport that runs sites in batches on an executor, where any worker may get any site.

    A site's answer store and noise source are sent every round. Its data is sent only after a worker's cache miss.
    """

    _MAX_BATCHES = 32

    def __init__(self, job: ValidatedAnalysis, sites: Mapping[str, SimulatedSite], executor: Executor) -> None:
        self._analysis = job.analysis
        self._data = {name: site.data for name, site in sites.items()}
        self._sites = {name: replace(site, data=None) for name, site in sites.items()}
        self._executor = executor
        self._run_id = secrets.token_hex()

    def exchange_messages(self, message: RoundMessage, aggregator: ResponseAggregator) -> None:
        """Run the sites on the executor, and resubmit with its data each site that a worker has not cached."""
        payload, names = b"".join(message.frames), message.request.sites
        pending = [self._sites[name] for name in names]
        while pending:
            batches = [pending[start :: self._MAX_BATCHES] for start in range(min(len(pending), self._MAX_BATCHES))]
            futures = [
                self._executor.submit(_answer_batch, self._run_id, self._analysis, payload, batch) for batch in batches
            ]
            for future in futures:
                for site, answer in future.result():
                    self._sites[name := site.participant_secrets.public_key.site] = site
                    _deliver_answer(aggregator, name, answer)
            pending = [
                replace(self._sites[name], data=self._data[name]) for name in names if name in aggregator.pending_sites
            ]


@lru_cache(maxsize=2)
def _get_worker_sites(run_id: str) -> dict[str, Site]:
    """Return this worker's cache of sites for the simulation `run_id`."""
    return {}


def _answer_batch(
    run_id: str, analysis: Analysis, payload: bytes, sites: list[SimulatedSite]
) -> list[tuple[SimulatedSite, bytes]]:
    """Return the updated state and the answer of each site, omitting those whose data this worker lacks."""
    job, message, answers = ValidatedAnalysis.validate_analysis(analysis), RoundMessage.from_bytes(payload), []
    for simulated_site in sites:
        name = simulated_site.participant_secrets.public_key.site
        if simulated_site.data is not None:
            _get_worker_sites(run_id)[name] = simulated_site.build_site(job)
        if site := _get_worker_sites(run_id).get(name):
            site.answer_store, site.noise = simulated_site.answer_store, simulated_site.noise
            answers.append((replace(simulated_site, data=None), bytes(site.answer_request(message))))
    return answers


def _deliver_answer(aggregator: ResponseAggregator, site: str, answer: wire.Buffer) -> None:
    aggregator.write(site, 0, answer)
    aggregator.finish_answer(site, len(answer))
