"""The transport between a method's thread and the nodes' long polls, for one analysis."""

import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from wardstar.engine.aggregation import ResponseAggregator
from wardstar.engine.coordinator import SitesLostError
from wardstar.engine.messages import RoundMessage
from wardstar.errors import AnalysisFailedError
from wardstar.exhibits import Chart
from wardstar_hub import metrics


@dataclass(frozen=True)
class _ActiveRound:
    message: RoundMessage
    digest: str
    aggregator: ResponseAggregator


class LongPollTransport:
    """Hands each round's message to the polling nodes, and blocks the method until all have responded."""

    def __init__(self, timeout_seconds: float, on_round_start: Callable[[], None]) -> None:
        self._timeout_seconds = timeout_seconds
        self._on_round_start = on_round_start
        self._round: _ActiveRound | None = None
        self._condition = threading.Condition()
        self.is_stopped = False
        self.progress: str | None = None
        self.curve: Chart | None = None

    def exchange_messages(self, message: RoundMessage, aggregator: ResponseAggregator) -> None:
        """Publish a round's message, and block until every site has responded.

        Raise SitesLostError after the timeout, and AnalysisFailedError if the transport is stopped.
        """
        with metrics.ROUND_SECONDS.time(), self._condition:
            self._round = _ActiveRound(message, message.request.compute_digest().hex(), aggregator)
            self._on_round_start()
            self._condition.wait_for(lambda: self.is_stopped or not aggregator.pending_sites, self._timeout_seconds)
            self._round, missing_sites = None, aggregator.pending_sites
        if self.is_stopped:
            raise AnalysisFailedError("the analysis has ended")
        if missing_sites:
            raise SitesLostError(missing_sites)

    def set_progress(self, line: str, curve: Chart | None) -> None:
        """Set the progress line and, unless it is None, the curve.

        Subscribers are notified when the next round starts.
        """
        self.progress, self.curve = line, curve or self.curve

    def stop(self) -> None:
        """Abort the current round and all later ones."""
        with self._condition:
            self.is_stopped = True
            self._condition.notify()

    def get_pending_message(self, site: str) -> RoundMessage | None:
        """Return the current round's message if `site` has yet to respond to it, or else None."""
        current_round = self._round
        return current_round.message if current_round and site in current_round.aggregator.pending_sites else None

    async def receive_response(self, site: str, digest: str, chunks: AsyncIterator[bytes]) -> None:
        """Stream the response of `site` to the request with `digest` into the round's aggregator.

        A late or duplicate response is left unread. This runs only on the event loop, so the writes need no lock.
        """
        current_round = self._round
        if (
            current_round is None
            or current_round.digest != digest
            or site not in current_round.aggregator.pending_sites
        ):
            return
        offset, remainder = 0, b""
        async for chunk in chunks:
            chunk = remainder + chunk
            consumed_bytes = current_round.aggregator.write(site, offset, chunk)
            offset, remainder = offset + consumed_bytes, chunk[consumed_bytes:]
        with self._condition:
            current_round.aggregator.finish_answer(site, offset + len(remainder))
            if not current_round.aggregator.pending_sites:
                self._condition.notify()
