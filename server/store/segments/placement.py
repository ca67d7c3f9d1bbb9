"""Decides where the bytes of new blocks go: ingest's one call into this package."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from rankwatch.server.store.database import driver_cursor
from rankwatch.server.store.schema import blocks, segments
from rankwatch.server.store.segments.accounting import (
    OBJECT,
    OPEN_PARTITION,
    UPLOADING,
    partition_name,
)

BlockRow = tuple[Any, ...]

_JOB, _POSITION, _STREAM, _NUMBER, _DATA = map(
    blocks.c.keys().index, ("job_id", "position", "stream", "number", "data")
)
_IN_ITS_ROW = (None, None, None)
# The lock lets it be closed meanwhile, but not dropped.
_OPEN_PARTITION = (
    sa.select(segments.c.id)
    .where(segments.c.state == OPEN_PARTITION)
    .with_for_update(read=True, key_share=True)
)
_ADOPT = (
    segments.update()
    .where(segments.c.id == sa.bindparam("segment"))
    .where((segments.c.state == UPLOADING) | (segments.c.state == OBJECT))
    .values(state=OBJECT, dead_bytes=segments.c.dead_bytes - sa.bindparam("used"))
)


@dataclass(frozen=True)
class UploadedObject:
    """An object that the store has acknowledged, and that no block refers to yet."""

    segment: int
    contents: Mapping[tuple[str, int], tuple[int, bytes]]  # by stream and number: start and data


def adopt(connection: sa.Connection, segment: int, used_bytes: int) -> bool:
    """Keep an uploaded object. False if it has waited so long that it was taken for an orphan."""
    return bool(connection.execute(_ADOPT, {"segment": segment, "used": used_bytes}).rowcount)


def place_blocks(
    connection: sa.Connection, rows: Sequence[BlockRow], uploads: Mapping[str, UploadedObject]
) -> list[BlockRow]:
    """Complete rows of `blocks` with their last three columns, which say where their bytes are.

    A block stays in its stream's upload if it is there. Any other goes to the open partition on
    PostgreSQL, and stays in its row on SQLite.
    """
    placed: list[BlockRow] = []
    if uploads:
        placed, rows = _place_in_objects(connection, rows, uploads)
    if not rows or connection.dialect.name == "sqlite":
        return placed + [row + _IN_ITS_ROW for row in rows]
    # The first try finds none if the partition was closed and dropped while it ran.
    segment = connection.scalar(_OPEN_PARTITION) or connection.execute(_OPEN_PARTITION).scalar_one()
    statement = f"COPY {partition_name(segment)} FROM STDIN (FORMAT BINARY)"
    with driver_cursor(connection) as cursor, cursor.copy(statement) as copy:
        copy.set_types(("bigint", "bigint", "bigint", "bytea"))
        for row in rows:
            copy.write_row((segment, row[_JOB], row[_POSITION], row[_DATA]))
    return placed + [_referring(row, segment, None) for row in rows]


def _place_in_objects(
    connection: sa.Connection, rows: Sequence[BlockRow], uploads: Mapping[str, UploadedObject]
) -> tuple[list[BlockRow], list[BlockRow]]:
    """The completed rows of the blocks that are in objects, and the other rows."""
    found, others = [], []
    used_bytes: Counter[int] = Counter()
    for row in rows:
        upload = uploads.get(row[_STREAM])
        entry = upload.contents.get((row[_STREAM], row[_NUMBER])) if upload else None
        if upload and entry and entry[1] == row[_DATA]:  # a refused batch may share the number
            found.append((row, upload.segment, entry[0]))
            used_bytes[upload.segment] += len(row[_DATA])
        else:
            others.append(row)
    kept = {key for key, size in sorted(used_bytes.items()) if adopt(connection, key, size)}
    others += [row for row, segment, _ in found if segment not in kept]
    return [_referring(*each) for each in found if each[1] in kept], others


def _referring(row: BlockRow, segment: int, start: int | None) -> BlockRow:
    return (*row[:_DATA], b"", *row[_DATA + 1 :], segment, start, len(row[_DATA]))
