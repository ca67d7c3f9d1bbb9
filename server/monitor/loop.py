"""The monitor's thread: takes leases on the live attempts, and updates each one in turn.

It relies only on the store, so a restart or a takeover loses nothing that a verdict needs.
"""

import contextlib
import logging
import time

from rankwatch.server import clock
from rankwatch.server.analysis import Limits, Verdict
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import EventCache, EventReader
from rankwatch.server.monitor.job_monitor import GIVE_UP_US, JobMonitor
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.monitor.report_period import HUGE_WORLD
from rankwatch.server.store import Job, Store, SupersededError, UnavailableError
from rankwatch.server.store.leases import Leases
from rankwatch.server.worker import BackgroundService

ROUND_S = 0.25
_AFTER_A_JUMP_US = 5_000_000  # time for each host to report twice, which corrects its offset
_HUGE_LEASE_PERIOD_US = 2_000_000
_LIVE_US = 10_000_000
_RETRY_US = 2_000_000
_HELD_BACK_US = 1_000_000

_log = logging.getLogger("rankwatch")


class Monitor(BackgroundService):
    def __init__(
        self,
        store: Store,
        limits: Limits,
        counters: Counters,
        outages: OutageDetector,
        cache: EventCache,
    ) -> None:
        super().__init__("monitor")
        self.leases = Leases(store.database)
        self._counters = counters
        self._cache = cache
        self._store = store
        self._limits = limits
        self._outages = outages
        self._jumps = clock.JumpDetector()
        self._paused_until_us: int | None = 0  # None until the next round has read the clock
        self._job_monitors: dict[int, JobMonitor] = {}
        self._failed_us: dict[int, int] = {}
        self._unpublished: dict[int, tuple[int, int]] = {}  # by job: a position, and since when
        self._tried_huge_us = 0
        self._database_is_away = False
        self.has_live_jobs = False

    def _run(self) -> None:
        stopping = False
        while not stopping:  # the last round judges what came just before the end
            began_s = time.monotonic()
            stopping = self._stopping.is_set()
            self.tick()
            self._counters.monitor_cpu_s = time.thread_time()
            if not stopping:
                self._stopping.wait(max(ROUND_S / 25, began_s + ROUND_S - time.monotonic()))
        self.leases.close()

    def tick(self, now_us: int | None = None) -> None:
        """Update each of our unsettled attempts once. It never raises."""
        began_s = time.monotonic()
        self._pause_if_clock_jumped()
        # Read before the store is, so that the data is never older than the time it is judged at.
        now_us = clock.now_us() if now_us is None else now_us
        if self._paused_until_us is None:
            self._paused_until_us = now_us + _AFTER_A_JUMP_US
        is_paused = now_us < self._paused_until_us
        was_interrupted = self._outages.was_interrupted()
        delayed = self._outages.take_delayed_streams()
        for job_monitor in self._job_monitors.values():
            if was_interrupted or job_monitor.has_any_stream(delayed):
                job_monitor.resume(now_us)
        try:
            self._publish_arrivals(now_us)
            for job in self._leased_jobs(now_us):
                if is_paused or self._pause_if_clock_jumped():
                    break
                self.leases.renew()
                self._update_safely(job, now_us)
        except Exception as error:
            if not self._database_is_away:
                expected = isinstance(error, UnavailableError)
                _log.warning("the database is away (%s); retrying", error, exc_info=not expected)
            self._database_is_away = True
            self._outages.interrupt()
        else:
            if self._database_is_away:
                _log.warning("the database is back")
            self._database_is_away = False
            ended_s = self._counters.monitor_round_ended_s = time.monotonic()
            self._counters.monitor_round_s = ended_s - began_s
        self._counters.monitored_jobs = len(self._job_monitors)

    def _publish_arrivals(self, now_us: int) -> None:
        """A job whose reports wait behind another server's open transaction is not silent."""
        earlier, self._unpublished = self._unpublished, {}
        for job_id, position in self._store.publish_arrivals().items():
            known, since_us = earlier.get(job_id, (None, 0))
            since_us = since_us if known == position else now_us
            self._unpublished[job_id] = position, since_us
            if now_us - since_us >= _HELD_BACK_US and job_id in self._job_monitors:
                self._job_monitors[job_id].resume(now_us)

    def _leased_jobs(self, now_us: int) -> list[Job]:
        with self._store.reading() as reader:
            jobs = reader.unsettled_jobs()
        self.has_live_jobs = any(now_us - job.updated_us < _LIVE_US for job in jobs)
        held = self._hold(jobs, now_us)
        tokens = {job.id: job.fencing_token for job in jobs if job.id in held}
        self._job_monitors = {
            key: job_monitor
            for key, job_monitor in self._job_monitors.items()
            if tokens.get(key) == job_monitor.fencing_token
        }
        self._failed_us = {key: each for key, each in self._failed_us.items() if key in held}
        self._cache.keep_only(held)
        return [job for job in jobs if job.id in held]

    def _hold(self, jobs: list[Job], now_us: int) -> set[int]:
        """Take the free leases, and return the ids of all jobs that are ours.

        A server that has a huge job is slow to take another, so that a free replica gets it.
        """
        huge = {job.id for job in jobs if job.world_size >= HUGE_WORLD}
        held = self.leases.hold({job.id for job in jobs} - (huge - self.leases.held))
        if huge.isdisjoint(held) or abs(now_us - self._tried_huge_us) >= _HUGE_LEASE_PERIOD_US:
            self._tried_huge_us = now_us
            self.leases.take_one(sorted(huge - held))
        return self.leases.held

    def _pause_if_clock_jumped(self) -> bool:
        """Start over if our clock was set: times from before and after cannot be compared."""
        if not self._jumps.has_jumped():
            return False
        _log.warning("this machine's clock has jumped; verdicts pause for a few seconds")
        self._job_monitors, self._paused_until_us = {}, None
        return True

    def _update_safely(self, job: Job, now_us: int) -> None:
        failed_us = self._failed_us.get(job.id)
        if failed_us is not None and 0 <= now_us - failed_us < _RETRY_US:
            return
        job_monitor = self._job_monitors.pop(job.id, None)
        try:
            if job_monitor is None:
                fenced = self.leases.fence(job.id)
                events = EventReader(self._store, self._cache, job.id)
                job_monitor = JobMonitor(events, self._counters, fenced, self._limits, now_us)
            if not job_monitor.update(job, now_us):
                self._job_monitors[job.id] = job_monitor
        except SupersededError:
            pass  # the next round shows whose job it is
        except UnavailableError:
            raise
        except Exception:
            self._counters.monitor_failures += 1
            self._counters.incidents.add(job.id, "analysis_failed")
            self._failed_us[job.id] = now_us
            if failed_us is None:
                _log.exception("cannot judge job %r; this is a bug in rankwatch", job.name)
            self._save_failure(job, now_us)
        else:
            self._failed_us.pop(job.id, None)

    def _save_failure(self, job: Job, now_us: int) -> None:
        """Set the status to `unknown`, so that a job which is not analysed is not `healthy`."""
        note = "rankwatch failed to analyse this job; the server's log has the error."
        verdict = Verdict(status="unknown", records=[], note=note)
        give_up = now_us - job.updated_us > GIVE_UP_US
        position = job.position if give_up else job.judged_position
        with contextlib.suppress(SupersededError):
            self._store.save_verdict(job.id, verdict, position, settle=give_up)
