"""Count the bytes of serialised round messages and responses that pass through a simulation's transport."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from wardstar.engine import in_memory
from wardstar.engine.simulated_sites import InProcessTransport
from wardstar.serialization import wire


@contextmanager
def measure_traffic():
    """Yield two counters, of bytes received and bytes sent by site. They omit sites that never responded."""
    received, sent = Counter(), Counter()

    class MeteredTransport(InProcessTransport):
        def exchange_messages(self, message, aggregator):
            def count_and_finish(site, length):
                received[site] += wire.count_bytes(message.frames)
                sent[site] += length
                type(aggregator).finish_answer(aggregator, site, length)

            with patch.object(aggregator, "finish_answer", count_and_finish):
                super().exchange_messages(message, aggregator)

    with patch.object(in_memory, "InProcessTransport", MeteredTransport):
        yield received, sent
