"""The documents of the REST API. Fields may be added, and are never renamed."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from rankwatch.protocol.facts import Phase
from rankwatch.server.analysis.findings import Kind, Status

EventState = Literal["enqueued", "started", "completed", "failed", "unknown"]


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


class JobHeading(BaseModel):
    job: str
    status: Status
    world_size: int
    attempt: int
    started_us: int
    updated_us: int = Field(description="The latest report of any host.")


class JobSummary(JobHeading):
    summary: str | None = Field(description="Of the first open finding.")


class JobList(BaseModel):
    jobs: list[JobSummary]


class Finding(BaseModel):
    id: int
    kind: Kind
    open: bool
    culprits: list[int]
    waiting: list[int]
    group: str | None
    seq: int | None
    op: str | None
    summary: str
    advice: str
    evidence: dict[str, Any]
    opened_us: int
    closed_us: int | None


class Health(JobHeading):
    attempts: int
    note: str = Field(description="What the data cannot show, or empty.")
    dropped_events: int
    dropped_by_reason: dict[str, int]
    findings: list[Finding] = Field(description="Open ones first, and the root cause first.")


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


class EventPage(BaseModel):
    events: list[Event]
    next_cursor: str | None = Field(description="Null on the last page, and only there.")


class Connection(BaseModel):
    rank: int
    group: str | None
    phase: Phase
    state: Literal["started", "completed", "failed", "unknown"]
    duration_ms: float = Field(description="So far, while the state is `started`.")
    host: str
    members: str | None
    started_us: int
    error: str | None


class ConnectionList(BaseModel):
    connections: list[Connection]


class Rank(BaseModel):
    rank: int
    host: str
    pid: int | None
    joined: bool
    hook: str | None
    activity: str
    step: int
    operations: int
    versions: dict[str, str]
    settings: dict[str, str]


class RankList(BaseModel):
    ranks: list[Rank]


class Span(Operation):
    start_us: int
    end_us: int
    open: bool


class Heatmap(BaseModel):
    ranks_per_row: int
    bin_us: int
    share: list[list[float]] = Field(description="Of time in communication, by row and bin.")


class Timeline(BaseModel):
    start_us: int
    end_us: int
    first_us: int = Field(description="The job's first event.")
    now_us: int = Field(description="The job's latest report.")
    world_size: int
    truncated: bool = Field(description="The window holds more than this answer covers.")
    spans: list[Span]
    heatmap: Heatmap | None
