"""Checks the object store: at the start, and then from a thread in each process that uses it."""

import logging
import os
import time
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress

import sqlalchemy as sa

from rankwatch.server import clock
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
from rankwatch.server.store.segments.collector import discard
from rankwatch.server.store.segments.objects import (
    UPLOAD_BYTES,
    UPLOAD_WAIT_S,
    ByteRange,
    ObjectStore,
)
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 1.0
_PING_PERIOD_S = 10.0  # while it is up
_CHECK_WAIT_S = 2.0  # verdicts must not wait longer for a store that is away
_SAMPLED_OBJECTS = 3
_PROBE_PAUSES_S = (1.0, 60.0)

_log = logging.getLogger("rankwatch")


def has_objects(database: Database) -> bool:
    with database.reading() as connection:
        return bool(connection.scalar(sa.select(sa.exists().where(segments.c.state == OBJECT))))


def open_objects(database: Database, bucket_name: str, prefix: str) -> ObjectStore:
    """Raises OpenError if the store refuses or lacks this database's objects, not if it is away."""
    objects = ObjectStore(database, Bucket(bucket_name, prefix))
    try:
        objects.writers.submit(objects.ping).result(_CHECK_WAIT_S)
        _check_prefix(database, objects)
        _probe(database, objects, 1)
    except (FutureTimeoutError, ObjectStoreAwayError, ObjectStoreSlowError, UnavailableError):
        objects.takes_uploads = False
    except ObjectStoreError as error:
        objects.close()
        raise OpenError(f"--blocks: {error}") from None
    return objects


def _check_prefix(database: Database, objects: ObjectStore) -> None:
    """Under a wrong prefix nothing may be written, and a delete would seem to succeed."""
    whole = sa.select(segments.c.key).where(segments.c.state == OBJECT, segments.c.dead_bytes == 0)
    with database.reading() as connection:
        keys = connection.scalars(
            whole.order_by(segments.c.id.desc()).limit(_SAMPLED_OBJECTS)
        ).all()
    for key in keys:
        with suppress(ObjectMissingError):
            objects.read([ByteRange(key, 0, 1)], _CHECK_WAIT_S, ahead=False)
            keys = []
            break
    if keys:
        raise ObjectStoreError(
            f"this database has events in objects, such as {keys[0]}, that are not in "
            f"{objects.url}. Name the bucket and prefix that hold them, or copy them here. "
            "If they are lost, start without --blocks and delete their jobs"
        )
    objects.is_checked = True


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


class HealthCheck(BackgroundService):
    """Finds out when the store is back and quick, so that no batch and no reader has to."""

    def __init__(self, database: Database, objects: ObjectStore) -> None:
        super().__init__("object-health")
        self._database = database
        self._objects = objects

    def stop(self) -> None:
        self._stopping.set()  # it has nothing to finish, and may be waiting for a frozen store

    def _run(self) -> None:
        objects, (shortest_s, longest_s) = self._objects, _PROBE_PAUSES_S
        pinged_s = probed_s = time.monotonic()
        pause_s = shortest_s
        while not self._stopping.wait(_PERIOD_S):
            if objects.outage is not None or time.monotonic() - pinged_s >= _PING_PERIOD_S:
                objects.ping()
                pinged_s = time.monotonic()
            if objects.outage is not None or (objects.takes_uploads and objects.is_checked):
                pause_s = shortest_s
            elif time.monotonic() - probed_s >= pause_s:
                self._try_uploads(is_first=pause_s == shortest_s)
                probed_s, pause_s = time.monotonic(), min(2 * pause_s, longest_s)

    def _try_uploads(self, *, is_first: bool) -> None:
        database, objects = self._database, self._objects
        try:
            if not objects.is_checked:
                _check_prefix(database, objects)
            if (took_s := _probe(database, objects, UPLOAD_BYTES)) >= UPLOAD_WAIT_S / 2:
                raise ObjectStoreSlowError(f"a write to {objects.url} took {took_s:.1f} s")
            objects.takes_uploads = True
        except (UnavailableError, ObjectStoreAwayError):
            pass  # each outage is logged where it is found
        except ObjectStoreError as error:
            if is_first:
                _log.warning("new events go to the database first: %s", error)
