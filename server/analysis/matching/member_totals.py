"""Adds up how late each member of each group has been lately, and for how long it was blocked."""

from collections.abc import Sequence

import numpy as np

from rankwatch.matching.arrays import NEVER, distinct, greatest_by, group_by, least_by, mix
from rankwatch.matching.blocked_time import Blocked, starts_of
from rankwatch.matching.buffer import Matches
from rankwatch.matching.groups import Groups
from rankwatch.matching.lateness import LateCalls, collection_before_us, lateness_weights
from rankwatch.protocol import tables
from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import BlockSummary
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Op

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
_UNMERGED_ROWS = 1 << 18


class _SlotTotals:
    """MEMBER_TOTAL rows that are added to in place, since merging a large job's would cost more."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.rows = np.zeros(0, MEMBER_TOTAL)
        self._row_of_slot = np.full(len(groups.slot_rank), -1)

    def add(self, slot: Column, columns: dict[str, Column]) -> None:
        if len(new := distinct(slot[self._row_of_slot.take(slot) < 0])):
            self._row_of_slot[new] = len(self.rows) + np.arange(len(new))
            rows = np.zeros(len(new), MEMBER_TOTAL)
            rows["group"] = self.groups.ids.take(self.groups.slot_group.take(new))
            rows["rank"], rows["last_us"] = self.groups.slot_rank.take(new), -NEVER
            rows["first_us"] = rows["first_late_us"] = NEVER
            self.rows = tables.concatenate([self.rows, rows], MEMBER_TOTAL)
        row = self._row_of_slot.take(slot)
        for name, column in columns.items():
            combine = np.minimum if name in _FIRSTS else np.maximum if name in _LASTS else np.add
            combine.at(self.rows[name], row, column.astype(MEMBER_TOTAL[name]))


class MemberTotals:
    """Totals over the last one or two epochs. An epoch lasts 10 s, and at least 30 steps."""

    def __init__(self) -> None:
        self._previous: list[Table] = []
        self._current: list[Table] = []
        self._by_slot = _SlotTotals(Groups([], 0))  # more of the current epoch
        self._collections = Events.join([])
        self._epoch_since_us = self._epoch_first_step = 0

    @property
    def rows(self) -> list[Table]:
        """MEMBER_TOTAL rows that have yet to be added up."""
        return [each for each in (*self._previous, *self._current, self._by_slot.rows) if len(each)]

    def add(self, events: Events, blocked: Blocked, complete: Matches, late: LateCalls) -> None:
        """Takes new events, the matches that they completed, and the late calls among those."""
        op, call = events.calls["op"], events["call"]
        if (op == Op.GC).any():
            kept = Events.join([self._collections, events.compress((op == Op.GC).take(call))])
            self._collections = kept.latest(_KEPT_COLLECTIONS)
        rows, blocked_us, _ = blocked
        own = call.take(rows)
        columns = {
            "group": events.calls["group"].take(own),
            "rank": events["rank"].take(rows),
            "first_us": starts_of(events).take(rows),
            "last_us": events["finished_us"].take(rows),
        }
        self._add_rows(columns | _call_sums((op >= FIRST_POINT_TO_POINT).take(own), 1, blocked_us))
        if len(late.calls):
            by_gc = 2 * collection_before_us(late.calls, late.own_us, self._collections)
            keys = {name: late.calls[name] for name in _KEYS}
            self._add_late(keys, late.calls["started_us"], late.late_us, by_gc >= late.late_us)
        timed = (complete["op"] < FIRST_POINT_TO_POINT) & (complete["finished_us"] != 0)
        if timed.any():
            self._advance(int(complete["step"][timed].max()), complete["finished_us"][timed])

    def add_summary(self, summary: BlockSummary, groups: Groups) -> None:
        calls, late, series = summary.calls, summary.late, summary.communication
        if not len(series):
            return
        call, rank = series["call"].astype(np.intp), series["rank"].astype(np.intp)
        is_message = (calls["op"] >= FIRST_POINT_TO_POINT).take(call)
        columns = {name: series[name] for name in ("first_us", "last_us")}
        columns |= _call_sums(is_message, series["count"], series["covered_us"])
        slot = groups.slot_of(groups.index_of(calls["group"]).take(call), rank)
        if slot.min() < 0:
            self._add_rows(columns | {"group": calls["group"].take(call), "rank": rank})
        else:
            if groups is not self._by_slot.groups:
                self._gather(groups)
            self._by_slot.add(slot, columns)
        if len(late):
            own = summary.series.take(late["series"])
            keys = {name: calls[name][own["call"]] for name in ("group", "site")}
            keys["rank"] = own["rank"]
            self._add_late(keys, late["at_us"], late["late_us"], late["by_gc"] != 0)
        self._advance(int(series["step"].max()), series["last_us"])

    def _gather(self, groups: Groups) -> None:
        """Merges all of the current epoch into one table, and begins new totals by slot."""
        self._current = [_merged([*self._current, self._by_slot.rows], _KEYS)]
        self._by_slot = _SlotTotals(groups)

    def _add_rows(self, columns: dict[str, Column]) -> None:
        self._current.append(_add_up(columns))
        rows = list(map(len, self._current))
        if len(rows) > _UNMERGED_TABLES or sum(rows) > max(_UNMERGED_ROWS, 2 * rows[0]):
            self._current = [_merged(self._current, _KEYS)]

    def _add_late(
        self, keys: dict[str, Column], at_us: Column, late_us: Column, by_gc: Column
    ) -> None:
        weights = lateness_weights(late_us)
        sums = {
            "late": np.ones(len(by_gc)),
            "late_us": late_us,
            "log_late_us": np.log(late_us),
            "late_weight": weights,
            "weighted_log_late_us": weights * np.log(late_us),
            "gc_late": by_gc,
            "gc_late_us": late_us * by_gc,
        }
        self._add_rows(keys | dict.fromkeys((*_FIRSTS, *_LASTS), at_us) | sums)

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
            self._gather(self._by_slot.groups)
            steps = self._current[0]["collectives"].max(initial=0)
        if steps >= _STEPS_AN_EPOCH or age_us >= _LONGEST_EPOCH_US:
            self._gather(self._by_slot.groups)
            self._previous, self._current = self._current, []
            self._epoch_since_us, self._epoch_first_step = until_us, step


def _call_sums(is_message: Column, count: Column | int, blocked_us: Column) -> dict[str, Column]:
    return {
        "messages": count * is_message,
        "collectives": count * ~is_message,
        "blocked_us": blocked_us * ~is_message,
        "peer_blocked_us": blocked_us * is_message,
    }


def add_up(parts: Sequence[Table], keys: Sequence[str]) -> Table:
    """One MEMBER_TOTAL row for each value of these keys, in their order."""
    totals = _merged(parts, keys)
    return totals.take(np.lexsort([totals[name] for name in reversed(keys)]))


def _merged(parts: Sequence[Table], keys: Sequence[str]) -> Table:
    rows = tables.concatenate(parts, MEMBER_TOTAL)
    return _add_up({name: rows[name] for name in (*keys, *_FIRSTS, *_LASTS, *_SUMS)})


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
