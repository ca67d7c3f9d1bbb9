"""Finds the late calls among the timings of summaries."""

from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import NEVER, medians_by, varies_by
from rankwatch.matching.lateness import NOTICEABLE_US
from rankwatch.matching.unsettled import Calls
from rankwatch.protocol.names import LINE_MASK
from rankwatch.protocol.summary import LATE
from rankwatch.protocol.tables import Column


def find_late(slices: list[Calls], is_spread: Column, differs: Column) -> None:
    """Lateness, as lateness.py defines it. Members finish a symmetric collective together, so one
    came as much after the median member as its call was shorter. Others are not compared.

    Both masks are by match: whether its calls differ in length, and in anything else.
    """
    number, size = is_spread.cumsum() - 1, int(is_spread.sum())
    chosen = []
    for calls in slices if size else ():
        is_chosen = is_spread.take(calls.match) & calls.of.is_symmetric.take(calls.series)
        if len(rows := np.flatnonzero(is_chosen)):
            own = calls.take(rows)
            chosen.append(replace(own, match=number.take(own.match)))
    if not chosen:
        return
    durations_us = [calls.timings["duration_us"].astype(np.int64) for calls in chosen]
    median_us = np.zeros(size, np.int64)
    median_us.put(
        *medians_by(np.concatenate([each.match for each in chosen]), -np.concatenate(durations_us))
    )
    most_us, pace_us = _limits_us(chosen, size)
    most_us *= ~_come_from_different_lines(chosen, differs[is_spread])
    for calls, duration_us in zip(chosen, durations_us, strict=True):
        late_us = -median_us.take(calls.match) - duration_us
        rows = np.flatnonzero(late_us >= NOTICEABLE_US)
        late = calls.take(rows)
        _keep_late(late, np.minimum(late_us[rows], most_us[late.match]), pace_us[late.match])


def _limits_us(slices: list[Calls], size: int) -> tuple[Column, Column]:
    """By match: the longest that a member was blocked, and the shortest period of one whose host
    is ahead of its device."""
    most_us, pace_us = np.zeros(size, np.float32), np.full(size, NEVER)
    for calls in slices:
        np.maximum.at(most_us, calls.match, calls.blocked_us)
        ahead = calls.take(np.flatnonzero(calls.is_ahead))
        np.minimum.at(pace_us, ahead.match, -ahead.time_us("period_ms"))
    return most_us.astype(np.int64), pace_us


def _come_from_different_lines(slices: list[Calls], differs: Column) -> Column:
    """Such members do different work, as under DDP's join()."""
    if not differs.any():
        return differs
    odd = [calls.where(differs) for calls in slices]
    lines = np.concatenate([calls.field("site") for calls in odd]) & LINE_MASK
    return varies_by(np.concatenate([calls.match for calls in odd]), lines, len(differs))[1]


def _keep_late(calls: Calls, late_us: Column, pace_us: Column) -> None:
    """`pace_us` is the shortest period of a member whose host is ahead of its device."""
    late_us = np.minimum(late_us, calls.time_us("own_ms"))
    lost_us = np.maximum(calls.time_us("period_ms") - pace_us, calls.time_us("queued_ms"))
    is_behind = (pace_us < NEVER) & ~calls.is_ahead
    late_us = np.where(is_behind, np.minimum(late_us, lost_us), late_us)
    late = np.zeros(len(late_us), LATE)
    late["series"], late["late_us"] = calls.series, late_us
    late["at_us"] = calls.finished_us - calls.timings["duration_us"]
    late["by_gc"] = 2 * calls.time_us("gc_ms") >= late_us
    calls.of.late.append(late.compress(late_us >= NOTICEABLE_US))
