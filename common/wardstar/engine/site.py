"""The node's side of a round. It validates every request, and does not trust the hub."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

from wardstar.data.cohorts.cohort import Cohort
from wardstar.engine.local_query import LocalQueryContext, LocalStep
from wardstar.engine.messages import RoundMessage, RoundRequest, SitePolicy
from wardstar.engine.script import Analyzer
from wardstar.engine.step import Step
from wardstar.engine.validation import ValidatedAnalysis
from wardstar.errors import RefusalCode, SiteRefusedError
from wardstar.privacy.accounting import Cost
from wardstar.privacy.keys import SignedPublicKey
from wardstar.privacy.layouts import Layout, Total
from wardstar.privacy.mechanisms import add_noise
from wardstar.privacy.noise import NoiseSource
from wardstar.privacy.secure_sum import Masker, allocate_share, select_mask_peers
from wardstar.serialization import wire
from wardstar.spec.analysis import Budget

_LOCAL_CALLS = ("local", "local_sum")


class AnswerStore(Protocol):
    """Durable storage for a site's answers, budget charges and local memory in one analysis."""

    def get_stored_answer(self, request: RoundRequest) -> wire.Buffer | None:
        """Return the stored answer to `request`, or None if this attempt is new.

        Raise SiteRefusedError if the request differs from the stored one, or its answer has been deleted.
        """

    def get_spent_budget(self) -> float:
        """Return the total charged so far, as a Rényi divergence at the order of the analysis's filter."""

    def record_answer(
        self, message: RoundMessage, answer: wire.Buffer, charge: float, memory: wire.Buffer | None
    ) -> None:
        """Store the answer, its charge and the local step's memory, and return once all are durable.

        Raise SiteRefusedError if the steward's budget does not cover the cost.
        """

    def get_memory(self, before_round: int) -> wire.Buffer | None:
        """Return the last memory recorded before round `before_round`, or None."""

    def iter_broadcasts(self) -> Iterator[wire.Buffer]:
        """Yield the broadcast of every `gather` round answered so far, in order."""


class PeerRegistry(Protocol):
    """The identity keys that a site has pinned for its peers."""

    def is_confirmed(self, public_key: SignedPublicKey) -> bool:
        """Return whether the steward has confirmed this key.

        Raise SiteRefusedError if it differs from the pinned key.
        """


@dataclass(frozen=True)
class ParticipantSecrets:
    """A site's keys and policy for one analysis, including the private exchange key."""

    analysis_digest: bytes
    public_key: SignedPublicKey
    exchange_secret: bytes
    policy: SitePolicy


