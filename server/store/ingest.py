"""Writes one delivery. Repeats, and batches that arrive out of order, change nothing."""

from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sa

from rankwatch.protocol.facts import FACT_KINDS
from rankwatch.protocol.names import format_ranks
from rankwatch.server.clock import Offset, estimate_offset
from rankwatch.server.delivery import Delivery, SentBlock
from rankwatch.server.store.attempts import ranks_in
from rankwatch.server.store.database import upsert
from rankwatch.server.store.errors import ConflictError
from rankwatch.server.store.rows import Job, Receipt
from rankwatch.server.store.schema import REACH_BITS, blocks, facts, jobs, streams

# Built once: building a statement costs more than running it.
_THE_JOB = jobs.c.id == sa.bindparam("the_job")
_THE_STREAM = sa.and_(
    streams.c.job_id == sa.bindparam("the_job"), streams.c.stream == sa.bindparam("the_stream")
)
_LOCK_JOB = sa.select(jobs).where(_THE_JOB).with_for_update(key_share=True)
_UPDATE_JOB = jobs.update().where(_THE_JOB)
_READ_STREAM = sa.select(*(each for each in streams.c if each.name != "state")).where(_THE_STREAM)
_INSERT_STREAM = streams.insert()
_UPDATE_STREAM = streams.update().where(_THE_STREAM)
_INSERT_BLOCKS = blocks.insert()
_STORED_NUMBERS = sa.select(blocks.c.number).where(
    blocks.c.job_id == sa.bindparam("the_job"),
    blocks.c.stream == sa.bindparam("the_stream"),
    blocks.c.number.in_(sa.bindparam("numbers", expanding=True)),
)


@cache
def _upsert_facts(dialect: str) -> sa.Insert:
    # Two streams' clocks cannot be compared. What they share, groups and sites, seldom differs.
    replaces = (
        "CASE WHEN facts.stream = excluded.stream THEN facts.taken_us <= excluded.taken_us "
        "ELSE facts.body <> excluded.body END"
    )
    return upsert(dialect, facts, where=replaces)


def write_delivery(
    connection: sa.Connection, job_id: int, delivery: Delivery, received_us: int
) -> Receipt:
    origin = delivery.origin
    job = Job(*connection.execute(_LOCK_JOB, {"the_job": job_id}).one())
    if job.world_size != origin.world_size:
        raise ConflictError(
            f"this stream began with world_size {job.world_size}; a new attempt needs a new stream"
        )
    key = {"the_job": job_id, "the_stream": origin.stream}
    known = connection.execute(_READ_STREAM, key).first()
    previous = Offset(known.offset_us, known.offset_bound_us, known.received_us) if known else None
    offset = estimate_offset(delivery.clock, received_us, previous)

    fresh = _fresh_blocks(connection, key, delivery.blocks)
    position = job.position + max(1, len(fresh))  # each block has a position of its own
    values = _stream_values(delivery, known, offset) | {"position": position}
    if known:
        connection.execute(_UPDATE_STREAM, key | values)
    else:
        connection.execute(_INSERT_STREAM, {"job_id": job_id, "stream": origin.stream} | values)
    _write_facts(connection, job_id, delivery, position)
    _write_blocks(connection, job, origin.stream, fresh, offset.value_us)

    first_event_us = min(job.first_event_us, delivery.first_event_us + offset.value_us)
    start_us = (delivery.first_start_us or delivery.clock.taken_us) + offset.value_us
    changes = {
        "position": position,
        "settled": False,
        "started_us": min(job.started_us, start_us, first_event_us),
        "first_event_us": first_event_us,
        "updated_us": max(job.updated_us, delivery.clock.taken_us + offset.value_us),
    }
    connection.execute(_UPDATE_JOB, {"the_job": job_id} | changes)
    return Receipt(job.attempt, new_stream=known is None)


def _stream_values(delivery: Delivery, known: Any, offset: Offset) -> dict[str, object]:
    ranks = delivery.joined_ranks | ranks_in(known.ranks if known else "")
    exits = (delivery.first_exit_us, known.first_exit_us if known else None)
    values: dict[str, object] = {
        "ranks": format_ranks(ranks),
        "first_exit_us": min(filter(None, exits), default=None),
        "received_us": offset.received_us,
        "offset_us": offset.value_us,
        "offset_bound_us": offset.bound_us,
    }
    taken_us = delivery.clock.taken_us
    if known is None or taken_us > known.taken_us:
        values |= {
            "host": delivery.origin.host,
            "taken_us": taken_us,
            "behind": delivery.behind,
            "dropped": msgspec.json.encode(delivery.dropped).decode(),
            "state": delivery.state,
        }
    elif taken_us == known.taken_us:  # one state can head several batches of a backlog
        values["behind"] = known.behind and delivery.behind
    return values


def _fresh_blocks(
    connection: sa.Connection, key: dict[str, object], sent: list[SentBlock]
) -> list[SentBlock]:
    if not sent:
        return []
    numbers = [block.number for block in sent]
    stored = set(connection.scalars(_STORED_NUMBERS, key | {"numbers": numbers}))
    return [block for block in sent if block.number not in stored]


def _write_facts(connection: sa.Connection, job_id: int, delivery: Delivery, position: int) -> None:
    rows = [
        {
            "job_id": job_id,
            "kind": FACT_KINDS[type(fact)],
            "key": fact.key,
            "position": position,
            "stream": delivery.origin.stream,
            "taken_us": delivery.clock.taken_us,
            "body": msgspec.json.encode(fact).decode(),
        }
        for fact in delivery.facts
    ]
    if rows:
        connection.execute(_upsert_facts(connection.dialect.name), rows)


def _write_blocks(
    connection: sa.Connection, job: Job, stream: str, fresh: list[SentBlock], offset_us: int
) -> None:
    rows = [
        {
            "job_id": job.id,
            "position": position,
            "stream": stream,
            "number": block.number,
            "offset_us": offset_us,
            "first_us": block.first_us + offset_us,
            "last_us": block.last_us + offset_us,
            "reach": (block.last_us - block.first_us >> REACH_BITS).bit_length(),
            "first_rank": block.first_rank,
            "last_rank": block.last_rank,
            "events": block.events,
            "data": block.data,
        }
        for position, block in enumerate(fresh, job.position + 1)
    ]
    if rows:
        connection.execute(_INSERT_BLOCKS, rows)
