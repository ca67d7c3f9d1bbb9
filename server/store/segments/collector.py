"""Deletes the objects that no block refers to.

It never lists the bucket. Every object has a row in `segments` before it is written, so this finds
a crash's orphans too, and cannot name an object of another program or another database.
"""

from concurrent.futures import ThreadPoolExecutor

import sqlalchemy as sa

from rankwatch.server.store.database import Database
from rankwatch.server.store.schema import segments
from rankwatch.server.store.segments.accounting import DELETING, IS_UNUSED, OBJECT, UPLOADING
from rankwatch.server.store.segments.objects import ORPHAN_AFTER_US, ObjectStore

_AT_ONCE = 256
_THREADS = 8
_RETRY_US = 60_000_000


def collect(database: Database, objects: ObjectStore, now_us: int, *, orphans: bool) -> bool:
    """Delete some unused objects, and with `orphans` old uploads. Returns whether any are left."""
    state, age_us = segments.c.state, now_us - segments.c.changed_us
    # The sizes are compared too, since PostgreSQL checks only the row again after waiting for it.
    is_dead = (segments.c.dead_bytes > 0) & (segments.c.dead_bytes >= segments.c.size_bytes)
    is_due = ((state == OBJECT) & is_dead & IS_UNUSED) | (
        (state == DELETING) & (age_us > _RETRY_US)
    )
    if orphans:
        is_due |= (state == UPLOADING) & (age_us > ORPHAN_AFTER_US)
    with database.reading() as connection:
        found = connection.scalars(sa.select(segments.c.id).where(is_due).limit(_AT_ONCE)).all()
    if found:
        _delete(database, objects, now_us, segments.c.id.in_(found) & is_due)
    return len(found) == _AT_ONCE


def discard(database: Database, objects: ObjectStore, now_us: int, segment: int) -> None:
    """Delete an object that this server has just written, and will not use."""
    _delete(database, objects, now_us, (segments.c.id == segment) & (segments.c.state == UPLOADING))


def _delete(
    database: Database, objects: ObjectStore, now_us: int, chosen: sa.ColumnElement[bool]
) -> None:
    """First the mark, after which no block can come to refer to it. The row goes last."""
    free = sa.select(segments.c.id).where(chosen).with_for_update(skip_locked=True)
    mark = segments.update().where(segments.c.id.in_(free.correlate(None)))
    mark = mark.values(state=DELETING, changed_us=now_us).returning(*segments.c["id", "key"])
    with database.deleting() as connection:
        keys = {row.id: row.key for row in connection.execute(mark)}
    with ThreadPoolExecutor(_THREADS, "rankwatch-delete") as pool:
        list(pool.map(objects.delete, keys.values()))
    with database.deleting() as connection:
        connection.execute(segments.delete().where(segments.c.id.in_(keys)))
