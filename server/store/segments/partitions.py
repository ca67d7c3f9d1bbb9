"""Opens and drops PostgreSQL's partitions, each of which holds the blocks of one stretch of time.

Ingest and readers name the partition that they use. So none of them waits for another one's drop.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from rankwatch.server import clock
from rankwatch.server.store.database import Database, lock_name
from rankwatch.server.store.schema import blocks, segments
from rankwatch.server.store.segments import accounting
from rankwatch.server.store.segments.accounting import OPEN_PARTITION, PARTITION, partition_name

_PARTS = 128  # of the size limit, and of the time for which events are kept
_SIZES_BYTES = (256 << 10, 4 << 30)
_AGES_US = (60_000_000, 86_400_000_000)
_DRAINED_BYTES = 64 << 20  # an open partition is closed once so much of it is dead, and half
_AT_ONCE = 64
_BLOCKS_AT_ONCE = 200
_REOPEN_S = 2.0
_LOCK_WAIT = "SET LOCAL lock_timeout = '50ms'"
_LOCK_NOT_AVAILABLE = "55P03"
_OPEN = sa.select(*segments.c["id", "size_bytes", "dead_bytes", "opened_us"]).where(
    segments.c.state == OPEN_PARTITION
)


class Partitions:
    """Every step can be repeated, so several servers may take the same one."""

    def __init__(self, database: Database, max_bytes: int | None, keep_us: int | None) -> None:
        self._database = database
        self._max_bytes = max_bytes
        self._full_bytes = _part_of(max_bytes, *_SIZES_BYTES)
        self._full_us = _part_of(keep_us, *_AGES_US)
        self._reopened_s = -_REOPEN_S

    def rotate(self, now_us: int) -> None:
        """Open a new partition if the open one is large or old enough."""
        with self._database.reading() as connection:
            segment, reopened_bytes, dead_bytes, opened_us = connection.execute(_OPEN).one()
            size_bytes = _file_bytes(connection, segment)
        is_due = (
            size_bytes >= max(self._full_bytes, reopened_bytes + 1)
            or now_us - opened_us >= self._full_us
            or dead_bytes >= max(_DRAINED_BYTES, size_bytes // 2)
        )
        if not (is_due and size_bytes):
            return
        with self._changing() as connection:
            if _close(connection, segment):
                row = segments.insert().values(
                    state=OPEN_PARTITION, size_bytes=0, dead_bytes=0, changed_us=0, opened_us=now_us
                )
                new = connection.execute(row.returning(segments.c.id)).scalar_one()
                name = partition_name(new)
                # Attaching takes a weaker lock on the parent than PARTITION OF does.
                connection.exec_driver_sql(f"CREATE TABLE {name} (LIKE block_data INCLUDING ALL)")
                connection.exec_driver_sql(
                    f"ALTER TABLE block_data ATTACH PARTITION {name} FOR VALUES IN ({new:d})"
                )

    def drop_unused(self) -> None:
        with self._database.reading() as connection:
            found = accounting.unused(connection, PARTITION, _AT_ONCE)
        for segment in found:
            with self._changing() as connection:
                own = (segments.c.id == segment, segments.c.state == PARTITION)
                if (
                    connection.scalar(sa.select(segments.c.id).where(*own).with_for_update())
                    is None
                ):
                    continue
                # Only with the row's lock is it sure that no transaction still adds a block.
                if connection.execute(segments.delete().where(*own, accounting.IS_UNUSED)).rowcount:
                    connection.exec_driver_sql(f"DROP TABLE {partition_name(segment)}")

    def sparse(self, now_us: int) -> list[int]:
        with self._database.reading() as connection:
            return accounting.sparse(connection, PARTITION, now_us, self._max_bytes)

    def evacuate(self, segment: int) -> bool:
        """Copy some of a partition's blocks into their own rows. Returns whether more are left."""
        inside = sa.select(*blocks.c["job_id", "position", "size_bytes"])
        inside = inside.where(blocks.c.segment == segment).limit(_BLOCKS_AT_ONCE)
        with self._database.deleting() as connection:
            if (first := connection.execute(inside.limit(1)).first()) is None:
                return False
            accounting.lock_blocks(connection, first.job_id)
            rows = connection.execute(inside.where(blocks.c.job_id == first.job_id)).all()
            if rows:  # which the lock keeps in this partition, so that it cannot be dropped
                connection.exec_driver_sql(
                    "UPDATE blocks SET segment = NULL, size_bytes = NULL, data = "
                    f"(SELECT data FROM {partition_name(segment)} AS source WHERE "
                    "(source.job_id, source.position) = (blocks.job_id, blocks.position)) "
                    "WHERE job_id = %s AND position = ANY(%s::bigint[])",
                    (first.job_id, [row.position for row in rows]),
                )
            places = (accounting.Place(segment, None, row.size_bytes) for row in rows)
            accounting.release(connection, places)
        return True

    def make_room(self) -> bool:
        """On a full disk, let new blocks use the room that a deleted job left in a partition.

        Returns whether it reopened one, which must then be vacuumed.
        """
        self.drop_unused()
        outage = self._database.availability.outage
        if outage is None or "No space left" not in outage.cause:
            return False
        if outage.last_failure_s < self._reopened_s + _REOPEN_S:  # the last one may still do
            return False
        emptiest = sa.select(segments.c.id).where(
            segments.c.state.in_((PARTITION, OPEN_PARTITION)), segments.c.dead_bytes > 0
        )
        with self._changing() as connection:
            segment = connection.scalar(emptiest.order_by(segments.c.dead_bytes.desc()).limit(1))
            if segment is None:
                return False
            connection.exec_driver_sql(
                f"DELETE FROM {partition_name(segment)} AS source WHERE NOT EXISTS (SELECT FROM "
                f"blocks WHERE blocks.segment = {segment:d} AND "
                "(source.job_id, source.position) = (blocks.job_id, blocks.position))"
            )
            _close(connection, connection.execute(_OPEN).one().id)
            reopened = segments.update().values(
                state=OPEN_PARTITION, dead_bytes=0, opened_us=clock.now_us()
            )
            connection.execute(reopened.where(segments.c.id == segment))
            self._reopened_s = time.monotonic()
        return True

    @contextmanager
    def _changing(self) -> Iterator[sa.Connection]:
        """A transaction that gives up at once if a table is in use. The next sweep tries again."""
        with self._database.deleting() as connection:
            connection.exec_driver_sql(_LOCK_WAIT)
            try:
                lock_name(connection, "block_data")
                yield connection
            except sa.exc.DBAPIError as error:
                if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                    raise
                connection.rollback()


