"""Stores a job's rollups as its events come, and adds each level's parts up into the next."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from rankwatch.matching.groups import Groups
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary
from rankwatch.protocol.tables import Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE
from rankwatch.server import clock
from rankwatch.server.incidents import IncidentLog
from rankwatch.server.rollups import levels, resource_samples
from rankwatch.server.rollups.aggregator import Aggregator
from rankwatch.server.rollups.markers import STEP
from rankwatch.server.rollups.parts import Part
from rankwatch.server.rollups.query import read_layout
from rankwatch.server.step_rate import StepRate
from rankwatch.server.store import Job, Store
from rankwatch.server.store.rollups import Rollup, save_resource_sample, save_rollups

_PATIENCE_US = 5_000_000  # for a match's other members
_MAX_WAITING_EVENTS = 3_000_000
# Queries count what is not stored yet from its blocks, so a quiet job can be stored seldom.
_SHORTEST_PERIOD_US = 2_000_000
_LONGEST_PERIOD_US = 20_000_000
_PERIOD_US_A_RANK = 60  # each part has a row for every rank
_EVENTS_A_CHUNK = 40_000  # a chunk costs as much as 15,000 events do, whatever its size
_EVENTS_A_PART = 30_000
_MAX_UNSTORED_EVENTS = 8_000_000
_PARTS_TO_PROMOTE = 8
_SAMPLING_US_A_RANK = 4000


class _Round(NamedTuple):
    position: int
    chunks: int  # the aggregator's count when the round ended
    at_us: int


class RollupWriter:
    """Follows a job's events. It stores parts with their position, so each event counts once."""

    def __init__(self, store: Store, job: Job, incidents: IncidentLog) -> None:
        self._store = store
        self._incidents = incidents
        self._job = job
        with store.reading() as reader:
            self._progress = reader.rollups.progress(job.id)
            latest = reader.rollups.resource_sample_at(job.id, job.updated_us)
        # They are read when the first events need them.
        self._groups = Groups([], job.world_size)
        self._host = np.full(job.world_size, job.world_size)
        self._aggregator = Aggregator(job.world_size)
        self._gathered: list[Events] = []
        self._rounds: deque[_Round] = deque()
        self._shown_position = self._counted_position = self._progress.position
        self._unstored_events = self._stored_chunks = self._stored_us = 0
        self._step_rate = StepRate()
        self._last_sample = latest[1] if latest else resource_samples.sample([], job.world_size)
        self._round_us = self._sampled_us = 0

    @property
    def position(self) -> int:
        return self._progress.position

    def add(self, events: Events) -> None:
        self._gathered.append(events)
        self._unstored_events += len(events)
        if sum(map(len, self._gathered)) >= _EVENTS_A_CHUNK:
            self._add_gathered()

    def add_summary(self, summary: BlockSummary, groups: Groups) -> None:
        self._aggregator.add_summary(summary, groups)
        self._unstored_events += len(summary.series)

    def add_transfers(self, transfers: Table) -> None:
        self._aggregator.add_transfers(transfers)

    def save(self, position: int, now_us: int, *, final: bool) -> None:
        is_gathering = self._gathered and abs(now_us - self._round_us) < _SHORTEST_PERIOD_US
        if position > self._shown_position and (final or not is_gathering):
            self._add_gathered()
            self._shown_position, self._round_us = position, now_us
            self._rounds.append(_Round(position, self._aggregator.added, now_us))
            self._sample_resources(now_us, final)
        if self._rounds:
            self._count(now_us, final)
        age_us = abs(now_us - self._stored_us)
        world_size = self._job.world_size
        bin_us = levels.bin_us(levels.finest_level(world_size))
        period_us = max(_SHORTEST_PERIOD_US, bin_us, _PERIOD_US_A_RANK * world_size)
        due = self._aggregator.counted > self._stored_chunks and (
            age_us >= _LONGEST_PERIOD_US
            or self._unstored_events >= _MAX_UNSTORED_EVENTS
            or (age_us >= period_us and self._unstored_events >= _EVENTS_A_PART)
            or (age_us >= period_us and self._progress.step_us is None)
        )
        if due or (final and self._counted_position > self._progress.position):
            self._store_parts()
            self._stored_us, self._stored_chunks = now_us, self._aggregator.counted
            self._unstored_events = self._aggregator.uncounted_events

    def _add_gathered(self) -> None:
        if self._gathered:
            events, self._gathered = Events.join(self._gathered), []
            ids = events.calls["group"][events.calls["op"] < FIRST_LIFECYCLE]
            lacks_host = (self._host >= self._job.world_size).take(events["rank"]).any()
            if lacks_host or (self._groups.index_of(ids) < 0).any():
                with self._store.reading() as reader:
                    self._groups, self._host = read_layout(reader, self._job)
            self._aggregator.add(events, self._groups, self._host)

    def _count(self, now_us: int, final: bool) -> None:
        """Counts whole rounds only: a position must cover all that is counted, and no more."""
        aggregator = self._aggregator
        while self._rounds and (
            final
            or self._rounds[0].chunks <= aggregator.matched
            or aggregator.uncounted_events > _MAX_WAITING_EVENTS
            or (abs(now_us - self._rounds[0].at_us) > _PATIENCE_US and not self._job.imported)
        ):
            done = self._rounds.popleft()
            is_full = aggregator.uncounted_events > _MAX_WAITING_EVENTS
            if done.chunks > aggregator.matched and is_full:
                self._incidents.add(self._job.id, "rollups_unmatched")
            aggregator.count_up_to(done.chunks)
            self._counted_position = done.position

    def _store_parts(self) -> None:
        parts, progress = self._aggregator.drain(), self._progress
        numbers, world_size = count(progress.parts + 1), self._job.world_size
        new = [
            part.to_store(level, next(numbers), tile, world_size, direct=True)
            for (level, tile), part in sorted(parts.items(), key=lambda item: item[0])
        ]
        promoted = dict(progress.promoted)
        for level in range(levels.LEVELS - 1):
            if fresh := [each for each in new if each.level == level]:
                for tile, part in self._promote(level, fresh):
                    new.append(
                        part.to_store(level + 1, next(numbers), tile, world_size, direct=False)
                    )
                    promoted[level] = fresh[-1].part
        steps = [marks.steps for part in parts.values() for marks in part.marks]
        marks = np.sort(concatenate(steps, STEP), order="at_us")[["at_us", "step"]].tolist()
        for at_us, step in marks:
            self._step_rate.add(at_us, step)
        steps_per_s = self._step_rate.per_s()
        progress = replace(
            progress,
            position=self._counted_position,
            until_us=max(progress.until_us, self._aggregator.until_us),
            saved_us=clock.now_us(),
            parts=next(numbers) - 1,
            promoted=promoted,
            step=marks[-1][1] if marks else progress.step,
            step_us=round(1e6 / steps_per_s) if steps_per_s else progress.step_us,
        )
        save_rollups(self._store.database, self._job, progress, new)
        self._progress = progress

    def _promote(self, level: int, fresh: list[Rollup]) -> Iterator[tuple[int, Part]]:
        """Once a level has gathered enough new parts: their sums, by tile of the next level."""
        job_id, after = self._job.id, self._progress.promoted.get(level, 0)
        with self._store.reading() as reader:
            earlier = [number for _, number in reader.rollups.parts_after(job_id, level, after)]
            if len(earlier) + len(fresh) < _PARTS_TO_PROMOTE:
                return
            stored = list(reader.rollups.read(job_id, level, earlier, ("cells", "totals", "marks")))
        by_tile: dict[int, list[Rollup]] = defaultdict(list)
        for each in (*stored, *fresh):
            by_tile[each.tile // levels.RATIO].append(each)
        for tile, children in by_tile.items():
            yield tile, Part.above(children)

    def _sample_resources(self, now_us: int, final: bool) -> None:
        period_us = max(_SHORTEST_PERIOD_US, self._job.world_size * _SAMPLING_US_A_RANK)
        if final or abs(now_us - self._sampled_us) >= period_us:
            self._sampled_us = now_us
            with self._store.reading() as reader:
                streams = reader.streams(self._job.id)
            if (
                sample := resource_samples.sample(streams, self._job.world_size)
            ) != self._last_sample:
                at_us = max((stream.reported_us for stream in streams), default=now_us)
                save_resource_sample(self._store.database, self._job, at_us, sample)
                self._last_sample = sample
