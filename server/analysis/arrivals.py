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
        ("first_us", "<i8"),  # the stretch that its blocked time is taken from
        ("last_us", "<i8"),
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
        self._collections = self._latest = np.zeros(0, tables.EVENT)
        self._epoch_since_us = self._until_us = 0
        self._epoch_first_step = 0

    def totals(self) -> Table:
        return _merge([_merge([self._previous, self._current])], by_site=False)

    def add(self, events: Table, matched: Table, host: Column) -> None:
        """`events` are the new ones, and `matched` the collectives that they made whole."""
        collections = events.compress(events["op"] == Op.GC)
        if len(collections):
            kept = tables.concatenate([self._collections, collections], tables.EVENT)
            self._collections = kept[-_KEPT_COLLECTIONS:]
        parts = [self._current, _blocked_time(events)]
        if len(matched := _timed(matched)):
            calls = tables.concatenate([self._latest, matched], tables.EVENT)
            own_us = _own_time(calls)[len(self._latest) :]
            parts.append(_lateness(matched, own_us, host, self._collections))
            self._latest = _latest_of_each_member(calls)
        self._current = _merge(parts)
        if len(matched):
            self._advance(matched)

    def _advance(self, matched: Table) -> None:
        step = int(matched["step"].max())
        if not self._epoch_since_us:
            self._epoch_since_us = int(matched["started_us"].min())
            self._epoch_first_step = step
        self._until_us = max(self._until_us, int(matched["finished_us"].max()))
        age_us = self._until_us - self._epoch_since_us
        rounds = abs(step - self._epoch_first_step)
        if not step:
            rounds = _merge([self._current], by_site=False)["collectives"].max()
        if age_us >= (_SHORTEST_EPOCH_US if rounds >= _ROUNDS_AN_EPOCH else _LONGEST_EPOCH_US):
            self._previous, self._current = self._current, np.zeros(0, ARRIVALS)
            self._epoch_since_us = self._until_us
            self._epoch_first_step = step


def _timed(matched: Table) -> Table:
    if not len(matched):
        return matched
    starts, run = runs(matched["group"], matched["seq"])
    timed = (matched["state"] == State.COMPLETED) & (matched["started_us"] != 0)
    return matched.compress(np.logical_and.reduceat(timed, starts)[run])


def _by_member(calls: Table) -> tuple[Column, Column]:
    """The order that puts each member's calls in sequence, and where each member starts in it."""
    order = np.lexsort((calls["seq"], calls["rank"], calls["group"]))
    return order, runs(calls["group"][order], calls["rank"][order])[0]


def _latest_of_each_member(calls: Table) -> Table:
    order, firsts = _by_member(calls)
    latest: Table = calls.take(order[firsts - 1])
    return latest.compress(latest["finished_us"] > latest["finished_us"].max() - _LONGEST_EPOCH_US)


def _own_time(calls: Table) -> Column:
    """The time since the member's previous call in the group let it go: the most that it can be
    late by. So DDP's buckets count one delay once, and a wait in a broadcast is not passed on."""
    order, firsts = _by_member(calls)
    started_us, finished_us = calls["started_us"][order], np.roll(calls["finished_us"][order], 1)
    # DDP overlaps its all-reduces. Its broadcasts only seem to overlap: their end is polled late.
    overlaps = (finished_us > started_us) & np.isin(np.roll(calls["op"][order], 1), SYMMETRIC_OPS)
    free_us = np.where(overlaps, np.roll(started_us, 1), np.minimum(finished_us, started_us))
    free_us[firsts] = 0
    own_us = np.empty(len(calls), np.int64)
    own_us[order] = started_us - free_us
    return own_us


def _blank(events: Table) -> Table:
    rows = np.zeros(len(events), ARRIVALS)
    rows["first_us"], rows["last_us"] = (
        np.maximum(events["started_us"], events["enqueued_us"]),
        events["finished_us"],
    )
    rows["group"], rows["rank"], rows["first_late_us"] = events["group"], events["rank"], NEVER
    return rows


def _waiting_since_us(events: Table) -> Column:
    """On a device it is the stream that waits. Where nobody waited, this is the finishing time."""
    since_us = np.where(events["flags"] & Flag.DEVICE, events["started_us"], events["blocked_us"])
    return np.where(since_us != 0, since_us, events["finished_us"])


