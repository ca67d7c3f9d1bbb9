"""Reads blocks' bytes from wherever they are: their rows, partitions or objects."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from rankwatch.server.store.database import Database
from rankwatch.server.store.errors import ObjectMissingError, ObjectStoreError
from rankwatch.server.store.rows import Block
from rankwatch.server.store.schema import blocks, segments
from rankwatch.server.store.segments.accounting import PLACE_COLUMNS, partition_name
from rankwatch.server.store.segments.objects import ByteRange, ObjectStore

PATIENCE_S = 6.0
NEEDS_FLAG = "they are in object storage, and this server was started without --blocks"
_UNDEFINED_TABLE = "42P01"
_KEY = sa.select(segments.c.key).where(segments.c.id == blocks.c.segment).scalar_subquery()
# Queries that a BlockLoader runs start from this.
BLOCKS = sa.select(
    *blocks.c["position", "offset_us", "last_us", "events", "data"],
    *PLACE_COLUMNS,
    _KEY.label("key"),
)


class BlockLoader:
    """Serves one transaction, which waits for the object store for `patience_s` in all."""

    def __init__(
        self, database: Database, objects: ObjectStore | None, patience_s: float = PATIENCE_S
    ) -> None:
        self._database = database
        self._objects = objects
        self._patience_s = patience_s

    def load(
        self,
        connection: sa.Connection,
        job_id: int,
        query: sa.Executable,
        values: Mapping[str, Any] | None = None,
        *,
        ahead: bool = False,
    ) -> list[Block]:
        """The blocks of one attempt that a query finds. Raises ObjectStoreError.

        A segment can be removed under a transaction's snapshot. The query is then run again, on
        a newer one, where its blocks have moved or expired.
        """
        rows = connection.execute(query, values).all()
        try:
            return self.blocks_of(connection, job_id, rows, ahead=ahead)
        except ObjectMissingError:
            pass
        while True:
            with self._database.reading() as newer:
                earlier, rows = rows, newer.execute(query, values).all()
                try:
                    return self.blocks_of(newer, job_id, rows, ahead=ahead)
                except ObjectMissingError:
                    if {row.segment for row in earlier} <= {row.segment for row in rows}:
                        raise

    def blocks_of(
        self, connection: sa.Connection, job_id: int, rows: Sequence[Any], *, ahead: bool = False
    ) -> list[Block]:
        """The blocks of these rows of `BLOCKS`, in their order."""
        found: dict[int, bytes] = {}
        ranges: dict[int, ByteRange] = {}
        by_partition = defaultdict(list)
        for position, _, _, _, _, segment, start, size_bytes, key in rows:
            if start is not None:
                ranges[position] = ByteRange(key, start, start + size_bytes)
            elif segment is not None:
                by_partition[segment].append(position)
        for segment, positions in by_partition.items():
            found.update(_read_partition(connection, segment, job_id, positions))
        if ranges:
            found.update(zip(ranges, self._read_objects([*ranges.values()], ahead), strict=True))
        return [
            Block(position, offset_us, last_us, events, data or found[position])
            for position, offset_us, last_us, events, data, *_ in rows
        ]

    def _read_objects(self, ranges: Sequence[ByteRange], ahead: bool) -> list[bytes]:
        if self._objects is None:
            raise ObjectStoreError(NEEDS_FLAG)
        began_s = time.monotonic()
        try:
            return self._objects.read(ranges, self._patience_s, ahead=ahead)
        finally:
            self._patience_s -= time.monotonic() - began_s


def _read_partition(
    connection: sa.Connection, segment: int, job_id: int, positions: list[int]
) -> dict[int, bytes]:
    """It names the partition, since a lock on the parent would hold up every drop."""
    name = partition_name(segment)
    query = f"SELECT position, data FROM {name} WHERE job_id = %s AND position = ANY(%s::bigint[])"
    found = {}
    try:
        with connection.begin_nested():
            found = {
                row[0]: row[1] for row in connection.exec_driver_sql(query, (job_id, positions))
            }
    except sa.exc.DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) != _UNDEFINED_TABLE:
            raise
    if len(found) < len(positions):
        raise ObjectMissingError(f"the table {name} is missing, or lacks rows")
    return found
