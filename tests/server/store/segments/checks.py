"""What the tests of partitions and of objects share."""

from functools import cache

import numpy as np
import sqlalchemy as sa

from rankwatch.server.store.schema import blocks, segments
from tests.support.batches import Host, event


@cache
def large_block():
    counts = np.random.default_rng(0).integers(1 << 50, size=8000).tolist()
    return Host().batch([event(0, n + 1, count=c) for n, c in enumerate(counts)]).blocks[0][1]


def stored_blocks(store, job):
    with store.reading() as reader:
        return [block.data for block in reader.blocks(job.id)]


def places(store):
    """How many blocks are in their rows, in partitions and in objects."""
    counts = (sa.func.count(), *map(sa.func.count, blocks.c["segment", "segment_start"]))
    with store.database.reading() as connection:
        every, in_segments, in_objects = connection.execute(sa.select(*counts)).one()
    return every - in_segments, in_segments - in_objects, in_objects


def states(store):
    with store.database.reading() as connection:
        return sorted(connection.scalars(sa.select(segments.c.state)))


def partitions(store):
    """Each partition's bytes on disk, as PostgreSQL's catalog has them."""
    query = (
        "SELECT inhrelid::regclass::text, pg_total_relation_size(inhrelid) FROM pg_inherits "
        "WHERE inhparent = 'block_data'::regclass"
    )
    with store.database.reading() as connection:
        return dict(connection.exec_driver_sql(query).all())
