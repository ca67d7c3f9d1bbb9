"""A summary while some of its calls wait for their peers, and slices of those calls."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from rankwatch.matching.arrays import MIXERS, expand, mix
from rankwatch.matching.buffer import link_keys
from rankwatch.matching.compare import signatures
from rankwatch.matching.lateness import IS_SYMMETRIC
from rankwatch.matching.runs import Runs
from rankwatch.matching.splits import have_splits
from rankwatch.protocol.columns import OWN_FIELDS, Events
from rankwatch.protocol.names import STACK_MASK
from rankwatch.protocol.summary import LATE, RUN, UNTIMED_US, BlockSummary
from rankwatch.protocol.tables import Column, Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT

# NumPy converts floats of 16 bits more slowly than it looks them up.
_FLOAT_OF_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_SLICE_CALLS = 1 << 17  # so that the work stays in the processor's cache


class Unsettled:
    """A summary, with the runs of it that still lack peers. Its sums grow as they are settled."""

    def __init__(self, summary: BlockSummary, calls: Table, members: Column) -> None:
        """`calls` are the summary's, with global ranks as peers. `members` is by call."""
        self.summary, series, runs = summary, summary.series, summary.runs
        self.call = series["call"].astype(np.intp)  # by series
        count, base = runs["count"].astype(np.intp), runs["series"].astype(np.intp)
        start = count.cumsum() - count
        first = base + summary.timings["series"][start]
        call = self.call.take(first)
        link = link_keys(Events(calls, np.array([call, series["rank"][first]])))
        self.runs = Runs(link, runs["first_seq"].copy(), count, start, base, members.take(call))
        # By series. Calls from different stacks are suspects too, since they may be swapped.
        stack = (calls["site"] & STACK_MASK) * (calls["op"] < FIRST_POINT_TO_POINT)
        self.fingerprint = mix(signatures(calls), stack).take(self.call)
        self.is_symmetric = IS_SYMMETRIC.take(calls["op"]).take(self.call)
        self.transfer_us, self.moving_us = np.zeros((2, len(series)))
        self.has_splits = bool(have_splits(calls).any())
        self.late = [summary.late]

    def shards(self, count: int) -> list["Unsettled"]:
        """Divides the runs by link. The shards add to the same sums, and can do so at the same
        time, because all calls of a series have one link."""
        shard_of_run = (self.runs.link * MIXERS[0] >> 32) % count
        shards = [copy(self) for _ in range(count)]
        for index, each in enumerate(shards):
            each.runs = self.runs.take(np.flatnonzero(shard_of_run == index))
        return shards

    @property
    def is_done(self) -> bool:
        return not len(self.runs.seq)

    def calls_of(self, link: Column, seq: Column) -> list[Events]:
        """Its unsettled calls of these matches. They stay unsettled."""
        runs = self.runs.take(np.flatnonzero(np.isin(self.runs.link, link)))
        own_seq = expand(runs.seq, runs.calls)
        keys = runs.link.repeat(runs.calls) + own_seq * MIXERS[3]
        is_wanted = np.isin(keys, link + seq * MIXERS[3])
        slices = Calls.in_slices(self, runs, runs.calls.cumsum() - runs.calls)
        return [each.where(is_wanted).events(own_seq) for each in slices]

    def rest(self) -> BlockSummary:
        """The summary, with what has been settled in its sums and gone from its runs.

        Call it once, since it changes the series in place.
        """
        summary, left = self.summary, self.runs
        series, runs = summary.series, np.zeros(len(left.seq), RUN)
        series["transfer_us"] += self.transfer_us
        series["moving_us"] += self.moving_us
        runs["first_seq"], runs["series"], runs["count"] = left.seq, left.series, left.calls
        timings = summary.timings.take(expand(left.start, left.calls))
        late = concatenate(self.late, LATE)
        return replace(summary, runs=runs, timings=timings, late=late)


@dataclass(frozen=True)
class Calls:
    """Some calls of one summary."""

    of: Unsettled
    timings: Table
    match: Column
    series: Column

    @classmethod
    def in_slices(cls, of: Unsettled, runs: Runs, first: Column) -> list["Calls"]:
        slices = []
        cuts = np.flatnonzero(np.diff(runs.calls.cumsum() // _SLICE_CALLS)) + 1
        for rows in map(slice, [0, *cuts], [*cuts, None]) if len(first) else ():
            count, start = runs.calls[rows], runs.start[rows]
            index = expand(start, count)
            timings = of.summary.timings.take(index)
            index += (first[rows] - start).repeat(count)
            series = runs.series[rows].repeat(count)
            series += timings["series"]
            slices.append(cls(of, timings, index, series))
        return slices

    def where(self, of_match: Column) -> "Calls":
        return self.take(np.flatnonzero(of_match.take(self.match)))

    def take(self, rows: Column) -> "Calls":
        return Calls(self.of, self.timings.take(rows), self.match[rows], self.series[rows])

    def field(self, name: str) -> Column:
        return self.of.summary.calls[name][self.of.call.take(self.series)]

    def time_us(self, name: str) -> Column:
        return (self._number(name) * 1000).astype(np.int64)

    def _number(self, name: str) -> Column:
        return _FLOAT_OF_HALF.take(self.timings[name].view("<u2"))

    @property
    def blocked_us(self) -> Column:
        blocked_us = self._number("blocked")
        blocked_us *= self.timings["duration_us"].astype(np.float32)
        return blocked_us

    @property
    def is_ahead(self) -> Column:
        """Whether the host made the call while its device was still in the one before."""
        return self.timings["period_ms"].view("<i2") < 0

    @property
    def finished_us(self) -> Column:
        last_us: Column = self.of.summary.series["last_us"][self.series]  # `take` copies it all
        return last_us - self.time_us("before_ms")

    def events(self, seq: Column) -> Events:
        """`seq` is by match."""
        series, duration_us = self.of.summary.series.take(self.series), self.timings["duration_us"]
        finished_us = self.finished_us
        started_us = finished_us - duration_us * (duration_us < UNTIMED_US)
        columns = {
            "call": series["call"],
            "rank": series["rank"],
            "step": series["step"] + self.timings["step"],
            "seq": seq.take(self.match),
            "enqueued_us": started_us - self.time_us("queued_ms"),
            "started_us": started_us,
            "blocked_us": started_us,
            "finished_us": finished_us,
        }
        numbers = np.array([columns[name] for name in OWN_FIELDS], np.int64)
        return Events(self.of.summary.calls, numbers).compacted()
