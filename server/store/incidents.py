"""Adds incidents to the counts of the attempts that they concern."""

from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sa

from rankwatch.protocol.batch import Origin
from rankwatch.protocol.names import storable
from rankwatch.server.incidents import Incident, Reason, Subject
from rankwatch.server.store.database import upsert
from rankwatch.server.store.jobs import is_named
from rankwatch.server.store.schema import incidents, jobs, streams

_MAX_DETAIL_CHARS = 500


def write_incidents(
    connection: sa.Connection, pending: Mapping[tuple[Subject, Reason], Incident]
) -> None:
    """An overloaded server has one for each host, so they are looked up and added together."""
    job_ids = _job_ids(connection, {subject for subject, _ in pending})
    totals: dict[tuple[int, Reason], Incident] = {}
    for (subject, reason), incident in pending.items():
        if (job_id := job_ids.get(subject)) is not None:
            earlier = totals.get((job_id, reason), Incident(0, ""))
            totals[job_id, reason] = Incident(earlier.count + incident.count, incident.detail)
    for job_id, reason in sorted(totals):  # one order of locks
        write_incident(connection, job_id, reason, totals[job_id, reason])


def write_incident(
    connection: sa.Connection, job_id: int, reason: Reason, incident: Incident
) -> None:
    detail = storable(incident.detail, _MAX_DETAIL_CHARS)
    add = upsert(connection.dialect.name, incidents, count=incidents.c["count"] + incident.count)
    connection.execute(
        add.values(job_id=job_id, reason=reason, count=incident.count, detail=detail)
    )


def _job_ids(connection: sa.Connection, subjects: set[Subject]) -> dict[Subject, int]:
    """Each subject's attempt. For a host with no stored batch, it is its launch's live one."""
    locking = sa.select(jobs.c.id).with_for_update(read=True, key_share=True, of=jobs)
    ids = [each for each in subjects if isinstance(each, int)]
    stored = connection.scalars(locking.where(jobs.c.id.in_(ids))) if ids else ()
    found: dict[Subject, int] = {job_id: job_id for job_id in stored}
    by_name: dict[tuple[str, str], list[Origin]] = defaultdict(list)
    for team, origin in (each for each in subjects if not isinstance(each, int)):
        by_name[origin.job, team].append(origin)
    for (name, team), origins in by_name.items():
        named = locking.where(is_named(name, team)).order_by(jobs.c.attempt)
        live = named.add_columns(jobs.c.launch, jobs.c.world_size).where(~jobs.c.settled)
        of_launch = {(launch, size): job_id for job_id, launch, size in connection.execute(live)}
        known = named.add_columns(streams.c.stream).where(
            streams.c.job_id == jobs.c.id, streams.c.stream.in_({each.stream for each in origins})
        )
        of_stream = {stream: job_id for job_id, stream in connection.execute(known)}
        for each in origins:
            if job_id := of_stream.get(each.stream) or of_launch.get(
                (each.launch, each.world_size)
            ):
                found[team, each] = job_id
    return found
