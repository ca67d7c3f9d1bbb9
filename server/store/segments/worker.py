"""Connects a database to its bucket, and runs the background work on the objects."""

import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress

import sqlalchemy as sa

from rankwatch.server import clock
from rankwatch.server.metrics import Counters
from rankwatch.server.store.database import Database
from rankwatch.server.store.errors import (
    ObjectMissingError,
    ObjectStoreAwayError,
    ObjectStoreError,
    ObjectStoreSlowError,
    OpenError,
    UnavailableError,
)
from rankwatch.server.store.schema import segments
from rankwatch.server.store.segments.accounting import OBJECT
from rankwatch.server.store.segments.bucket import Bucket
from rankwatch.server.store.segments.collector import collect, discard
from rankwatch.server.store.segments.mover import BlockMover
from rankwatch.server.store.segments.objects import (
    UPLOAD_BYTES,
    UPLOAD_WAIT_S,
    ByteRange,
    ObjectStore,
)
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 2.0
_PAUSE_S = 0.01  # between two objects, so that ingest gets its turn at SQLite's one writer
_CHECK_WAIT_S = 3.0  # verdicts must not wait longer for a store that is away
_SAMPLED_OBJECTS = 3
_PROBE_PAUSES_US = (2_000_000, 60_000_000)
_SETTLED_US = 60_000_000  # after an outage, the store may still be finishing old uploads

_log = logging.getLogger("rankwatch")


def has_objects(database: Database) -> bool:
    with database.reading() as connection:
        return bool(connection.scalar(sa.select(sa.exists().where(segments.c.state == OBJECT))))


def open_objects(database: Database, bucket_name: str, prefix: str) -> ObjectStore:
    """Raises OpenError if the store refuses, or lacks this database's objects; not if it is away."""
    objects = ObjectStore(database, Bucket(bucket_name, prefix))
    try:
        objects.writers.submit(_check, database, objects).result(_CHECK_WAIT_S)
    except (FutureTimeoutError, ObjectStoreAwayError, ObjectStoreSlowError, UnavailableError):
        objects.takes_uploads = False
    except ObjectStoreError as error:
        objects.close()
        raise OpenError(f"--blocks: {error}") from None
    return objects


def _check(database: Database, objects: ObjectStore) -> None:
    _check_prefix(database, objects)
    _probe(database, objects, 1)
    objects.is_checked = True


def _check_prefix(database: Database, objects: ObjectStore) -> None:
    whole = sa.select(segments.c.key).where(segments.c.state == OBJECT, segments.c.dead_bytes == 0)
    with database.reading() as connection:
        keys = connection.scalars(whole.order_by(segments.c.id.desc()).limit(_SAMPLED_OBJECTS)).all()
    for key in keys:
        with suppress(ObjectMissingError):
            objects.read([ByteRange(key, 0, 1)], _CHECK_WAIT_S, ahead=False)
            return
    if keys:
        raise ObjectStoreError(
            f"this database has events in objects, such as {keys[0]}, that are not in "
            f"{objects.url}. Name the bucket and prefix that hold them, or copy them here. "
            "If they are lost, start without --blocks and delete their jobs"
        )


def _probe(database: Database, objects: ObjectStore, size_bytes: int) -> float:
    """Write, read and delete an object. Returns how long the write took."""
    began_s = time.monotonic()
    segment = objects.put(os.urandom(size_bytes))
    took_s = time.monotonic() - began_s
    try:
        with database.reading() as connection:
            key = connection.scalar(sa.select(segments.c.key).where(segments.c.id == segment))
        objects.read([ByteRange(str(key), 0, 1)], _CHECK_WAIT_S, ahead=False)
    finally:
        discard(database, objects, clock.now_us(), segment)
    return took_s


class ObjectWorker(BackgroundService):
    """Moves blocks to objects, deletes unused ones, and finds out when an outage is over."""

    def __init__(
        self, database: Database, objects: ObjectStore, counters: Counters, max_bytes: int | None
    ) -> None:
        super().__init__("objects")
        self._database = database
        self._objects = objects
        self._counters = counters
        self._max_bytes = max_bytes
        self._mover = BlockMover(database, objects)
        self._away_us = clock.now_us()
        self._probed_us = 0
        self._probe_pause_us = _PROBE_PAUSES_US[0]

    def _run(self) -> None:
        has_failed = has_more = False
        while not self._stopping.wait(_PAUSE_S if has_more else _PERIOD_S):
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
        if objects.outage is not None:
            self._away_us = now_us
            objects.ping()
        if objects.outage is not None:
            return False
        if not objects.is_checked:  # under a wrong prefix, nothing may be written or deleted
            _check_prefix(database, objects)
            objects.is_checked = True
        if not objects.takes_uploads:
            self._probe_uploads(now_us)
        try:
            has_moved = self._each(self._mover.move(now_us))
        finally:  # a store that is full takes deletes
            is_settled = abs(now_us - self._away_us) >= _SETTLED_US
            has_more = collect(database, objects, now_us, orphans=is_settled)
        has_compacted = self._each(self._mover.compact(now_us, self._max_bytes))
        return has_moved or has_more or has_compacted

    def _probe_uploads(self, now_us: int) -> None:
        """Let ingest upload again once the store is quick, so that no batch has to find out."""
        if abs(now_us - self._probed_us) < self._probe_pause_us:
            return
        shortest_us, longest_us = _PROBE_PAUSES_US
        self._probed_us, self._probe_pause_us = now_us, min(2 * self._probe_pause_us, longest_us)
        with suppress(ObjectStoreError):
            if _probe(self._database, self._objects, UPLOAD_BYTES) < UPLOAD_WAIT_S / 2:
                self._objects.takes_uploads, self._probe_pause_us = True, shortest_us

    def _each(self, steps: Iterator[None]) -> bool:
        """Run steps until the server stops. Returns whether there were any."""
        has_run = False
        for _ in steps:
            has_run = True
            if self._stopping.wait(_PAUSE_S):
                break
        return has_run
