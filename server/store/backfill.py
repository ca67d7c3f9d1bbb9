"""Adds recorded streams to the attempts that this server watched, and that lack part of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec
import sqlalchemy as sa

from rankwatch.protocol.batch import Origin
from rankwatch.protocol.tables import LOSS_REASONS
from rankwatch.server.store.arrivals import take_ticket
from rankwatch.server.store.database import allow_idling, lock_name
from rankwatch.server.store.ingest import (
    STREAM_COLUMNS,
    AttemptWriter,
    StreamRow,
    lock_streams,
    ranks_in,
)
from rankwatch.server.store.jobs import is_named
from rankwatch.server.store.rows import Job, ValidBatch
from rankwatch.server.store.schema import jobs, streams
from rankwatch.server.store.store import Store

_LATEST_START_US = 60_000_000  # after an attempt's last report, for a host that never got through


@dataclass(frozen=True, kw_only=True)
class LateStream:
    team: str
    origin: Origin
    ranks: frozenset[int]
    started_us: int  # on the host's monotonic clock, as is the next
    last_taken_us: int
    offset_us: int  # by the host's wall clock
    batches: Callable[[], Iterable[ValidBatch]]


@dataclass(frozen=True)
class BackfillResult:
    job_id: int
    events: int


def backfill(store: Store, late: Sequence[LateStream]) -> dict[Origin, BackfillResult]:
    """Store those of one job's streams that belong to an attempt, in one transaction."""
    added: dict[Origin, BackfillResult] = {}
    with store.database.writing() as connection:
        allow_idling(connection)
        lock_name(connection, late[0].origin.job)
        named = sa.select(jobs.c.id).where(is_named(late[0].origin.job, late[0].team))
        watched = connection.scalars(named).all()
        lock_streams(
            connection, dict.fromkeys(watched, frozenset(each.origin.stream for each in late))
        )
        # Known streams first: they extend their attempts to the time of the others.
        for find in (_attempt_with_stream, _attempt_without_ranks):
            for stream in late:
                if stream.origin not in added and (job := find(connection, stream)):
                    added[stream.origin] = BackfillResult(job.id, _write(connection, job, stream))
    store.publish_arrivals()
    return added


def _watched_attempts(stream: LateStream) -> sa.Select[tuple[object, ...]]:
    origin = stream.origin
    return (
        sa.select(jobs)
        .where(is_named(origin.job, stream.team), jobs.c.imported == sa.false())
        .where(jobs.c.world_size == origin.world_size)
        .with_for_update(key_share=True)
    )


def _attempt_with_stream(connection: sa.Connection, stream: LateStream) -> Job | None:
    has_it = sa.exists().where(
        streams.c.job_id == jobs.c.id, streams.c.stream == stream.origin.stream
    )
    row = connection.execute(_watched_attempts(stream).where(has_it)).first()
    return Job.from_row(row) if row else None


def _attempt_without_ranks(connection: sa.Connection, stream: LateStream) -> Job | None:
    """An attempt of the same launch that ran at the same time, and has no report of these ranks."""
    started_us = stream.started_us + stream.offset_us
    query = _watched_attempts(stream).where(
        jobs.c.launch == stream.origin.launch,
        jobs.c.started_us <= stream.last_taken_us + stream.offset_us,
        jobs.c.updated_us >= started_us - _LATEST_START_US,
    )
    candidates = [Job.from_row(row) for row in connection.execute(query)]
    for job in sorted(candidates, key=lambda each: abs(each.started_us - started_us)):
        texts = connection.scalars(sa.select(streams.c.ranks).where(streams.c.job_id == job.id))
        if all(stream.ranks.isdisjoint(ranks_in(text)) for text in texts.all()):
            return job
    return None


def _write(connection: sa.Connection, job: Job, stream: LateStream) -> int:
    """Store a stream's batches in an attempt. Returns the number of new events."""
    name = stream.origin.stream
    query = sa.select(*STREAM_COLUMNS, streams.c.state)
    query = query.where(streams.c.job_id == job.id, streams.c.stream == name)
    values = connection.execute(query).first()
    stored = StreamRow(*values) if values else None
    if stored and _lacks_nothing(stored, stream):
        return 0
    # As for an import, or the old times would be taken for a step of this server's clock.
    writer = AttemptWriter(
        connection, replace(job, imported=True), take_ticket(connection, [job.id])
    )
    if stored:
        writer.streams[name] = replace(stored)
    offset_us = stored.offset_us if stored else stream.offset_us
    events = 0
    for batch in stream.batches():
        received_us = batch.clock.sent_us + offset_us
        batch.clock = replace(batch.clock, sent_epoch_us=received_us)
        events += writer.add(batch, received_us).new_events
        if stored and batch.clock.taken_us < stored.taken_us:
            _restore_state(writer.streams[name], stored)
        writer.flush()
    arrival = writer.arrival  # the search for the next stream's attempt goes by these times
    times = {"started_us": arrival.started_us, "updated_us": arrival.updated_us}
    connection.execute(jobs.update().where(jobs.c.id == job.id).values(times))
    return events


def _lacks_nothing(stored: StreamRow, stream: LateStream) -> bool:
    undelivered = msgspec.json.decode(stored.dropped).get(LOSS_REASONS["lost_spool"])
    return stored.taken_us >= stream.last_taken_us and not stored.behind and not undelivered


def _restore_state(row: StreamRow, stored: StreamRow) -> None:
    """Put the stored state back. Ingest would let one that is over a minute older replace it."""
    row.taken_us, row.state, row.behind = stored.taken_us, stored.state, stored.behind
    row.dropped, row.received_us = stored.dropped, stored.received_us
