"""The thread that moves blocks to objects, and deletes the objects that are no longer used."""

import logging
from collections.abc import Iterator

from rankwatch.server import clock
from rankwatch.server.metrics import Counters
from rankwatch.server.store.database import Database
from rankwatch.server.store.errors import (
    ObjectStoreAwayError,
    ObjectStoreError,
    UnavailableError,
)
from rankwatch.server.store.segments.collector import collect
from rankwatch.server.store.segments.mover import BlockMover
from rankwatch.server.store.segments.objects import (
    ObjectStore,
)
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 2.0
_RETRY_S = 30.0  # after a refusal; each try leaves a row behind
_PAUSE_S = 0.01  # between two objects, so that ingest gets its turn at SQLite's one writer
_SETTLED_US = 60_000_000  # after an outage, the store may still be finishing old uploads

_log = logging.getLogger("rankwatch")


class ObjectWorker(BackgroundService):
    """It has a thread of its own, so that a slow store does not hold up retention."""

    def __init__(
        self, database: Database, objects: ObjectStore, counters: Counters, max_bytes: int | None
    ) -> None:
        super().__init__("objects")
        self._database = database
        self._objects = objects
        self._counters = counters
        self._max_bytes = max_bytes
        self._mover = BlockMover(database, objects)

    def _run(self) -> None:
        has_failed = has_more = False
        while not self._stopping.wait(
            _RETRY_S if has_failed else _PAUSE_S if has_more else _PERIOD_S
        ):
            has_more = False
            try:
                has_more, has_failed = self.work(clock.now_us()), False
            except (UnavailableError, ObjectStoreAwayError):
                pass  # each outage is logged where it is found
            except ObjectStoreError as error:
                self._counters.object_failures += 1
                if not has_failed:
                    _log.warning("cannot move or remove events: %s", error)
                has_failed = True
            except Exception:
                self._counters.object_failures += 1
                if not has_failed:
                    _log.exception("cannot move or remove events; this is a bug in rankwatch")
                has_failed = True

    def work(self, now_us: int) -> bool:
        """Do one round. Returns whether the next should follow at once."""
        database, objects = self._database, self._objects
        if objects.outage is not None or not objects.is_checked:
            return False
        try:
            has_moved = self._each(self._mover.move(now_us))
        finally:  # a store that is full takes deletes
            is_settled = abs(now_us - objects.recovered_us) >= _SETTLED_US
            has_more = collect(database, objects, now_us, orphans=is_settled)
        has_compacted = self._each(self._mover.compact(now_us, self._max_bytes))
        return has_moved or has_more or has_compacted

    def _each(self, steps: Iterator[None]) -> bool:
        """Run steps until the server stops. Returns whether there were any."""
        has_run = False
        for _ in steps:
            has_run = True
            if self._stopping.wait(_PAUSE_S):
                break
        return has_run
