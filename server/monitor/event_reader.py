"""Reads an attempt's stored events, and passes each once to the analysis and to the rollups."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary
from rankwatch.server.store import Block, ObjectStoreError, Store, decode_events

_SLICE_EVENTS = 100_000  # so that the work stays in the processor's cache
_ROUND_S = 0.2  # a backlog must not hold up this job's verdict, or other jobs'
_PATIENCE_S = 0.1  # with the object store; a slower read goes on, for the next round
_MAX_CACHE_BYTES = 160 << 20
_CACHE_ENTRY_BYTES = 1024


class DecodedEvents(NamedTuple):
    """All of a job's events after one position and up to another, on the server's clock."""

    after: int
    position: int
    events: Events | BlockSummary

    @property
    def size_bytes(self) -> int:
        if isinstance(self.events, BlockSummary):
            return _CACHE_ENTRY_BYTES + self.events.size_bytes
        return _CACHE_ENTRY_BYTES + self.events.numbers.nbytes + self.events.calls.nbytes


class EventCache:
    """Keeps the events that ingest has decoded, so that the monitor need not decode them again.

    Whatever is not here, the monitor reads from the store.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ranges: dict[int, deque[DecodedEvents]] = {}
        self._size_bytes = 0
        self.filling = threading.Lock()  # ingest holds it from before a commit until its `put`

    def keep_only(self, job_ids: Iterable[int]) -> None:
        """Cache the events of these jobs from now on, and drop those of all others."""
        with self._lock:
            kept = {job_id: self._ranges.pop(job_id, deque()) for job_id in job_ids}
            for ranges in self._ranges.values():
                self._size_bytes -= sum(each.size_bytes for each in ranges)
            self._ranges = kept

    def wants(self, job_id: int) -> bool:
        return job_id in self._ranges and self._size_bytes < _MAX_CACHE_BYTES

    def put(self, job_id: int, decoded: DecodedEvents) -> None:
        with self._lock:
            if self.wants(job_id):
                self._ranges[job_id].append(decoded)
                self._size_bytes += decoded.size_bytes

    def take(self, job_id: int, after: int, until: int) -> DecodedEvents | int:
        """Remove and return the range that starts at `after`, or else return where the gap ends."""
        with self._lock:
            ranges = self._ranges.get(job_id)
            while ranges and ranges[0].after <= after:
                first = ranges.popleft()
                self._size_bytes -= first.size_bytes
                if first.after == after and first.position <= until:
                    return first
            return min(ranges[0].after, until) if ranges else until


@dataclass
class Consumer:
    position: int  # it has been given all events up to here
    consume: Callable[[Events], None]  # they are shared, so it must not change them


@dataclass(frozen=True)
class EventReader:
    store: Store
    cache: EventCache
    job_id: int
    blocked_at: set[int] = field(default_factory=set)  # what follows these could not be read

    def feed(self, consumers: Sequence[Consumer], target: int) -> None:
        """Advance the consumers towards a position, in their order, until the time is up.

        Each gets at least one slice. Those at the same position share one read.
        """
        deadline_s = time.monotonic() + _ROUND_S
        starts = [consumer.position for consumer in consumers]
        for leader, start in zip(consumers, starts, strict=True):
            while leader.position < target and (
                leader.position == start or time.monotonic() < deadline_s
            ):
                after = leader.position
                until = min([target, *(c.position for c in consumers if c.position > after)])
                position, events = self._next_slice(after, until)
                if position == after:
                    break
                for consumer in consumers:
                    if consumer.position == after:
                        if events is not None:
                            consumer.consume(events)
                        consumer.position = position

    def _next_slice(self, after: int, until: int) -> tuple[int, Events | None]:
        parts: list[Events] = []
        count = 0
        while after < until and count < _SLICE_EVENTS:
            found = self.cache.take(self.job_id, after, until)
            if isinstance(found, DecodedEvents) and isinstance(found.events, Events):
                after, events = found.position, found.events
            else:
                after, events = self.read(after, found if isinstance(found, int) else until)
            if len(events):
                parts.append(events)
                count += len(events)
            if after in self.blocked_at:
                break
        return after, Events.join(parts) if parts else None

    def read(self, after: int, until: int) -> tuple[int, Events]:
        """The next slice of events from the store, and the position at which it ends.

        While the object store does not deliver, that is `after`.
        """
        blocks: list[Block] = []
        count = 0
        self.blocked_at.discard(after)
        try:
            with self.store.reading(_PATIENCE_S) as reader:
                for block in reader.blocks(self.job_id, after, until=until):
                    blocks.append(block)
                    count += block.events
                    if count >= _SLICE_EVENTS:
                        until = block.position
                        break
        except ObjectStoreError:
            until = blocks[-1].position if blocks else after
            self.blocked_at.add(until)
        return until, decode_events(blocks)
