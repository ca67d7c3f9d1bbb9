"""Writes an attempt's batches. Repeats, and batches that arrive out of order, change nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import sqlalchemy as sa

from rankwatch.protocol.batch import is_newer
from rankwatch.protocol.metadata import METADATA_KINDS
from rankwatch.protocol.names import format_ranks, parse_ranks
from rankwatch.server.clock import Offset, estimate_offset
from rankwatch.server.store.errors import ConflictError
from rankwatch.server.store.rows import Job, SentBlock, ValidBatch, WriteResult
from rankwatch.server.store.schema import REACH_BITS, blocks, jobs, metadata, streams

_CLOCK_SLACK_US = 60_000_000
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


def ranks_in(text: str) -> set[int]:
    return {rank for run in parse_ranks(text) for rank in run} if text else set()


class AttemptWriter:
    """Gathers one attempt's rows until `flush`. The caller holds the lock on the job's row."""

    def __init__(self, connection: sa.Connection, job: Job) -> None:
        self.job = job
        self.streams: dict[str, StreamRow] = {}  # the caller adds the stored ones that will report
        self._connection = connection
        self._position = job.position
        self._started_us, self._first_event_us = job.started_us, job.first_event_us
        self._updated_us = job.updated_us
        self._changed: dict[str, StreamRow] = {}
        self._metadata: dict[tuple[str, str], tuple[Any, ...]] = {}
        self._blocks: dict[tuple[str, int], tuple[Any, ...]] = {}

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

        after = self._position
        fresh = self._fresh_blocks(row, batch.blocks)
        self._position += len(fresh) or 1  # each block has a position of its own
        self._update_stream(row, batch, is_new=previous is None)
        self._add_metadata(batch)
        self._add_blocks(row, fresh, after)

        first_event_us = batch.first_event_us + row.offset_us
        start_us = (batch.first_start_us or clock.taken_us) + row.offset_us
        self._first_event_us = min(self._first_event_us, first_event_us)
        self._started_us = min(self._started_us, start_us, self._first_event_us)
        if self._updated_us > received_us + _CLOCK_SLACK_US and not job.imported:
            self._updated_us = 0  # our clock has been set back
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
        )

    def flush(self) -> None:
        if not self._changed:
            return
        connection = self._connection
        stream_rows = list(map(_values_of, self._changed.values()))
        _insert_rows(connection, streams, stream_rows, replace_if="true")
        _insert_rows(
            connection, metadata, list(self._metadata.values()), replace_if=_METADATA_REPLACES
        )
        _insert_rows(connection, blocks, list(self._blocks.values()))
        changes = {
            "position": self._position,
            "settled": False,
            "started_us": self._started_us,
            "first_event_us": self._first_event_us,
            "updated_us": self._updated_us,
        }
        connection.execute(_UPDATE_JOB, {"the_job": self.job.id} | changes)
        self._changed, self._metadata, self._blocks = {}, {}, {}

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


def _as_one_run(ranks: frozenset[int]) -> str | None:
    """A quick `format_ranks` for the usual host, whose ranks follow each other."""
    first, last = min(ranks), max(ranks)
    return f"{first}-{last}" if last - first + 1 == len(ranks) else None


def _insert_rows(
    connection: sa.Connection,
    table: sa.Table,
    rows: Sequence[tuple[Any, ...]],
    *,
    replace_if: str | None = None,
) -> None:
    """Write many rows with one statement, past SQLAlchemy's slow handling of each value.

    Each row has all columns, in the table's order, and no two have the same primary key. With
    `replace_if`, a row replaces the stored one that has its key where that condition holds.
    """
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_statement(table, replace_if, None), list(rows))
    else:
        columns = tuple(map(list, zip(*rows, strict=True)))
        connection.exec_driver_sql(_statement(table, replace_if, connection.dialect), columns)


@cache
def _statement(table: sa.Table, replace_if: str | None, postgresql: sa.Dialect | None) -> str:
    if postgresql is None:
        source = f"VALUES ({', '.join('?' * len(table.c))})"
    else:
        arrays = (
            f"{'%s' if each.nullable else '%b'}::{each.type.compile(postgresql)}[]"
            for each in table.c  # an array of nothing but nulls has no binary form
        )
        source = f"SELECT * FROM unnest({', '.join(arrays)})"
    names = {each: f'"{each.name}"' for each in table.c}
    text = f"INSERT INTO {table.name} ({', '.join(names.values())}) {source}"
    if replace_if is None:
        return text
    keys = ", ".join(names[each] for each in table.primary_key)
    changes = ", ".join(
        f"{name} = excluded.{name}" for each, name in names.items() if not each.primary_key
    )
    return f"{text} ON CONFLICT ({keys}) DO UPDATE SET {changes} WHERE {replace_if}"
