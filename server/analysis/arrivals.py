"""Adds up, for each member of each group, how late it arrives and how long it waits."""

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, FIRST_POINT_TO_POINT, Flag, Op, State
from rankwatch.server.analysis.arrays import NEVER, runs

# No member can finish one of these before all have arrived, so they all finish together.
SYMMETRIC_OPS = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL, Op.BARRIER)
NOTICEABLE_US = 5_000
_SUMS = (
    "collectives",
    "late",  # how many of them it was noticeably late for
    "late_us",
    "log_late_us",  # gives a geometric mean, which one long checkpoint does not move
    "collected",  # how many of the late arrivals a garbage collection explains
    "collected_us",
    "blocked_us",  # in this group's collectives
    "peer_blocked_us",  # in its sends and receives
)
ARRIVALS = np.dtype(
    [
        ("group", "<i8"),
        ("rank", "<i8"),
        ("first_late_us", "<i8"),
        ("last_late_us", "<i8"),
        ("site", "<i8"),
    ]
    + [(name, "<f8") for name in _SUMS]
)
_SHORTEST_EPOCH_US = 10_000_000
_LONGEST_EPOCH_US = 1_800_000_000
_ROUNDS_AN_EPOCH = 30
_KEPT_COLLECTIONS = 50_000
_TIME_BITS = 42  # 50 days of microseconds, beside a rank in one sortable number


class Arrivals:
    """Totals over the last one or two epochs. An epoch lasts 10 s, and at least 30 steps."""

    def __init__(self) -> None:
        self._previous = self._current = np.zeros(0, ARRIVALS)
        self._collections = np.zeros(0, tables.EVENT)
        self._since_us = self._epoch_since_us = self._until_us = 0
        self._epoch_first_step = 0

    @property
    def span_us(self) -> int:
        return self._until_us - self._since_us

    def totals(self) -> Table:
        return _merge([self._previous, self._current])

    def add(self, events: Table, matched: Table, host: Column) -> None:
        """`events` are the new ones, and `matched` the collectives that they made whole."""
        collections = events.compress(events["op"] == Op.GC)
        if len(collections):
            kept = tables.concatenate([self._collections, collections], tables.EVENT)
            self._collections = kept[-_KEPT_COLLECTIONS:]
        parts = [self._current, _blocked_time(events)]
        if len(matched := _comparable(matched)):
            parts.append(_lateness(matched, host, self._collections))
        self._current = _merge(parts)
        if len(matched):
            self._advance(matched)

    def _advance(self, matched: Table) -> None:
        step = int(matched["step"].max())
        if not self._since_us:
            self._since_us = self._epoch_since_us = int(matched["started_us"].min())
            self._epoch_first_step = step
        self._until_us = max(self._until_us, int(matched["finished_us"].max()))
        age_us = self._until_us - self._epoch_since_us
        rounds = abs(step - self._epoch_first_step) if step else self._current["collectives"].max()
        if age_us >= (_SHORTEST_EPOCH_US if rounds >= _ROUNDS_AN_EPOCH else _LONGEST_EPOCH_US):
            self._previous, self._current = self._current, np.zeros(0, ARRIVALS)
            self._since_us, self._epoch_since_us = self._epoch_since_us, self._until_us
            self._epoch_first_step = step


def _comparable(matched: Table) -> Table:
    if not len(matched):
        return matched
    timed = (matched["state"] == State.COMPLETED) & (matched["started_us"] != 0)
    starts, run = runs(matched["group"], matched["seq"])
    # Members that come from different lines do different work, as under DDP's join().
    alike = matched["site"] == matched["site"][starts][run]
    usable = np.logical_and.reduceat(timed & alike & np.isin(matched["op"], SYMMETRIC_OPS), starts)
    return matched.compress(usable[run])


def _blank(events: Table) -> Table:
    rows = np.zeros(len(events), ARRIVALS)
    rows["group"], rows["rank"], rows["first_late_us"] = events["group"], events["rank"], NEVER
    return rows


