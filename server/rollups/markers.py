"""The marks that a long window shows: steps, and the longest named spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwatch.matching.arrays import run_starts
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Table, concatenate
from rankwatch.server.rollups.packing import pack, unpack

# `step` begins at `at_us`. The `count` steps before it took `total_us`; 0 if none was timed.
STEP = np.dtype([(name, "<i8") for name in ("step", "at_us", "count", "total_us", "max_us")])
SPAN = np.dtype([(name, "<i8") for name in ("site", "start_us", "end_us", "rank")])
_STEPS_A_PART = 256
_SPANS_A_PART = 64
_PATIENCE_US = 10_000_000


@dataclass(frozen=True)
class Marks:
    steps: Table
    spans: Table

    @classmethod
    def merge(
        cls, parts: Sequence["Marks"], steps: int = _STEPS_A_PART, spans: int = _SPANS_A_PART
    ) -> "Marks":
        return cls(
            thin_steps(concatenate([part.steps for part in parts], STEP), steps),
            join_spans(concatenate([part.spans for part in parts], SPAN), spans),
        )

    def between(self, start_us: int, end_us: int) -> "Marks":
        steps, spans = self.steps, self.spans
        return Marks(
            steps[(steps["at_us"] >= start_us) & (steps["at_us"] <= end_us)],
            spans[(spans["end_us"] >= start_us) & (spans["start_us"] <= end_us)],
        )

    def pack(self) -> bytes:
        return pack(self.steps.view(np.int64), self.spans.view(np.int64))

    @classmethod
    def unpack(cls, data: bytes) -> "Marks":
        steps, spans = unpack(data)
        return cls(steps.view(STEP), spans.view(SPAN))


class StepTimer:
    """Times steps on one rank's clock. Ranks step together, so one is enough."""

    def __init__(self) -> None:
        self._rank = -1
        self._last: np.void | None = None

    def time(self, marks: Events) -> Table:
        """STEP rows for a batch's step events, of any ranks."""
        last = self._last
        if last is not None and not (marks["rank"] == self._rank).any():
            # Follow another once it has left this one well behind.
            later = marks["enqueued_us"] > last["at_us"] + _PATIENCE_US
            marks, last = marks.compress(later & (marks["step"] > last["step"] + 2)), None
        if not len(marks):
            return np.zeros(0, STEP)
        if last is None:
            self._rank = int(marks["rank"].min())
        marks = marks.compress(marks["rank"] == self._rank)
        marks = marks.take(np.argsort(marks["enqueued_us"], kind="stable"))
        steps = np.zeros(len(marks), STEP)
        steps["step"], steps["at_us"] = marks["step"], marks["enqueued_us"]
        self._last, before = steps[-1].copy(), steps[0] if last is None else last
        count = np.diff(steps["step"], prepend=before["step"])
        total_us = np.diff(steps["at_us"], prepend=before["at_us"])
        timed = (count > 0) & (total_us > 0)
        steps["count"], steps["total_us"] = count * timed, total_us * timed
        steps["max_us"] = steps["total_us"] // count.clip(1)
        return steps


def thin_steps(steps: Table, limit: int) -> Table:
    """In order of time, with neighbours joined until they are at most `limit`."""
    if not len(steps):
        return steps
    steps = steps[np.argsort(steps["at_us"], kind="stable")]
    steps = steps[run_starts(steps["step"])]  # two servers may have followed different ranks
    if len(steps) <= limit:
        return steps
    before = steps["count"].clip(1).cumsum() - steps["count"].clip(1)
    firsts = run_starts(before // (before[-1] // limit + 1))
    joined: Table = steps[np.append(firsts[1:], len(steps)) - 1]
    joined["count"] = np.add.reduceat(steps["count"], firsts)
    joined["total_us"] = np.add.reduceat(steps["total_us"], firsts)
    joined["max_us"] = np.maximum.reduceat(steps["max_us"], firsts)
    return joined


def spans_of(events: Events) -> Table:
    spans = np.zeros(len(events), SPAN)
    spans["site"], spans["rank"] = events["site"], events["rank"]
    spans["start_us"], spans["end_us"] = events["enqueued_us"], events["finished_us"]
    return spans


def join_spans(spans: Table, limit: int) -> Table:
    """Spans of one name that overlap become one. The longest `limit` are kept, in order of time."""
    if not len(spans):
        return spans
    spans = spans[np.lexsort((spans["start_us"], spans["site"]))]
    begins = np.ones(len(spans), bool)
    edges = [*run_starts(spans["site"]).tolist(), len(spans)]
    for first, after in pairwise(edges):
        if after - first > 1:
            reached_us = np.maximum.accumulate(spans["end_us"][first : after - 1])
            begins[first + 1 : after] = spans["start_us"][first + 1 : after] > reached_us
    firsts = np.flatnonzero(begins)
    joined: Table = spans[firsts]
    joined["end_us"] = np.maximum.reduceat(spans["end_us"], firsts)
    joined["rank"] = np.minimum.reduceat(spans["rank"], firsts)
    joined = joined[np.argsort(joined["start_us"] - joined["end_us"], kind="stable")[:limit]]
    return joined[np.argsort(joined["start_us"], kind="stable")]
