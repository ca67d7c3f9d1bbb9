"""The route that compares two runs."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from rankwatch.server.api import schemas
from rankwatch.server.api.errors import documented
from rankwatch.server.api.queries.comparison import read_comparison
from rankwatch.server.api.routes.parameters import RequestedJob, Search

_BASE = Query(description="A job of the same team. By default, this one.")
_BASE_ATTEMPT = Query(
    ge=1, le=2**31 - 1, description="By default the base's latest, or this job's previous one."
)

router = APIRouter(prefix="/api/v1/jobs", tags=["jobs"], responses=documented(404, 409, 422, 503))


@router.get("/{job:path}/comparison")
def comparison(
    requested: RequestedJob,
    base: Annotated[Search, _BASE] = None,
    base_attempt: Annotated[int | None, _BASE_ATTEMPT] = None,
) -> schemas.Comparison:
    """How this run's steps differ from those of another, by call site and by rank."""
    with requested as (reader, job):
        name = base or job.name
        if name == job.name and base_attempt is None:
            if job.attempt == 1:
                raise HTTPException(422, "base: name a job; this one has no earlier attempt")
            base_attempt = job.attempt - 1
        if (base_job := reader.job(name, base_attempt, job.team)) is None:
            attempt = f"attempt {base_attempt} of a " * bool(base_attempt)
            raise HTTPException(404, f"base: there is no {attempt}job named {name!r}")
        return read_comparison(reader, base_job, job)
