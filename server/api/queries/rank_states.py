"""Finds each rank's latest report, and the state that the rank is in."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from rankwatch.matching.arrays import distinct, group_by, mix, run_starts
from rankwatch.protocol.metadata import Ending, Process
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Finding, Limits
from rankwatch.server.analysis.rules import category_of
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.operations import reports_of
from rankwatch.server.api.routes.parameters import Paging
from rankwatch.server.store import Job, Reader, Stream

_ACTIVITIES = [Activity(code).word for code in range(256)]
_HEARTBEAT_FIELDS = ["joined", "activity", "step", "operations"]


@dataclass(slots=True)
class RankReport:
    """A rank, as its host last reported it."""

    stream: Stream
    joined: bool
    activity: str
    step: int
    operations: int


class RankReports(Mapping[int, RankReport]):
    """The last report of each rank that has one. The columns are by rank."""

    def __init__(self, streams: list[Stream], job: Job) -> None:
        self.streams = streams
        self.heartbeats, self.reported_us, _, self.stream = reports_of(streams, job).heartbeats
        self.has_reported = self.stream < len(streams)

    @property
    def current_streams(self) -> list[Stream]:
        """Those that speak for a rank."""
        return [self.streams[index] for index in distinct(self.stream[self.has_reported]).tolist()]

    def __getitem__(self, rank: int) -> RankReport:
        if not (0 <= rank < len(self.stream) and self.has_reported[rank]):
            raise KeyError(rank)
        joined, activity, step, operations = self.heartbeats[_HEARTBEAT_FIELDS][rank].item()
        stream = self.streams[self.stream[rank]]
        return RankReport(stream, bool(joined), _ACTIVITIES[activity], step, operations)

    def __iter__(self) -> Iterator[int]:
        return iter(np.flatnonzero(self.has_reported).tolist())

    def __len__(self) -> int:
        return int(self.has_reported.sum())


def read_rank_reports(reader: Reader, job: Job) -> RankReports:
    return RankReports(reader.streams(job.id), job)


class _Process(NamedTuple):
    """All that a rank's state takes from its report."""

    has_reported: bool
    has_joined: bool
    has_ended: bool
    is_overdue: bool


_UNREPORTED = _Process(False, False, False, False)


class RankStates:
    """Tells each rank's state: from the open findings first, and else from its process."""

    def __init__(self, reader: Reader, job: Job, limits: Limits) -> None:
        self._job = job
        self._silent_before_us = clock.now_us() - limits.silent_after_us
        self.records = reader.jobs.open_records(job.id)
        self.endings = {each.entry.rank: each.entry for each in reader.metadata_of(job.id, Ending)}
        self._found: dict[int, schemas.RankState] = {}
        for record in self.records:
            if category_of(record.finding.kind) != "trend":  # there the ranks run on
                self._found |= dict.fromkeys(record.finding.waiting, "waiting")
        for record in reversed(self.records):
            self._found |= dict.fromkeys(record.finding.culprits, _blame(record.finding))

    def of(self, rank: int, report: RankReport | None) -> schemas.RankState:
        if report is None:
            return self._state(self._found.get(rank), None, _UNREPORTED)
        is_overdue = report.stream.reported_us < self._silent_before_us
        process = _Process(True, report.joined, report.activity == "ended", is_overdue)
        return self._state(self._found.get(rank), self.endings.get(rank), process)

    def of_all(self, reports: RankReports) -> Column:
        """By rank. Each distinct case is decided once, since a large job's ranks are much alike."""
        rows, is_overdue = reports.heartbeats, reports.reported_us < self._silent_before_us
        has_ended = rows["activity"] == Activity.ENDED
        columns = (reports.has_reported, rows["joined"] != 0, has_ended, is_overdue)
        found = np.full(len(rows), None)
        found[list(self._found)] = list(self._found.values())
        case = mix(*columns, np.fromiter(map(hash, found), np.int64, len(found)))
        case[list(self.endings)] = -1 - np.arange(len(self.endings))
        firsts, index = group_by(case)
        states = [
            self._state(
                found[rank], self.endings.get(rank), _Process(*(each[rank] for each in columns))
            )
            for rank in firsts.tolist()
        ]
        return np.array(states, object).take(index)

    def _state(
        self, found: schemas.RankState | None, ending: Ending | None, process: _Process
    ) -> schemas.RankState:
        is_gone = self._job.imported or process.has_ended
        is_silent = process.has_reported and process.is_overdue and not is_gone
        if found in ("waiting", "busy") and is_silent:
            return "silent"  # a hang stays open then, but nobody knows whether the rank still waits
        if found:
            return found
        if not process.has_reported:
            return "unknown"
        if ending and (ending.error or ending.code or ending.interrupted):
            return "failed"
        if ending and ending.script_ended_us:
            return "finished"
        if ending and ending.signal is not None:
            return "failed"
        if self._job.status == "finished" or (ending and ending.code == 0):
            return "finished"
        if is_gone:
            return "unknown"
        if is_silent:
            return "silent"
        return "running" if process.has_joined else "starting"


def _blame(finding: Finding) -> schemas.RankState:
    """The state of a finding's culprits. A rank at a checkpoint is at no fault."""
    if category_of(finding.kind) == "pause" and not finding.halts:
        return "busy"
    return "silent" if finding.kind == "silent" else "culprit"


def read_hosts(reader: Reader, job: Job, limits: Limits, paging: Paging) -> schemas.HostList:
    reports, states = read_rank_reports(reader, job), RankStates(reader, job, limits)
    names = [*(stream.host for stream in reports.streams), None]
    by_host: dict[str | None, list[slice]] = {}
    firsts = run_starts(reports.stream)
    stretches = map(slice, firsts.tolist(), [*firsts[1:].tolist(), job.world_size])
    for stream, stretch in zip(reports.stream.take(firsts).tolist(), stretches, strict=True):
        by_host.setdefault(names[stream], []).append(stretch)
    by_rank: dict[str, list[Any]] = {
        "ranks": list(range(job.world_size)),
        "states": states.of_all(reports).tolist(),
        "activities": np.array(_ACTIVITIES, object).take(reports.heartbeats["activity"]).tolist(),
        "steps": reports.heartbeats["step"].tolist(),
    }
    reported_us = reports.reported_us.tolist()

    def describe(host: str | None, own: list[slice]) -> schemas.Host:
        fields = {name: column[own[0]] for name, column in by_rank.items()}
        for stretch in own[1:]:
            for name, column in by_rank.items():
                fields[name] += column[stretch]
        latest_us = None if host is None else max([reported_us[each.start] for each in own])
        return schemas.Host(host=host, reported_us=latest_us, **fields)

    return schemas.HostList(
        world_size=job.world_size,
        counts=Counter(by_rank["states"]),
        hooks=reader.cached(job, _count_hooks, Process),
        hosts=list(starmap(describe, paging.of(list(by_host.items())))),
        next_cursor=paging.next_cursor(len(by_host)),
    )


def _count_hooks(reader: Reader, job: Job) -> dict[str, int]:
    return reader.jobs.hooks(job.id)
