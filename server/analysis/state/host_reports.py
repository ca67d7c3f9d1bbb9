"""Joins hosts' latest states into tables on the server's clock."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.batch import PackedStates, StateTable
from rankwatch.protocol.tables import Column, Table

_TIMES = {
    "heartbeats": tables.HEARTBEAT_TIMES,
    "lanes": (),
    "open": tables.EVENT_TIMES,
    "leaks": tables.LEAK_TIMES,
}


class Report(NamedTuple):
    """One stream's state. Its times are the host's; `offset_us` moves them to the server's."""

    host: str
    packed_state: memoryview
    taken_us: int
    offset_us: int
    behind: bool

    @property
    def reported_us(self) -> int:
        return self.taken_us + self.offset_us


class Heartbeats(NamedTuple):
    """By rank. One that has never reported has zeros, and a host past the last."""

    rows: Table
    taken_us: Column
    offset_us: Column
    host: Column  # an index into the reports


class HostReports:
    def __init__(self, reports: Iterable[Report], world_size: int) -> None:
        self.reports = list(reports)
        self._world_size = world_size
        self._states = PackedStates([each.packed_state for each in self.reports])
        self._offsets_us = np.array([each.offset_us for each in self.reports], np.int64)
        taken_us = np.array([each.taken_us for each in self.reports], np.int64)
        self.reported_us = taken_us + self._offsets_us  # by report

    @property
    def latest_us(self) -> int:
        """The time of the latest report, or 0."""
        return int(self.reported_us.max(initial=0))

    def table(self, name: StateTable) -> Table:
        offsets_us = self._offsets_us.repeat(self._states.rows(name))
        return tables.shift_times(self._states.table(name), _TIMES[name], offsets_us)

    def source(self, name: StateTable) -> Column:
        """The report that each row of a table is from."""
        return np.arange(len(self.reports)).repeat(self._states.rows(name))

    @cached_property
    def heartbeats(self) -> Heartbeats:
        rows, source = self.table("heartbeats"), self.source("heartbeats")
        # A process that has joined replaces what another stream saw of it from outside.
        order = np.argsort(rows["joined"], kind="stable")
        row_of_rank = np.full(self._world_size, len(rows))
        row_of_rank[rows["rank"][order]] = order
        rows = tables.concatenate([rows, np.zeros(1, tables.HEARTBEAT)], tables.HEARTBEAT)
        host = np.append(source, len(self.reports)).take(row_of_rank)
        taken_us = np.append(self.reported_us, 0).take(host)
        offset_us = np.append(self._offsets_us, 0).take(host)
        return Heartbeats(rows.take(row_of_rank), taken_us, offset_us, host)
