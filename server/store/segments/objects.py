"""Writes and reads objects in threads of its own, so that no caller has to wait for the store."""

import logging
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

from rankwatch.server import clock
from rankwatch.server.store.database import Database
from rankwatch.server.store.errors import (
    ObjectMissingError,
    ObjectStoreAwayError,
    ObjectStoreError,
    ObjectStoreSlowError,
)
from rankwatch.server.store.schema import segments
from rankwatch.server.store.segments.accounting import UPLOADING
from rankwatch.server.store.segments.bucket import CONNECTIONS, Bucket

Result = TypeVar("Result")

ORPHAN_AFTER_US = 600_000_000
UPLOAD_BYTES = 512 << 10  # ingest puts an object of its own for at least so many
UPLOAD_WAIT_S = 1.0  # and waits so long for it
_GAP_BYTES = 128 << 10  # reading so much more is cheaper than another request
_AHEAD_BYTES = 2 << 20
_CACHE_BYTES = 64 << 20
_CACHE_RANGES = 512
# Each holds a connection to the database meanwhile, and ingest must always get one.
_MAX_WAITING_READERS = 12

_log = logging.getLogger("rankwatch")


class ByteRange(NamedTuple):
    key: str
    start: int
    end: int

    def covers(self, other: "ByteRange") -> bool:
        return self.key == other.key and self.start <= other.start and other.end <= self.end


