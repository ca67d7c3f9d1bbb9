"""The documents of hosts across jobs, and of the time that jobs ran and lost."""

from pydantic import BaseModel, Field

from rankwatch.server.api.schemas.jobs import Kind, Page
from rankwatch.server.history.usage import Cause


class RecentFault(BaseModel):
    kind: Kind
    at_us: int
    hardware: list[str] = Field(description="The hardware evidence, if there is any.")
    imported: bool
    job: str | None = Field(
        description="Null if it is deleted, as are the attempt and the finding."
    )
    team: str | None
    attempt: int | None
    finding: int | None = Field(description="The finding's id.")


class ClusterHost(BaseModel):
    """For a team, only its own jobs are counted and listed. All jobs decide on `suspect`."""

    host: str
    attempts: int = Field(description="That ran on it in the last 30 days.")
    faults: int = Field(description="Findings of those days that point at it.")
    suspect: bool
    reasons: list[str] = Field(description="Why it is suspect; else empty.")
    suspect_until_us: int | None = Field(description="When that ends, if no fault is added.")
    cleared_us: int | None = Field(description="Faults up to this time do not make it suspect.")
    last_seen_us: int | None = Field(description="The last report of its latest attempt.")
    recent_faults: list[RecentFault] = Field(description="The latest five, newest first.")


class ClusterHosts(Page):
    hosts: list[ClusterHost] = Field(description="Suspects first, then by faults and by name.")
    total: int = Field(description="On all pages.")
    suspects: int = Field(description="On all pages.")


class Hours(BaseModel):
    rank_hours: float = Field(description="Ranks times hours, with the lost ones.")
    lost_rank_hours: float
    by_kind: dict[str, float] = Field(description="Lost, by the finding's kind or `restart`.")
    by_cause: dict[Cause, float] = Field(description="The same, with the kinds of hang added up.")


class JobHours(Hours):
    job: str | None = Field(description="Null for the deleted jobs, which share one row.")
    team: str | None
    attempts: int


class AttemptHours(Hours):
    attempt: int


class Usage(Hours):
    since_us: int
    until_us: int
    jobs: list[JobHours] = Field(description="Those that lost most, up to `limit`.")
    total_jobs: int


class JobUsage(Hours):
    job: str
    team: str | None
    attempts: list[AttemptHours] = Field(description="Newest first, without imports.")
