"""Records how fast a job has been going, for the `slowdown` rule.

It follows one rank, since ranks step together, by the times at which its calls end. On a GPU those
are the device's. In a job without steps, each call site's calls count as steps of their own series.
"""

import numpy as np

from rankwatch.matching.arrays import NEVER, least_by, mix
from rankwatch.matching.blocked_time import Blocked, durations_us
from rankwatch.matching.buffer import Matches
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import FOLLOWED_RANK, BlockSummary
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE

# Running totals at the start of a step. The last three are summed over all ranks.
POINT = np.dtype(
    [
        (name, "<f8")
        for name in ("at_us", "steps", "calls", "bytes", "compute_us", "blocked_us", "transfer_us")
    ]
)
_SHORTEST_INTERVAL_US = 500_000
_MAX_POINTS = 4096
_MAX_SERIES = 64
_LAPSE_US = 60_000_000
_OF_STEPS = 0  # the key of the series that counts real steps


class Pace:
    def __init__(self) -> None:
        self._rank = -1
        self._totals = np.zeros(1, POINT)
        self._series: dict[int, Table] = {}
        self._counts: dict[int, int] = {}  # by series: its steps so far

    @property
    def points(self) -> Table:
        """The longest series that still goes on. Its points are half a second apart or more."""
        since_us = self._totals["at_us"][0] - _LAPSE_US
        live = (
            points
            for key, points in self._series.items()
            if key == _OF_STEPS or points["at_us"][-1] >= since_us
        )
        return max(live, key=len, default=np.zeros(0, POINT))

    def add(self, events: Events, blocked: Blocked, complete: Matches) -> None:
        totals, transfer_us = self._totals, complete.reduced(durations_us, least_by)
        totals["compute_us"] += blocked.gap_us.sum()
        totals["blocked_us"] += blocked.blocked_us.sum()
        totals["transfer_us"] += (transfer_us * (transfer_us < NEVER) * complete["found"]).sum()
        rank = events["rank"].take(blocked.rows)
        if self._rank < 0 and len(rank):
            self._rank = int(rank[0])
        self._follow(events.take(blocked.rows[rank == self._rank]))

    def add_summary(self, summary: BlockSummary) -> None:
        totals, series, own = self._totals, summary.communication, summary.followed
        totals["compute_us"] += summary.gaps["total_us"].sum(dtype=float)
        totals["blocked_us"] += series["covered_us"].sum(dtype=float)
        totals["transfer_us"] += series["moving_us"].sum(dtype=float)
        own = own[(own["rank"] == FOLLOWED_RANK) & (own["op"] < FIRST_LIFECYCLE)]
        self._follow(Events.of(own[np.argsort(own["finished_us"], kind="stable")]))

    def _follow(self, own: Events) -> None:
        if not len(own):
            return
        points = self._totals.repeat(len(own))
        points["at_us"] = np.maximum.accumulate(own["finished_us"])
        points["calls"] += np.arange(1, len(own) + 1)
        points["bytes"] += own["bytes"].cumsum(dtype=float)
        self._totals = points[-1:].copy()
        if (step := own["step"]).any():
            self._series = {key: each for key, each in self._series.items() if key == _OF_STEPS}
            points["steps"] = step
            self._extend(
                _OF_STEPS, points[np.diff(step, prepend=self._counts.get(_OF_STEPS, 0)) != 0]
            )
            self._counts = {_OF_STEPS: int(step[-1])}
        else:
            self._add_by_site(mix(own["group"], own["site"], own["op"] + 1), points)

    def _add_by_site(self, keys: Column, points: Table) -> None:
        for key in np.unique(keys)[:_MAX_SERIES].tolist():
            own = points[keys == key]
            own["steps"] = self._counts.get(key, 0) + np.arange(1, len(own) + 1)
            self._counts[key] = int(own["steps"][-1])
            self._extend(key, own)
        # Ties go by key, so that the same few series survive in a job with very many sites.
        for key in sorted(self._series, key=lambda k: (-len(self._series[k]), k))[_MAX_SERIES:]:
            del self._series[key], self._counts[key]

    def _extend(self, key: int, points: Table) -> None:
        kept = self._series.get(key, points[:1])
        rows, at_us = [], kept["at_us"][-1] if len(kept) else 0
        while (row := np.searchsorted(points["at_us"], at_us + _SHORTEST_INTERVAL_US)) < len(
            points
        ):
            rows.append(row)
            at_us = points["at_us"][row]
        if len(kept):
            self._series[key] = np.append(kept, points[rows])[-_MAX_POINTS:] if rows else kept
