"""The routes across jobs: hosts, clearing one after a repair, and usage."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from rankwatch.server import clock
from rankwatch.server.api import schemas
from rankwatch.server.api.errors import documented
from rankwatch.server.api.queries.history import (
    HostCatalog,
    read_job_usage,
    read_usage,
)
from rankwatch.server.api.routes.parameters import (
    Limit,
    PageCursor,
    Paging,
    Search,
    Time,
    reading,
)
from rankwatch.server.api.scope import TeamScope, caller_of
from rankwatch.server.store import Store
from rankwatch.server.store.summaries import clear_host

_ALL_HOSTS = 1_000_000

router = APIRouter(prefix="/api/v1", responses=documented(404, 422, 503))


@router.get("/hosts", tags=["hosts"])
def cluster_hosts(
    request: Request,
    team: TeamScope,
    suspect: Annotated[bool, Query(description="Only the suspects.")] = False,
    search: Search = None,
    limit: Annotated[int, Query(ge=1, le=_ALL_HOSTS)] = _ALL_HOSTS,
    cursor: PageCursor = None,
) -> schemas.ClusterHosts:
    """The hosts that ran a job in the last 30 days, their faults, and which are suspect."""
    store: Store = request.app.state.store
    with store.reading() as reader:
        return HostCatalog(reader, team).page(suspect, search or "", Paging(cursor, limit))


@router.post("/hosts/{host:path}/clear", tags=["hosts"])
def clear(request: Request, host: str) -> schemas.ClusterHost:
    """Say that a host is repaired, so that its faults until now no longer make it suspect.

    All teams share the hosts, so a team's token cannot do this.
    """
    store: Store = request.app.state.store
    team = caller_of(request).team
    with store.reading() as reader:
        if host not in HostCatalog(reader, team):
            raise HTTPException(404, f"no host named {host!r} has run a job in the last 30 days")
    clear_host(store.database, host, clock.now_us())
    with store.reading() as reader:
        return HostCatalog(reader, team).describe(host)


@router.get("/usage", tags=["usage"])
def usage(
    request: Request,
    team: TeamScope,
    since_us: Time = None,
    until_us: Time = None,
    limit: Limit = 100,
) -> schemas.Usage:
    """The rank-hours that were run and lost in a period. By default it is all time until now."""
    if since_us is not None and until_us is not None and since_us >= until_us:
        raise HTTPException(422, "since_us: must be before until_us")
    store: Store = request.app.state.store
    with store.reading() as reader:
        until_us = reader.freshness.now_us if until_us is None else until_us
        return read_usage(reader, since_us or 0, until_us, team, limit)


@router.get("/jobs/{job:path}/usage", tags=["usage"], responses=documented(409))
def job_usage(request: Request, job: str, team: TeamScope) -> schemas.JobUsage:
    """The rank-hours that a job ran and lost, over all its attempts and in each."""
    with reading(request, job, None, team) as (reader, found):
        return read_job_usage(reader, found)
