"""A federation without a network: the production Coordinator, Site and serializer over an in-memory transport."""

from collections.abc import Mapping
from concurrent.futures import Executor

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.coordinator import Coordinator
from wardstar.engine.federation import Federation
from wardstar.engine.messages import Participant, SitePolicy
from wardstar.engine.script import Aggregator, Analyzer
from wardstar.engine.simulated_sites import ExecutorTransport, InProcessTransport, SimulatedSite
from wardstar.engine.site import ParticipantSecrets
from wardstar.engine.validation import ValidatedAnalysis, compute_analysis_digest
from wardstar.privacy.keys import Identity, generate_exchange_secret
from wardstar.privacy.noise import NoiseSource, SecureNoise, SeededNoise
from wardstar.serialization import wire


def build_simulated_federation(
    job: ValidatedAnalysis,
    data: Mapping[str, Cohort | Analyzer],
    aggregator: Aggregator | None = None,
    *,
    seed: int | None = None,
    min_cohort: int = 1,
    executor: Executor | None = None,
) -> Federation:
    """Return a federation over `data`, each site's cohort or analyzer by name.

    The sites approve every request and have confirmed each other's keys. They run on `executor` if given. A `seed`
    makes the noise reproducible, and therefore not private.
    """

    def create_noise_source(party: int) -> NoiseSource:
        return SecureNoise() if seed is None else SeededNoise([seed, party])

    policy, site_names = SitePolicy(min_sites=1, min_cohort=min_cohort, site_estimates=True), frozenset(data)
    analysis_digest = compute_analysis_digest("rehearsal", job.analysis.model_dump_json())
    participants, sites = {}, {}
    for number, (name, site_data) in enumerate(data.items(), 1):
        secret = generate_exchange_secret()
        public_key = Identity.generate().sign_exchange_key(name, analysis_digest, secret)
        participants[name] = Participant(public_key, policy, site_names)
        sites[name] = SimulatedSite(
            ParticipantSecrets(analysis_digest, public_key, secret, policy), site_data, create_noise_source(number)
        )
    transport = ExecutorTransport(job, sites, executor) if executor else InProcessTransport(job, sites)
    federation = Federation(
        Coordinator(job, analysis_digest, participants, transport, _NullJournal()), create_noise_source(0), aggregator
    )
    federation.is_simulation = True
    return federation


class _NullJournal:
    """A journal that stores nothing, because a simulation is never replayed."""

    def read(self, key: str) -> None:
        return None

    def write(self, key: str, frames: wire.Frames) -> None:
        pass

    def replace_with_checkpoint(self, checkpoint: wire.Frames) -> None:
        pass

    def read_checkpoint(self) -> None:
        return None
