"""Lets the straggler rule work on blocking calls of which only the beginnings are timed.

A collective then ends, at the earliest, when its last member enters. But a rank that is always
late cannot be told from one whose clock is ahead, so each is measured against its own best.
"""

from collections.abc import Iterator

import numpy as np

from rankwatch.matching.arrays import NEVER, listed, runs
from rankwatch.matching.lateness import NOTICEABLE_US, SYMMETRIC_OPS
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.offline.input import OfflineInput


class EntryTimes:
    def __init__(self, job: OfflineInput) -> None:
        self._job = job
        self._ahead_us = np.zeros(job.world_size, np.int64)

    def events(self) -> Iterator[Table]:
        """The events, with estimated times where they have none."""
        if not self._job.has_arrivals_only:
            yield from self._job.events
            return
        self._measure_clocks()
        for table in self._job.events:
            order, starts, run = _line_up(table)
            if len(order):
                entered_us = (table["enqueued_us"] - self._ahead_us[table["rank"]])[order]
                last_us = np.maximum.reduceat(entered_us, starts)[run]
                symmetric = np.isin(table["op"][order], SYMMETRIC_OPS)
                table["started_us"][order] = table["blocked_us"][order] = entered_us
                table["finished_us"][order] = np.where(symmetric, last_us, entered_us)
            yield table

    def notes(self) -> list[str]:
        ahead = self._ahead_us >= 2 * NOTICEABLE_US
        if not ahead.any():
            return []
        return [
            wording.sentence(
                f"{wording.subject(listed(ahead), 'enters', 'enter')} every collective up to "
                f"{wording.duration(self._ahead_us.max())} after the others: a straggler, or a "
                "clock that is ahead, which these files cannot tell apart"
            )
        ]

    def _measure_clocks(self) -> None:
        best_us = np.full(len(self._ahead_us), NEVER)
        for table in self._job.events:
            order, starts, run = _line_up(table)
            if len(order) < 3:
                continue
            entered_us = table["enqueued_us"][order]
            middle = starts + (np.diff(starts, append=len(order)) - 1) // 2
            late_us = entered_us - entered_us[middle][run]
            by_rank = np.argsort(table["rank"][order], kind="stable")
            rank, late_us = table["rank"][order][by_rank], late_us[by_rank]
            # The median of three in a row, so that one chance early entry proves nothing.
            low, high = np.minimum(late_us[:-2], late_us[2:]), np.maximum(late_us[:-2], late_us[2:])
            same = rank[:-2] == rank[2:]
            np.minimum.at(best_us, rank[2:][same], np.clip(late_us[1:-1], low, high)[same])
        self._ahead_us = np.where(best_us == NEVER, 0, np.maximum(best_us, 0))


def _line_up(table: Table) -> tuple[Column, Column, Column]:
    """The collectives' rows by group, number and time; where each begins; and each row's own."""
    rows = np.flatnonzero(table["op"] < FIRST_POINT_TO_POINT)
    group, seq = table["group"][rows], table["seq"][rows]
    order = np.lexsort((table["enqueued_us"][rows], seq, group))
    return rows[order], *runs(group[order], seq[order])
