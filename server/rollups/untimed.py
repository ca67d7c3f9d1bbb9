"""Sums up the operations whose end was seen late, so that their time is not taken for compute."""

from collections.abc import Iterator

import numpy as np

from rankwatch.matching.arrays import run_starts
from rankwatch.matching.blocked_time import BlockedTime, is_untimed
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.totals import CALL_TOTAL, RANK_TOTAL, UNTIMED, Totals, add_up_calls


class UntimedCounter:
    def __init__(self) -> None:
        self._blocked_time = BlockedTime()

    def count(
        self, events: Events, timed: Column, timed_us: Column
    ) -> Iterator[tuple[int, Totals]]:
        """Totals by tile. `timed` are the rows of the timed events, which blocked for `timed_us`.

        A late end may cover timed operations that followed. Their time is taken off again.
        """
        untimed = is_untimed(events)
        if not untimed.any():
            return
        counted_us, wanted = np.zeros(len(events), np.int64), untimed.copy()
        counted_us[timed], wanted[timed] = timed_us, True
        measured, all_blocked_us, _ = self._blocked_time.measure(events, wanted)
        for tile, own in levels.by_tile(events["finished_us"].take(measured), 0):
            rows, blocked_us = measured[own], all_blocked_us[own]
            call, rank, end_us = (events[n].take(rows) for n in ("call", "rank", "finished_us"))
            is_own, firsts = untimed.take(rows).astype(np.int64), run_starts(rank)
            is_collective = (events.calls["op"] < FIRST_POINT_TO_POINT).take(call)
            ranks = np.zeros(len(firsts), RANK_TOTAL)
            ranks["rank"] = rank.take(firsts)
            ranks["first_us"] = np.minimum.reduceat(end_us - blocked_us, firsts)
            ranks["last_us"] = np.maximum.reduceat(end_us, firsts)
            ranks["operations"] = np.add.reduceat(is_own, firsts)
            ranks["collectives"] = np.add.reduceat(is_own * is_collective, firsts)
            ranks["untimed_us"] = np.add.reduceat(blocked_us - counted_us.take(rows), firsts)
            calls = np.zeros(len(events.calls), CALL_TOTAL)
            calls["site"], calls["op"] = events.calls["site"], events.calls["op"]
            calls["scale"], calls["calls"] = UNTIMED, np.bincount(call, is_own, len(calls))
            calls["bytes"] = calls["calls"] * events.calls["bytes"]
            calls["moving_us"] = np.bincount(call, is_own * blocked_us, len(calls))
            yield tile, Totals(ranks, add_up_calls(calls.compress(calls["calls"] > 0)))
