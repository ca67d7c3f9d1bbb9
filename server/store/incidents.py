"""Adds incidents to the counts of the attempts that they concern."""

from collections.abc import Mapping

import sqlalchemy as sa

from rankwatch.protocol.names import storable
from rankwatch.server.incidents import Incident, Reason, Subject
from rankwatch.server.store.database import upsert
from rankwatch.server.store.jobs import is_named
from rankwatch.server.store.schema import incidents, jobs, streams

_MAX_DETAIL_CHARS = 500


def write_incidents(
    connection: sa.Connection, pending: Mapping[tuple[Subject, Reason], Incident]
) -> None:
    found = [
        (job_id, reason, incident)
        for (subject, reason), incident in pending.items()
        if (job_id := _job_id(connection, subject)) is not None
    ]
    for job_id, reason, incident in sorted(found, key=lambda row: row[:2]):  # one order of locks
        write_incident(connection, job_id, reason, incident)


def write_incident(
    connection: sa.Connection, job_id: int, reason: Reason, incident: Incident
) -> None:
    detail = storable(incident.detail, _MAX_DETAIL_CHARS)
    add = upsert(connection.dialect.name, incidents, count=incidents.c["count"] + incident.count)
    connection.execute(
        add.values(job_id=job_id, reason=reason, count=incident.count, detail=detail)
    )


def _job_id(connection: sa.Connection, subject: Subject) -> int | None:
    """The subject's attempt. For a host with no stored batch, it is its launch's live one."""
    query: sa.Select[int] = sa.select(jobs.c.id).with_for_update(read=True, key_share=True)
    if isinstance(subject, int):
        return connection.scalar(query.where(jobs.c.id == subject))
    team, origin = subject
    has_stream = sa.exists().where(streams.c.job_id == jobs.c.id, streams.c.stream == origin.stream)
    same_launch = (jobs.c.launch == origin.launch) & (jobs.c.world_size == origin.world_size)
    query = query.where(is_named(origin.job, team), has_stream | (same_launch & ~jobs.c.settled))
    return connection.scalar(query.order_by(has_stream.desc(), jobs.c.attempt.desc()).limit(1))
