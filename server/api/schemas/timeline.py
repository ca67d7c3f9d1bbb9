"""The documents of the timeline, and of one collective on all its members."""

from typing import Literal

from pydantic import BaseModel, Field

from rankwatch.server.analysis.rules.base import Category
from rankwatch.server.api.schemas.jobs import Event, Kind, Operation, Page, RankSet

Clock = Literal["shared", "ends", "estimated"]


class Span(Operation):
    start_us: int
    end_us: int
    open: bool
    peer: int | None = Field(description="The root, or the other end.")
    waiting_us: int | None = Field(
        description="From `start_us` it waited this long for peers; the rest is transfer. "
        "Null for what is no communication, and where the peers' events are not at hand."
    )
    trouble: Literal["hung", "leaked"] | None


class Heatmap(BaseModel):
    start_us: int = Field(description="Of the first bin. It can lie before the window.")
    bin_us: int
    until_us: int = Field(description="Operations that finished later are not counted yet.")
    ranks_per_row: int
    rows: list[RankSet] = Field(description="The ranks of each row.")
    share: list[list[float]] = Field(description="Of time in communication, by row and bin.")
    waiting: list[list[float]] = Field(description="The part of `share` spent waiting for peers.")


class StepMark(BaseModel):
    step: int
    at_us: int


class SpanMark(BaseModel):
    """A named span, joined over the ranks that were in it at the same time."""

    name: str | None
    start_us: int
    end_us: int
    rank: int = Field(description="The lowest of them.")


class FindingMark(BaseModel):
    id: int
    kind: Kind
    category: Category
    summary: str
    culprits: RankSet
    began_us: int
    opened_us: int
    closed_us: int | None


class Timeline(BaseModel):
    start_us: int
    end_us: int
    first_us: int = Field(description="The job's first event.")
    now_us: int = Field(description="The job's latest report.")
    expired_us: int | None = Field(
        description="Before this, only the heatmap and the events around findings are kept."
    )
    world_size: int
    truncated: bool = Field(description="The window holds more than this answer covers.")
    spans: list[Span] = Field(description="At most 5,000. Beside a heatmap, only open ones.")
    heatmap: Heatmap | None
    steps: list[StepMark] = Field(description="At most 200, evenly thinned.")
    marks: list[SpanMark] = Field(description="Beside a heatmap: the longest 200 named spans.")
    findings: list[FindingMark] = Field(description="The latest 200 that touch the window.")


class Member(Event):
    host: str | None
    arrival_us: int | None = Field(description="After the first member; null while it is queued.")
    duration_us: int = Field(description="So far, while it is open.")
    waiting_us: int | None


class Variant(BaseModel):
    """Members that made the same call from the same line."""

    ranks: RankSet
    size: int
    op: str
    dtype: str | None
    count: int
    shape: list[int] | None
    reduction: str | None
    peer: int | None
    site: str | None


class Collective(Page):
    group: str
    seq: int
    op: str = Field(description="That of most members.")
    size: int = Field(description="How many ranks should take part.")
    absent: RankSet = Field(description="Members that have not entered it.")
    unseen: RankSet = Field(description="Members that entered it, but whose event is not at hand.")
    queued: RankSet = Field(description="Members whose devices have yet to reach it.")
    clock: Clock = Field(
        description="What arrivals are compared by: one host's clock; hosts' clocks, set so that "
        "the members end together; or hosts' clocks as the server estimates them."
    )
    last_rank: int = Field(description="The last to arrive, so far.")
    spread_us: int = Field(description="From the first arrival to the last.")
    transfer_us: int | None = Field(description="Null until every member has finished.")
    algorithm_gb_per_s: float | None
    bus_gb_per_s: float | None
    variants: list[Variant] = Field(description="The commonest first; at most 16.")
    members: list[Member]
