"""Hands what ingest has decoded to the monitor: in memory, or as a summary through the store."""

import numpy as np

from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary, Joined
from rankwatch.server.monitor.event_reader import DecodedEvents, EventCache
from rankwatch.server.store import WriteResult


class Handover:
    """Serves one transaction. Whatever it leaves out, the monitor reads from the blocks."""

    def __init__(self, cache: EventCache) -> None:
        self._cache = cache
        self._decoded: dict[range, Events | Joined] = {}
        self._for_cache: list[tuple[int, DecodedEvents]] = []

    def add(self, batches: range, events: Events | Joined) -> None:
        """Takes the events of the batches at these indices, on their hosts' clocks."""
        self._decoded[batches] = events

    def take_results(self, by_index: dict[int, WriteResult]) -> bytes | None:
        """Takes one attempt's results before the commit. Returns a summary to store with them."""
        batches, results = range(min(by_index), max(by_index) + 1), list(by_index.values())
        decoded = self._decoded.pop(batches, None)
        if decoded is None or len(results) < len(batches):  # some went to another attempt
            return None
        offsets_us = np.array([each.offset_us for each in results])
        counts = [each.new_events for each in results]
        events: Events | BlockSummary
        if isinstance(decoded, Events):
            if len(decoded) != sum(counts):  # some were stored before
                return None
            events = decoded.shift_times(offsets_us.repeat(counts))
        else:
            if decoded.summary.events != sum(counts):
                return None
            events = decoded.shift_times(offsets_us.repeat([each.new_blocks for each in results]))
            if not self._cache.wants(results[0].job_id):
                return events.pack()
        first, last = results[0], results[-1]
        self._for_cache.append((first.job_id, DecodedEvents(first.after, last.position, events)))
        return None

    def fill_cache(self) -> None:
        """Call it after the commit."""
        for job_id, decoded in self._for_cache:
            self._cache.put(job_id, decoded)