def open_partition_name(connection: sa.Connection) -> str:
    return partition_name(connection.execute(_OPEN).one().id)


def erase(connection: sa.Connection, job_id: int, places: Iterable[tuple[int, int]]) -> None:
    """Delete a deleted attempt's bytes, by segment and position, from among other attempts'."""
    by_partition: dict[int, list[int]] = {}
    for segment, position in places:
        by_partition.setdefault(segment, []).append(position)
    for segment, positions in by_partition.items():
        connection.exec_driver_sql(
            f"DELETE FROM {partition_name(segment)} "
            "WHERE job_id = %s AND position = ANY(%s::bigint[])",
            (job_id, positions),
        )


def _close(connection: sa.Connection, segment: int) -> bool:
    """Stop new blocks from going to a partition. False if another server has done so."""
    update = segments.update().where(segments.c.id == segment, segments.c.state == OPEN_PARTITION)
    closed = update.values(state=PARTITION, size_bytes=_file_bytes(connection, segment))
    return bool(connection.execute(closed).rowcount)


def _file_bytes(connection: sa.Connection, segment: int) -> int:
    """The pages that hold a partition's rows, without its indexes."""
    size = connection.exec_driver_sql(
        "SELECT pg_relation_size(oid) + pg_relation_size(reltoastrelid) FROM pg_class "
        "WHERE oid = to_regclass(%s)",
        (partition_name(segment),),
    )
    return int(size.scalar() or 0)


def _part_of(whole: int | None, least: int, most: int) -> int:
    return most if whole is None else max(least, min(most, whole // _PARTS))
