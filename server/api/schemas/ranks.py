"""The documents of a job's ranks, hosts, groups and connections."""

from typing import Literal

from pydantic import BaseModel, Field

from rankwatch.protocol.metadata import Error, Phase
from rankwatch.server.api.schemas.jobs import Event, Page, RankSet

RankState = Literal[
    "culprit", "busy", "waiting", "silent", "failed", "finished", "running", "starting", "unknown"
]
HeldKind = Literal["unwaited_work", "dropped_work", "group", "cuda_event"]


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


class PhaseSummary(BaseModel):
    """One phase of one group, over all its ranks."""

    phase: Phase
    group: str | None
    members: str | None
    ranks: int = Field(description="How many began it.")
    started_us: int
    median_ms: float
    slowest: Connection = Field(description="It took longest, often by waiting for `last_rank`.")
    last_rank: int = Field(description="It came last.")
    unfinished: RankSet
    failed: RankSet
    absent: RankSet = Field(description="Members that never began what others have not finished.")


class ConnectionList(Page):
    connections: list[Connection]
    total: int = Field(description="On all pages.")
    phases: list[PhaseSummary] = Field(
        description="At most 200, whatever the page: troubled ones first, then the slowest."
    )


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


class RankList(Page):
    ranks: list[Rank]


class Host(BaseModel):
    host: str | None = Field(description="Null for the ranks that have never reported.")
    reported_us: int | None
    ranks: list[int]
    states: list[RankState] = Field(description="One for each of `ranks`.")
    activities: list[str] = Field(description="One for each of `ranks`.")
    steps: list[int] = Field(description="One for each of `ranks`.")


class HostList(Page):
    world_size: int
    counts: dict[RankState, int] = Field(description="Ranks by state, on all pages.")
    hooks: dict[str, int] = Field(description="Ranks by the hook that watches them, on all pages.")
    hosts: list[Host] = Field(description="By their first rank.")


class ThreadStack(BaseModel):
    name: str
    role: Literal["waiting", "worker", "other"] = Field(
        description="It waits for the leading thread, is the DataLoader worker that the leading "
        "thread waits for, or neither."
    )
    frames: list[str] = Field(description="The innermost ones, outermost first.")
    site: str
    pid: int = Field(description="Of a DataLoader worker; else 0.")


class Stack(BaseModel):
    taken_us: int
    current: bool = Field(description="The rank has not communicated since.")
    source: str
    site: str | None
    frames: list[str] = Field(description="Of the leading thread, outermost first.")
    thread: str | None = Field(description="The one that communicates, or that it waits for.")
    threads: list[ThreadStack] = Field(description="The others.")
    omitted_threads: int


class Exit(BaseModel):
    exited_us: int | None
    code: int | None
    signal: int | None
    site: str | None = Field(description="Where it called `sys.exit`.")


class Membership(BaseModel):
    group: str
    members: str
    backend: str
    description: str
    entered: int = Field(description="The `seq` of the last collective that the rank entered.")
    finished: int
    destroyed: bool


class Holding(BaseModel):
    kind: HeldKind
    site: str | None
    count: int


class HeldHistory(BaseModel):
    """What the rank held unreleased. Each count stands from its time until the next."""

    at_us: list[int]
    unwaited_work: list[int]
    dropped_work: list[int]
    group: list[int]
    cuda_event: list[int]


class RankDetail(Rank):
    state: RankState
    started_us: int | None
    reported_us: int
    progress_us: int | None = Field(
        description="When it last entered or finished an operation, leaving side threads out."
    )
    dropped_events: int
    findings: list[int] = Field(description="The ids of the open findings that name it.")
    open: list[Event] = Field(description="Oldest first; at most 1,000.")
    recent: list[Event] = Field(description="Its latest 50 finished operations, newest first.")
    stack: Stack | None
    error: Error | None = Field(description="What ended its script, or what it was handling.")
    exit: Exit | None
    groups: list[Membership] = Field(description="At most 1,000.")
    held: list[Holding]
    held_history: HeldHistory


class GroupInfo(BaseModel):
    group: str
    members: RankSet
    size: int
    backend: str
    description: str
    site: str | None


class GroupList(Page):
    groups: list[GroupInfo] = Field(description="The largest first.")
