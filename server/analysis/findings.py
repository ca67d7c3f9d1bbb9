"""The analysis's settings and its results: findings, their history, and a job's verdict."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rankwatch.protocol.kill_order import KillOrder

Status = Literal["starting", "healthy", "degraded", "hung", "failed", "finished", "unknown"]

# A finding waits this long, so that a state read halfway through a change is not taken for a fault.
SETTLE_US = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    hang_after_s: float = 10.0
    startup_after_s: float = 60.0
    silent_after_s: float = 0.0  # 0 follows `hang_after_s`
    summarize_above_ranks: int = 2048  # a larger job is analysed from its agents' summaries

    @property
    def hang_after_us(self) -> int:
        return round(self.hang_after_s * 1e6)

    @property
    def startup_after_us(self) -> int:
        return round(self.startup_after_s * 1e6)

    @property
    def silent_after_us(self) -> int:
        return round(self.silent_after_s * 1e6) or max(self.hang_after_us, 5_000_000)

    def for_job(self, hang_after_s: float) -> "Limits":
        """With a job's own threshold. When a host is silent remains the server's to say."""
        return replace(self, hang_after_s=hang_after_s, silent_after_s=self.silent_after_us / 1e6)


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    halts: bool = True  # the job cannot go on while this is open
    culprits: list[int]
    waiting: list[int] = field(default_factory=list)
    group: str | None = None
    seq: int | None = None
    op: str | None = None
    summary: str
    advice: str
    evidence: dict[str, Any] = field(default_factory=dict)
    began_us: int | None = None  # when the trouble began, if the rule can tell
    ended_us: int | None = None  # when it was last seen, if that is before the rule lets go of it

    @property
    def urgency(self) -> int:
        """0 for an expected pause, 2 once it has halted the job, 3 once the job was killed for it,
        else 1. Each rise is announced."""
        if "kill" in self.evidence:
            return 3
        if self.halts or self.evidence.get("has_halted"):
            return 2
        return 0 if self.evidence.get("expected") else 1


@dataclass(frozen=True, kw_only=True)
class Record:
    """A finding, with when it was opened and closed. `id` counts a job's findings from 1."""

    id: int
    finding: Finding
    opened_us: int
    closed_us: int | None = None

    @property
    def open(self) -> bool:
        return self.closed_us is None

    @property
    def began_us(self) -> int:
        """When the trouble began, which is before it was found."""
        return min(self.finding.began_us or self.opened_us, self.opened_us)

    @property
    def ended_us(self) -> int | None:
        """When the trouble was over, which is before the finding closed. None while it is open."""
        if self.closed_us is None:
            return None
        return max(self.began_us, min(self.finding.ended_us or self.closed_us, self.closed_us))

    @property
    def lasted_s(self) -> int | None:
        """In whole seconds, since hosts report about twice a second."""
        return None if self.ended_us is None else round((self.ended_us - self.began_us) / 1e6)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    status: Status
    records: list[Record]  # all that the job ever had: open ones first, and the root cause first
    note: str = ""  # what the data cannot show
    ended: bool = False  # every rank has ended and reported, so only new data can change this
    kill_order: KillOrder | None = None