def _blocked_time(events: Table) -> Table:
    """Operations overlap, as DDP's buckets do, so a rank's time is counted once."""
    waited = events.compress(events["op"] < FIRST_LIFECYCLE)
    waited["blocked_us"] = _waiting_since_us(waited)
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


def _clock_skew(calls: Table, host: Column, starts: Column, run: Column) -> tuple[Column, Column]:
    """For each call, how far its host's clock is ahead within the group, and whether that is known.

    Members finish a symmetric collective together, so what differs there is their clocks.
    """
    symmetric = np.isin(calls["op"], SYMMETRIC_OPS)
    behind_us = calls["finished_us"] - np.minimum.reduceat(calls["finished_us"], starts)[run]
    median_us = median_by(behind_us, calls["group"], host, symmetric) * symmetric
    order = np.lexsort((symmetric, host, calls["group"]))
    firsts, of_host = runs(calls["group"][order], host[order])
    best = np.empty_like(order)
    best[order] = order[np.append(firsts[1:], len(order)) - 1][of_host]
    one_host = np.logical_and.reduceat(host == host[starts][run], starts)[run]
    return median_us[best], symmetric[best] | one_host


def _lateness(calls: Table, own_us: Column, host: Column, collections: Table) -> Table:
    starts, run = runs(calls["group"], calls["seq"])
    skew_us, known = _clock_skew(calls, host[calls["rank"]], starts, run)
    arrived_us = calls["started_us"] - skew_us
    # It is late only by as much as somebody waited, which a root that runs ahead does not.
    longest_us = np.maximum.reduceat(calls["finished_us"] - _waiting_since_us(calls), starts)[run]
    late_us = np.minimum(arrived_us - median_by(arrived_us, run), np.minimum(own_us, longest_us))
    # Members that come from different lines do different work, as under DDP's join().
    alike = known & (calls["site"] == calls["site"][starts][run])
    late_us *= np.logical_and.reduceat(alike, starts)[run]
    late = late_us >= NOTICEABLE_US
    late_us = late_us * late
    collected = late & (2 * _collection_before(calls, own_us, collections) >= late_us)
    rows = _blank(calls)
    rows["collectives"], rows["late"], rows["late_us"] = 1, late, late_us
    rows["log_late_us"] = np.log(np.maximum(late_us, 1))
    rows["collected"], rows["collected_us"] = collected, late_us * collected
    rows["first_late_us"] = np.where(late, calls["started_us"], NEVER)
    rows["last_late_us"] = calls["started_us"] * late
    rows["site"] = calls["site"] * late
    return rows


def _collection_before(calls: Table, own_us: Column, collections: Table) -> Column:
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
    previous_us = calls["started_us"] - own_us
    recent = (before >= 0) & (last["rank"] == calls["rank"]) & (last["finished_us"] > previous_us)
    length_us: Column = (last["finished_us"] - last["started_us"]) * recent
    return length_us


def _merge(parts: list[Table], *, by_site: bool = True) -> Table:
    """Add up each member's rows: for each site, or all together under the costliest site."""
    rows = tables.concatenate(parts, ARRIVALS)
    if not len(rows):
        return rows
    within_member = rows["site"] if by_site else typical_lateness_us(rows) * rows["late"]
    rows = rows.take(np.lexsort((within_member, rows["rank"], rows["group"])))
    starts, _ = runs(rows["group"], rows["rank"], rows["site"] * by_site)
    merged: Table = rows.take(np.append(starts[1:], len(rows)) - 1)
    for first, last in (("first_late_us", "last_late_us"), ("first_us", "last_us")):
        merged[first] = np.minimum.reduceat(rows[first], starts)
        merged[last] = np.maximum.reduceat(rows[last], starts)
    for name in _SUMS:
        merged[name] = np.add.reduceat(rows[name], starts)
    return merged


def typical_lateness_us(rows: Table) -> Column:
    mean_us: Column = np.exp(rows["log_late_us"] / np.maximum(rows["late"], 1)) * (rows["late"] > 0)
    return mean_us
