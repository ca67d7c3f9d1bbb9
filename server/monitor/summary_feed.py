"""Passes a large job's summaries to its analysis, and then to its rollups, on another thread."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from rankwatch.matching.arrays import NEVER
from rankwatch.matching.groups import Groups
from rankwatch.matching.summarize import Summarizer
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.summary import BlockSummary, join_packed
from rankwatch.protocol.validation import check_events
from rankwatch.server.analysis import JobState
from rankwatch.server.analysis.matching.summary_matcher import Arrived, Progress
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import DecodedEvents, EventReader
from rankwatch.server.monitor.feed import Feed
from rankwatch.server.monitor.matching_threads import matching_map
from rankwatch.server.monitor.report_period import report_period_s
from rankwatch.server.rollups.writer import RollupWriter
from rankwatch.server.store import Job

_ROUND_S = 0.3  # a backlog must not hold up this job's verdict, or other jobs'
_ROUND_BYTES = 128 << 20
_JOINED_BYTES = 20 << 20
_SLACK_US = 600_000  # beyond the hosts' period, for a call's peers
_LONGEST_PERIOD_US = 30_000_000
_MAX_QUEUED_BYTES = 256 << 20  # the analysis then waits for the rollups


class SummaryFeed(Feed):
    def __init__(
        self, events: EventReader, counters: Counters, job: Job, state: JobState, start: int
    ) -> None:
        super().__init__(events, counters, job, state)
        period_s = report_period_s(job.world_size, state.limits.hang_after_s, is_moving=True)
        self._asked_period_us = round(period_s * 1e6)
        self._counted_position = self._settled_position = self._rollups.first_position
        self.position = min(start, self._counted_position)
        self._deleted_position = 0
        self._is_waiting = False
        self._advanced = 0, 0
        self._queue: list[Progress] = []
        self._thread = ThreadPoolExecutor(1, "rankwatch-rollups")
        self._saving: Future[None] | None = None
        self._map = matching_map(job.world_size, counters)

    def advance(self, target: int, now_us: int) -> None:
        if (target, now_us) == self._advanced and self.position >= target:
            return
        self._advanced = target, now_us
        began_s = time.thread_time()
        # What the rollups have counted is read again only to be compared.
        is_replay = self.position < self._counted_position
        until = min(target, self._counted_position) if is_replay else target
        self._read(until, now_us)
        if is_replay:
            self._settle(NEVER, is_replay=True)
        else:
            period_us = max(self._asked_period_us, min(self.report_period_us, _LONGEST_PERIOD_US))
            # While it is behind, a call's peers may be among what is still to be read.
            self._settle(now_us - (period_us + _SLACK_US) * (1 if self.position >= target else 2))
        self._counters.matching_cpu_s += time.thread_time() - began_s

    def skip_to(self, position: int) -> None:
        self._settle(NEVER)
        self._counters.incidents.add(self._job.id, "rollups_skipped")
        super().skip_to(position)

    def save_rollups(self, now_us: int, *, final: bool = False) -> None:
        queued_bytes = sum(own.size_bytes for each in self._queue for own in each.finished)
        if self._saving is not None:
            if not (self._saving.done() or final or queued_bytes > _MAX_QUEUED_BYTES):
                return
            self._saving.result()
        work = (self._queue, self._settled_position, self._state.groups, now_us, final)
        self._queue, self._saving = [], self._thread.submit(self._save, *work)
        if final:
            self._saving.result()

    def is_caught_up(self, target: int) -> bool:
        return self._settled_position >= target

    def _read(self, until: int, now_us: int) -> None:
        """Few large summaries take fewer calls of NumPy, each of which waits for the GIL."""
        deadline_s, room_bytes = time.monotonic() + _ROUND_S, _ROUND_BYTES
        arrived = []
        while self.position < until and room_bytes > 0:
            parts, size_bytes, is_over = [], 0, False
            while self.position < until and size_bytes < _JOINED_BYTES and not is_over:
                for position, summary in self._next_summaries(until):
                    self.position = position
                    parts += [summary] if summary else []
                    size_bytes += summary.size_bytes if summary else 0
                is_over = time.monotonic() > deadline_s or self.is_blocked
            arrived += [Arrived(parts, self.position)] if parts else []
            room_bytes = 0 if is_over else room_bytes - size_bytes
        if arrived:
            self._state.observe_summaries(arrived, now_us, self._map)
            self._is_waiting = True

    def _settle(self, expired_us: int, *, is_replay: bool = False) -> None:
        if self._is_waiting:
            progress = self._state.settle_summaries(expired_us, self._map)
            self._is_waiting = progress.is_waiting
            self._settled_position = max(self._settled_position, progress.position)
            self._counters.analysed_events += sum(each.events for each in progress.finished)
            self._queue += [] if is_replay else [progress]
        if not self._is_waiting:
            self._settled_position = max(self._settled_position, self.position)

    def _save(
        self, queue: list[Progress], position: int, groups: Groups, now_us: int, final: bool
    ) -> None:
        def add(writer: RollupWriter) -> None:
            for progress in queue:
                writer.add_transfers(progress.transfers)
                for summary in progress.finished:
                    writer.add_summary(summary, groups)
                    self._counters.rollup_events += summary.events
            writer.save(position, now_us, final=final)

        began_s = time.thread_time()
        self._rollups.run(add)
        if (writer := self._rollups.writer) is not None:
            position = writer.position
        if position > self._deleted_position:
            self._events.store.delete_range_summaries(self._job.id, position)
            self._deleted_position = position
        self._counters.rollups_cpu_s += time.thread_time() - began_s

    def _next_summaries(self, until: int) -> Iterator[tuple[int, BlockSummary | None]]:
        """Those that follow: from this server's ingest, from another's, or else from the blocks."""
        job_id, cache, after = self._job.id, self._events.cache, self.position
        if (found := cache.take(job_id, after, until)) == until:
            with cache.filling:  # the last of it may have been committed only just now
                found = cache.take(job_id, after, until)
        if isinstance(found, DecodedEvents) and isinstance(found.events, BlockSummary):
            yield found.position, found.events
            return
        until = found if isinstance(found, int) else found.position
        with self._events.store.reading() as reader:
            stored = reader.range_summaries(job_id, after, until)
        for each in stored:
            if each.after > self.position:
                until = each.after
                break
            yield each.position, join_packed([each.data]).summary
        if self.position == after:
            yield self._from_blocks(until)

    def _from_blocks(self, until: int) -> tuple[int, BlockSummary | None]:
        """Ingest has not decoded a block that came with a summary, so it is checked here."""
        try:
            until, events = self._events.read(self.position, until)
            check_events(events, self._job.world_size)
        except FormatError:
            self._counters.incidents.add(self._job.id, "comparison_skipped")
            return until, None
        if not len(events):
            return until, None
        summarizer = Summarizer()
        return until, summarizer.summarize(events, lambda calls: np.zeros(len(calls), np.int64))
