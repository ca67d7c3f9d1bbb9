"""Packs blocks into large objects: those in the database, and those left in half-dead objects."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import sqlalchemy as sa

from rankwatch.server.store.database import Database, upsert
from rankwatch.server.store.errors import ObjectMissingError, ObjectStoreSlowError
from rankwatch.server.store.rows import Block
from rankwatch.server.store.schema import DELETED_NAME, blocks, jobs, move_progress
from rankwatch.server.store.segments import accounting
from rankwatch.server.store.segments.accounting import OBJECT, PLACE_COLUMNS, Place
from rankwatch.server.store.segments.loader import BLOCKS, BlockLoader
from rankwatch.server.store.segments.objects import ObjectStore
from rankwatch.server.store.segments.placement import adopt

OBJECT_BYTES = 8 << 20
LONGEST_WAIT_US = 300_000_000  # for a running job's blocks to fill an object
_OBJECT_BLOCKS = 4000  # bounds the transaction, which on SQLite keeps ingest waiting
_OBJECTS_TO_COMPACT = 64
_LEASE_US = 60_000_000
_PATIENCE_S = 60.0
_SIZE = sa.func.coalesce(blocks.c.size_bytes, sa.func.length(blocks.c.data))
_IN_DATABASE = blocks.c.segment_start.is_(None)
_MOVED = sa.func.coalesce(move_progress.c.position, 0)
_UNMOVED_JOBS = (
    sa.select(jobs.c.id, jobs.c.position, jobs.c.settled, _MOVED)
    .select_from(jobs.outerjoin(move_progress))
    .where(jobs.c.position > _MOVED, jobs.c.name != DELETED_NAME)
    .order_by(jobs.c.id)
)
_RELOCATE = (
    blocks.update()
    .where(blocks.c.job_id == sa.bindparam("job"), blocks.c.position == sa.bindparam("at"))
    .values(data=b"")
)


@dataclass
class _Backlog:
    """An attempt's blocks that are in the database, after `moved` and up to `counted`."""

    moved: int
    counted: int
    seen: int  # the attempt's position a round ago; the monitor may yet want to read what follows
    since_us: int
    size_bytes: int = 0


