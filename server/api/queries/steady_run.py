"""Measures the steady part of a run: after its warm-up, and up to its last step."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rankwatch.matching.blocked_time import starts_of
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.api.queries.operations import Labels
from rankwatch.server.api.queries.performance import median_step_us
from rankwatch.server.api.queries.selection import load
from rankwatch.server.api.queries.site_costs import SiteKey, SiteSums, sum_by_site
from rankwatch.server.api.queries.transfer_times import SKEW_US
from rankwatch.server.api.queries.window_sums import WindowReader, WindowSums
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.markers import STEP
from rankwatch.server.store import Job, ObjectStoreError, Reader

MIN_STEPS = 3
_SLOW = 1.5  # times the median: a step at the start that takes so long is warm-up
_WARM_UP_SHARE = 0.1  # of the steps; a slow step among these ends the warm-up no earlier
_SAMPLED_STEPS = (200, 40, 8)
_RANK_TILES = 1 << 18  # bounds the rows that are read: many tiles of few ranks, or the reverse
_FEWEST_TILES, _MOST_TILES = 16, 64


@dataclass(frozen=True)
class Measured:
    sums: WindowSums
    ranks: Table  # those that communicate
    sites: list[SiteSums]
    units: float  # steps, or what stands for them
    includes_warm_up: bool
    # By `SiteSums.key`, the share of the ranks' time that is their own work before that call.
    work_before: dict[SiteKey, float] | None

    @property
    def unit_us(self) -> float:
        return self.sums.length_us / self.units


class RunReader:
    def __init__(self, reader: Reader, job: Job) -> None:
        self.job = job
        self._reader = reader
        self._labels = Labels(reader, job)
        self._windows = WindowReader(reader, job)
        self._life_us = job.first_event_us, self._windows.rollups.last_us + SKEW_US
        self.steps = self._windows.steps(*self._life_us)

    @property
    def marks_steps(self) -> bool:
        return bool(self.steps["count"].sum() >= MIN_STEPS)

    @cached_property
    def whole(self) -> WindowSums:
        return self._windows.from_rollups(*self._life_us)

    @cached_property
    def all_sites(self) -> list[SiteSums]:
        return sum_by_site(self.whole, self._labels)

    def by_step(self) -> Measured:
        sums, includes_warm_up = self._sum(*_after_warm_up(self.steps))
        steps = self.steps
        # Each row counts with its part inside the window. Some steps between rows were not timed.
        since_us = np.maximum(steps["at_us"] - steps["total_us"], sums.start_us)
        inside_us = (np.minimum(steps["at_us"], sums.end_us) - since_us).clip(0)
        inside_us = inside_us if inside_us.any() else steps["total_us"]
        count = (steps["count"] * inside_us / steps["total_us"]).sum()
        units = float(sums.length_us * count / inside_us.sum())
        return self._measured(sums, units, includes_warm_up)

    def by_call(self, call: SiteSums) -> Measured:
        """Counts each rank's call at this site as a step."""
        rounds = self._rounds_of(call)
        window = _after_warm_up(rounds) if len(rounds) >= MIN_STEPS else self._busy_tiles()
        for sums, includes_warm_up in (self._sum(*window), (self.whole, True)):
            sites = sum_by_site(sums, self._labels)
            if calls := sum(each.calls for each in sites if each.key == call.key):
                units = calls / (sums.ranks["operations"] > 0).sum()
                return self._measured(sums, float(units), includes_warm_up)
        raise LookupError("the call is not one of this run's")

    def by_second(self) -> Measured:
        return self._measured(self.whole, self.whole.length_us / 1e6, True)

    def _measured(self, sums: WindowSums, units: float, includes_warm_up: bool) -> Measured:
        ranks = sums.ranks.compress(sums.ranks["operations"] > 0)
        sample, work_before = sums if sums.before_us is not None else None, None
        for steps in _SAMPLED_STEPS:
            start_us = max(sums.start_us, sums.end_us - round(steps * sums.length_us / units))
            if sample is None and not (self.job.imported and self._has_clocks_apart()):
                sample = self._from_events(start_us, sums.end_us)
        if sample is not None and len(ranks):
            all_us, sites = sample.length_us * len(ranks), sum_by_site(sample, self._labels)
            work_before = {each.key: each.before_us / all_us for each in sites}
        sites = sum_by_site(sums, self._labels)
        return Measured(sums, ranks, sites, units, includes_warm_up, work_before)

    def _sum(self, start_us: int, end_us: int) -> tuple[WindowSums, bool]:
        """The window, or the whole tiles inside it; or else the whole run, and then True."""
        windows = self._windows
        if self.job.imported and self._has_clocks_apart():
            return self.whole, True
        if exact := self._from_events(start_us, end_us):
            return exact, False
        end_us = min(end_us, windows.rollups.until_us)
        tiles = int(np.clip(_RANK_TILES // self.job.world_size, _FEWEST_TILES, _MOST_TILES))
        level = windows.level_for(start_us, end_us, tiles)
        tile_us = levels.tile_us(level)
        start_us, end_us = -(-start_us // tile_us) * tile_us, end_us // tile_us * tile_us
        if start_us >= end_us:
            return self.whole, True
        sums = windows.from_rollups(start_us, end_us - 1, level)
        return replace(sums, start_us=start_us, end_us=end_us, length_us=end_us - start_us), False

    def _from_events(self, start_us: int, end_us: int) -> WindowSums | None:
        margin_us = (end_us - start_us) // _SAMPLED_STEPS[-1]  # so a step or more
        return self._windows.from_events(start_us, end_us, margin_us)

    def _has_clocks_apart(self) -> bool:
        """Whether a window of time would cut different parts out of different ranks' files."""
        return self.whole.end_us - self.whole.start_us > self.whole.length_us + 2 * SKEW_US

    def _rounds_of(self, call: SiteSums) -> Table:
        """STEP rows, each from between two of one rank's calls at the site to between the next."""
        if (blocks := self._windows.affordable_blocks(*self._life_us)) is None:
            return np.zeros(0, STEP)
        try:
            events = load(self._reader, self.job, blocks)
        except ObjectStoreError:
            return np.zeros(0, STEP)
        is_call = [
            (self._labels.site(site), Op(op).word) == (call.site, call.op)
            for site, op in events.calls[["site", "op"]].tolist()
        ]
        events = events.compress(np.array(is_call, bool).take(events["call"]))
        if not len(events):
            return np.zeros(0, STEP)
        events = events.compress(events["rank"] == events["rank"].min())
        edges_us = (np.sort(events["finished_us"])[:-1] + np.sort(starts_of(events))[1:]) // 2
        rounds = np.zeros(max(0, len(edges_us) - 1), STEP)
        rounds["at_us"], rounds["count"] = edges_us[1:], 1
        rounds["total_us"] = rounds["max_us"] = np.diff(edges_us)
        return rounds

    def _busy_tiles(self) -> tuple[int, int]:
        """Without steps or events: the run, less the tiles at its ends that have few calls."""
        level = self._windows.level_for(*self._life_us)
        tile_us = levels.tile_us(level)
        starts_us = range(self.whole.start_us // tile_us * tile_us, self.whole.end_us, tile_us)
        tiles = (self._windows.from_rollups(at, at + tile_us - 1, level) for at in starts_us)
        calls = np.array([each.calls["calls"].sum() for each in tiles])
        if not calls.any():
            return self._life_us
        usual = np.sort(calls)[np.searchsorted(np.sort(calls).cumsum(), calls.sum() / 2)]
        busy = np.flatnonzero(calls * _SLOW >= usual)
        return starts_us[busy[0]] + tile_us, starts_us[busy[-1]]  # those two may be partly idle


def _after_warm_up(steps: Table) -> tuple[int, int]:
    """The window of the steps that follow the first, and the slow ones at the start."""
    is_slow = steps["total_us"] / steps["count"] > _SLOW * median_step_us(steps)
    is_early = steps["count"].cumsum() <= _WARM_UP_SHARE * steps["count"].sum()
    after = int(np.flatnonzero(is_slow & is_early).max(initial=0))
    steady = np.flatnonzero(~is_slow & (np.arange(len(steps)) > after))
    first = steady[0] if len(steady) else 0
    return int(steps["at_us"][first] - steps["total_us"][first]), int(steps["at_us"][-1])
