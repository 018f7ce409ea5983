"""Thread-safe change notifications for long-polling requests."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Subscription:
    """A change flag that a coroutine awaits and any thread may set."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    def notify_change(self) -> None:
        """Set the flag. This is safe to call from any thread."""
        self._loop.call_soon_threadsafe(self._changed.set)

    async def wait_for_change(self, timeout_seconds: float) -> bool:
        """Wait up to `timeout_seconds`, and return whether a change was signalled since the previous wait."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._changed.wait()
        has_changed = self._changed.is_set()
        self._changed.clear()
        return has_changed


class EventNotifier:
    """Delivers change notifications to subscriptions, keyed by topic and name."""

    def __init__(self) -> None:
        self.is_closing = False
        self._subscriptions: dict[tuple[str, str], set[Subscription]] = defaultdict(set)
        self._lock = threading.RLock()

    @contextmanager
    def subscribe_to(self, topic: str, name: str) -> Iterator[Subscription]:
        """Yield a subscription to changes of `name` in `topic`, for the duration of the context."""
        subscription = Subscription()
        with self._lock:
            self._subscriptions[topic, name].add(subscription)
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions[topic, name].discard(subscription)
                if not self._subscriptions[topic, name]:
                    del self._subscriptions[topic, name]

    def notify_subscribers(self, topic: str, name: str) -> None:
        """Wake every subscription to `name` in `topic`."""
        with self._lock:
            for subscription in self._subscriptions.get((topic, name), ()):
                subscription.notify_change()

    def close(self) -> None:
        """Set `is_closing` and wake every subscription."""
        with self._lock:
            self.is_closing = True
            for key in list(self._subscriptions):
                self.notify_subscribers(*key)
