"""What is known of each rank and of each group."""

from dataclasses import asdict
from typing import Any, cast

import numpy as np

from rankwatch.matching.arrays import mask_of
from rankwatch.protocol.metadata import Ending, Group, Handling, Member, Process, Stack
from rankwatch.protocol.names import parse_ranks
from rankwatch.protocol.tables import EVENT, LOSS_REASONS, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, LaneFlag, LaneKind, LeakKind
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.operations import Labels, open_in, reports_of
from rankwatch.server.api.queries.rank_states import RankReport, RankStates, read_rank_reports
from rankwatch.server.api.queries.selection import find_blocks, load
from rankwatch.server.api.queries.transfer_times import SKEW_US
from rankwatch.server.api.routes.parameters import Paging
from rankwatch.server.rollups import resource_samples
from rankwatch.server.store import Job, ObjectStoreError, Reader
from rankwatch.server.store.reader import SomeMetadata

_MAX_LISTED = 1000
_RECENT_EVENTS = 50
_RECENT_US = (2_000_000, 60_000_000, 3_600_000_000)
_RECENT_BLOCKS = 64
_JUST_BEFORE_US = 100_000  # an exception this close before the last operation was still in flight


def read_ranks(reader: Reader, job: Job, paging: Paging) -> schemas.RankList:
    reports = read_rank_reports(reader, job)
    page = paging.of(sorted(reports))
    stored = reader.metadata_of(job.id, Process, range(page[0], page[-1] + 1)) if page else []
    processes = {each.entry.rank: each.entry for each in stored}
    return schemas.RankList(
        ranks=[schemas.Rank(**_fields(rank, reports[rank], processes.get(rank))) for rank in page],
        next_cursor=paging.next_cursor(len(reports)),
    )


def _fields(rank: int, report: RankReport, process: Process | None) -> dict[str, Any]:
    return {
        "rank": rank,
        "host": process.host if process else report.stream.host,
        "pid": process.pid if process else None,
        "joined": report.joined,
        "hook": process.hook if process else None,
        "activity": report.activity,
        "step": report.step,
        "operations": report.operations,
        "versions": process.versions if process else {},
        "settings": process.settings if process else {},
    }


def read_rank(reader: Reader, job: Job, rank: int, limits: Limits) -> schemas.RankDetail | None:
    """All that is known of a rank, or None if it has never reported."""
    if (report := read_rank_reports(reader, job).get(rank)) is None:
        return None
    stream, state = report.stream, report.stream.decode_state()

    def metadata_of(kind: type[SomeMetadata]) -> SomeMetadata | None:
        found = reader.metadata_of(job.id, kind, range(rank, rank + 1))
        return found[0].entry if found else None

    process, stack, handling = metadata_of(Process), metadata_of(Stack), metadata_of(Handling)
    states, labels = RankStates(reader, job, limits), Labels(reader, job)
    ending = states.endings.get(rank)
    heartbeat = state.heartbeats[state.heartbeats["rank"] == rank][0]
    still_open = open_in(reports_of([stream], job))[0]

    def on_our_clock(sent_us: int) -> int | None:
        return int(sent_us) + stream.offset_us if sent_us else None

    progress_us = on_our_clock(heartbeat["progress_us"])
    error = ending.error if ending else None
    if error is None and handling and handling.at_us >= heartbeat["began_us"] - _JUST_BEFORE_US:
        error = handling.error
    return schemas.RankDetail(
        **_fields(rank, report, process),
        state=states.of(rank, report),
        started_us=on_our_clock(process.started_us) if process else None,
        reported_us=stream.reported_us,
        progress_us=progress_us,
        dropped_events=sum(int(heartbeat[name]) for name in LOSS_REASONS),
        findings=[
            record.id
            for record in states.records
            if rank in record.finding.culprits or rank in record.finding.waiting
        ],
        open=labels.events(still_open[still_open["rank"] == rank][:_MAX_LISTED]),
        recent=labels.events(_recent(reader, job, rank, progress_us or stream.reported_us)),
        stack=_stack(stack, heartbeat, stream.offset_us) if stack else None,
        error=error,
        exit=_exit(ending, stream.offset_us) if ending else None,
        groups=_memberships(labels, state.lanes[state.lanes["rank"] == rank]),
        held=[
            schemas.Holding(
                kind=cast("schemas.HeldKind", LeakKind(row["kind"]).word),
                site=labels.site(int(row["site"])),
                count=row["count"],
            )
            for row in state.leaks[state.leaks["rank"] == rank]
            if row["kind"] in list(LeakKind)  # schema 1 stored any code
        ],
        held_history=_held_history(reader, job, rank, report),
    )


