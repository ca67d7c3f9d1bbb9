"""Keeps what one attempt's agents have reported, in any order, and asks the analysis about it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.batch import HostState
from rankwatch.protocol.facts import Connection, Ending, Fact, Group, Handling, Process, Site, Stack
from rankwatch.protocol.tables import Column, Table
from rankwatch.server.analysis.arrivals import Arrivals
from rankwatch.server.analysis.diagnosis import analyze
from rankwatch.server.analysis.findings import Limits, Record, Verdict
from rankwatch.server.analysis.groups import Groups
from rankwatch.server.analysis.history import History
from rankwatch.server.analysis.matching import Matcher
from rankwatch.server.analysis.snapshot import Frontier, Snapshot


@dataclass(frozen=True)
class _Report:
    host: str
    state: HostState
    taken_us: int
    offset_us: int
    behind: bool


class Judge:
    def __init__(
        self, world_size: int, limits: Limits, history: Iterable[Record], watching_since_us: int
    ) -> None:
        self._world_size = world_size
        self._limits = limits
        self._history = History(history)
        self._watching_since_us = self._judged_us = watching_since_us
        self._reports: dict[str, _Report] = {}
        self._group_facts: dict[int, Group] = {}
        self._groups: Groups | None = None
        self._sites: dict[int, str] = {}
        self._processes: dict[int, Process] = {}
        self._endings: dict[int, Ending] = {}
        self._handlings: dict[int, Handling] = {}
        self._stacks: dict[int, Stack] = {}
        self._failed_connections: dict[int, Connection] = {}
        self._new_events: list[Table] = []
        self._matcher = Matcher(world_size)
        self._arrivals = Arrivals()

    def observe_host(
        self, stream: str, host: str, state: HostState, taken_us: int, offset_us: int, behind: bool
    ) -> None:
        """Times are the host's, and `offset_us` moves them to the server's clock."""
        earlier = self._reports.get(stream)
        if earlier is None or taken_us >= earlier.taken_us:
            self._reports[stream] = _Report(host, state, taken_us, offset_us, behind)

    def observe_facts(self, facts: Iterable[Fact], offset_us: int = 0) -> None:
        """Facts keep their host's times, so that a better estimate of its clock applies to them."""
        for fact in facts:
            if isinstance(fact, Group):
                if self._group_facts.get(fact.id) != fact:
                    self._group_facts[fact.id] = fact
                    self._groups = None
            elif isinstance(fact, Site):
                self._sites[fact.id] = fact.text
            elif isinstance(fact, Process):
                self._processes[fact.rank] = fact
            elif isinstance(fact, Ending):
                if fact.exited_us or not self._endings.get(fact.rank, fact).exited_us:
                    self._endings[fact.rank] = fact
            elif isinstance(fact, Handling):
                self._handlings[fact.rank] = fact
            elif isinstance(fact, Stack):
                self._stacks[fact.rank] = fact
            elif fact.state == "failed":
                self._failed_connections[fact.rank] = fact

    def observe_events(self, events: Table) -> None:
        """Finished events, each once, already on the server's clock."""
        self._new_events.append(events)

    def resume(self, now_us: int) -> None:
        """Say that the server could not listen until now, so hosts' silence is not theirs."""
        self._watching_since_us = now_us

    def judge(self, now_us: int) -> Verdict:
        if now_us - self._judged_us > self._limits.silent_after_us:  # we were the ones away
            self.resume(now_us)
        self._judged_us = now_us
        return self._history.advance(analyze(self.snapshot(), now_us, self._limits), now_us)

    def snapshot(self) -> Snapshot:
        groups = self._groups = self._groups or Groups(self._group_facts.values(), self._world_size)
        reports = list(self._reports.values())
        offsets_us = np.array([report.offset_us for report in reports], np.int64)

        def gather(
            name: str, dtype: np.dtype[np.void], times: tuple[str, ...]
        ) -> tuple[Table, Column]:
            parts = [getattr(report.state, name) for report in reports]
            source = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
            return tables.shift_times(
                tables.concatenate(parts, dtype), times, offsets_us[source]
            ), source

        rows, source = gather("pulses", tables.PULSE, tables.PULSE_TIMES)
        # A process that has joined replaces what another stream saw of it from outside.
        order = np.argsort(rows["joined"], kind="stable")
        rows, source = rows.take(order), source[order]

        def by_rank(values: Column) -> Column:
            column = np.zeros(self._world_size, values.dtype)
            column[rows["rank"]] = values
            return column

        host = by_rank(source)
        if self._new_events:
            events = tables.concatenate(self._new_events, tables.EVENT)
            self._new_events = []
            self._arrivals.add(events, self._matcher.add(events, groups), host)
        taken_us = np.array([report.taken_us for report in reports], np.int64) + offsets_us
        open_events, _ = gather("open", tables.EVENT, tables.EVENT_TIMES)
        return Snapshot(
            pulses=by_rank(rows),
            taken_us=by_rank(taken_us[source]),
            offset_us=by_rank(offsets_us[source]),
            host=host,
            hosts=[report.host for report in reports],
            groups=groups,
            frontier=Frontier.of(gather("lanes", tables.LANE, ())[0], groups),
            open=open_events,
            open_slot=groups.slot_of(groups.index_of(open_events["group"]), open_events["rank"]),
            unmatched=self._matcher.unmatched,
            diverged=self._matcher.diverged,
            messages=self._matcher.messages,
            arrivals=self._arrivals.totals(),
            backlog=gather("backlog", tables.BACKLOG, tables.BACKLOG_TIMES)[0],
            sites=self._sites,
            processes=self._processes,
            endings=self._endings,
            handlings=self._handlings,
            stacks=self._stacks,
            failed_connections=self._failed_connections,
            behind=any(report.behind for report in reports),
            watching_since_us=self._watching_since_us,
            known_silent_us=self._history.silence_found_us - self._limits.silent_after_us,
        )
