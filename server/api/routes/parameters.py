"""The parameters that routes share, and the 404 and 422 answers for wrong ones."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any, TypeVar

import numpy as np
from fastapi import Depends, HTTPException, Query, Request

from rankwatch.protocol.names import check_job_name, parse_ranks
from rankwatch.protocol.tables import Column
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, MAX_WORLD_SIZE, Op
from rankwatch.server.api.scope import TeamScope
from rankwatch.server.store import Job, Reader, Store

Item = TypeVar("Item")

MAX_PAGE = 10_000
MAX_TIME_US = 1 << 53
COMMUNICATION_OPS = {op.word: op for op in Op if op < FIRST_LIFECYCLE}

_Attempt = Annotated[int | None, Query(ge=1, le=2**31 - 1, description="The latest by default.")]
RankFilter = Annotated[int | None, Query(ge=0, lt=MAX_WORLD_SIZE)]
RanksFilter = Annotated[str | None, Query(max_length=8192, description="As `0-3,8` or `0-56:8`.")]
GroupFilter = Annotated[str | None, Query(description="A group's name.")]
Search = Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]*$")]
Time = Annotated[int | None, Query(ge=0, le=MAX_TIME_US)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
PageCursor = Annotated[str | None, Query(description="The last page's `next_cursor`.")]


@contextmanager
def reading(
    request: Request, name: str, attempt: int | None, team: str | None
) -> Iterator[tuple[Reader, Job]]:
    """One moment of the database, and the attempt that a request names. `team` is a TeamScope."""
    try:
        check_job_name(name)
    except ValueError as error:
        raise HTTPException(404, str(error)) from None
    store: Store = request.app.state.store
    with store.reading() as reader:
        if team is None:
            team = _owner_of(reader, name, is_write=request.method != "GET")
        if (job := reader.job(name, attempt, team)) is not None:
            yield reader, job
        elif (latest := reader.job(name, team=team)) is not None:
            detail = f"job {name!r} has no attempt {attempt}; its latest is {latest.attempt}"
            raise HTTPException(404, detail)
        else:
            raise HTTPException(404, f"no job is named {name!r}")


def _owner_of(reader: Reader, name: str, *, is_write: bool) -> str:
    """The team that the administrator means by a bare name: the only one with such a job.

    Of several, a read means the job with no team, so that its old links keep their meaning.
    """
    teams = reader.jobs.teams_with(name) or [NO_TEAM]
    if len(teams) > 1 and (is_write or teams[0] != NO_TEAM):
        choices = ", ".join(team or "'' (no team)" for team in teams)
        raise HTTPException(409, f"several jobs are named {name!r}; choose a team: {choices}")
    return teams[0]


JobReading = AbstractContextManager[tuple[Reader, Job]]


async def _requested_job(
    request: Request, job: str, team: TeamScope, attempt: _Attempt = None
) -> JobReading:
    return reading(request, job, attempt, team)


RequestedJob = Annotated[JobReading, Depends(_requested_job)]  # the route enters it in its thread


async def _op_named(
    op: Annotated[str | None, Query(description=", ".join(COMMUNICATION_OPS))] = None,
) -> Op | None:
    if op and op not in COMMUNICATION_OPS:
        raise HTTPException(422, f"op: must be one of {', '.join(COMMUNICATION_OPS)}")
    return COMMUNICATION_OPS[op] if op else None


OpFilter = Annotated[Op | None, Depends(_op_named)]


def rank_mask(text: str | None, world_size: int) -> Column:
    """For each rank, whether the `ranks` parameter chooses it. Without one, it chooses all."""
    if not text:
        return np.ones(world_size, bool)
    chosen = np.zeros(world_size, bool)
    try:
        for part in text.replace(" ", "").split(","):  # people do not type them in order
            for run in parse_ranks(part):
                chosen[run.start : run.stop : run.step] = True
    except ValueError as error:
        raise HTTPException(422, f"ranks: {error}") from None
    if not chosen.any():
        raise HTTPException(422, f"ranks: this job has only ranks 0 to {world_size - 1}")
    return chosen


def one_rank_mask(rank: int | None, world_size: int) -> Column:
    """The same for the `rank` parameter."""
    return np.ones(world_size, bool) if rank is None else np.arange(world_size) == rank


async def _window(start_us: Time = None, end_us: Time = None) -> tuple[int | None, int | None]:
    if start_us is not None and end_us is not None and start_us >= end_us:
        raise HTTPException(422, "start_us: must be before end_us")
    return start_us, end_us


Window = Annotated[tuple[int | None, int | None], Depends(_window)]


def cursor_numbers(cursor: str, count: int) -> list[int]:
    parts = cursor.split("-")
    if len(parts) != count or not all(p.isascii() and p.isdigit() and len(p) < 19 for p in parts):
        raise HTTPException(422, "cursor: must be the next_cursor of an earlier page")
    return [int(part) for part in parts]


class Paging:
    """Cuts a page from a list. The cursor is a place in it."""

    def __init__(self, cursor: str | None, limit: int) -> None:
        start = cursor_numbers(cursor, 1)[0] if cursor else 0
        self.slice = slice(start, start + limit)

    def of(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.slice]

    def next_cursor(self, total: int) -> str | None:
        return str(self.slice.stop) if self.slice.stop < total else None


def paged(default_limit: int, most: int = MAX_PAGE) -> Any:
    """The dependency that makes a `Paging` from the parameters `limit` and `cursor`."""

    async def paging(
        limit: Annotated[int, Query(ge=1, le=most)] = default_limit, cursor: PageCursor = None
    ) -> Paging:
        return Paging(cursor, limit)

    return Depends(paging)
