"""Counts the bytes of each segment that no block refers to, and says when a segment may go."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from rankwatch.server import clock
from rankwatch.server.store.database import lock_name
from rankwatch.server.store.schema import blocks, segments

# The values of `segments.state`.
OPEN_PARTITION = "open_partition"  # takes new blocks; there is exactly one
PARTITION = "partition"
UPLOADING = "uploading"  # its row comes before the object, so a crash leaves no unknown object
OBJECT = "object"
DELETING = "deleting"

PARTITION_ROW_BYTES = 100  # a row's header, key and index entry
QUIET_US = 300_000_000  # until then retention may be about to take the rest of a segment
_WASTE_PARTS = 32

IS_UNUSED = ~sa.exists().where(blocks.c.segment == segments.c.id)


class Place(NamedTuple):
    """Where a block's bytes are, as columns of `blocks`. All are None if they are in its row."""

    segment: int | None
    segment_start: int | None  # None in a partition
    size_bytes: int | None


PLACE_COLUMNS = blocks.c[Place._fields]


def partition_name(segment: int) -> str:
    return f"block_data_{segment:d}"


def waste_limit_bytes(max_bytes: int) -> int:
    """How much room the dead bytes may take in partitions, and as much again in objects."""
    return max_bytes // _WASTE_PARTS


def lock_blocks(connection: sa.Connection, job_id: int) -> None:
    """Exclude others that move or remove this attempt's blocks. Ingest does not take this lock."""
    lock_name(connection, f"blocks of {job_id}")


def release(connection: sa.Connection, places: Iterable[Place]) -> None:
    """Count these places as dead. Call it once in a transaction, and last."""
    dead: Counter[int] = Counter()
    for segment, start, size_bytes in places:
        if segment is not None and size_bytes is not None:
            dead[segment] += size_bytes + (PARTITION_ROW_BYTES if start is None else 0)
    if dead:
        update = segments.update().where(segments.c.id == sa.bindparam("segment"))
        update = update.values(
            dead_bytes=segments.c.dead_bytes + sa.bindparam("released"), changed_us=clock.now_us()
        )
        # In one order, so that two transactions cannot deadlock.
        connection.execute(update, [{"segment": k, "released": dead[k]} for k in sorted(dead)])


def unused(connection: sa.Connection, state: str, limit: int) -> list[int]:
    """Segments whose last block has gone."""
    query = sa.select(segments.c.id).where(
        segments.c.state == state, segments.c.dead_bytes > 0, IS_UNUSED
    )
    return list(connection.scalars(query.limit(limit)))


def sparse(connection: sa.Connection, state: str, now_us: int, max_bytes: int | None) -> list[int]:
    """The segments whose remaining blocks should be copied out, the emptiest first.

    Those are the ones that stay half dead, and as many more as the size limit needs.
    """
    query = sa.select(*segments.c["id", "size_bytes", "dead_bytes", "changed_us"])
    query = query.where(segments.c.state == state, segments.c.dead_bytes > 0, ~IS_UNUSED)
    rows = sorted(connection.execute(query), key=lambda row: row.size_bytes / row.dead_bytes)
    excess_bytes = 0
    if max_bytes is not None:
        excess_bytes = sum(row.dead_bytes for row in rows) - waste_limit_bytes(max_bytes)
    chosen = []
    for segment, size_bytes, dead_bytes, changed_us in rows:
        if excess_bytes > 0 or (2 * dead_bytes >= size_bytes and now_us - changed_us >= QUIET_US):
            chosen.append(segment)
            excess_bytes -= dead_bytes
    return chosen
