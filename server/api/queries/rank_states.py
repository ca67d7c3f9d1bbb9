"""Finds each rank's latest report, and the state that the rank is in."""

from collections import Counter
from dataclasses import dataclass

from rankwatch.protocol.batch import HostState
from rankwatch.protocol.metadata import Ending
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.analysis.rules import category_of
from rankwatch.server.api import schemas
from rankwatch.server.api.routes.parameters import Paging
from rankwatch.server.store import Job, Reader, Stream

_ACTIVITIES = [Activity(code).word for code in range(256)]
_HEARTBEAT_FIELDS = ("rank", "joined", "activity", "step", "operations")


@dataclass(slots=True)
class RankReport:
    """A rank, as its host last reported it."""

    stream: Stream
    state: HostState
    joined: bool
    activity: str
    step: int
    operations: int


def read_rank_reports(reader: Reader, job: Job) -> dict[int, RankReport]:
    reports: dict[int, RankReport] = {}
    for stream in reader.streams(job.id):
        state = stream.decode_state()
        columns = (state.heartbeats[name].tolist() for name in _HEARTBEAT_FIELDS)
        for rank, joined, activity, step, operations in zip(*columns, strict=True):
            if joined or rank not in reports:
                reports[rank] = RankReport(
                    stream, state, bool(joined), _ACTIVITIES[activity], step, operations
                )
    return reports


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
            blame: schemas.RankState = "silent" if record.finding.kind == "silent" else "culprit"
            self._found |= dict.fromkeys(record.finding.culprits, blame)

    def of(self, rank: int, report: RankReport | None) -> schemas.RankState:
        found = self._found.get(rank)
        if found == "waiting" and report and self._has_fallen_silent(report):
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

    def _has_fallen_silent(self, report: RankReport) -> bool:
        has_ended = self._job.imported or report.activity == "ended"
        return not has_ended and report.stream.reported_us < self._silent_before_us


def read_hosts(reader: Reader, job: Job, limits: Limits, paging: Paging) -> schemas.HostList:
    reports, states = read_rank_reports(reader, job), RankStates(reader, job, limits)
    by_host: dict[str | None, list[int]] = {}
    for rank in range(job.world_size):
        report = reports.get(rank)
        by_host.setdefault(report.stream.host if report else None, []).append(rank)
    words = [states.of(rank, reports.get(rank)) for rank in range(job.world_size)]
    hosts = []
    for host, ranks in paging.of(list(by_host.items())):
        known = [reports[rank] for rank in ranks] if host is not None else []
        hosts.append(
            schemas.Host(
                host=host,
                reported_us=max((each.stream.reported_us for each in known), default=None),
                ranks=ranks,
                states=[words[rank] for rank in ranks],
                activities=[each.activity for each in known] or ["unknown"] * len(ranks),
                steps=[each.step for each in known] or [0] * len(ranks),
            )
        )
    return schemas.HostList(
        world_size=job.world_size,
        counts=Counter(words),
        hooks=reader.jobs.hooks(job.id),
        hosts=hosts,
        next_cursor=paging.next_cursor(len(by_host)),
    )
