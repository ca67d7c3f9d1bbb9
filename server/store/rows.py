"""What the store takes and hands out. schema.py explains the fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from rankwatch.protocol.batch import Clock, HostState, Origin, decode_state
from rankwatch.protocol.blocks import decode_blocks, inflate_again
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import Metadata
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server.analysis.findings import Record, Status
from rankwatch.server.analysis.state.host_reports import Report
from rankwatch.server.store.segments.placement import UploadedObject

SomeMetadata = TypeVar("SomeMetadata", bound=Metadata, covariant=True)


@dataclass(frozen=True)
class Job:
    """One attempt."""

    id: int
    team: str
    name: str
    attempt: int
    launch: str
    world_size: int
    status: Status
    note: str
    summary: str | None
    started_us: int
    first_event_us: int
    updated_us: int
    position: int
    judged_position: int
    settled: bool
    imported: bool
    fencing_token: int
    fresh_until_us: int
    step: int | None
    steps_per_s: float | None
    kill_order: str | None

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> "Job":
        return cls(*row)


class Steps(NamedTuple):
    """How far a running job has come, as columns of `jobs`."""

    step: int | None
    steps_per_s: float | None


class Stream(NamedTuple):
    stream: str
    host: str
    taken_us: int
    offset_us: int
    behind: bool
    state: bytes

    @property
    def reported_us(self) -> int:
        """When the state was read, on the server's clock."""
        return self.taken_us + self.offset_us

    def decode_state(self) -> HostState:
        """Its tables, read-only, with times as sent."""
        return decode_state(self.state)

    def report(self) -> Report:
        packed_state = inflate_again(self.state)
        return Report(self.host, packed_state, self.taken_us, self.offset_us, self.behind)


@dataclass(frozen=True)
class StoredMetadata(Generic[SomeMetadata]):
    entry: SomeMetadata  # with times as sent
    stream: str
    offset_us: int


@dataclass(frozen=True)
class Block:
    position: int
    offset_us: int
    last_us: int
    events: int
    data: bytes


def decode_events(blocks: Sequence[Block]) -> Events:
    """The blocks' events, end to end, on the server's clock."""
    events = decode_blocks([block.data for block in blocks])
    offsets_us = np.array([block.offset_us for block in blocks], np.int64)
    counts = np.array([block.events for block in blocks], np.int64)
    return events.shift_times(np.repeat(offsets_us, counts))


@dataclass(frozen=True)
class Transition:
    """A finding has opened, begun to halt the job, or closed. The first two are "opened"."""

    job: Job  # with the new status
    record: Record
    event: Literal["opened", "closed"]


class SentBlock(NamedTuple):
    number: int
    data: bytes
    events: int
    first_us: int
    last_us: int
    first_rank: int
    last_rank: int


@dataclass(slots=True, kw_only=True)
class ValidBatch:
    """A valid batch. Times are as sent."""

    origin: Origin
    clock: Clock
    behind: bool
    state: bytes
    metadata: list[Metadata]  # no two with the same kind and key
    blocks: list[SentBlock]  # no two with the same number
    joined_ranks: frozenset[int]
    dropped: dict[str, int]
    first_event_us: int
    first_start_us: int | None  # of the processes in its metadata, as is the next
    first_exit_us: int | None
    upload: UploadedObject | None = None  # holds its blocks, if they went to an object first
    team: str = NO_TEAM  # that of the token it came with


class WriteResult(NamedTuple):
    attempt: int
    new_stream: bool
    job_id: int
    after: int  # the job's position before the batch
    position: int  # and after it
    offset_us: int
    new_blocks: int
    new_events: int
    kill_order: str | None = None
    verdict: str | None = None  # the status and the top finding, for the host to print
