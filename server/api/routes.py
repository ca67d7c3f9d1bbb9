"""The REST API's read routes. They are plain functions, so FastAPI runs them in threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request

from rankwatch.protocol.names import check_job_name
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, MAX_WORLD_SIZE, Op
from rankwatch.server.api import schemas
from rankwatch.server.api.events import Cursor, EventFilter, read_events
from rankwatch.server.api.ranks import read_connections, read_ranks
from rankwatch.server.api.timeline import read_timeline
from rankwatch.server.store import Job, Reader, Store

MAX_PAGE_EVENTS = 10_000
_MAX_TIME_US = 1 << 53
_OPS = {op.word: op for op in Op if op < FIRST_LIFECYCLE}

Attempt = Annotated[int | None, Query(ge=1, le=2**31 - 1, description="The latest by default.")]
RankFilter = Annotated[int | None, Query(ge=0, lt=MAX_WORLD_SIZE)]
Time = Annotated[int | None, Query(ge=0, le=_MAX_TIME_US)]

router = APIRouter(
    prefix="/api/v1/jobs",
    responses={status: {"model": schemas.Problem} for status in (404, 422, 503)},
)


@router.get("")
def jobs(request: Request) -> schemas.JobList:
    """The latest attempt of each job, newest first."""
    store: Store = request.app.state.store
    with store.reading() as reader:
        found = reader.latest_jobs()
    return schemas.JobList(
        jobs=[schemas.JobSummary(**_heading(job), summary=job.summary) for job in found]
    )


@router.get("/{job:path}/health")
def health(request: Request, job: str, attempt: Attempt = None) -> schemas.Health:
    """The job's status and findings."""
    with _reading(request, job, attempt) as (reader, found):
        records = reader.records(found.id)
        dropped = reader.dropped(found.id)
        attempts = reader.count_attempts(job)
    return schemas.Health(
        **_heading(found),
        attempts=attempts,
        note=found.note,
        dropped_events=sum(dropped.values()),
        dropped_by_reason=dropped,
        findings=[
            schemas.Finding(
                **vars(record.finding),
                id=record.id,
                open=record.open,
                opened_us=record.opened_us,
                closed_us=record.closed_us,
            )
            for record in records
        ],
    )


@router.get("/{job:path}/events")
def events(
    request: Request,
    job: str,
    attempt: Attempt = None,
    rank: RankFilter = None,
    group: Annotated[str | None, Query(description="A group's name.")] = None,
    op: Annotated[str | None, Query(description=", ".join(_OPS))] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_EVENTS)] = 1000,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
) -> schemas.EventPage:
    """Collectives, sends and receives: finished ones in order of arrival, then open ones."""
    if op and op not in _OPS:
        raise HTTPException(422, f"op: must be one of {', '.join(_OPS)}")
    try:
        start = Cursor.parse(cursor) if cursor else Cursor()
    except ValueError:
        raise HTTPException(422, "cursor: must be the next_cursor of an earlier page") from None
    with _reading(request, job, attempt) as (reader, found):
        wanted = EventFilter(rank, group or None, _OPS[op] if op else None)
        return read_events(reader, found, wanted, start, limit)


@router.get("/{job:path}/connections")
def connections(
    request: Request, job: str, attempt: Attempt = None, rank: RankFilter = None
) -> schemas.ConnectionList:
    """How long each rank took to meet the others, and to create, first use and destroy a group."""
    with _reading(request, job, attempt) as (reader, found):
        return read_connections(reader, found, rank)


@router.get("/{job:path}/ranks")
def ranks(request: Request, job: str, attempt: Attempt = None) -> schemas.RankList:
    """Each process that has reported: where it runs, and what it is doing."""
    with _reading(request, job, attempt) as (reader, found):
        return read_ranks(reader, found)


@router.get("/{job:path}/timeline")
def timeline(
    request: Request,
    job: str,
    attempt: Attempt = None,
    start_us: Time = None,
    end_us: Time = None,
    last_s: Annotated[float, Query(ge=1e-6, le=1e9, description="Without start_us.")] = 30,
) -> schemas.Timeline:
    """A window of time, as spans or, when it holds too many, as a heatmap."""
    if start_us is not None and end_us is not None and start_us >= end_us:
        raise HTTPException(422, "start_us: must be before end_us")
    with _reading(request, job, attempt) as (reader, found):
        if end_us is None:
            end_us = max(found.updated_us, (start_us or 0) + 1)
        if start_us is None:
            start_us = end_us - round(last_s * 1e6)
        return read_timeline(reader, found, start_us, end_us)


@contextmanager
def _reading(request: Request, name: str, attempt: int | None) -> Iterator[tuple[Reader, Job]]:
    try:
        check_job_name(name)
    except ValueError as error:
        raise HTTPException(404, str(error)) from None
    store: Store = request.app.state.store
    with store.reading() as reader:
        if (job := reader.job(name, attempt)) is not None:
            yield reader, job
        elif (latest := reader.job(name)) is not None:
            detail = f"job {name!r} has no attempt {attempt}; its latest is {latest.attempt}"
            raise HTTPException(404, detail)
        else:
            raise HTTPException(404, f"no job is named {name!r}")


def _heading(job: Job) -> dict[str, Any]:
    return {
        "job": job.name,
        "status": job.status,
        "world_size": job.world_size,
        "attempt": job.attempt,
        "started_us": job.started_us,
        "updated_us": job.updated_us,
    }