def _recent(reader: Reader, job: Job, rank: int, until_us: int) -> Table:
    only = mask_of([rank], job.world_size)
    latest = np.zeros(0, EVENT)
    for length_us in _RECENT_US:
        entries = find_blocks(reader, job, until_us - length_us, until_us + SKEW_US, only)
        if entries is None or len(latest) == _RECENT_EVENTS:
            break
        entries = entries[np.argsort(-entries["last_us"])][:_RECENT_BLOCKS]
        try:
            events = load(reader, job, entries)
        except ObjectStoreError:  # the rank's stack and open operations are what explain a hang
            break
        events = events.compress((events["rank"] == rank) & (events["op"] < FIRST_LIFECYCLE))
        latest = events.take(np.argsort(-events["enqueued_us"])[:_RECENT_EVENTS]).table()
    return latest


def _held_history(reader: Reader, job: Job, rank: int, report: RankReport) -> schemas.HeldHistory:
    now_us = report.stream.reported_us
    points = [point for point in resource_samples.history(reader, job, rank) if point[0] < now_us]
    leaks = report.stream.decode_state().leaks
    points.append((now_us, resource_samples.counts_of(leaks, job.world_size)[:, rank]))
    counts = np.array([counts for _, counts in points]).T.tolist()
    by_kind = {kind.word: column for kind, column in zip(LeakKind, counts, strict=True)}
    return schemas.HeldHistory(at_us=[at_us for at_us, _ in points], **by_kind)


def _stack(stack: Stack, heartbeat: np.void, offset_us: int) -> schemas.Stack:
    return schemas.Stack(
        taken_us=stack.taken_us + offset_us,
        current=bool(stack.taken_us >= heartbeat["progress_us"]),
        source=stack.source,
        site=stack.site or None,
        frames=stack.frames,
        thread=stack.thread or None,
        threads=[schemas.ThreadStack(**asdict(each)) for each in stack.threads],
        omitted_threads=stack.omitted_threads,
    )


def _exit(ending: Ending, offset_us: int) -> schemas.Exit:
    return schemas.Exit(
        exited_us=ending.exited_us + offset_us if ending.exited_us else None,
        code=ending.code,
        signal=ending.signal,
        site=ending.exit_site or None,
    )


def _memberships(labels: Labels, lanes: Table) -> list[schemas.Membership]:
    return [
        schemas.Membership(
            group=group.name,
            members=group.members,
            backend=group.backend,
            description=group.description,
            entered=int(lane["entered"]),
            finished=int(lane["finished"]),
            destroyed=bool(lane["flags"] & LaneFlag.DESTROYED),
        )
        for lane in lanes[lanes["kind"] == LaneKind.COLLECTIVE][:_MAX_LISTED]
        if (group := labels.groups.get(int(lane["group"])))
    ]


def read_groups(
    reader: Reader, job: Job, search: str | None, rank: int | None, paging: Paging
) -> schemas.GroupList:
    wanted = (search or "").lower()
    found = [
        (size, group)
        for size, group in reader.cached(job, _sized_groups, Group, Member)
        if wanted in group.name.lower() or wanted in group.description.lower()
        if rank is None or any(rank in run for run in parse_ranks(group.members))
    ]
    return schemas.GroupList(
        groups=[
            schemas.GroupInfo(
                group=group.name,
                members=group.members,
                size=size,
                backend=group.backend,
                description=group.description,
                site=group.site or None,
            )
            for size, group in paging.of(found)
        ],
        next_cursor=paging.next_cursor(len(found)),
    )


def _sized_groups(reader: Reader, job: Job) -> list[tuple[int, Group]]:
    """The largest first."""
    groups = reader.groups(job).slots
    sized = zip(groups.sizes.tolist(), groups.metadata, strict=True)
    return sorted(sized, key=lambda each: (-each[0], len(each[1].name), each[1].name, each[1].id))