class BlockMover:
    """Several servers may run one. Each method raises ObjectStoreError or UnavailableError."""

    def __init__(self, database: Database, objects: ObjectStore) -> None:
        self._database = database
        self._objects = objects
        self._backlogs: dict[int, _Backlog] = {}

    def move(self, now_us: int) -> Iterator[None]:
        """Write at most one object for each attempt whose blocks are due, yielding after each."""
        with self._database.reading() as connection:
            unmoved = connection.execute(_UNMOVED_JOBS).all()
        self._backlogs = {row.id: b for row in unmoved if (b := self._backlogs.get(row.id))}
        for job_id, position, settled, moved in unmoved:
            backlog = self._backlogs.get(job_id)
            if backlog is None or backlog.moved != moved:  # another server has moved some
                seen = max(moved, backlog.seen if backlog else 0)
                backlog = self._backlogs[job_id] = _Backlog(moved, moved, seen, now_us)
            self._count(job_id, backlog, position if settled else backlog.seen)
            backlog.seen = position
            is_old = abs(now_us - backlog.since_us) >= LONGEST_WAIT_US
            is_due = settled or is_old or backlog.size_bytes >= OBJECT_BYTES
            if is_due and backlog.counted > moved and self._lease(job_id, moved, now_us):
                self._move_some(job_id, backlog, now_us)
                yield

    def compact(self, now_us: int, max_bytes: int | None) -> Iterator[None]:
        """Copy what is left in some sparse objects to new ones, yielding after each."""
        with self._database.reading() as connection:
            sparse = accounting.sparse(connection, OBJECT, now_us, max_bytes)
            query = sa.select(*blocks.c["job_id", "position", "size_bytes"])
            query = query.where(blocks.c.segment.in_(sparse[:_OBJECTS_TO_COMPACT]))
            by_job = defaultdict(list)
            for job_id, position, size_bytes in sorted(connection.execute(query)):
                by_job[job_id].append((position, size_bytes))
        missing = None
        for job_id, left in by_job.items():
            try:
                while left:
                    some = _one_object(left)
                    self._pack(job_id, [position for position, _ in some])
                    left = left[len(some) :]
                    yield
            except ObjectMissingError as error:  # it must not hold up the other attempts
                missing = error
        if missing is not None:
            raise missing

    def _count(self, job_id: int, backlog: _Backlog, until: int) -> None:
        if until > backlog.counted:
            query = sa.select(sa.func.sum(_SIZE)).where(*_between(job_id, backlog.counted, until))
            with self._database.reading() as connection:
                backlog.size_bytes += int(connection.scalar(query) or 0)
            backlog.counted = until

    def _lease(self, job_id: int, moved: int, now_us: int) -> bool:
        """Keep other servers from writing the same object. Nothing but waste depends on it."""
        is_free = (
            f"move_progress.position = {moved:d} AND move_progress.leased_until_us "
            f"NOT BETWEEN {now_us:d} AND {now_us + 2 * _LEASE_US:d}"
        )
        row = {"job_id": job_id, "position": moved, "leased_until_us": now_us + _LEASE_US}
        with self._database.writing() as connection:
            accounting.lock_blocks(connection, job_id)
            if not connection.scalar(sa.select(jobs.c.name).where(jobs.c.id == job_id)):
                return False
            take = upsert(connection.dialect.name, move_progress, is_free)
            return connection.scalar(take.returning(move_progress.c.job_id), row) is not None

    def _move_some(self, job_id: int, backlog: _Backlog, now_us: int) -> None:
        query = sa.select(blocks.c.position, _SIZE).order_by(blocks.c.position)
        query = query.where(*_between(job_id, backlog.moved, backlog.counted))
        try:
            with self._database.reading() as connection:
                found = [
                    (row[0], row[1]) for row in connection.execute(query.limit(_OBJECT_BLOCKS))
                ]
            some = _one_object(found)
            self._pack(job_id, [position for position, _ in some])
            if len(some) == len(found) < _OBJECT_BLOCKS:
                backlog.moved, backlog.size_bytes, backlog.since_us = backlog.counted, 0, now_us
            else:
                backlog.moved = some[-1][0]
                backlog.size_bytes -= sum(size_bytes for _, size_bytes in some)
        finally:
            done = move_progress.update().values(position=backlog.moved, leased_until_us=0)
            with self._database.writing() as connection:
                connection.execute(done.where(move_progress.c.job_id == job_id))

    def _pack(self, job_id: int, positions: Sequence[int]) -> None:
        """Write these blocks as one object, and then point those that still exist at it."""
        chosen = (blocks.c.job_id == job_id, blocks.c.position.in_(positions))
        loader = BlockLoader(self._database, self._objects, _PATIENCE_S)
        with self._database.reading() as connection:
            found = loader.load(connection, job_id, BLOCKS.where(*chosen).order_by("position"))
        if not found:
            return
        segment = self._objects.put(b"".join(block.data for block in found))
        places = _places_in(segment, found)
        with self._database.writing() as connection:
            accounting.lock_blocks(connection, job_id)
            old = connection.execute(sa.select(blocks.c.position, *PLACE_COLUMNS).where(*chosen))
            old_places = {row[0]: Place(*row[1:]) for row in old}
            rows = [{"job": job_id, "at": at} | places[at]._asdict() for at in old_places]
            used_bytes = sum(places[at].size_bytes or 0 for at in old_places)
            if not adopt(connection, segment, used_bytes):
                raise ObjectStoreSlowError(f"an object took too long to reach {self._objects.url}")
            if rows:
                connection.execute(_RELOCATE, rows)
            accounting.release(connection, old_places.values())


def _between(job_id: int, after: int, until: int) -> list[sa.ColumnElement[bool]]:
    return [blocks.c.job_id == job_id, blocks.c.position.between(after + 1, until), _IN_DATABASE]


def _one_object(sizes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The first of these positions and sizes, as many as fill an object."""
    totals = accumulate(size_bytes for _, size_bytes in sizes[:_OBJECT_BLOCKS])
    count = next((n for n, total in enumerate(totals, 1) if total >= OBJECT_BYTES), _OBJECT_BLOCKS)
    return sizes[:count]


def _places_in(segment: int, found: Sequence[Block]) -> dict[int, Place]:
    starts = accumulate((len(block.data) for block in found), initial=0)
    return {
        block.position: Place(segment, start, len(block.data))
        for block, start in zip(found, starts, strict=False)
    }
