"""The routes that read jobs. They are plain functions, so FastAPI runs each in a thread."""

import contextlib
import re
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from starlette.responses import StreamingResponse
from starlette.types import Send

from rankwatch.server.analysis.findings import Status
from rankwatch.server.api import schemas
from rankwatch.server.api.errors import documented
from rankwatch.server.api.export.dumps import write_dumps
from rankwatch.server.api.export.source import ExportSource
from rankwatch.server.api.export.table import write_csv
from rankwatch.server.api.export.trace import write_trace
from rankwatch.server.api.queries.collective import CollectiveQuery, read_collective
from rankwatch.server.api.queries.connections import ConnectionQuery, read_connections
from rankwatch.server.api.queries.events import EventCursor, read_events
from rankwatch.server.api.queries.jobs import (
    FindingQuery,
    read_finding,
    read_findings,
    read_health,
    read_jobs,
)
from rankwatch.server.api.queries.operations import Labels
from rankwatch.server.api.queries.performance import read_performance
from rankwatch.server.api.queries.rank_states import read_hosts
from rankwatch.server.api.queries.ranks import read_groups, read_rank, read_ranks
from rankwatch.server.api.queries.selection import Selection
from rankwatch.server.api.queries.timeline import TimelineReader
from rankwatch.server.api.routes.parameters import (
    MAX_PAGE,
    MAX_TIME_US,
    GroupFilter,
    Limit,
    OpFilter,
    PageCursor,
    Paging,
    RankFilter,
    RanksFilter,
    RequestedJob,
    Search,
    Window,
    one_rank_mask,
    paged,
    rank_mask,
    reading,
)
from rankwatch.server.api.scope import TeamScope
from rankwatch.server.store import Job, ObjectStoreError, Store, UnavailableError
from rankwatch.server.store.errors import JobDeletedError
from rankwatch.server.store.jobs import JobQuery

_LENGTH = Query(ge=1e-6, le=1e9, description="The window's length, if start_us is not given.")
_FORMATS = {
    "perfetto": (write_trace, "application/json", "json"),
    "csv": (write_csv, "text/csv", "csv"),
    "dumps": (write_dumps, "application/zip", "zip"),
}
_HOSTS_A_PAGE = 1 << 15  # each page reads the states of all hosts

router = APIRouter(prefix="/api/v1/jobs", tags=["jobs"], responses=documented(404, 409, 422, 503))


@router.get("")
def jobs(
    request: Request,
    team: TeamScope,
    search: Search = None,
    status: Status | None = None,
    order: Literal["newest", "trouble"] = "newest",
    limit: Limit = 1000,
    cursor: PageCursor = None,
) -> schemas.JobList:
    """Each attempt that no later one replaces.

    Each word of `search` must be in its name, team or status, or its top finding's kind or summary.
    """
    store: Store = request.app.state.store
    query = JobQuery(team=team, search=search, status=status, trouble_first=order == "trouble")
    with store.reading() as reader:
        return read_jobs(reader, query, cursor, limit)


@router.get("/{job:path}/attempts")
def attempts(
    request: Request, job: str, team: TeamScope, limit: Limit = 1000, cursor: PageCursor = None
) -> schemas.JobList:
    """Every attempt of a job, newest first."""
    with reading(request, job, None, team) as (reader, latest):
        return read_jobs(reader, JobQuery(team=latest.team, name=job), cursor, limit)


@router.get("/{job:path}/health")
def health(requested: RequestedJob) -> schemas.Health:
    """The job's status and findings."""
    with requested as (reader, job):
        return read_health(reader, job)


@router.get("/{job:path}/findings")
def findings(
    requested: RequestedJob, query: Annotated[FindingQuery, Depends()]
) -> schemas.FindingPage:
    """The history of findings, newest first."""
    with requested as (reader, job):
        return read_findings(reader, job, query)


@router.get("/{job:path}/findings/{id:int}")
def finding(requested: RequestedJob, id: Annotated[int, Path(ge=0, lt=2**31)]) -> schemas.Finding:
    """One finding, open or closed."""
    with requested as (reader, job):
        return read_finding(reader, job, id)


@router.get("/{job:path}/events")
def events(
    requested: RequestedJob,
    op: OpFilter,
    rank: RankFilter = None,
    group: GroupFilter = None,
    limit: Limit = 1000,
    cursor: PageCursor = None,
) -> schemas.EventPage:
    """Collectives, sends and receives: finished ones in order of arrival, then open ones."""
    start = EventCursor.parse(cursor)
    with requested as (reader, job):
        labels = Labels(reader, job)
        group_ids = labels.ids_of(group) if group else None
        wanted = Selection(one_rank_mask(rank, job.world_size), group_ids, op)
        return read_events(reader, job, labels, wanted, start, limit)


@router.get("/{job:path}/connections")
def connections(
    requested: RequestedJob, query: Annotated[ConnectionQuery, Depends()]
) -> schemas.ConnectionList:
    """How long each rank took to meet the others, and to create, first use and destroy a group."""
    with requested as (reader, job):
        return read_connections(reader, job, query)


