"""Finds the late calls among the timings of summaries."""

import numpy as np

from rankwatch.matching.arrays import NEVER, greatest_by, least_by, medians_by, varies_by
from rankwatch.matching.lateness import IS_SYMMETRIC, NOTICEABLE_US
from rankwatch.matching.unsettled import Calls
from rankwatch.protocol.names import LINE_MASK
from rankwatch.protocol.summary import LATE, TIMING
from rankwatch.protocol.tables import Column, concatenate


def find_late(slices: list[Calls], is_spread: Column) -> None:
    """Lateness, as lateness.py defines it. Members finish a symmetric collective together, so one
    came as much after the median member as its call was shorter. Others are not compared."""
    chosen = []
    for calls in slices if is_spread.any() else ():
        is_symmetric = IS_SYMMETRIC.take(calls.of.summary.calls["op"]).take(calls.of.call)
        rows = np.flatnonzero(is_spread.take(calls.match) & is_symmetric.take(calls.series))
        chosen.append(calls.take(rows))
    if not sum(len(calls.match) for calls in chosen):
        return
    number, size = is_spread.cumsum() - 1, int(is_spread.sum())
    match = number.take(np.concatenate([calls.match for calls in chosen]))
    timings = concatenate([calls.timings for calls in chosen], TIMING)
    duration_us = timings["duration_us"].astype(np.int64)
    median_us = np.zeros(size, np.int64)
    median_us.put(*medians_by(match, -duration_us))
    late_us = -median_us.take(match) - duration_us
    if not (late_us >= NOTICEABLE_US).any():
        return
    # Members that come from different lines do different work, as under DDP's join().
    lines = np.concatenate([calls.field("site") for calls in chosen]) & LINE_MASK
    blocked_us = timings["blocked"].astype(np.float32) * duration_us
    most_us = greatest_by(match, blocked_us, size) * ~varies_by(match, lines, size)[1]
    ahead = np.flatnonzero(np.signbit(timings["period_ms"]))
    pace_us = least_by(match[ahead], timings["period_ms"][ahead].astype(np.float32) * -1000, size)
    np.minimum(late_us, most_us.take(match), out=late_us)
    ends = np.cumsum([len(calls.match) for calls in chosen])[:-1]
    for calls, own, own_us in zip(
        chosen, np.split(match, ends), np.split(late_us, ends), strict=True
    ):
        rows = np.flatnonzero(own_us >= NOTICEABLE_US)
        _keep_late(calls.take(rows), own_us[rows], pace_us.take(own[rows]))


def _keep_late(calls: Calls, late_us: Column, pace_us: Column) -> None:
    """`pace_us` is the shortest period of a member whose host is ahead of its device."""
    late_us = np.minimum(late_us, calls.time_us("own_ms"))
    lost_us = np.maximum(calls.time_us("period_ms") - pace_us, calls.time_us("queued_ms"))
    is_behind = (pace_us < NEVER) & ~np.signbit(calls.timings["period_ms"])
    late_us = np.where(is_behind, np.minimum(late_us, lost_us), late_us)
    late = np.zeros(len(late_us), LATE)
    late["series"], late["late_us"] = calls.series, late_us
    late["at_us"] = calls.finished_us - calls.timings["duration_us"]
    late["by_gc"] = 2 * calls.time_us("gc_ms") >= late_us
    calls.of.late.append(late.compress(late_us >= NOTICEABLE_US))
