"""Where live jobs' time went in their last minute, and their bandwidth, for /metrics."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from rankwatch.server.api.queries.performance import bandwidth_points, time_parts_us
from rankwatch.server.api.queries.window_sums import WindowReader
from rankwatch.server.store import Job, Reader, Store

WINDOW_US = 60_000_000
_BUDGET_S = 2.0  # of a scrape, which Prometheus gives up after 10 s
_OLDEST_S = 120.0


@dataclass(frozen=True)
class LiveFigures:
    shares: dict[str, float]  # by part, as in Performance; empty if no call ended
    bus_bytes_per_s: dict[str, float]  # by operation, at the size that moved the most bytes


def read_live_figures(reader: Reader, job: Job) -> LiveFigures:
    sums = WindowReader(reader, job).from_rollups(job.updated_us - WINDOW_US, job.updated_us)
    ranks = sums.ranks[sums.ranks["operations"] > 0]
    parts_us = {name: us.sum() for name, us in time_parts_us(ranks, sums.length_us).items()}
    all_us = sum(parts_us.values())
    points = sorted(bandwidth_points(sums.calls), key=lambda each: each.bytes * each.calls)
    return LiveFigures(
        shares={name: float(us / all_us) for name, us in parts_us.items()} if all_us else {},
        bus_bytes_per_s={each.op: each.bus_gb_per_s * 1e9 for each in points},
    )


class LiveFigureCache:
    """Keeps a scrape short. When time runs out, the other jobs keep their earlier figures."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[float, LiveFigures]] = {}

    def refresh(self, store: Store, jobs: Sequence[Job]) -> dict[int, LiveFigures]:
        """The figures by job id. Those that are oldest are read first."""
        began_s = time.monotonic()
        read = {key: each for key, each in self._read.items() if began_s - each[0] < _OLDEST_S}
        for job in sorted(jobs, key=lambda job: read[job.id][0] if job.id in read else 0.0):
            with store.reading() as reader:
                read[job.id] = time.monotonic(), read_live_figures(reader, job)
            if time.monotonic() - began_s > _BUDGET_S:
                break
        self._read = read
        return {job.id: read[job.id][1] for job in jobs if job.id in read}