@router.get("/{job:path}/hosts")
def hosts(
    request: Request,
    requested: RequestedJob,
    paging: Annotated[Paging, paged(_HOSTS_A_PAGE, _HOSTS_A_PAGE)],
) -> schemas.HostList:
    """The state of every rank, by host, in few bytes."""
    with requested as (reader, job):
        return read_hosts(reader, job, request.app.state.limits, paging)


@router.get("/{job:path}/ranks")
def ranks(requested: RequestedJob, paging: Annotated[Paging, paged(MAX_PAGE)]) -> schemas.RankList:
    """Each process that has reported: where it runs, and what it is doing."""
    with requested as (reader, job):
        return read_ranks(reader, job, paging)


# Only digits match here, so that a job whose name ends in "/ranks" keeps its other routes.
@router.get("/{job:path}/ranks/{rank:int}")
def rank(
    request: Request, requested: RequestedJob, rank: Annotated[int, Path(ge=0)]
) -> schemas.RankDetail:
    """All that is known of one rank."""
    with requested as (reader, job):
        if (detail := read_rank(reader, job, rank, request.app.state.limits)) is not None:
            return detail
    if rank < job.world_size:
        raise HTTPException(404, f"rank {rank} has never reported")
    raise HTTPException(404, f"this job has only ranks 0 to {job.world_size - 1}")


@router.get("/{job:path}/groups")
def groups(
    requested: RequestedJob,
    paging: Annotated[Paging, paged(1000)],
    search: Search = None,
    rank: Annotated[RankFilter, Query(description="A member.")] = None,
) -> schemas.GroupList:
    """The job's process groups. `search` looks in their names and descriptions."""
    with requested as (reader, job):
        return read_groups(reader, job, search, rank, paging)


@router.get("/{job:path}/timeline")
def timeline(
    requested: RequestedJob,
    window: Window,
    op: OpFilter,
    last_s: Annotated[float, _LENGTH] = 30,
    ranks: RanksFilter = None,
    group: GroupFilter = None,
) -> schemas.Timeline:
    """A window of time, as spans or, when it holds too many, as a heatmap."""
    start_us, end_us = window
    with requested as (reader, job):
        labels = Labels(reader, job)
        group_ids = labels.ids_of(group) if group else None
        wanted = Selection(rank_mask(ranks, job.world_size), group_ids, op)
        bounds = _bounds(job, start_us, end_us, last_s)
        return TimelineReader(reader, job, labels, wanted.among(labels.groups), *bounds).read()


@router.get("/{job:path}/collective")
def collective(
    requested: RequestedJob, query: Annotated[CollectiveQuery, Depends()]
) -> schemas.Collective:
    """One collective on every member, or one send with its receive. Only those need `op`."""
    with requested as (reader, job):
        return read_collective(reader, job, query)


@router.get("/{job:path}/performance")
def performance(
    requested: RequestedJob,
    window: Window,
    last_s: Annotated[float | None, _LENGTH] = None,
) -> schemas.Performance:
    """Step times, shares of time, lateness, bandwidth and call sites. By default, all time."""
    start_us, end_us = window
    with requested as (reader, job):
        if start_us is None and last_s is None:
            start_us = min(job.first_event_us, (MAX_TIME_US if end_us is None else end_us) - 1)
        first_us, last_us = _bounds(job, start_us, end_us, last_s or 0)
        return read_performance(reader, job, first_us, None if end_us is None else last_us)


class _Download(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """Break off on an error, which clients notice. The status has already been sent."""
        with contextlib.suppress(JobDeletedError, ObjectStoreError, UnavailableError):
            await super().stream_response(send)


@router.get(
    "/{job:path}/export", responses={200: {"content": {"text/csv": {}, "application/zip": {}}}}
)
def export(
    request: Request,
    requested: RequestedJob,
    window: Window,
    format: Literal["perfetto", "csv", "dumps"] = "perfetto",
    ranks: RanksFilter = None,
    last_s: Annotated[float | None, Query(ge=1e-6, le=1e9, description="Without start_us.")] = None,
) -> StreamingResponse:
    """A file, streamed: the events as a Perfetto trace or CSV, or a ZIP of stacks and dumps."""
    start_us, end_us = window
    with requested as (reader, job):
        if start_us is None and last_s is not None:
            start_us = (end_us or job.updated_us) - round(last_s * 1e6)
        bounds = start_us or 0, MAX_TIME_US if end_us is None else end_us
        chosen = rank_mask(ranks, job.world_size)
        source = ExportSource(request.app.state.store, reader, job, chosen, *bounds)
    write, media_type, suffix = _FORMATS[format]
    name = re.sub(r"[^A-Za-z0-9_]+", "-", f"{job.name}-{job.attempt}").lstrip("-")
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.{suffix}"',
        "X-Accel-Buffering": "no",  # or nginx would spool it to disk
    }
    return _Download(write(source), media_type=media_type, headers=headers)


def _bounds(job: Job, start_us: int | None, end_us: int | None, last_s: float) -> tuple[int, int]:
    if end_us is None:
        end_us = max(job.updated_us, (start_us or 0) + 1)
    return end_us - round(last_s * 1e6) if start_us is None else start_us, end_us
