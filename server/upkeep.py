"""The thread that finishes what ingest leaves behind, and watches the other replicas."""

import logging
import time

from rankwatch.server import clock
from rankwatch.server.incidents import IncidentLog
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.store import Store, UnavailableError
from rankwatch.server.store.arrivals import end_stuck_writers
from rankwatch.server.store.presence import Presence
from rankwatch.server.store.range_summaries import expire_summaries
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 0.5
_CLEANING_PERIOD_S = 2.0

_log = logging.getLogger("rankwatch")


class Upkeep(BackgroundService):
    """Given `incidents`, it also saves those, in a process that has no ingest thread to do so."""

    def __init__(
        self, store: Store, outages: OutageDetector, incidents: IncidentLog | None = None
    ) -> None:
        super().__init__("upkeep")
        self._store = store
        self._outages = outages
        self._incidents = incidents
        self._presence = Presence(store.database)
        self._cleaned_s = time.monotonic()

    def _run(self) -> None:
        has_failed = is_last = False
        while not is_last:
            is_last = self._stopping.wait(_PERIOD_S)
            try:
                self._step()
                has_failed = False
            except UnavailableError:
                pass  # the monitor tells of an outage
            except Exception:
                if not has_failed:
                    _log.exception("the upkeep failed; this is a bug in rankwatch")
                has_failed = True
        self._presence.close()

    def _step(self) -> None:
        store, database = self._store, self._store.database
        if not database.is_sqlite and self._presence.report(is_behind=self._outages.is_behind()):
            self._outages.interrupt()  # nobody can tell which hosts report to that server
        if time.monotonic() - self._cleaned_s >= _CLEANING_PERIOD_S:
            self._cleaned_s = time.monotonic()
            if not database.is_sqlite:
                end_stuck_writers(database)
            expire_summaries(database, clock.now_us())
        if database.availability.outage is None:  # a failed try would prolong it
            store.publish_arrivals()
            if self._incidents is not None:
                store.save_incidents(self._incidents)