def _blocked_time(events: Table) -> Table:
    """Operations overlap, as DDP's buckets do, so a rank's time is counted once."""
    waited = events.compress(events["op"] < FIRST_LIFECYCLE)
    on_device = waited["flags"] & Flag.DEVICE != 0  # there it is the stream that waits
    waited["blocked_us"][on_device] = waited["started_us"][on_device]
    waited = waited.compress(waited["blocked_us"] != 0)
    if not len(waited):
        return np.zeros(0, ARRIVALS)
    waited = waited.take(np.lexsort((waited["blocked_us"], waited["rank"])))
    base = (waited["rank"].astype(np.int64) << _TIME_BITS) - waited["blocked_us"].min()
    begin, end = base + waited["blocked_us"], base + waited["finished_us"]
    begin[1:] = np.maximum(begin[1:], np.maximum.accumulate(end)[:-1])
    blocked_us = np.maximum(end - begin, 0)
    to_peer = waited["op"] >= FIRST_POINT_TO_POINT
    rows = _blank(waited)
    rows["blocked_us"], rows["peer_blocked_us"] = blocked_us * ~to_peer, blocked_us * to_peer
    return rows


def median_by(values: Column, *keys: Column) -> Column:
    """For each row, the lower median of the rows with equal keys."""
    order = np.lexsort((values, *keys))
    starts, run = runs(*(key[order] for key in keys))
    middle = starts + (np.diff(starts, append=len(order)) - 1) // 2
    medians = np.empty_like(values)
    medians[order] = values[order][middle][run]
    return medians


def _lateness(calls: Table, host: Column, collections: Table) -> Table:
    starts, run = runs(calls["group"], calls["seq"])
    # Members finish together, so what differs between their finishing times is their clocks.
    skew_us = calls["finished_us"] - np.minimum.reduceat(calls["finished_us"], starts)[run]
    arrived_us = calls["started_us"] - median_by(skew_us, calls["group"], host[calls["rank"]])
    late_us = arrived_us - median_by(arrived_us, run)
    # Several buckets that are late together cost the job that delay once.
    order = np.lexsort((calls["seq"], calls["rank"], calls["group"]))
    calls, late_us = calls.take(order), late_us[order]
    firsts, _ = runs(calls["group"], calls["rank"])
    since_previous_us = np.diff(calls["started_us"], prepend=0)
    since_previous_us[firsts] = NEVER
    late_us = np.minimum(late_us, since_previous_us)
    late = late_us >= NOTICEABLE_US
    late_us = late_us * late
    collected = late & (2 * _collection_before(calls, late_us, collections) >= late_us)
    rows = _blank(calls)
    rows["collectives"], rows["late"], rows["late_us"] = 1, late, late_us
    rows["log_late_us"] = np.log(np.maximum(late_us, 1))
    rows["collected"], rows["collected_us"] = collected, late_us * collected
    rows["first_late_us"] = np.where(late, calls["started_us"], NEVER)
    rows["last_late_us"] = calls["started_us"] * late
    rows["site"] = calls["site"] * late
    return rows


def _collection_before(calls: Table, late_us: Column, collections: Table) -> Column:
    """The length of the rank's last garbage collection, if it ran since its previous call."""
    if not len(collections):
        return np.zeros(len(calls), np.int64)
    origin_us = min(collections["finished_us"].min(), calls["started_us"].min())

    def position(events: Table, time: str) -> Column:
        key: Column = (events["rank"].astype(np.int64) << _TIME_BITS) + events[time] - origin_us
        return key

    ended = position(collections, "finished_us")
    order = np.argsort(ended)
    before = np.searchsorted(ended[order], position(calls, "started_us"), side="right") - 1
    last = collections.take(order[np.maximum(before, 0)])
    firsts, _ = runs(calls["group"], calls["rank"])
    previous_us = np.roll(calls["started_us"], 1)
    previous_us[firsts] = calls["started_us"][firsts] - 2 * late_us[firsts]
    recent = (before >= 0) & (last["rank"] == calls["rank"]) & (last["finished_us"] > previous_us)
    length_us: Column = (last["finished_us"] - last["started_us"]) * recent
    return length_us


def _merge(parts: list[Table]) -> Table:
    rows = tables.concatenate(parts, ARRIVALS)
    if not len(rows):
        return rows
    rows = rows.take(np.lexsort((rows["late_us"], rows["rank"], rows["group"])))
    starts, _ = runs(rows["group"], rows["rank"])
    merged: Table = rows.take(np.append(starts[1:], len(rows)) - 1)  # with the costliest site
    merged["first_late_us"] = np.minimum.reduceat(rows["first_late_us"], starts)
    merged["last_late_us"] = np.maximum.reduceat(rows["last_late_us"], starts)
    for name in _SUMS:
        merged[name] = np.add.reduceat(rows[name], starts)
    return merged
