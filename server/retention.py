"""Keeps the database within its age and its size, and frees the room of deleted jobs.

Events expire first, with the finest rollups. Each of the next three levels stays eight times as
long as the one before. The coarser ones, the findings and the events around them stay with the job.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rankwatch.server import clock
from rankwatch.server.rollups import levels
from rankwatch.server.store import Job, Reader, Store, UnavailableError
from rankwatch.server.store.removal import Aging, Remover
from rankwatch.server.store.space import reclaim, used_bytes

AROUND_FINDINGS_US = 60_000_000
SPARED_US = 300_000_000  # no limit on size takes events younger than this
_DAY_US = 86_400_000_000
_EXPIRING_LEVELS = 4
_LONGER_A_LEVEL = 8
_PERIOD_S = 5.0
_PAUSE_S = 0.002  # between transactions, so that ingest gets its turn at SQLite's one writer
_RECLAIM_PERIOD_US = 30_000_000
_STALE_US = 3_600_000_000  # rollups that have not moved for this long are not waited for
_SHARE_A_STEP = 0.05
_BEFORE_ALL_US = -(1 << 60)

_log = logging.getLogger("rankwatch")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """None stands for no limit."""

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
        return (
            f"Events are kept {', or '.join(limits)}. The heatmap, the totals, the findings and "
            f"the events around each finding stay {jobs_stay}."
        )


def _days(days: float) -> str:
    return f"{days:g} day{'' if days == 1 else 's'}"


def kept_windows(reader: Reader, job: Job, start_us: int) -> list[tuple[int, int]]:
    """The stretches whose events stay, in order and apart, from about `start_us` on.

    A hang is found some time after the last events, and those are the ones that explain it.
    """
    windows: list[tuple[int, int]] = []
    for quiet_us, opened_us in reader.shelf.before_findings(job.id, start_us - AROUND_FINDINGS_US):
        first_us, last_us = quiet_us - AROUND_FINDINGS_US, opened_us + AROUND_FINDINGS_US
        while windows and first_us <= windows[-1][1]:
            first_us = min(first_us, windows.pop()[0])
        windows.append((first_us, last_us))
    return windows


class Sweeper:
    """A `Service`. Each server runs one, and they do not get in each other's way."""

    def __init__(self, store: Store, policy: Policy) -> None:
        self._store = store
        self._policy = policy
        self._remover = Remover(store.database)
        self._has_freed = self._has_warned = False
        self._reclaimed_us = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankwatch-retention", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=10)

    def _run(self) -> None:
        has_failed = False
        while not self._stopping.wait(_PERIOD_S):
            try:
                self.sweep(clock.now_us())
                has_failed = False
            except (UnavailableError, InterruptedError):
                pass  # the monitor tells of an outage, and the next sweep goes on from here
            except Exception:
                if not has_failed:
                    _log.exception("cannot remove old data; this is a bug in rankwatch")
                has_failed = True

    def sweep(self, now_us: int) -> None:
        policy, remover = self._policy, self._remover
        if policy.keep_jobs_days:
            for job in remover.idle_jobs(now_us - round(policy.keep_jobs_days * _DAY_US)):
                remover.delete(job)
        for job in remover.deleted_jobs():
            self._repeat(partial(remover.purge, job))
            self._has_freed = True
        if policy.keep_events_days:
            self._expire(now_us, round(policy.keep_events_days * _DAY_US))
        if policy.max_bytes:
            self._shrink(now_us, policy.max_bytes)
        if self._has_freed and abs(now_us - self._reclaimed_us) >= _RECLAIM_PERIOD_US:
            self._repeat(partial(reclaim, self._store.database))
            self._has_freed, self._reclaimed_us = False, now_us

    def _shrink(self, now_us: int, max_bytes: int) -> None:
        """Shorten the age of events a little at a time, until the data fits."""
        before_us, latest_us = _BEFORE_ALL_US, now_us - SPARED_US
        while (used := used_bytes(self._store.database)) > max_bytes:
            if before_us == latest_us:
                if not self._has_warned:
                    _log.warning(
                        "the database holds %.3g GB, more than --max-size, and no more events "
                        "can expire; delete jobs, or set --keep-jobs or a larger --max-size",
                        used / 1e9,
                    )
                self._has_warned = True
                return
            steps_us = map(_next_step_us, self._remover.aging(0, latest_us))
            before_us = min(
                (us for us in steps_us if before_us < us < latest_us), default=latest_us
            )
            self._expire(now_us, now_us - before_us)
        self._has_warned = False

    def _expire(self, now_us: int, age_us: int) -> None:
        for level in range(_EXPIRING_LEVELS):
            before_us = max(_BEFORE_ALL_US, now_us - age_us * _LONGER_A_LEVEL**level)
            for aging in self._remover.aging(level, before_us):
                job = aging.job
                # An import is as old as its arrival, whatever the times in its files.
                is_whole = job.settled and (job.imported or job.updated_us < before_us)
                if is_whole or not job.imported:
                    self._expire_level(aging, level, None if is_whole else before_us)

    def _expire_level(self, aging: Aging, level: int, before_us: int | None) -> None:
        """Without `before_us`, all of the level goes."""
        job, remover = aging.job, self._remover
        until_us = -_BEFORE_ALL_US if before_us is None else before_us
        with self._store.reading() as reader:
            progress = reader.rollups.progress(job.id)
            # A host's backlog can bring blocks from before what has already expired.
            since_us = aging.expired_us - _DAY_US
            kept = kept_windows(reader, job, since_us) if level == 0 else []
        # First the mark, so that no reader takes what is left for all that there was.
        remover.mark_expired(job, level, min(until_us, job.updated_us))
        if level == 0:
            read = job.position if job.settled else job.judged_position
            if not job.settled and progress.saved_us > job.updated_us - _STALE_US:
                read = min(read, progress.position)
            edges_us = [since_us, *(edge for window in kept for edge in window), until_us]
            for after_us, next_us in zip(edges_us[::2], edges_us[1::2], strict=True):
                if after_us < (next_us := min(next_us, until_us)):
                    self._repeat(partial(remover.expire_blocks, job, after_us, next_us, read))
        tile, part = until_us // levels.tile_us(level), progress.promoted.get(level, 0)
        self._repeat(partial(remover.expire_rollups, job, level, tile, part))
        if before_us is None:
            remover.mark_expired(job, level, job.updated_us + 1)
        self._has_freed = True

    def _repeat(self, step: Callable[[], bool]) -> None:
        while not self._stopping.is_set():
            if not step():
                return
            time.sleep(_PAUSE_S)
        raise InterruptedError


def _next_step_us(aging: Aging) -> int:
    """The time up to which events must expire for this attempt to give up some."""
    if aging.job.imported:
        return aging.stored_us + 1
    left_us = aging.job.updated_us - aging.expired_us
    return aging.expired_us + max(1_000_000, round(left_us * _SHARE_A_STEP))
