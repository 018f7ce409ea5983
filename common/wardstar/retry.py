"""Backoff policies, and the loops that retry a failed operation."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """An endless sequence of delays in seconds that grow by `factor` up to `max_seconds`. Each iterator starts anew."""

    initial_seconds: float
    max_seconds: float = math.inf
    factor: float = 2
    jitter: float = 0
    """The largest fraction by which a delay is randomly shortened."""

    def __iter__(self) -> Iterator[float]:
        delay_seconds = self.initial_seconds
        while True:
            yield delay_seconds * random.uniform(1 - self.jitter, 1)
            delay_seconds = min(delay_seconds * self.factor, self.max_seconds)


def call_with_retry[T](
    operation: Callable[[], T], delays_seconds: Iterable[float], should_retry: Callable[[Exception], bool]
) -> T:
    """Return the result of `operation`, retrying it after each of `delays_seconds`.

    Raise its error if `should_retry` returns False for it, or if no delay is left.
    """
    for delay_seconds in delays_seconds:
        try:
            return operation()
        except Exception as error:
            if not should_retry(error):
                raise
        time.sleep(delay_seconds)
    return operation()


def run_periodically(
    task: Callable[[], None],
    interval_seconds: float,
    log_error: Callable[[str], None],
    *,
    errors: tuple[type[Exception], ...] = (Exception,),
    initial_delay_seconds: float = 0,
    backoff: Backoff | None = None,
    stop_event: threading.Event | None = None,
) -> None:
    """Call `task` every `interval_seconds` until `stop_event` is set.

    If `task` raises one of `errors`, pass its description to `log_error`, and wait for the next delay of `backoff`.
    """
    stop_event, backoff = stop_event or threading.Event(), backoff or Backoff(interval_seconds, factor=1)
    delay_seconds, retry_delays = initial_delay_seconds, iter(backoff)
    while not stop_event.wait(delay_seconds):
        try:
            task()
        except errors as error:
            log_error(str(error) or type(error).__name__)
            delay_seconds = next(retry_delays)
        else:
            delay_seconds, retry_delays = interval_seconds, iter(backoff)
