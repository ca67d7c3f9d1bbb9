"""The document that says where a job's time goes."""

from pydantic import BaseModel, Field


class Shares(BaseModel):
    """Of the ranks' time. They add up to 1."""

    compute: float = Field(description="All time in which no communication held the rank up.")
    waiting: float = Field(description="In an operation, for peers that had not arrived.")
    transfer: float
    untimed: float = Field(
        description="From the start of an operation until its end was seen, where that was late. "
        "It is waiting, transfer or compute."
    )


class StepTimes(BaseModel):
    """At most 500 points, as columns. A point stands for `count` steps in a row."""

    step: list[int] = Field(description="The first of them.")
    at_us: list[int]
    count: list[int]
    mean_ms: list[float]
    max_ms: list[float]


class RankTimes(BaseModel):
    """Columns, with one entry for each rank that communicated."""

    rank: list[int]
    compute: list[float]
    waiting: list[float]
    transfer: list[float]
    untimed: list[float]
    collectives: list[int]
    late_calls: list[int] = Field(description="In how many it came 5 ms or more after the median.")
    late_ms: list[float] = Field(description="How late it was in those, typically.")
    late_share: list[float] = Field(description="Its lateness in all, as a share of the time.")


class Bandwidth(BaseModel):
    """Calls of one operation, among as many ranks, whose sizes round to one power of two."""

    op: str
    ranks: int
    bytes: int = Field(description="The mean size, as nccl-tests counts it.")
    calls: int = Field(description="Each member's call counts.")
    transfer_us: float = Field(description="The mean, without waiting for peers.")
    algorithm_gb_per_s: float
    bus_gb_per_s: float


class SiteCost(BaseModel):
    site: str | None = Field(description="The frame that tells these calls from the job's others.")
    stack: list[str] = Field(description="The frames around it in one such call, outermost first.")
    op: str
    calls: int = Field(description="Each member's call counts.")
    untimed_calls: int = Field(description="Those of `calls` whose end was seen late.")
    bytes: int
    waiting_s: float = Field(description="Added up over the ranks.")
    transfer_s: float
    untimed_s: float = Field(description="The most that `untimed_calls` took.")
    share: float = Field(description="Of all ranks' time.")


class Bubbles(BaseModel):
    """The time in a pipeline's runs in which a rank worked on no micro-step."""

    share: float = Field(description="Over all ranks.")
    rank: list[int]
    micro_steps: list[int] = Field(description="One for each of `rank`.")
    idle: list[float] = Field(description="One share for each of `rank`.")


class Performance(BaseModel):
    start_us: int = Field(description="What was counted, which can reach past what was asked.")
    end_us: int
    exact: bool = Field(description="Whether only the time in the window that was asked counts.")
    world_size: int
    operations: int = Field(description="The finished ones, of all ranks.")
    step_ms: float | None = Field(description="The median.")
    steps: StepTimes
    shares: Shares | None = Field(description="Null when no operation has times.")
    ranks: RankTimes
    bandwidth: list[Bandwidth] = Field(description="By operation, ranks and size.")
    sites: list[SiteCost] = Field(description="The costliest 50, first to last.")
    bubbles: Bubbles | None = Field(description="Null where no micro-steps are marked.")
