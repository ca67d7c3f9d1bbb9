"""Keeps a bug in a job's rollups from stopping its verdicts."""

import logging
from collections.abc import Callable

from rankwatch.server.metrics import Counters
from rankwatch.server.rollups.writer import RollupWriter
from rankwatch.server.store import Job, Store, SupersededError, UnavailableError

_log = logging.getLogger("rankwatch")


class ContainedRollups:
    def __init__(self, store: Store, counters: Counters, job: Job) -> None:
        self._counters = counters
        self._job = job
        self.writer: RollupWriter | None = None  # None once it has failed
        try:
            self.writer = RollupWriter(store, job, counters.incidents)
        except Exception as error:
            self._stop(error)
        self.first_position = self.writer.position if self.writer else 0

    def run(self, action: Callable[[RollupWriter], None]) -> None:
        if self.writer is not None:
            try:
                action(self.writer)
            except Exception as error:
                self._stop(error)

    def _stop(self, error: Exception) -> None:
        if isinstance(error, UnavailableError | SupersededError):
            raise error
        _log.exception("cannot sum up job %r; this is a bug in rankwatch", self._job.name)
        self._counters.monitor_failures += 1
        self._counters.incidents.add(self._job.id, "rollups_failed")
        self.writer = None
