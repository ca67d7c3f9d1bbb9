"""Adds up the rank-hours that attempts ran and lost within a period."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from rankwatch.server.store.summaries import AttemptSummary

Cause = Literal["hangs", "restarts", "stragglers"]

_HOUR_US = 3_600_000_000
_CAUSES: dict[str, Cause] = {"restart": "restarts", "straggler": "stragglers"}


@dataclass(frozen=True)
class RankHours:
    run: float  # the lost ones are among them
    by_kind: dict[str, float]  # the most costly first

    @property
    def lost(self) -> float:
        return sum(self.by_kind.values())

    @property
    def by_cause(self) -> dict[Cause, float]:
        hours = dict.fromkeys(get_args(Cause), 0.0)
        for kind, each in self.by_kind.items():
            hours[_CAUSES.get(kind, "hangs")] += each
        return hours


def add_up_hours(summaries: Iterable[AttemptSummary], since_us: int, until_us: int) -> RankHours:
    """Imports add nothing: files cover only part of a run, which may be counted already."""

    def hours(start_us: int, end_us: int) -> float:
        return max(0, min(end_us, until_us) - max(start_us, since_us)) / _HOUR_US

    run, lost = 0.0, defaultdict[str, float](float)
    for summary in (each for each in summaries if not each.imported):
        run += summary.world_size * hours(summary.started_us, summary.ended_us)
        for loss in summary.losses:
            lost[loss.kind] += summary.world_size * loss.share * hours(loss.start_us, loss.end_us)
    by_cost = sorted(lost.items(), key=lambda item: -item[1])
    return RankHours(run, {kind: each for kind, each in by_cost if each})
