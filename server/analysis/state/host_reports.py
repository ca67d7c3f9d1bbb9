"""Keeps each host's latest state, and joins them into tables on the server's clock."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.batch import HostState, is_newer
from rankwatch.protocol.tables import Column, Table


class Report(NamedTuple):
    host: str
    state: HostState
    taken_us: int
    offset_us: int
    behind: bool


class Heartbeats(NamedTuple):
    """By rank."""

    rows: Table
    taken_us: Column
    offset_us: Column
    host: Column


class HostReports:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._by_stream: dict[str, Report] = {}

    def add(self, stream: str, report: Report) -> None:
        known_us = self._by_stream.get(stream, report).taken_us
        if report.taken_us == known_us or is_newer(report.taken_us, known_us):
            self._by_stream[stream] = report
            for name in ("heartbeats", "_offsets_us", "_reported_us"):
                vars(self).pop(name, None)

    @property
    def latest(self) -> Collection[Report]:
        return self._by_stream.values()

    @property
    def reported_us(self) -> int:
        """The time of the latest report, or 0."""
        return int(self._reported_us.max(initial=0))

    def gather(self, name: str, dtype: np.dtype[np.void], *times: str) -> tuple[Table, Column]:
        """One table of all reports, on the server's clock, and the report of each row."""
        parts = [getattr(report.state, name) for report in self.latest]
        source = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        table = tables.concatenate(parts, dtype)
        return tables.shift_times(table, times, self._offsets_us[source]), source

    @cached_property
    def heartbeats(self) -> Heartbeats:
        rows, source = self.gather("heartbeats", tables.HEARTBEAT, *tables.HEARTBEAT_TIMES)
        # A process that has joined replaces what another stream saw of it from outside.
        order = np.argsort(rows["joined"], kind="stable")
        row_of_rank = np.full(self._world_size, len(rows))
        row_of_rank[rows["rank"][order]] = order
        rows = tables.concatenate([rows, np.zeros(1, tables.HEARTBEAT)], tables.HEARTBEAT)
        columns = (self._reported_us[source], self._offsets_us[source], source)
        by_rank = (np.append(each, 0).take(row_of_rank) for each in columns)
        return Heartbeats(rows.take(row_of_rank), *by_rank)

    @cached_property
    def _offsets_us(self) -> Column:
        return np.array([report.offset_us for report in self.latest], np.int64)

    @cached_property
    def _reported_us(self) -> Column:
        return np.array([each.taken_us + each.offset_us for each in self.latest], np.int64)
