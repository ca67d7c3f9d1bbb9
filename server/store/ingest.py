"""Writes an attempt's batches. Repeats, and batches that arrive out of order, change nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec
import sqlalchemy as sa

from rankwatch.protocol.batch import is_newer
from rankwatch.protocol.metadata import METADATA_KINDS
from rankwatch.protocol.names import format_ranks, parse_ranks
from rankwatch.server.clock import Offset, estimate_offset
from rankwatch.server.store.arrivals import TICKET_BITS, Arrival, take_ticket
from rankwatch.server.store.bulk import insert_rows, upsert_rows
from rankwatch.server.store.errors import ConflictError
from rankwatch.server.store.rows import Job, SentBlock, ValidBatch, WriteResult
from rankwatch.server.store.schema import REACH_BITS, arrivals, blocks, jobs, metadata, streams
from rankwatch.server.store.segments.placement import UploadedObject, place_blocks

_CLOCK_SLACK_US = 60_000_000
_MAX_TOLD_RANKS = 1024
_TROUBLE = ("degraded", "hung", "failed", "unknown")
# Built once: building a statement costs more than running it.
_UPDATE_JOB = jobs.update().where(jobs.c.id == sa.bindparam("the_job"))
_STORED_STATE = sa.select(streams.c.state).where(
    streams.c.job_id == sa.bindparam("the_job"), streams.c.stream == sa.bindparam("the_stream")
)
_STORED_NUMBERS = sa.select(blocks.c.number).where(
    blocks.c.job_id == sa.bindparam("the_job"),
    blocks.c.stream == sa.bindparam("the_stream"),
    blocks.c.number.in_(sa.bindparam("numbers", expanding=True)),
)
# Two streams' clocks cannot be compared. What they share, groups and sites, seldom differs.
_METADATA_REPLACES = (
    "CASE WHEN facts.stream = excluded.stream THEN facts.taken_us <= excluded.taken_us "
    "ELSE facts.body <> excluded.body END"
)
# Every host tells of the same groups and sites, and must not wait for the others' locks on them.
_METADATA_IS_KNOWN = (
    "coalesce((SELECT stored.stream <> new.stream AND stored.body = new.body FROM facts AS stored "
    "WHERE (stored.job_id, stored.kind, stored.key) = (new.job_id, new.kind, new.key)), false)"
)


@dataclass(slots=True)
class StreamRow:
    """A row of `streams`. Its state is read only in the rare case that it has to be kept."""

    job_id: int
    stream: str
    position: int = 0
    host: str = ""
    ranks: str = ""
    first_exit_us: int | None = None
    taken_us: int = 0
    received_us: int = 0
    offset_us: int = 0
    offset_bound_us: int = 0
    offset_sample_us: int = 0
    last_number: int | None = None
    behind: bool = False
    dropped: str = ""
    state: bytes | None = None


STREAM_COLUMNS = [streams.c[each.name] for each in fields(StreamRow) if each.name != "state"]
_values_of = attrgetter(*streams.c.keys())
_STREAM_NAMES = ", ".join(f"streams.{each.name}" for each in STREAM_COLUMNS)
_READ_STREAMS = (  # as one row, since the driver gives up the GIL for each
    f"SELECT json_group_array(json_array({_STREAM_NAMES})) "
    "FROM json_each(?) AS wanted CROSS JOIN streams "
    "WHERE job_id = json_extract(value, '$[0]') AND stream = json_extract(value, '$[1]')"
)
_LOCK_STREAMS = (
    "SELECT found.* FROM unnest(%b::bigint[], %b::text[]) AS wanted(id, name), LATERAL ("
    f"SELECT {_STREAM_NAMES} FROM streams WHERE job_id = wanted.id AND stream = wanted.name "
    "FOR NO KEY UPDATE) AS found"
)


def ranks_in(text: str) -> set[int]:
    return {rank for run in parse_ranks(text) for rank in run} if text else set()


def lock_streams(connection: sa.Connection, wanted: Mapping[int, Iterable[str]]) -> list[StreamRow]:
    """Read and lock the stored ones among these streams, given by attempt, all in one order."""
    keys = [(job_id, name) for job_id in sorted(wanted) for name in sorted(wanted[job_id])]
    if not keys:
        return []
    if connection.dialect.name == "sqlite":
        found = connection.exec_driver_sql(_READ_STREAMS, (msgspec.json.encode(keys).decode(),))
        return list(starmap(StreamRow, msgspec.json.decode(found.scalar_one())))
    found = connection.exec_driver_sql(_LOCK_STREAMS, tuple(map(list, zip(*keys, strict=True))))
    return list(starmap(StreamRow, found.all()))


class AttemptWriter:
    """Gathers one attempt's rows until `flush`. The caller has locked the streams that it adds.

    Positions start `after` those of earlier tickets; see arrivals.py. With None, nobody else can
    write to the attempt now, so they follow `job.position`, which is updated at once.
    """

    def __init__(self, connection: sa.Connection, job: Job, after: int | None = None) -> None:
        self.job = job
        self.streams: dict[str, StreamRow] = {}  # the caller adds the stored ones that will report
        self._connection = connection
        self._after = after
        self._position = job.position if after is None else after
        self._started_us, self._first_event_us = job.started_us, job.first_event_us
        self._updated_us = job.updated_us
        self._clock_went_back = False
        self._changed: dict[str, StreamRow] = {}
        self._metadata: dict[tuple[str, str], tuple[Any, ...]] = {}
        self._blocks: dict[tuple[str, int], tuple[Any, ...]] = {}
        self._uploads: dict[str, UploadedObject] = {}  # by stream

    @property
    def arrival(self) -> Arrival:
        times_us = self._started_us, self._first_event_us, self._updated_us
        return Arrival(self.job.id, self._position, *times_us, self._clock_went_back)

    def add(self, batch: ValidBatch, received_us: int) -> WriteResult:
        job, origin, clock = self.job, batch.origin, batch.clock
        if job.world_size != origin.world_size:
            raise ConflictError(
                f"this stream began with world_size {job.world_size}; "
                "a new attempt needs a new stream"
            )
        row, previous = self.streams.get(origin.stream), None
        if row is None:
            row = self.streams[origin.stream] = StreamRow(job.id, origin.stream)
        else:
            previous = Offset(
                row.offset_us, row.offset_bound_us, row.offset_sample_us, row.received_us
            )
        offset = estimate_offset(clock, received_us, previous)
        row.offset_us, row.offset_bound_us, row.offset_sample_us, row.received_us = offset

        fresh = self._fresh_blocks(row, batch.blocks)
        if self._after and (self._position - self._after + len(fresh) + 1) >> TICKET_BITS:
            # Only a recording of several days uses up a ticket.
            self._after = self._position = take_ticket(self._connection, [job.id]) or 0
        after = self._position
        self._position += len(fresh) or 1  # each block has a position of its own
        self._update_stream(row, batch, is_new=previous is None)
        self._add_metadata(batch)
        self._add_blocks(row, fresh, after)
        if batch.upload is not None:
            self._uploads[origin.stream] = batch.upload

        first_event_us = batch.first_event_us + row.offset_us
        start_us = (batch.first_start_us or clock.taken_us) + row.offset_us
        self._first_event_us = min(self._first_event_us, first_event_us)
        self._started_us = min(self._started_us, start_us, self._first_event_us)
        if self._updated_us > received_us + _CLOCK_SLACK_US and not job.imported:
            self._updated_us, self._clock_went_back = 0, True
        self._updated_us = max(self._updated_us, clock.taken_us + row.offset_us)
        return WriteResult(
            attempt=job.attempt,
            new_stream=previous is None,
            job_id=job.id,
            after=after,
            position=self._position,
            offset_us=row.offset_us,
            new_blocks=len(fresh),
            new_events=sum(block.events for block in fresh),
            kill_order=job.kill_order,
            verdict=_verdict_for(job, batch) if job.team and job.summary else None,
        )

    def flush(self) -> None:
        flush_together(self._connection, [self])

    def _update_stream(self, row: StreamRow, batch: ValidBatch, *, is_new: bool) -> None:
        self._changed[row.stream] = row
        row.position = self._position
        joined = batch.joined_ranks
        if joined and row.ranks != _as_one_run(joined):
            row.ranks = format_ranks(joined | ranks_in(row.ranks))
        if (exit_us := batch.first_exit_us) is not None:
            row.first_exit_us = min(exit_us, row.first_exit_us or exit_us)
        taken_us = batch.clock.taken_us
        if is_new or is_newer(taken_us, row.taken_us):
            row.host, row.taken_us, row.behind = batch.origin.host, taken_us, batch.behind
            row.dropped = msgspec.json.encode(batch.dropped).decode()
            row.state = batch.state
        elif taken_us == row.taken_us:  # one state can head several batches of a backlog
            row.behind = row.behind and batch.behind
        if row.state is None:
            key = {"the_job": row.job_id, "the_stream": row.stream}
            row.state = self._connection.scalar(_STORED_STATE, key)

    def _fresh_blocks(self, row: StreamRow, sent: list[SentBlock]) -> list[SentBlock]:
        if row.last_number is None:
            return sent
        doubtful = [block.number for block in sent if block.number <= row.last_number]
        if not doubtful:
            return sent
        query = {"the_job": row.job_id, "the_stream": row.stream, "numbers": doubtful}
        stored = set(self._connection.scalars(_STORED_NUMBERS, query))
        return [
            block
            for block in sent
            if block.number not in stored and (row.stream, block.number) not in self._blocks
        ]

    def _add_metadata(self, batch: ValidBatch) -> None:
        source = (batch.origin.stream, batch.clock.taken_us)
        for entry in batch.metadata:
            key = (METADATA_KINDS[type(entry)], entry.key)
            if (earlier := self._metadata.get(key)) is not None:
                *_, stream, taken_us, _ = earlier
                if stream == source[0] and taken_us > source[1]:
                    continue
            body = msgspec.json.encode(entry).decode()
            self._metadata[key] = (self.job.id, *key, self._position, *source, body)

    def _add_blocks(self, row: StreamRow, fresh: list[SentBlock], after: int) -> None:
        offset_us = row.offset_us
        for position, block in enumerate(fresh, after + 1):
            if row.last_number is None or block.number > row.last_number:
                row.last_number = block.number
            self._blocks[row.stream, block.number] = (
                row.job_id,
                position,
                row.stream,
                block.number,
                offset_us,
                block.first_us + offset_us,
                block.last_us + offset_us,
                (block.last_us - block.first_us >> REACH_BITS).bit_length(),
                block.first_rank,
                block.last_rank,
                block.events,
                block.data,
            )


def flush_together(connection: sa.Connection, writers: Iterable[AttemptWriter]) -> None:
    """Write the writers' rows, with one statement for each table."""
    changed = [writer for writer in writers if writer._changed]
    stream_rows = [_values_of(row) for each in changed for row in each._changed.values()]
    upsert_rows(connection, streams, stream_rows)
    block_rows = [row for each in changed for row in each._blocks.values()]
    uploads = {key: upload for each in changed for key, upload in each._uploads.items()}
    insert_rows(connection, blocks, place_blocks(connection, block_rows, uploads))
    # Hosts share some of these rows, so they are locked late, and in one order.
    entries = sorted(row for each in changed for row in each._metadata.values())
    upsert_rows(
        connection, metadata, entries, replace_if=_METADATA_REPLACES, skip_if=_METADATA_IS_KNOWN
    )
    insert_rows(connection, arrivals, [each.arrival for each in changed if each._after is not None])
    if direct := [_job_changes(each.arrival) for each in changed if each._after is None]:
        connection.execute(_UPDATE_JOB, direct)
    for writer in changed:
        writer._changed, writer._metadata, writer._blocks = {}, {}, {}


def _job_changes(arrival: Arrival) -> dict[str, int]:
    return {
        "the_job": arrival.job_id,
        "position": arrival.position,
        "settled": False,
        "started_us": arrival.started_us,
        "first_event_us": arrival.first_event_us,
        "updated_us": arrival.updated_us,
    }


def _verdict_for(job: Job, batch: ValidBatch) -> str | None:
    """For a host with ranks in a job that is in trouble. Of a large job, only for rank 0's."""
    ranks = batch.joined_ranks
    is_told = 0 in ranks or (bool(ranks) and job.world_size <= _MAX_TOLD_RANKS)
    return f"{job.status}: {job.summary}" if is_told and job.status in _TROUBLE else None


def _as_one_run(ranks: frozenset[int]) -> str | None:
    """A quick `format_ranks` for the usual host, whose ranks follow each other."""
    first, last = min(ranks), max(ranks)
    return f"{first}-{last}" if last - first + 1 == len(ranks) else None
