"""How long each rank took to connect, and for each phase who was slowest and who is missing."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Annotated, Literal, NamedTuple

from rankwatch.protocol.metadata import Connection, Ending, Group, Phase
from rankwatch.protocol.names import format_ranks, parse_ranks
from rankwatch.protocol.vocabulary import NO_PEER
from rankwatch.server.api import schemas
from rankwatch.server.api.routes.parameters import (
    MAX_PAGE,
    GroupFilter,
    Paging,
    RankFilter,
    RanksFilter,
    one_rank_mask,
    paged,
    rank_mask,
)
from rankwatch.server.store import Job, Reader

_MAX_PHASES = 200


class _Timing(NamedTuple):
    entry: Connection
    host: str
    state: Literal["started", "completed", "failed", "unknown"]
    started_us: int
    duration_ms: float


@dataclass
class ConnectionQuery:
    paging: Annotated[Paging, paged(MAX_PAGE)]
    rank: RankFilter = None
    ranks: RanksFilter = None
    group: GroupFilter = None
    phase: Phase | None = None
    order: Literal["rank", "slowest"] = "rank"


def read_connections(reader: Reader, job: Job, query: ConnectionQuery) -> schemas.ConnectionList:
    group, phase, paging = query.group, query.phase, query.paging
    chosen = rank_mask(query.ranks, job.world_size) & one_rank_mask(query.rank, job.world_size)
    groups = reader.groups(job).by_id
    named = {key for key, each in groups.items() if each.name == group}
    timings = [
        timing
        for timing in _read_timings(reader, job)
        if phase in (None, timing.entry.phase) and (not group or timing.entry.group in named)
    ]
    phases: dict[tuple[int, Phase], list[_Timing]] = defaultdict(list)
    for timing in timings:
        phases[timing.entry.group, timing.entry.phase].append(timing)
    is_chosen = chosen.tolist()
    shown = [each for each in phases.values() if any(is_chosen[one.entry.rank] for one in each)]
    shown.sort(key=lambda members: min(map(_slowest_first, members)))
    timings = [timing for timing in timings if is_chosen[timing.entry.rank]]
    timings.sort(key=lambda timing: (timing.entry.rank, timing.started_us))
    if query.order == "slowest":
        timings.sort(key=_slowest_first)
    return schemas.ConnectionList(
        connections=[_describe(timing, groups) for timing in paging.of(timings)],
        total=len(timings),
        next_cursor=paging.next_cursor(len(timings)),
        phases=[_summarize(members, groups, job.world_size) for members in shown[:_MAX_PHASES]],
    )


def _slowest_first(timing: _Timing) -> tuple[bool, float]:
    return timing.state == "completed", -timing.duration_ms


def _read_timings(reader: Reader, job: Job) -> list[_Timing]:
    streams = {stream.stream: stream for stream in reader.streams(job.id)}
    exits_us = {
        each.entry.rank: each.entry.exited_us for each in reader.metadata_of(job.id, Ending)
    }
    timings = []
    for stored in reader.metadata_of(job.id, Connection):
        entry, stream = stored.entry, streams[stored.stream]
        state, duration_ms = entry.state, entry.duration_ns / 1e6
        if state == "started":
            exit_us = exits_us.get(entry.rank)
            state = "unknown" if exit_us else "started"
            duration_ms = max(0, (exit_us or stream.taken_us) - entry.started_us) / 1e3
        started_us = entry.started_us + stored.offset_us
        timings.append(_Timing(entry, stream.host, state, started_us, duration_ms))
    return timings


def _describe(timing: _Timing, groups: dict[int, Group]) -> schemas.Connection:
    group = groups.get(timing.entry.group)
    return schemas.Connection(
        rank=timing.entry.rank,
        group=group.name if group else None,
        phase=timing.entry.phase,
        state=timing.state,
        duration_ms=timing.duration_ms,
        host=timing.host,
        members=group.members if group else None,
        started_us=timing.started_us,
        error=timing.entry.error or None,
    )


def _summarize(
    timings: list[_Timing], groups: dict[int, Group], world_size: int
) -> schemas.PhaseSummary:
    slowest = _describe(max(timings, key=lambda timing: timing.duration_ms), groups)
    # A rank that tried again is judged by its last try.
    latest = {each.entry.rank: each for each in sorted(timings, key=lambda each: each.started_us)}
    failed = [rank for rank, each in latest.items() if each.state == "failed"]
    unfinished = [rank for rank, each in latest.items() if each.state in ("started", "unknown")]
    expected: set[int] = set()
    if failed or unfinished:
        if pairs := [each.entry for each in latest.values() if each.entry.peer != NO_PEER]:
            expected.update(entry.peer for entry in pairs)
        elif slowest.members:
            expected.update(*parse_ranks(slowest.members))
        elif slowest.phase == "rendezvous":
            expected.update(range(world_size))
    return schemas.PhaseSummary(
        phase=slowest.phase,
        group=slowest.group,
        members=slowest.members,
        ranks=len(latest),
        started_us=min(timing.started_us for timing in timings),
        median_ms=median(timing.duration_ms for timing in latest.values()),
        slowest=slowest,
        last_rank=max(latest.values(), key=lambda timing: timing.started_us).entry.rank,
        unfinished=format_ranks(unfinished),
        failed=format_ranks(failed),
        absent=format_ranks(expected - latest.keys()),
    )
