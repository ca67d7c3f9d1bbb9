"""Adds up how late each member of each group has been lately, and for how long it was blocked."""

from collections.abc import Sequence

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Op
from rankwatch.server.analysis.arrays import NEVER, greatest_by, group_by, least_by, mix
from rankwatch.server.analysis.matching.blocked_time import TIME_BITS, Blocked, starts_of
from rankwatch.server.analysis.matching.buffer import Matches
from rankwatch.server.analysis.matching.lateness import LateCalls, lateness_weights

_KEYS = ("group", "rank", "site")  # the site is 0 except in the rows of late calls
_FIRSTS = ("first_us", "first_late_us")
_LASTS = ("last_us", "last_late_us")
_SUMS = (
    "messages",
    "collectives",
    "late",  # how many of them it was late for
    "late_us",
    "log_late_us",
    "late_weight",
    "weighted_log_late_us",
    "gc_late",  # how many of the late calls a garbage collection explains
    "gc_late_us",
    "blocked_us",  # in this group's collectives
    "peer_blocked_us",  # in its sends and receives
)
MEMBER_TOTAL = np.dtype(
    [(name, "<i8") for name in (*_KEYS, *_FIRSTS, *_LASTS)] + [(name, "<f8") for name in _SUMS]
)
_SHORTEST_EPOCH_US = 10_000_000
_LONGEST_EPOCH_US = 1_800_000_000
_STEPS_AN_EPOCH = 30
_KEPT_COLLECTIONS = 50_000
_UNMERGED_TABLES = 32


class MemberTotals:
    """Totals over the last one or two epochs. An epoch lasts 10 s, and at least 30 steps."""

    def __init__(self) -> None:
        self._previous: list[Table] = []
        self._current: list[Table] = []
        self._collections = Events.join([])
        self._epoch_since_us = self._epoch_first_step = 0

    @property
    def rows(self) -> list[Table]:
        """MEMBER_TOTAL rows that have yet to be added up."""
        return self._previous + self._current

    def add(self, events: Events, blocked: Blocked, complete: Matches, late: LateCalls) -> None:
        """Takes new events, the matches that they completed, and the late calls among those."""
        op, call = events.calls["op"], events["call"]
        if (op == Op.GC).any():
            kept = Events.join([self._collections, events.compress((op == Op.GC).take(call))])
            self._collections = kept.latest(_KEPT_COLLECTIONS)
        rows, blocked_us, _ = blocked
        is_message = (op >= FIRST_POINT_TO_POINT).take(call.take(rows))
        columns = {
            "group": events.calls["group"].take(call.take(rows)),
            "rank": events["rank"].take(rows),
            "first_us": starts_of(events).take(rows),
            "last_us": events["finished_us"].take(rows),
            "messages": is_message,
            "collectives": ~is_message,
            "blocked_us": blocked_us * ~is_message,
            "peer_blocked_us": blocked_us * is_message,
        }
        self._current.append(_add_up(columns))
        if len(late.calls):
            self._current.append(self._totals_of(late))
        if len(self._current) > _UNMERGED_TABLES:
            self._current = [add_up(self._current, _KEYS)]
        timed = (complete["op"] < FIRST_POINT_TO_POINT) & (complete["finished_us"] != 0)
        if timed.any():
            self._advance(int(complete["step"][timed].max()), complete["finished_us"][timed])

    def _totals_of(self, late: LateCalls) -> Table:
        by_gc = 2 * _collection_before_us(late, self._collections) >= late.late_us
        weights = lateness_weights(late.late_us)
        return _add_up(
            {name: late.calls[name] for name in _KEYS}
            | dict.fromkeys((*_FIRSTS, *_LASTS), late.calls["started_us"])
            | {
                "late": np.ones(len(by_gc)),
                "late_us": late.late_us,
                "log_late_us": np.log(late.late_us),
                "late_weight": weights,
                "weighted_log_late_us": weights * np.log(late.late_us),
                "gc_late": by_gc,
                "gc_late_us": late.late_us * by_gc,
            }
        )

    def _advance(self, step: int, ends_us: Column) -> None:
        """Starts a new epoch if it is time. In a job without steps, collectives count as steps."""
        until_us = int(ends_us.max())
        # The second holds after a time from the future, which would make the epoch endless.
        if not self._epoch_since_us or until_us < self._epoch_since_us - _SHORTEST_EPOCH_US:
            self._epoch_since_us, self._epoch_first_step = int(ends_us.min()), step
        age_us = until_us - self._epoch_since_us
        if age_us < _SHORTEST_EPOCH_US:
            return
        steps = abs(step - self._epoch_first_step)
        if not step:
            self._current = [add_up(self._current, _KEYS)]
            steps = self._current[0]["collectives"].max(initial=0)
        if steps >= _STEPS_AN_EPOCH or age_us >= _LONGEST_EPOCH_US:
            self._previous, self._current = [add_up(self._current, _KEYS)], []
            self._epoch_since_us, self._epoch_first_step = until_us, step


def add_up(parts: Sequence[Table], keys: Sequence[str]) -> Table:
    """One MEMBER_TOTAL row for each value of these keys, in their order."""
    rows = tables.concatenate(parts, MEMBER_TOTAL)
    totals = _add_up({name: rows[name] for name in (*keys, *_FIRSTS, *_LASTS, *_SUMS)})
    return totals.take(np.lexsort([totals[name] for name in reversed(keys)]))


def _add_up(columns: dict[str, Column]) -> Table:
    firsts, index = group_by(mix(*(columns[name] for name in _KEYS if name in columns)))
    totals = np.zeros(len(firsts), MEMBER_TOTAL)
    totals["first_late_us"] = NEVER
    for name, column in columns.items():
        if name in _KEYS:
            totals[name] = column.take(firsts)
        else:
            by = least_by if name in _FIRSTS else greatest_by if name in _LASTS else np.bincount
            totals[name] = by(index, column, len(firsts))
    return totals


def _collection_before_us(late: LateCalls, collections: Events) -> Column:
    """The length of each rank's last garbage collection, if it ran since its previous call."""
    rank, started_us = late.calls["rank"], late.calls["started_us"]
    if not len(collections):
        return np.zeros(len(rank), np.int64)
    origin_us = min(collections["finished_us"].min(), started_us.min())
    ended = (collections["rank"] << TIME_BITS) + collections["finished_us"] - origin_us
    order = np.argsort(ended)
    before = np.searchsorted(ended[order], (rank << TIME_BITS) + started_us - origin_us, "right")
    last = collections.take(order[before - 1])
    recent = (before > 0) & (last["rank"] == rank)
    recent &= last["finished_us"] > started_us - late.own_us
    length_us: Column = (last["finished_us"] - last["started_us"]) * recent
    return length_us
