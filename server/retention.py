"""Removes old data, by age and until the database fits its size, and purges deleted jobs.

Events expire first, with the finest rollups. Each of the next three levels stays eight times as
long as the one before. The events around findings are pinned: only the size limit removes them.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from rankwatch.server import clock
from rankwatch.server.history.summary import delete_attempt, store_summaries
from rankwatch.server.incidents import Reason
from rankwatch.server.metrics import Counters
from rankwatch.server.rollups import levels
from rankwatch.server.store import Job, Reader, Store, UnavailableError
from rankwatch.server.store.removal import ExpiryCandidate, Remover
from rankwatch.server.store.schema import PINNED_LEVEL
from rankwatch.server.store.segments.partitions import Partitions
from rankwatch.server.store.space import data_bytes, data_limit_bytes, ended_history_bytes, reclaim
from rankwatch.server.store.summaries import expire_summaries
from rankwatch.server.worker import BackgroundService

AROUND_FINDINGS_US = 60_000_000
DAY_US = 86_400_000_000
_RECENT_US = 300_000_000  # younger events go last, and count as dropped
_KEEP_SUMMARIES_US = 400 * DAY_US
_SUMMARIES_A_SWEEP = 200
_EXPIRING_LEVELS = 4
_LONGER_A_LEVEL = 8
_STALE_US = 3_600_000_000  # rollups that have not moved for this long are not waited for
_SHARE_A_STEP = 0.05
_SHORTEST_STEP_US = 250_000
_BEFORE_ALL_US = -(1 << 60)
_AFTER_ALL_US = 1 << 60
_PERIOD_S = 5.0
_PERIOD_IN_OUTAGE_S = 1.0
_LOOK_S = 0.1
_SWEEPS_A_DATABASE = 64  # a sweep is due once this fraction of the size limit has arrived
_RECLAIMS_A_DATABASE = 16
_PAUSE_S = 0.002  # between transactions, so that ingest gets its turn at SQLite's one writer
_RECLAIM_PERIOD_US = 30_000_000
_RESERVE_PERIOD_US = 600_000_000  # a try on a nearly full disk makes some batches fail

_log = logging.getLogger("rankwatch")


@dataclass(frozen=True, kw_only=True)
class RetentionPolicy:
    """How long data is kept, and how much of it. None stands for no limit."""

    keep_events_days: float | None
    keep_jobs_days: float | None
    max_bytes: int | None

    @property
    def summary(self) -> str:
        limits = []
        if self.keep_events_days:
            limits.append(f"for {_days(self.keep_events_days)}")
        if self.max_bytes:
            limits.append(f"until the database reaches {self.max_bytes / 1e9:g} GB")
        jobs_stay = "until the job is deleted"
        if self.keep_jobs_days:
            jobs_stay = f"until {_days(self.keep_jobs_days)} after the job's end"
        if not limits:
            return f"All events are kept {jobs_stay}."
        if self.max_bytes:
            jobs_stay += ", if they fit"
        return (
            f"Events are kept {', or '.join(limits)}. The heatmap, the totals, the findings and "
            f"the events around each fault stay {jobs_stay}."
        )


def _days(days: float) -> str:
    return f"{days:g} day{'' if days == 1 else 's'}"


def kept_windows(reader: Reader, job: Job, start_us: int) -> list[tuple[int, int]]:
    """The time windows whose events are pinned, in order and apart, from about `start_us` on.

    A hang is found some time after the last events, and those are the ones that explain it.
    """
    expired_us = reader.rollups.expired_us(job.id).get(PINNED_LEVEL, _BEFORE_ALL_US)
    since_us = max(start_us, expired_us) - AROUND_FINDINGS_US
    windows: list[tuple[int, int]] = []
    for quiet_us, opened_us in reader.block_index.before_findings(job.id, since_us):
        first_us, last_us = quiet_us - AROUND_FINDINGS_US, opened_us + AROUND_FINDINGS_US
        while windows and first_us <= windows[-1][1]:
            first_us = min(first_us, windows.pop()[0])
        windows.append((max(first_us, expired_us), last_us))
    return windows


class RetentionWorker(BackgroundService):
    """Sweeps the database every few seconds. Each replica runs one, and they do not conflict."""

    def __init__(self, store: Store, counters: Counters, policy: RetentionPolicy) -> None:
        self._counters = counters
        self._store = store
        self._policy = policy
        if store.database.reserve_file is not None:
            store.database.reserve_file.max_bytes = policy.max_bytes
        self._remover = Remover(store.database, counters.incidents)
        self._partitions = None
        if not store.database.is_sqlite:
            keep_us = round(policy.keep_events_days * DAY_US) if policy.keep_events_days else None
            self._partitions = Partitions(store.database, policy.max_bytes, keep_us)
        self._has_freed = False
        self._has_warned = False
        self._reserve_released_us: int | None = None
        self._must_reclaim = store.database.is_sqlite  # the size limit may have been lowered
        self._reclaimed_us = self._reclaimed_at_bytes = self._swept_at_bytes = 0
        super().__init__("retention")

    def _run(self) -> None:
        has_failed = False
        swept_s = time.monotonic()
        while not self._stopping.wait(_LOOK_S):
            period_s = _PERIOD_IN_OUTAGE_S if self._is_in_outage() else _PERIOD_S
            has_grown = self._has_grown(self._swept_at_bytes, _SWEEPS_A_DATABASE)
            if not has_grown and time.monotonic() - swept_s < period_s:
                continue
            self._swept_at_bytes = self._counters.total().batch_bytes
            try:
                self.sweep(clock.now_us())
                has_failed = False
            except (UnavailableError, InterruptedError):
                pass  # the monitor tells of an outage, and the next sweep goes on from here
            except Exception:
                self._counters.retention_failures += 1
                if not has_failed:
                    _log.exception("cannot remove old data; this is a bug in rankwatch")
                has_failed = True
            swept_s = time.monotonic()

    def sweep(self, now_us: int) -> None:
        policy, remover = self._policy, self._remover
        deleted = remover.deleted_jobs()
        for job in deleted:  # first, since a full disk may fail all that follows
            self._purge(job)
        if self._is_in_outage() and self._partitions is not None:
            self._must_reclaim |= self._partitions.make_room()
            if deleted:
                self._reclaim_on_full_postgresql(now_us)
        self._reclaim(now_us)
        if policy.keep_jobs_days:
            for job in remover.idle_jobs(now_us - round(policy.keep_jobs_days * DAY_US)):
                if delete_attempt(self._store, remover, job):
                    self._purge(job)
        if policy.keep_events_days:
            self._expire(now_us, round(policy.keep_events_days * DAY_US))
        if policy.max_bytes:
            has_segments = bool(self._partitions or self._store.objects)
            fits = self.shrink(
                now_us, data_limit_bytes(policy.max_bytes, has_segments=has_segments)
            )
            if not fits and not self._has_warned:
                _log.warning("--max-size is too small for the states of the running jobs; raise it")
            self._has_warned = not fits
        expire_summaries(self._store.database, now_us - _KEEP_SUMMARIES_US)
        if self._partitions is not None:
            self._maintain(self._partitions, now_us)
        elif self._store.objects is not None:
            self._has_freed = True  # blocks that have moved to objects leave pages free
        self._reclaim(now_us)
        store_summaries(self._store, _SUMMARIES_A_SWEEP)  # last, since it needs room

    def _maintain(self, partitions: Partitions, now_us: int) -> None:
        partitions.drop_unused()
        if self._is_in_outage():
            return
        partitions.rotate(now_us)
        if self._reserve_released_us is None:  # else the disk is nearly full, and a copy needs room
            for segment in partitions.sparse(now_us):
                self._repeat(partial(partitions.evacuate, segment))
                partitions.drop_unused()
        partitions.drop_unused()

    def _purge(self, job: Job) -> None:
        self._must_reclaim = True
        self._repeat(partial(self._remover.purge, job))

    def _expire(self, now_us: int, age_us: int, loss: Reason | None = None) -> None:
        for level in range(_EXPIRING_LEVELS):
            before_us = max(_BEFORE_ALL_US, now_us - age_us * _LONGER_A_LEVEL**level)
            self._expire_level(level, before_us, loss)

    def shrink(self, now_us: int, limit_bytes: int) -> bool:
        """Remove what is worth least until the data fits. Returns whether it does."""
        steps = self._steps(now_us, limit_bytes)
        while data_bytes(self._store.database) > limit_bytes:
            if (step := next(steps, None)) is None:
                return False
            step()
            self._has_freed = True
        return True

    def _steps(self, now_us: int, limit_bytes: int) -> Iterator[Callable[[], None]]:
        old_us = now_us - _RECENT_US
        yield from self._event_steps(now_us, old_us, None)
        # Else the history of ended jobs would in time leave live jobs no room for events.
        if (excess_bytes := ended_history_bytes(self._store.database) - limit_bytes // 2) > 0:
            goal_bytes = data_bytes(self._store.database) - excess_bytes
            for job in self._remover.idle_jobs(old_us):
                if data_bytes(self._store.database) <= goal_bytes:
                    break
                yield partial(self._delete, job)
        yield from self._event_steps(now_us, now_us, "over_max_size")
        with self._store.reading() as reader:
            live = reader.unsettled_jobs()
        for job in live:  # also the events that the monitor or the rollups have yet to read
            span = (_BEFORE_ALL_US, _AFTER_ALL_US, job.position)
            yield partial(
                self._repeat, partial(self._remover.expire_blocks, job, *span, "over_max_size")
            )
        for job in live:
            yield partial(self._repeat, partial(self._remover.expire_history, job))
        for job in self._remover.idle_jobs(old_us):
            yield partial(self._delete, job)
        for age_days in (90, 30, 7, 0):
            yield partial(expire_summaries, self._store.database, now_us - age_days * DAY_US)

    def _event_steps(
        self, now_us: int, latest_us: int, loss: Reason | None
    ) -> Iterator[Callable[[], None]]:
        """Shorten the age of events a little at a time, and then that of the pinned ones."""
        for level in (0, PINNED_LEVEL):
            before_us = _BEFORE_ALL_US
            while before_us < latest_us:
                steps_us = map(_next_step_us, self._remover.candidates(level, latest_us))
                before_us = min(
                    (us for us in steps_us if before_us < us < latest_us), default=latest_us
                )
                if level == PINNED_LEVEL:
                    yield partial(self._expire_level, level, before_us, loss)
                else:
                    yield partial(self._expire, now_us, now_us - before_us, loss)

    def _delete(self, job: Job) -> None:
        if delete_attempt(self._store, self._remover, job):
            _log.warning(
                "deleted attempt %d of %r to stay within --max-size", job.attempt, job.name
            )
            self._counters.attempts_over_max_size += 1
            self._repeat(partial(self._remover.purge, job))

    def _expire_level(self, level: int, before_us: int, loss: Reason | None) -> None:
        for candidate in self._remover.candidates(level, before_us):
            job = candidate.job
            # An import is as old as its arrival, whatever the times in its files.
            is_whole = job.settled and (job.imported or job.updated_us < before_us)
            if is_whole or not job.imported:
                self._expire_attempt(
                    candidate, level, _AFTER_ALL_US if is_whole else before_us, loss
                )

    def _expire_attempt(
        self, candidate: ExpiryCandidate, level: int, until_us: int, loss: Reason | None
    ) -> None:
        job, remover = candidate.job, self._remover
        with self._store.reading() as reader:
            progress = reader.rollups.progress(job.id)
            # A host's backlog can bring blocks from before what has already expired.
            since_us = candidate.expired_us - DAY_US
            kept = kept_windows(reader, job, since_us) if level == 0 else []
        # First the mark, so that no reader takes what is left for all that there was.
        remover.mark_expired(job, level, min(until_us, job.updated_us))
        if level in (0, PINNED_LEVEL):
            read = job.position if job.settled else job.judged_position
            if not job.settled and progress.saved_us > job.updated_us - _STALE_US:
                read = min(read, progress.position)
            edges_us = [since_us, *(edge for window in kept for edge in window), until_us]
            for after_us, next_us in zip(edges_us[::2], edges_us[1::2], strict=True):
                if after_us < (next_us := min(next_us, until_us)):
                    self._repeat(partial(remover.expire_blocks, job, after_us, next_us, read, loss))
        if level != PINNED_LEVEL:
            tile, part = until_us // levels.tile_us(level), progress.promoted.get(level, 0)
            self._repeat(partial(remover.expire_rollups, job, level, tile, part))
        if until_us == _AFTER_ALL_US:
            remover.mark_expired(job, level, job.updated_us + 1)
        self._has_freed = True

    def _reclaim(self, now_us: int) -> None:
        database = self._store.database
        is_due = (
            database.is_sqlite  # it costs nothing unless the file must shrink
            or self._is_in_outage()
            or abs(now_us - self._reclaimed_us) >= _RECLAIM_PERIOD_US
            or self._has_grown(self._reclaimed_at_bytes, _RECLAIMS_A_DATABASE)
        )
        if self._must_reclaim or (self._has_freed and is_due):
            self._must_reclaim, self._has_freed = True, False
            self._repeat(partial(reclaim, database, self._policy.max_bytes))
            self._must_reclaim, self._reclaimed_us = False, now_us
            self._reclaimed_at_bytes = self._counters.total().batch_bytes
        released_us = self._reserve_released_us
        if released_us is not None and abs(now_us - released_us) >= _RESERVE_PERIOD_US:
            self._reserve_released_us = None if database.restore_reserve_table() else now_us

    def _reclaim_on_full_postgresql(self, now_us: int) -> None:
        """A table can reuse only its own freed pages, so the reserve goes to the other tables.

        It is released after the vacuum, when new events no longer need it.
        """
        with suppress(UnavailableError):  # a vacuum can need room too; it is then tried again
            self._reclaim(now_us)
        self._store.database.release_reserve_table()
        self._reserve_released_us = now_us

    def _is_in_outage(self) -> bool:
        return self._store.database.availability.outage is not None

    def _has_grown(self, since_bytes: int, parts: int) -> bool:
        """Whether one of so many parts of the size limit has arrived since."""
        max_bytes = self._policy.max_bytes
        arrived_bytes = self._counters.total().batch_bytes - since_bytes
        return max_bytes is not None and arrived_bytes > max_bytes // parts

    def _repeat(self, step: Callable[[], bool]) -> None:
        """Run a step of removal until it returns False."""
        while not self._stopping.is_set():
            if not step():
                return
            time.sleep(_PAUSE_S)
        raise InterruptedError


def _next_step_us(candidate: ExpiryCandidate) -> int:
    """The time up to which events must expire for this attempt to give up some."""
    if candidate.job.imported:
        return candidate.stored_us + 1
    left_us = candidate.job.updated_us - candidate.expired_us
    return candidate.expired_us + max(_SHORTEST_STEP_US, round(left_us * _SHARE_A_STEP))