class Site:
    """One site in one analysis: it validates each request, runs its step, and records the answer and the charge."""

    def __init__(
        self,
        job: ValidatedAnalysis,
        participant_secrets: ParticipantSecrets,
        data: Cohort | Analyzer,
        answer_store: AnswerStore,
        peers: PeerRegistry,
        noise: NoiseSource,
    ) -> None:
        self._job = job
        self._secrets = participant_secrets
        self._data = (
            replace(data, site=participant_secrets.public_key.site, params=job.params)
            if isinstance(data, Cohort)
            else data
        )
        self.answer_store = answer_store
        self._peers = peers
        self.noise = noise
        self._masker = Masker(participant_secrets.public_key.site, participant_secrets.exchange_secret)
        self._verified_keys: tuple[SignedPublicKey, ...] = ()
        self._analyzed_round_count = 0
        self.uncharged_cost: Cost | None = None
        """The cost of a failed local step. It must be charged, since the failure can depend on the noisy sums read."""

    def answer_request(self, message: RoundMessage) -> wire.Buffer:
        """Return the answer to `message`, once it and its charge are stored. A repeated request gets the stored bytes.

        Raise SiteRefusedError if the request violates the approved analysis, the site's policy or the budget.
        """
        request = message.request
        (broadcast,) = message.broadcast
        if (stored := self.answer_store.get_stored_answer(request)) is not None:
            return stored
        _require_valid_request(
            request.analysis_digest == self._secrets.analysis_digest,
            "its analysis digest differs from the approved one",
        )
        _require_valid_request(
            request.argument_digest == wire.compute_digest([broadcast]), "its broadcast does not match its digest"
        )
        self._validate_limits(request)
        self._validate_peers(request)
        self._validate_noise(request)
        charge = self._compute_charge(request)
        memory = None
        if not isinstance(self._data, Cohort):
            answer = self._run_script(request, self._data, broadcast)
        elif request.call in _LOCAL_CALLS:
            answer, memory = self._run_local_step(request, self._data, wire.decode(broadcast))
        else:
            answer = self._run_step(request, self._data, wire.decode(broadcast))
        self.answer_store.record_answer(message, answer, charge, memory)
        self.uncharged_cost = None
        return answer

    def _validate_limits(self, request: RoundRequest) -> None:
        method = self._job.method
        _require_valid_request(
            0 < request.round <= (method.get_round_limit(self._job.params) or request.round),
            f"round={request.round} is outside the method's round limit",
        )
        _require_valid_request(
            request.attempt <= self._job.analysis.dropouts,
            f"attempt={request.attempt} exceeds the analysis's `dropouts`",
        )
        # Exact requests may not sample, because a sample could be a single patient.
        may_sample = method.samples and request.privacy_parameter is not None and request.call in ("sum", *_LOCAL_CALLS)
        _require_valid_request(
            request.sample_rate == 1 or (may_sample and 0 < request.sample_rate < 1),
            f"sample_rate={request.sample_rate} is not allowed for this call",
        )
        _require_valid_request(
            request.repeats == 1 or request.call in _LOCAL_CALLS, "only a local step may be repeated"
        )

    def _validate_peers(self, request: RoundRequest) -> None:
        if request.public_keys and request.public_keys == self._verified_keys:
            return
        public_keys, sites = request.public_keys, set(request.sites)
        _require_valid_request(self._secrets.public_key in public_keys, "it lacks this site's key")
        _require_valid_request(
            sites <= set(self._job.analysis.sites or ()), "it names a site that the analysis does not"
        )
        keys = {key for public_key in public_keys for key in (public_key.identity, public_key.exchange)}
        _require_valid_request(len(sites) == len(public_keys) == len(keys) / 2, "it names a site or a key twice")
        if len(public_keys) < self._secrets.policy.min_sites:
            raise SiteRefusedError(RefusalCode.TOO_FEW_SITES)
        for public_key in public_keys:
            if not public_key.is_signed_for(self._secrets.analysis_digest):
                raise SiteRefusedError(
                    RefusalCode.UNTRUSTED_KEY, f"{public_key.site}'s key is not signed for this analysis"
                )
        self._verified_keys = public_keys

    def _validate_noise(self, request: RoundRequest) -> None:
        privacy, policy = self._job.analysis.privacy, self._secrets.policy
        peers = [public_key for public_key in request.public_keys if public_key != self._secrets.public_key]
        confirmed = {public_key.site for public_key in peers if self._peers.is_confirmed(public_key)}
        _require_valid_request(
            request.colluders is None or request.colluders <= len(peers),
            f"colluders={request.colluders} exceeds the {len(peers)} peers",
        )
        _require_valid_request(
            (request.privacy_parameter is None) == (privacy == "exact"), "its privacy is not the approved one"
        )
        distrusts_hub = isinstance(privacy, Budget) and "sites" in (policy.noise_by, privacy.noise_by)
        if distrusts_hub and request.call not in _LOCAL_CALLS:
            required_colluder_count = policy.count_colluders([public_key.site for public_key in peers], confirmed)
            if request.call != "sum" or request.colluders is None or request.colluders < required_colluder_count:
                raise SiteRefusedError(RefusalCode.NEEDS_SITE_NOISE)

    def _compute_charge(self, request: RoundRequest) -> float:
        cost = request.get_cost()
        if cost is None or self._job.privacy_filter is None:
            return 0.0
        charge = cost.compute_rdp(self._job.privacy_filter.order)
        if not self._job.privacy_filter.is_within_limit(self.answer_store.get_spent_budget() + charge):
            raise SiteRefusedError(RefusalCode.OVER_BUDGET, "the hub asked for more than the analysis's own budget")
        return charge

    def _run_script(self, request: RoundRequest, analyzer: Analyzer, broadcast: wire.Buffer) -> wire.Buffer:
        script = self._job.script
        assert script is not None
        _require_valid_request(
            request.call == "gather" and request.privacy_parameter in (None, script.round_epsilon),
            "its call or epsilon differs from the approved script's",
        )
        if self._analyzed_round_count + 1 < request.round:
            # After a node restart, replay the earlier broadcasts to restore the analyzer's state.
            for earlier_broadcast in islice(self.answer_store.iter_broadcasts(), self._analyzed_round_count, None):
                analyzer(earlier_broadcast)
                self._analyzed_round_count += 1
        _require_valid_request(
            request.round == self._analyzed_round_count + 1 <= script.max_rounds, "it is not the script's next round"
        )
        self._analyzed_round_count += 1
        return analyzer(broadcast)

    def _run_step(self, request: RoundRequest, cohort: Cohort, argument: Any) -> wire.Buffer:
        step = self._find_step(Step, request)
        argument = step.parse_argument(argument)
        layout = step.layout(cohort.variables, argument)
        _require_valid_request(
            request.privacy_parameter is None or not isinstance(layout, Total), "its step has no sensitivity"
        )
        cohort = cohort.sample(request.sample_rate, self.noise)
        return self._build_masked_share(request, layout, step.contribute(cohort, argument), cohort.size)

    def _run_local_step(
        self, request: RoundRequest, cohort: Cohort, argument: Any
    ) -> tuple[wire.Buffer, wire.Buffer | None]:
        step, summed = self._find_step(LocalStep, request), request.call == "local_sum"
        argument = step.parse_argument(argument)
        _require_valid_request(not summed or step.layout is not None, "its step cannot be summed")
        if not summed and (step.is_estimate or request.privacy_parameter is None):
            _require_valid_request(
                self._secrets.policy.site_estimates, "this site does not allow per-site estimates (`site_estimates`)"
            )
        min_cohort = self._secrets.policy.min_cohort
        context = LocalQueryContext(
            cohort, request.privacy_parameter, self.noise, request.sample_rate, request.repeats, min_cohort
        )
        if (stored_memory := self.answer_store.get_memory(before_round=request.round)) is not None:
            context.memory = wire.decode(bytearray(stored_memory))
        try:
            output = step.run(context, argument)
        finally:
            self.uncharged_cost = request.get_cost() if context.has_read_data else None
        memory = wire.dumps(context.memory) if context.memory or stored_memory is not None else None
        if summed and step.layout:
            layout = step.layout(cohort.variables, argument)
            return self._build_masked_share(request, layout, output, cohort.size), memory
        return wire.dumps(output), memory

    def _find_step[S: (Step, LocalStep)](self, step_type: type[S], request: RoundRequest) -> S:
        for step in self._job.method.steps:
            if step.wire_name == request.step and isinstance(step, step_type) and request.call != "gather":
                return step
        raise SiteRefusedError(
            RefusalCode.UNSUPPORTED, "the hub asked for a step that this version of the method lacks"
        )

    def _build_masked_share(
        self, request: RoundRequest, layout: Layout, output: Any, patient_count: int
    ) -> wire.Buffer:
        encoding = request.choose_encoding(layout)
        share = allocate_share(layout.width, encoding.dtype)
        layout.accumulate(output, patient_count, encoding.scale, share[:-1], exact=request.privacy_parameter is None)
        if encoding.draw_count and request.colluders is not None:
            add_noise(share[:-1], encoding, self.noise)
        encoding_parameters = wire.dumps([layout.width, encoding.bits, encoding.scale])
        context = wire.compute_digest([request.compute_digest(), encoding_parameters])
        peers = select_mask_peers(self._secrets.public_key, request.public_keys, request.colluders or 0)
        self._masker.apply_masks(share, peers, context)
        return share.data.cast("B")


def _require_valid_request(condition: bool, problem: str) -> None:
    if not condition:
        raise SiteRefusedError(RefusalCode.BAD_REQUEST, f"the hub's request was refused: {problem}")
