"""The routes about what the server keeps: its settings, and deleting a job."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from rankwatch.server import clock
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api import errors, schemas
from rankwatch.server.api.routes.parameters import reading
from rankwatch.server.api.scope import TeamScope, caller_of
from rankwatch.server.history.summary import delete_attempt
from rankwatch.server.retention import AROUND_FINDINGS_US, RetentionPolicy
from rankwatch.server.store import Job, Store, UnavailableError
from rankwatch.server.store.removal import Remover
from rankwatch.server.store.space import used_bytes

_LIVE_US = 10_000_000

router = APIRouter(prefix="/api/v1", responses=errors.documented(503))


@router.get("/server", tags=["server"], responses=errors.documented(404, 422))
def server(request: Request, team: TeamScope) -> schemas.Server:
    """The server's clock and settings, how much it has stored, and who the caller is."""
    limits: Limits = request.app.state.limits
    policy: RetentionPolicy = request.app.state.retention
    return schemas.Server(
        version=request.app.version,
        team=team or None,
        role=caller_of(request).role,
        now_us=clock.now_us(),
        hang_after_s=limits.hang_after_s,
        startup_after_s=limits.startup_after_s,
        retention=schemas.Retention(
            **vars(policy),
            used_bytes=used_bytes(request.app.state.store.database),
            around_findings_s=AROUND_FINDINGS_US / 1e6,
            summary=policy.summary,
        ),
    )


@router.delete("/jobs/{job:path}", tags=["jobs"], responses=errors.documented(404, 409, 422))
def delete_job(
    request: Request,
    job: str,
    team: TeamScope,
    attempt: Annotated[int | None, Query(ge=1, le=2**31 - 1, description="Else all.")] = None,
) -> schemas.Deletion:
    """Delete a job for good. One that still reports is refused, as it would come back."""
    store: Store = request.app.state.store
    remover = Remover(store.database, request.app.state.counters.incidents)
    with reading(request, job, attempt, team) as (reader, found):
        chosen = [found] if attempt else reader.jobs.attempts(job, found.team)
    live = [e for e in chosen if not e.settled and clock.now_us() - e.updated_us < _LIVE_US]
    if not (left := [each for each in live if not each.imported]):
        left = [each for each in chosen if not _delete(store, remover, each)]
    if left:
        detail = f"attempt {left[0].attempt} of {job!r} still reports; stop the job first"
        raise HTTPException(409, detail)
    return schemas.Deletion(
        job=job, team=found.team or None, attempts=[each.attempt for each in chosen]
    )


def _delete(store: Store, remover: Remover, job: Job) -> bool:
    try:
        return delete_attempt(store, remover, job)
    except UnavailableError:  # the outage is now known, so the second try may use the reserve
        return delete_attempt(store, remover, job)
