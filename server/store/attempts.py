"""Decides which attempt of a job a stream belongs to."""

import sqlalchemy as sa

from rankwatch.protocol.batch import Origin
from rankwatch.protocol.names import parse_ranks
from rankwatch.server.clock import estimate_offset
from rankwatch.server.delivery import Delivery
from rankwatch.server.store.database import lock_name
from rankwatch.server.store.schema import jobs, streams

_JOB_OF_STREAM = (
    sa.select(jobs.c.id)
    .join(streams)
    .where(jobs.c.name == sa.bindparam("name"), streams.c.stream == sa.bindparam("stream"))
    .where(jobs.c.imported == sa.false())
)


def ranks_in(text: str) -> set[int]:
    return {rank for run in parse_ranks(text) for rank in run} if text else set()


def attempt_for(connection: sa.Connection, delivery: Delivery, received_us: int) -> int:
    """The id of the delivery's attempt, which is opened if need be."""
    origin = delivery.origin
    if (known := _job_of_stream(connection, origin)) is not None:
        return known
    lock_name(connection, origin.job)  # the hosts of a launch all arrive at once
    if (known := _job_of_stream(connection, origin)) is not None:
        return known
    offset_us = estimate_offset(delivery.clock, received_us, None).value_us
    named = jobs.c.name == origin.job
    latest: int | None = connection.scalar(
        sa.select(jobs.c.id)
        .where(named, jobs.c.launch == origin.launch, jobs.c.world_size == origin.world_size)
        .where(jobs.c.imported == sa.false())
        .order_by(jobs.c.attempt.desc())
        .limit(1)
    )
    if latest is not None and _fits(connection, latest, delivery, offset_us):
        return latest
    return open_attempt(connection, origin, delivery.clock.taken_us + offset_us)


def open_attempt(
    connection: sa.Connection, origin: Origin, reported_us: int, *, imported: bool = False
) -> int:
    """The caller holds the lock on the job's name."""
    named = jobs.c.name == origin.job
    attempts = connection.scalar(sa.select(sa.func.max(jobs.c.attempt)).where(named)) or 0
    opening = jobs.insert().values(
        name=origin.job,
        attempt=attempts + 1,
        launch=origin.launch,
        world_size=origin.world_size,
        status="starting",
        note="",
        started_us=reported_us,
        first_event_us=reported_us,
        updated_us=reported_us,
        position=0,
        judged_position=0,
        settled=False,
        imported=imported,
        term=0,
    )
    return int(connection.execute(opening.returning(jobs.c.id)).scalar_one())


def _job_of_stream(connection: sa.Connection, origin: Origin) -> int | None:
    found: int | None = connection.scalar(
        _JOB_OF_STREAM, {"name": origin.job, "stream": origin.stream}
    )
    return found


def _fits(connection: sa.Connection, job_id: int, delivery: Delivery, offset_us: int) -> bool:
    """False for a restart: it brings a rank again, or it began after a rank had exited."""
    start_us = delivery.first_start_us
    others = sa.select(streams.c.ranks, streams.c.first_exit_us + streams.c.offset_us)
    for ranks, exit_us in connection.execute(others.where(streams.c.job_id == job_id)).all():
        if not delivery.joined_ranks.isdisjoint(ranks_in(ranks)):
            return False
        if start_us is not None and exit_us is not None and exit_us < start_us + offset_us:
            return False
    return True
