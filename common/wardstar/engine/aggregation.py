"""Streaming aggregation of the sites' answers to one request, in memory only."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from wardstar.errors import InvalidInputError
from wardstar.privacy.layouts import FixedPointArray
from wardstar.serialization import wire


class ResponseAggregator(ABC):
    """A receiver for the answers to one request. `pending_sites` holds the sites that have not finished answering."""

    def __init__(self, sites: Iterable[str]) -> None:
        self.pending_sites = frozenset(sites)

    @abstractmethod
    def write(self, site: str, offset: int, chunk: wire.Buffer) -> int:
        """Consume `chunk`, which starts at byte `offset` of a site's answer, and return the number of bytes consumed.

        The caller must resend the rest. After a disconnection a site resends the same bytes from offset 0.
        """

    def finish_answer(self, site: str, length: int) -> None:
        """Mark the answer of `site` as complete, at `length` bytes."""
        self.pending_sites -= {site}


class SumAggregator(ResponseAggregator):
    """An aggregator that adds masked shares as they arrive, so it holds one vector for any number of sites."""

    def __init__(self, sites: Iterable[str], total: FixedPointArray) -> None:
        super().__init__(sites)
        self.total = total
        self._added_counts = dict.fromkeys(self.pending_sites, 0)

    def write(self, site: str, offset: int, chunk: wire.Buffer) -> int:
        """Add the whole entries of `chunk` to `total`, except those already added for `site`."""
        if offset + len(chunk) > self.total.nbytes:
            raise InvalidInputError("the answer is longer than the sum")
        values = np.frombuffer(chunk, self.total.dtype, len(chunk) // self.total.itemsize)
        start_index, added_count = offset // self.total.itemsize, self._added_counts[site]
        if added_count < start_index + len(values):
            self.total[added_count : start_index + len(values)] += values[added_count - start_index :]
            self._added_counts[site] = start_index + len(values)
        return values.nbytes

    def finish_answer(self, site: str, length: int) -> None:
        """Mark the answer as complete. Raise InvalidInputError unless `length` is the size of `total`."""
        if length != self.total.nbytes:
            raise InvalidInputError("the answer is shorter than the sum")
        super().finish_answer(site, length)


class BufferAggregator(ResponseAggregator):
    """An aggregator that buffers each site's answer separately, in `answers`."""

    def __init__(self, sites: Iterable[str]) -> None:
        super().__init__(sites)
        self.answers = {site: bytearray() for site in sorted(self.pending_sites)}

    def write(self, site: str, offset: int, chunk: wire.Buffer) -> int:
        """Append the bytes of `chunk` that are new. Raise InvalidInputError above the message size limit."""
        if offset + len(chunk) > wire.MAX_MESSAGE_BYTES:
            raise InvalidInputError(f"an answer holds at most {wire.MAX_MESSAGE_BYTES >> 30} GiB")
        answer = self.answers[site]
        if site in self.pending_sites:
            answer += memoryview(chunk)[len(answer) - offset :]
        return len(chunk)
