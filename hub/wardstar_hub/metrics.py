"""The Prometheus metrics of one process. Label values come from the hub's code, never from a request."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

OPEN_ANALYSES = Gauge("wardstar_analyses", "Open analyses, of the whole hub.", ["status"], registry=REGISTRY)
SITES = Gauge("wardstar_sites", "Enrolled sites, of the whole hub.", ["state"], registry=REGISTRY)
REPLICAS = Gauge("wardstar_replicas", "Replicas that hold a lease.", registry=REGISTRY)
OWNED_ANALYSES = Gauge("wardstar_owned_analyses", "Analyses that this replica runs.", registry=REGISTRY)
ENDED_ANALYSES = Counter(
    "wardstar_analyses_ended", "Analyses that this replica has ended.", ["status"], registry=REGISTRY
)
TAKEOVERS = Counter("wardstar_takeovers", "Analyses taken over from another process.", registry=REGISTRY)
RELAYED_POLLS = Counter(
    "wardstar_relayed_turns", "Round polls relayed to the owning replica.", ["outcome"], registry=REGISTRY
)
VERSION_MISMATCHES = Counter(
    "wardstar_version_mismatches", "Node requests with another protocol version.", registry=REGISTRY
)
ROUND_SECONDS = Histogram(
    "wardstar_round_seconds",
    "Time from a round's request to its last response.",
    buckets=(0.01, 0.1, 0.3, 1, 3, 10, 60, 300, 900),
    registry=REGISTRY,
)
REQUEST_SECONDS = Histogram(
    "wardstar_request_seconds",
    "Time until the response starts. Node requests are long polls.",
    ["route", "status"],
    buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
    registry=REGISTRY,
)


class RequestTimingMiddleware:
    """ASGI middleware that records the time until each response starts, by route and status class."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the wrapped application. An exception before the response starts is recorded as status 500."""
        start_time, is_recorded = time.perf_counter(), False

        def record_duration(status: int) -> None:
            nonlocal is_recorded
            route = getattr(scope.get("route"), "name", None) or "other"
            REQUEST_SECONDS.labels(route, f"{status // 100}xx").observe(time.perf_counter() - start_time)
            is_recorded = True

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                record_duration(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except Exception:
            if not is_recorded:
                record_duration(500)
            raise
