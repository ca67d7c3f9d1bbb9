"""Finds each rank's latest report, and the state that the rank is in."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankwatch.matching.arrays import run_starts
from rankwatch.protocol.batch import HostState
from rankwatch.protocol.metadata import Ending
from rankwatch.protocol.tables import HEARTBEAT, concatenate
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Finding, Limits
from rankwatch.server.analysis.rules import category_of
from rankwatch.server.api import schemas
from rankwatch.server.api.routes.parameters import Paging
from rankwatch.server.store import Job, Reader, Stream

_ACTIVITIES = [Activity(code).word for code in range(256)]
_HEARTBEAT_FIELDS = ["joined", "activity", "step", "operations"]


@dataclass(slots=True)
class RankReport:
    """A rank, as its host last reported it."""

    stream: Stream
    state: HostState
    joined: bool
    activity: str
    step: int
    operations: int


class RankReports(Mapping[int, RankReport]):
    """The last report of each rank that has one. The columns are by rank."""

    def __init__(self, streams: list[Stream], world_size: int) -> None:
        self.streams, self._states = streams, [stream.decode_state() for stream in streams]
        parts = [state.heartbeats for state in self._states]
        rows = concatenate([*parts, np.zeros(1, HEARTBEAT)], HEARTBEAT)
        # A process that has joined replaces what another stream saw of it from outside.
        order = np.argsort(rows["joined"][:-1], kind="stable")
        row = np.full(world_size, -1)
        row[rows["rank"][order]] = order
        self.heartbeats = rows.take(row)
        self.stream = np.append(np.arange(len(parts)).repeat(list(map(len, parts))), -1).take(row)
        self.reported_us = np.array([*(each.reported_us for each in streams), 0]).take(self.stream)

    @property
    def hosts(self) -> list[tuple[Stream, HostState]]:
        """The streams that speak for a rank."""
        indices = np.unique(self.stream[self.stream >= 0]).tolist()
        return [(self.streams[index], self._states[index]) for index in indices]

    def __getitem__(self, rank: int) -> RankReport:
        if not 0 <= rank < len(self.stream) or (index := self.stream[rank]) < 0:
            raise KeyError(rank)
        joined, activity, step, operations = self.heartbeats[_HEARTBEAT_FIELDS][rank].item()
        stream, state = self.streams[index], self._states[index]
        return RankReport(stream, state, bool(joined), _ACTIVITIES[activity], step, operations)

    def __iter__(self) -> Iterator[int]:
        return iter(np.flatnonzero(self.stream >= 0).tolist())

    def __len__(self) -> int:
        return int((self.stream >= 0).sum())


def read_rank_reports(reader: Reader, job: Job) -> RankReports:
    return RankReports(reader.streams(job.id), job.world_size)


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
        found = self._found.get(rank)
        if found in ("waiting", "busy") and report and self._has_fallen_silent(report):
            return "silent"  # a hang stays open then, but nobody knows whether the rank still waits
        if found:
            return found
        if report is None:
            return "unknown"
        ending = self.endings.get(rank)
        if ending and (ending.error or ending.code or ending.interrupted):
            return "failed"
        if ending and ending.script_ended_us:
            return "finished"
        if ending and ending.signal is not None:
            return "failed"
        if self._job.status == "finished" or (ending and ending.code == 0):
            return "finished"
        if self._job.imported or report.activity == "ended":
            return "unknown"
        if self._has_fallen_silent(report):
            return "silent"
        return "running" if report.joined else "starting"

    def of_all(self, reports: RankReports) -> list[schemas.RankState]:
        """Asks `of` about one rank of each kind, since a large job's ranks are nearly all alike."""
        rows = reports.heartbeats
        kind = (reports.stream >= 0) + 2 * (reports.reported_us < self._silent_before_us)
        kind += 4 * (rows["joined"] != 0) + 8 * (rows["activity"] == Activity.ENDED)
        codes = {word: 16 * number for number, word in enumerate(set(self._found.values()), 1)}
        kind[list(self._found)] += np.array([codes[word] for word in self._found.values()], int)
        kind[list(self.endings)] = -1 - np.arange(len(self.endings))
        _, firsts, index = np.unique(kind, return_index=True, return_inverse=True)
        words = np.array([self.of(rank, reports.get(rank)) for rank in firsts.tolist()], object)
        states: list[schemas.RankState] = words.take(index).tolist()
        return states

    def _has_fallen_silent(self, report: RankReport) -> bool:
        has_ended = self._job.imported or report.activity == "ended"
        return not has_ended and report.stream.reported_us < self._silent_before_us


def _blame(finding: Finding) -> schemas.RankState:
    """The state of a finding's culprits. A rank at a checkpoint is at no fault."""
    if category_of(finding.kind) == "pause" and not finding.halts:
        return "busy"
    return "silent" if finding.kind == "silent" else "culprit"


def read_hosts(reader: Reader, job: Job, limits: Limits, paging: Paging) -> schemas.HostList:
    reports, states = read_rank_reports(reader, job), RankStates(reader, job, limits)
    names = [*(stream.host for stream in reports.streams), None]
    by_host: dict[str | None, list[int]] = {}
    edges = [*run_starts(reports.stream).tolist(), job.world_size]
    for first, after in pairwise(edges):
        by_host.setdefault(names[reports.stream[first]], []).extend(range(first, after))
    words, steps = states.of_all(reports), reports.heartbeats["step"].tolist()
    activities = [_ACTIVITIES[code] for code in reports.heartbeats["activity"].tolist()]
    reported_us = reports.reported_us.tolist()
    hosts = [
        schemas.Host(
            host=host,
            reported_us=None if host is None else max(reported_us[rank] for rank in ranks),
            ranks=ranks,
            states=[words[rank] for rank in ranks],
            activities=[activities[rank] for rank in ranks],
            steps=[steps[rank] for rank in ranks],
        )
        for host, ranks in paging.of(list(by_host.items()))
    ]
    return schemas.HostList(
        world_size=job.world_size,
        counts=Counter(words),
        hooks=reader.jobs.hooks(job.id),
        hosts=hosts,
        next_cursor=paging.next_cursor(len(by_host)),
    )
