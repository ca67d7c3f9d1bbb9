"""Follows each live attempt in the store, has it judged, and saves the verdict.

It reads only the store, never a request, so a restart loses nothing that a verdict needs.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import EVENT, Table, concatenate
from rankwatch.server import clock
from rankwatch.server.analysis import Judge, Limits, Verdict
from rankwatch.server.background import OpenTally, Tally
from rankwatch.server.decoding import events_of, judgeable, state_of
from rankwatch.server.hearing import Hearing
from rankwatch.server.store import Job, Reader, Store, UnavailableError

_PERIOD_S = 0.25
_REPLAYED_BLOCKS = 4096
_REPLAYED_EVENTS = 500_000
_EVENTS_AT_ONCE = 100_000
_CHECKPOINT_US = 10_000_000
_GIVE_UP_US = 3_600_000_000
_LIVE_US = 10_000_000
_RETRY_US = 2_000_000

_log = logging.getLogger("rankwatch")


class _Watch:
    """One attempt's judge, and how far it has read."""

    def __init__(
        self, reader: Reader, job: Job, limits: Limits, now_us: int, tallies: list[Tally]
    ) -> None:
        self.tallies = tallies
        records = reader.records(job.id)
        self.judge = Judge(job.world_size, limits, list(records), now_us)
        self.since_us = self.saved_us = now_us
        self.saved = Verdict(status=job.status, records=records, note=job.note)
        self.saved_position = job.judged_position
        self.position = 0
        tail_start = reader.tail_start(job.id, _REPLAYED_BLOCKS, _REPLAYED_EVENTS)
        self._block_position = min(tail_start, job.judged_position)

    def catch_up(self, reader: Reader, job: Job) -> None:
        for tally in self.tallies:
            for block in reader.blocks(job.id, max(tally.position, self.position)):
                tally.add(Events.of(judgeable(events_of(block))))
        if job.imported:
            self.position = job.position
            return
        for stream in reader.streams(job.id, self.position):
            state = state_of(stream)
            state = replace(state, open=judgeable(state.open))
            self.judge.observe_host(
                stream.stream, stream.host, state, stream.taken_us, stream.offset_us, stream.behind
            )
        new_facts = reader.facts(job.id, self.position)
        for offset_us, stored in groupby(new_facts, lambda each: each.offset_us):
            self.judge.observe_facts([each.fact for each in stored], offset_us)
        tables: list[Table] = []
        count = 0
        for block in reader.blocks(job.id, self._block_position):
            tables.append(events_of(block))
            count += block.events
            if count >= _EVENTS_AT_ONCE:
                self.judge.observe_events(judgeable(concatenate(tables, EVENT)))
                tables, count = [], 0
        if tables:
            self.judge.observe_events(judgeable(concatenate(tables, EVENT)))
        self.position = self._block_position = job.position


class Monitor:
    def __init__(
        self, store: Store, limits: Limits, hearing: Hearing, tallies: Sequence[OpenTally] = ()
    ) -> None:
        self._tallies = tallies
        self._store = store
        self._limits = limits
        self._hearing = hearing
        self._watches: dict[int, _Watch] = {}
        self._failed_us: dict[int, int] = {}
        self._database_is_away = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankwatch-monitor", daemon=True)
        self.has_live_jobs = False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=10)

    def _run(self) -> None:
        stopping = False
        while not stopping:  # the last round judges what came just before the end
            began_s = time.monotonic()
            stopping = self._stopping.is_set()
            self.tick()
            if not stopping:
                self._stopping.wait(max(_PERIOD_S / 5, began_s + _PERIOD_S - time.monotonic()))

    def tick(self, now_us: int | None = None) -> None:
        """Judge every unsettled attempt once. It never raises."""
        # Read before the store is, so that the data is never older than the time it is judged at.
        now_us = clock.now_us() if now_us is None else now_us
        if self._hearing.was_interrupted():
            for watch in self._watches.values():
                watch.judge.resume(now_us)
                watch.since_us = now_us
        try:
            with self._store.reading() as reader:
                jobs = reader.unsettled_jobs()
            self.has_live_jobs = any(now_us - job.updated_us < _LIVE_US for job in jobs)
            unsettled = {job.id for job in jobs}
            self._watches = {key: each for key, each in self._watches.items() if key in unsettled}
            for job in jobs:
                self._attend_safely(job, now_us)
        except Exception as error:
            if not self._database_is_away:
                expected = isinstance(error, UnavailableError)
                _log.warning("the database is away (%s); retrying", error, exc_info=not expected)
            self._database_is_away = True
            self._hearing.interrupt()
        else:
            if self._database_is_away:
                _log.warning("the database is back")
            self._database_is_away = False
            self._store.counters.monitor_round_ended_s = time.monotonic()

    def _attend_safely(self, job: Job, now_us: int) -> None:
        failed_us = self._failed_us.get(job.id)
        if failed_us is not None and 0 <= now_us - failed_us < _RETRY_US:
            return
        try:
            self._attend(job, now_us)
        except Exception as error:
            self._watches.pop(job.id, None)  # it may have seen half of an update
            if isinstance(error, UnavailableError):
                raise
            self._failed_us[job.id] = now_us
            if failed_us is None:
                _log.exception("cannot judge job %r; this is a bug in rankwatch", job.name)
            self._admit_failure(job, now_us)
        else:
            self._failed_us.pop(job.id, None)

    def _admit_failure(self, job: Job, now_us: int) -> None:
        """A verdict that is no longer kept up must not go on reading `healthy`."""
        note = "rankwatch failed to analyse this job; the server's log has the error."
        verdict = Verdict(status="unknown", records=[], note=note)
        give_up = now_us - job.updated_us > _GIVE_UP_US
        position = job.position if give_up else job.judged_position
        if self._store.save_verdict(job.id, verdict, position, settle=give_up):
            del self._failed_us[job.id]

    def _attend(self, job: Job, now_us: int) -> None:
        watch = self._watches.get(job.id)
        if watch is None or watch.position != job.position:
            with self._store.reading() as reader:
                job = reader.job_by_id(job.id)  # as of this reader's moment
                if watch is None:
                    tallies = [open_tally(self._store, job) for open_tally in self._tallies]
                    watch = _Watch(reader, job, self._limits, now_us, tallies)
                    self._watches[job.id] = watch
                watch.catch_up(reader, job)
        if job.imported:
            for tally in watch.tallies:
                tally.save(watch.position, now_us, final=True)
            self._store.save_verdict(
                job.id, watch.saved, watch.position, settle=True, saved=watch.saved.records
            )
            return
        verdict = watch.judge.judge(now_us)
        # The second condition gives agents time to find a server that was away for long.
        abandoned = (
            now_us - job.updated_us > _GIVE_UP_US
            and now_us - watch.since_us > 2 * self._limits.silent_after_us
        )
        settle = verdict.ended or abandoned
        for tally in watch.tallies:
            tally.save(watch.position, now_us, final=settle)
        checkpoint = (
            watch.position != watch.saved_position and now_us - watch.saved_us > _CHECKPOINT_US
        )
        if settle or checkpoint or verdict != watch.saved:
            if self._store.save_verdict(
                job.id, verdict, watch.position, settle=settle, saved=watch.saved.records
            ):
                del self._watches[job.id]
            watch.saved = replace(verdict, records=list(verdict.records))
            watch.saved_position, watch.saved_us = watch.position, now_us