class ObjectStore:
    """A bucket with a circuit breaker: during an outage, reads fail at once until a ping passes."""

    def __init__(self, database: Database, bucket: Bucket) -> None:
        self.url = bucket.url
        self.outage: str | None = None  # its cause
        self.recovered_us = clock.now_us()  # when the last one ended
        self.takes_uploads = True  # from ingest; false after one failed or was late
        self.is_checked = False  # to hold the objects that the database knows
        self.writers = ThreadPoolExecutor(CONNECTIONS, "rankwatch-put")
        self._database = database
        self._bucket = bucket
        self._is_closed = False
        self._readers = ThreadPoolExecutor(CONNECTIONS, "rankwatch-get")
        self._waiting_readers = threading.Semaphore(_MAX_WAITING_READERS)
        self._lock = threading.Lock()
        self._cache: OrderedDict[ByteRange, Future[bytes]] = OrderedDict()

    def put(self, data: bytes) -> int:
        """Write an object, and return its segment. It is an orphan until a block refers to it."""
        self._check_reachable()
        key = f"{time.strftime('%Y-%m-%d', time.gmtime())}/{secrets.token_hex(16)}.blocks"
        began_us = clock.now_us()
        row = segments.insert().values(
            state=UPLOADING,
            key=key,
            size_bytes=len(data),
            dead_bytes=len(data),
            changed_us=began_us,
        )
        with self._database.writing() as connection:
            segment: int = connection.execute(row.returning(segments.c.id)).scalar_one()
        self._request(lambda: self._bucket.put(key, data))
        if clock.now_us() - began_us > ORPHAN_AFTER_US // 2:  # its row may be gone already
            self.delete(key)
            raise ObjectStoreSlowError(f"an object took too long to reach {self.url}")
        return segment

    def delete(self, key: str) -> None:
        self._request(lambda: self._bucket.delete(key))

    def ping(self) -> None:
        """Begin or end an outage, by whether the store answers. A refusal is an answer too."""
        try:
            self._bucket.ping()
        except ObjectStoreAwayError as error:
            self._begin_outage(str(error))
            return
        except ObjectStoreError:
            pass
        if self.outage is not None and not self._is_closed:
            self.outage, self.recovered_us = None, clock.now_us()
            _log.warning("the object store is back")

    def read(self, wanted: Sequence[ByteRange], wait_s: float, *, ahead: bool) -> list[bytes]:
        """The bytes of each range. With `ahead`, what follows them is cached too.

        Raises ObjectStoreSlowError after `wait_s`. The requests go on, for the next call.
        """
        sources = self._start_reads(wanted, _AHEAD_BYTES if ahead else 0)
        if running := {future for _, future in sources.values() if not future.done()}:
            if not self._waiting_readers.acquire(blocking=False):
                raise ObjectStoreSlowError(f"too many readers are waiting for {self.url}")
            try:
                wait(running, max(0, wait_s), "FIRST_EXCEPTION")
            finally:
                self._waiting_readers.release()
        for _, future in sources.values():
            if future.done() and isinstance(error := future.exception(), ObjectStoreError):
                raise type(error)(str(error))  # a new one, since other threads raise it too
        if not all(future.done() for future in running):
            raise ObjectStoreSlowError(f"{self.url} is too slow")
        found = []
        for each in wanted:
            source, future = sources[each]
            found.append(future.result()[each.start - source.start : each.end - source.start])
            if len(found[-1]) != each.end - each.start:
                raise ObjectMissingError(f"the object {self.url}/{each.key} is cut short")
        return found

    def reopened(self) -> "ObjectStore":
        """The same store with threads and connections of its own, for a process after a fork."""
        other = ObjectStore(self._database, Bucket(self._bucket.name, self._bucket.prefix))
        other.is_checked = self.is_checked
        return other

    def close(self) -> None:
        self._is_closed = True
        self.outage = "the server is stopping"  # so that queued requests fail at once
        self.writers.shutdown(wait=False)
        self._readers.shutdown(wait=False)
        self._bucket.close()

    def _start_reads(
        self, wanted: Sequence[ByteRange], ahead_bytes: int
    ) -> dict[ByteRange, tuple[ByteRange, Future[bytes]]]:
        """For each range, the larger one that holds it, which is cached or has been asked for."""
        sources = {}
        with self._lock:
            cache = self._cache
            by_key: dict[str, list[ByteRange]] = {}
            for cached, future in list(cache.items()):
                if future.done() and future.exception():
                    del cache[cached]
                else:
                    by_key.setdefault(cached.key, []).append(cached)
            lacking = [e for e in wanted if not any(c.covers(e) for c in by_key.get(e.key, ()))]
            if lacking:
                self._check_reachable()
            for each in coalesce(lacking, ahead_bytes):
                cache[each] = self._readers.submit(self._get, each)
                by_key.setdefault(each.key, []).append(each)
            for each in wanted:
                source = next(cached for cached in by_key[each.key] if cached.covers(each))
                sources[each] = source, cache[source]
                cache.move_to_end(source)
            size_bytes = sum(each.end - each.start for each in cache)
            while size_bytes > _CACHE_BYTES or len(cache) > _CACHE_RANGES:
                oldest, _ = cache.popitem(last=False)
                size_bytes -= oldest.end - oldest.start
        return sources

    def _get(self, wanted: ByteRange) -> bytes:
        return self._request(lambda: self._bucket.get(*wanted))

    def _request(self, send: Callable[[], Result]) -> Result:
        self._check_reachable()
        try:
            return send()
        except ObjectStoreAwayError as error:
            self._begin_outage(str(error))
            raise

    def _begin_outage(self, cause: str) -> None:
        with self._lock:
            is_news = self.outage is None
            self.outage, self.takes_uploads = cause, False
        if is_news:
            _log.warning("the object store is away (%s); new events stay in the database", cause)

    def _check_reachable(self) -> None:
        if (outage := self.outage) is not None:
            raise ObjectStoreAwayError(outage)


def coalesce(ranges: Iterable[ByteRange], least_bytes: int = 0) -> list[ByteRange]:
    """Fewer ranges that cover these, each at least `least_bytes` long."""
    merged: list[ByteRange] = []
    for each in sorted(ranges):
        if merged and each.key == merged[-1].key and each.start <= merged[-1].end + _GAP_BYTES:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, each.end))
        else:
            merged.append(each._replace(end=max(each.end, each.start + least_bytes)))
    return merged
