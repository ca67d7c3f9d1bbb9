"""The document that compares two runs. Times are for one `unit`, as a mean over the ranks."""

from pydantic import BaseModel, Field

from rankwatch.server.api.schemas.jobs import RankSet
from rankwatch.server.api.schemas.performance import StepTimes


class StepParts(BaseModel):
    """Milliseconds, split as `Shares` are. They add up to `step_ms`."""

    compute: float
    waiting: float
    transfer: float
    untimed: float


class ComparedRun(BaseModel):
    job: str
    attempt: int
    world_size: int
    start_us: int = Field(description="Of the stretch that was measured.")
    end_us: int
    includes_warm_up: bool = Field(description="The run's start could not be left out.")
    units: float = Field(description="How many were measured.")
    step_ms: float | None = Field(description="The mean, with pauses. Null without data.")
    median_step_ms: float | None = Field(description="Null unless steps are marked.")
    parts_ms: StepParts | None
    steps: StepTimes = Field(description="All of the run's, also those of its warm-up.")


class SiteTimes(BaseModel):
    site: str | None
    calls: float
    bytes: float = Field(description="The mean of a call.")
    compute_before_ms: float | None = Field(
        description="The ranks' own work between their previous call and this one. In a long run "
        "it is from the latest steps. Null if their events are too many or have expired, or in "
        "files whose clocks are far apart."
    )
    waiting_ms: float
    transfer_ms: float
    untimed_ms: float


class SiteChange(BaseModel):
    op: str
    base: SiteTimes | None = Field(description="Null if the call is new.")
    run: SiteTimes | None = Field(description="Null if the call is gone.")
    change_ms: float = Field(description="Of all its times together.")


class RankChange(BaseModel):
    """If the runs differ in size, each rank is compared with the base's median."""

    rank: int
    base_compute_ms: float
    compute_ms: float
    base_waiting_ms: float
    waiting_ms: float


class Comparison(BaseModel):
    summary: str
    unit: str = Field(description="`step`; or a call that recurs in both runs; or else `second`.")
    base: ComparedRun
    run: ComparedRun
    ranks_apart: RankSet = Field(description="Those whose own work accounts for the difference.")
    sites: list[SiteChange] = Field(description="The 50 that changed most, first to last.")
    ranks: list[RankChange] = Field(description="The 50 whose own work changed most.")
