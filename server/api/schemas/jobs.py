"""The documents of the server, of jobs and their findings, and of events."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field

from rankwatch.protocol.teams import Role
from rankwatch.server.analysis.findings import Status
from rankwatch.server.analysis.rules import kinds_of
from rankwatch.server.analysis.rules.base import Category
from rankwatch.server.incidents import Reason
from rankwatch.server.store.earlier_attempts import Outcome

EventState = Literal["enqueued", "started", "completed", "failed", "unknown"]
if TYPE_CHECKING:
    KnownKind = str
else:
    KnownKind = Literal[tuple(kinds_of())]
# A stored finding may be of a kind whose rule has since been removed.
Kind = Annotated[str, Field(description="One of: " + ", ".join(kinds_of()) + ".")]
RankSet = Annotated[str, Field(description="Ranks as in `0-3,8` or `0-56:8`; empty for none.")]


class Page(BaseModel):
    next_cursor: str | None = Field(description="Null on the last page, and only there.")


class Problem(BaseModel):
    detail: str


class Liveness(BaseModel):
    status: Literal["ok"]
    service: Literal["rankwatch"]
    version: str
    time_us: int = Field(description="The server's clock.")


class Receipt(BaseModel):
    attempt: int
    hang_after_s: float
    new_stream: bool = Field(description="The server held nothing of this stream before.")
    report_period_s: float = Field(description="When to send the next batch.")
    wants_summaries: bool = Field(description="Whether a summary should follow each block.")
    verdict: str | None = Field(None, description="Of a team's job that is in trouble.")


class JobHeading(BaseModel):
    job: str
    team: str | None = Field(description="Its owner, if a team's token reported or imported it.")
    status: Status
    world_size: int
    attempt: int
    started_us: int
    updated_us: int = Field(description="The latest report of any host.")
    attempts: int = Field(description="The number of this name's latest attempt.")
    imported: bool
    step: int | None = Field(description="The furthest rank's.")
    steps_per_s: float | None = Field(
        description="Over the last minute, or five steps if longer, with pauses. 0 if the job is "
        "hung or has failed. If it has finished, as at its last step."
    )
    last_steps_per_s: float | None = Field(description="That rate as it was at a recent step.")


class JobSummary(JobHeading):
    summary: str | None = Field(description="Of the first open finding.")
    kind: Kind | None = Field(description="Of the first open finding.")
    category: Category | None = Field(description="Of that kind.")
    culprits: RankSet
    in_trouble: bool = Field(
        description="It is hung, degraded or silent, has failed, or finished with wrong numbers. "
        "False for an import, and three days after the last report."
    )

    earlier_failures: dict[Outcome, int] = Field(
        description="How the attempts before it ended, back to the last one that finished."
    )


class JobList(Page):
    jobs: list[JobSummary]
    total: int = Field(description="On all pages.")


class Deletion(BaseModel):
    job: str
    team: str | None
    attempts: list[int] = Field(description="Those that were deleted.")


class Retention(BaseModel):
    keep_events_days: float | None = Field(description="Null for no limit, here and below.")
    keep_jobs_days: float | None = Field(description="Counted from a job's last report.")
    max_bytes: int | None
    used_bytes: int = Field(description="With SQLite's write-ahead log and reserve.")
    around_findings_s: float = Field(description="Events this near to a finding's start stay.")
    summary: str = Field(description="The policy in a sentence or two, to show to people.")


class Server(BaseModel):
    version: str
    now_us: int
    hang_after_s: float
    startup_after_s: float
    retention: Retention
    team: str | None = Field(description="That of the caller's token.")
    role: Role = Field(description="The caller's: `read`, or `admin` if it may import and delete.")


class Finding(BaseModel):
    id: int
    kind: Kind
    category: Category = Field(description="The family of its kind.")
    halts: bool = Field(description="True if the job cannot go on while it is open.")
    open: bool
    culprits: list[int]
    waiting: list[int]
    group: str | None
    seq: int | None
    op: str | None
    summary: str
    advice: str
    evidence: dict[str, Any]
    began_us: int = Field(description="When the trouble began.")
    opened_us: int = Field(description="When it was found.")
    ended_us: int | None = Field(description="When the trouble was over. Null while it is open.")
    closed_us: int | None = Field(description="When that was noticed.")
    lasted_s: float | None = Field(description="From `began_us` to `ended_us`.")


class FindingPage(Page):
    findings: list[Finding] = Field(description="Newest first.")
    total: int = Field(description="On all pages.")


class ConcurrentAttempt(BaseModel):
    attempt: int
    status: Status


class Health(JobHeading):
    note: str = Field(description="What the data cannot show, or empty.")
    dropped_events: int
    dropped_by_reason: dict[str, int]
    incidents: dict[Reason, int] = Field(description="What the server refused, skipped or removed.")
    findings: list[Finding] = Field(
        description="The open ones, the root cause first. Then the latest 20 closed ones."
    )
    closed_findings: int = Field(description="How many have closed in all.")
    concurrent_attempts: list[ConcurrentAttempt] = Field(
        description="At most 20 other attempts of this name that have not ended, newest first."
    )


class Operation(BaseModel):
    rank: int
    group: str | None
    seq: int | None
    op: str
    dtype: str | None
    count: int = Field(description="In elements.")
    bytes: int
    state: EventState
    site: str | None
    step: int


class Event(Operation):
    enqueued_us: int
    started_us: int | None
    finished_us: int | None
    members: str | None = Field(description="The group's ranks, as in `0-3,8` or `0-56:8`.")
    reduction: str | None
    peer: int | None = Field(description="The root, or the other end.")
    shape: list[int] | None


class EventPage(Page):
    events: list[Event]
