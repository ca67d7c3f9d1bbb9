"""Reads the events of one export, as of the moment when it was asked for."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from rankwatch.protocol.columns import calls_of
from rankwatch.protocol.metadata import FlightDump, Process, Stack
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import Flag
from rankwatch.server.api.queries.operations import Labels, read_open, rows_of
from rankwatch.server.store import Block, Job, Reader, Store, decode_events

Words = TypeVar("Words")
RankEntry = TypeVar("RankEntry", Stack, FlightDump)

_MAX_CALLS = 20_000
_EVENTS_AT_ONCE = 4096
_RANKS_AT_ONCE = 64


class ExportSource:
    def __init__(
        self, store: Store, reader: Reader, job: Job, ranks: Column, start_us: int, end_us: int
    ) -> None:
        self._store = store
        self.job = job
        self._ranks = ranks  # for each rank, whether it is chosen
        self.start_us, self.end_us = start_us, end_us
        self.labels = Labels(reader, job)
        self.hosts = {
            each.entry.rank: each.entry.host for each in reader.metadata_of(job.id, Process)
        }
        self.records = reader.records(job.id)
        self.dropped_events = sum(reader.dropped(job.id).values())
        events, seen_us = read_open(reader, job)
        events["finished_us"] = seen_us
        self.open = self._select(events)  # each "finishes" when it was last seen
        self._first_page = self._page(reader, 0)  # now, while an error can still set the status

    def finished(self) -> Iterator[Table]:
        """Finished events in order of arrival. No transaction stays open while a client reads."""
        blocks = self._first_page
        while blocks:
            some: list[Block] = []
            for block in blocks:
                some.append(block)
                if block is blocks[-1] or sum(each.events for each in some) >= _EVENTS_AT_ONCE:
                    events, some = self._select(decode_events(some).table()), []
                    for start in range(0, len(events), _EVENTS_AT_ONCE):
                        yield events[start : start + _EVENTS_AT_ONCE]
            with self._store.reading() as reader:
                blocks = self._page(reader, blocks[-1].position)

    def _page(self, reader: Reader, after: int) -> list[Block]:
        chosen = np.flatnonzero(self._ranks)
        ranks = range(int(chosen[0]), int(chosen[-1]) + 1)
        return reader.block_index.page_in_window(self.job, after, self.start_us, self.end_us, ranks)

    def metadata_of(self, metadata_type: type[RankEntry]) -> Iterator[RankEntry]:
        """The chosen ranks' entries, read for a few ranks at a time."""
        for start in range(0, len(self._ranks), _RANKS_AT_ONCE):
            if self._ranks[start : start + _RANKS_AT_ONCE].any():
                ranks = range(start, start + _RANKS_AT_ONCE)
                with self._store.reading() as reader:
                    stored = reader.metadata_of(self.job.id, metadata_type, ranks)
                yield from (each.entry for each in stored if self._ranks[each.entry.rank])

    def _select(self, events: Table) -> Table:
        """The chosen ranks' events that overlap the window, earliest first."""
        first_us = events["enqueued_us"]
        last_us = np.maximum(first_us, events["finished_us"])
        overlaps = (first_us <= self.end_us) & (last_us >= self.start_us)
        chosen: Table = events[overlaps & self._ranks[events["rank"]]]
        return chosen[np.argsort(chosen["enqueued_us"], kind="stable")]


class CallFormatter(Generic[Words]):
    """Formats each distinct call once, since training repeats a few.

    `word` gets an op's code and an event as the API has it, and reads only the call's fields.
    """

    def __init__(self, labels: Labels, word: Callable[[int, dict[str, Any]], Words]) -> None:
        self._labels = labels
        self._word = word
        self._known: dict[bytes, Words] = {}

    def rows(self, events: Table) -> Iterator[tuple[Words, int, int, int, int, int, int]]:
        """Each event's words, rank, step, seq, and enqueue, start and finish times; 0 is none."""
        known, keys = self._known, calls_of(events).tolist()
        if len(known) > _MAX_CALLS:
            known.clear()
        new = {key: index for index, key in enumerate(keys) if key not in known}
        for key, row in zip(new, rows_of(events[list(new.values())]), strict=True):
            known[key] = self._word(row["op"], self._labels.detail(row))
        return zip(
            [known[key] for key in keys],
            events["rank"].tolist(),
            events["step"].tolist(),
            np.where(events["flags"] & Flag.REFUSED, 0, events["seq"]).tolist(),
            events["enqueued_us"].tolist(),
            events["started_us"].tolist(),
            events["finished_us"].tolist(),
            strict=True,
        )
