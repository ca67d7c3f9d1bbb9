"""Queries of the list of jobs, of their status, and of each job's history of findings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from rankwatch.server.analysis.findings import Finding, Record, Status
from rankwatch.server.store.bulk import read_rows
from rankwatch.server.store.earlier_attempts import TEARDOWN_US, Outcome, count_earlier_failures
from rankwatch.server.store.job_list import matches, urgency_of
from rankwatch.server.store.rows import Job
from rankwatch.server.store.schema import (
    DELETED_NAME,
    findings,
    incidents,
    jobs,
    metadata,
    rollup_progress,
)

_RUNNING = ("starting", "healthy", "degraded")
_STOPPED = ("failed", "finished", "unknown")
_OUTAGE_GRACE_US = 3_000_000  # hosts report more often than this


@dataclass(frozen=True)
class Freshness:
    """Turns a status to `unknown` when the reports behind it are old or incomplete.

    This happens when it is read, because a server that cannot write cannot correct it.
    """

    now_us: int
    outage_cause: str | None = None

    @property
    def status(self) -> sa.ColumnElement[str]:
        is_old = jobs.c.fresh_until_us < self.now_us
        if self.outage_cause is not None:
            is_old |= jobs.c.updated_us < self.now_us - _OUTAGE_GRACE_US
        lacks_data = (jobs.c.status == "healthy") & sa.exists().where(
            incidents.c.job_id == jobs.c.id, incidents.c.reason == "unknown_data"
        )
        is_running = sa.and_(jobs.c.status.in_(_RUNNING), ~jobs.c.settled, ~jobs.c.imported)
        return sa.case((is_running & (is_old | lacks_data), "unknown"), else_=jobs.c.status)


def of_team(team: str | None) -> sa.ColumnElement[bool]:
    """True for a team's attempts, or for all if `team` is None."""
    return sa.true() if team is None else jobs.c.team == team


def is_named(name: str, team: str) -> sa.ColumnElement[bool]:
    return (jobs.c.name == name) & (jobs.c.team == team)


def is_namesake(other: sa.FromClause) -> sa.ColumnElement[bool]:
    """True where an alias of `jobs` is an attempt of the same job."""
    return (other.c.name == jobs.c.name) & (other.c.team == jobs.c.team)


def is_current() -> sa.ColumnElement[bool]:
    """True unless a later attempt replaces this one. An import replaces only an import, and an
    attempt does not replace one that still reported after it had started."""
    later = jobs.alias("later")
    was_restarted = (jobs.c.settled | jobs.c.status.in_(_STOPPED)) & (
        later.c.launch == jobs.c.launch
    )
    ended_us = jobs.c.updated_us - sa.case((was_restarted, TEARDOWN_US), else_=0)
    return ~sa.exists().where(
        is_namesake(later),
        later.c.attempt > jobs.c.attempt,
        jobs.c.imported | (~later.c.imported & (later.c.started_us >= ended_us)),
    )


class _ProcessHook(msgspec.Struct):
    hook: str
    joined: bool


_PROCESS_HOOK = msgspec.json.Decoder(_ProcessHook)


@dataclass(frozen=True)
class JobListing:
    """An attempt, with what a list of jobs says of it."""

    job: Job
    latest_attempt: int
    step: int | None
    step_us: int | None
    status: Status  # the job's, or `unknown` if that is stale
    urgency: int


@dataclass(frozen=True, kw_only=True)
class JobQuery:
    team: str | None  # None is every team
    name: str | None = None  # for all attempts of this name, and not the current ones
    search: str | None = None
    status: Status | None = None
    trouble_first: bool = False


class JobReader:
    def __init__(self, connection: sa.Connection, freshness: Freshness) -> None:
        self._connection = connection
        self._freshness = freshness

    def listing(self, job_id: int) -> JobListing:
        return self._listings(self._select().where(jobs.c.id == job_id))[0]

    def concurrent(self, job: Job, limit: int) -> list[JobListing]:
        """The other attempts of its name that are current and have not ended, newest first."""
        others = self._select().where(is_named(job.name, job.team), jobs.c.id != job.id)
        live = others.where(~jobs.c.settled, ~jobs.c.imported, is_current())
        return self._listings(live.order_by(jobs.c.attempt.desc()).limit(limit))

    def listings(
        self, query: JobQuery, after: tuple[int, int] | None, limit: int
    ) -> list[JobListing]:
        """A page of attempts: those that follow the urgency and the id in `after`."""
        select = self._select().where(*self._conditions(query))
        if after is not None:
            last_urgency, last_id = (sa.literal(each, sa.BigInteger) for each in after)
            less_urgent = sa.tuple_(self._urgency(), jobs.c.id) < sa.tuple_(last_urgency, last_id)
            select = select.where(less_urgent if query.trouble_first else jobs.c.id < last_id)
        if query.trouble_first:
            select = select.order_by(sa.desc("urgency"))
        return self._listings(select.order_by(jobs.c.id.desc()).limit(limit))

    def count(self, query: JobQuery) -> int:
        count = sa.select(sa.func.count()).select_from(jobs).where(*self._conditions(query))
        return self._connection.scalar(count) or 0

    def attempts(self, name: str, team: str) -> list[Job]:
        query = sa.select(jobs).where(is_named(name, team)).order_by(jobs.c.attempt)
        return [Job.from_row(row) for row in self._connection.execute(query)]

    def teams_with(self, name: str) -> list[str]:
        """The teams that have a job of this name, in order, so NO_TEAM comes first."""
        query = sa.select(jobs.c.team).where(jobs.c.name == name).distinct()
        return sorted(self._connection.scalars(query))

    def hooks(self, job_id: int) -> dict[str, int]:
        """How many of the ranks that have joined use each hook."""
        query = sa.select(metadata.c.body).where(
            metadata.c.job_id == job_id, metadata.c.kind == "process"
        )
        processes = (_PROCESS_HOOK.decode(body) for (body,) in read_rows(self._connection, query))
        return Counter(each.hook for each in processes if each.joined)

    def top_findings(self, job_ids: Sequence[int]) -> dict[int, Finding]:
        """The first open finding of each job that has one."""
        query = sa.select(findings.c.job_id, findings.c.body).where(
            findings.c.job_id.in_(job_ids), findings.c.place == 0, findings.c.closed_us.is_(None)
        )
        return {
            job_id: msgspec.json.decode(body, type=Finding)
            for job_id, body in self._connection.execute(query)
        }

    def earlier_failures(self, job_ids: Sequence[int]) -> dict[int, Counter[Outcome]]:
        return count_earlier_failures(self._connection, job_ids)

    def open_records(self, job_id: int) -> list[Record]:
        query = sa.select(findings).where(
            findings.c.job_id == job_id, findings.c.closed_us.is_(None)
        )
        return read_records(self._connection, query.order_by(findings.c.place))

    def history(
        self,
        job_id: int,
        kind: str | None = None,
        is_open: bool | None = None,
        *,
        before_id: int | None = None,
        limit: int | None = None,
    ) -> list[Record]:
        """Findings, newest first."""
        query = sa.select(findings).where(*_of_findings(job_id, kind, is_open))
        if before_id is not None:
            query = query.where(findings.c.id < sa.literal(before_id, sa.BigInteger))
        return read_records(self._connection, query.order_by(findings.c.id.desc()).limit(limit))

    def count_findings(
        self, job_id: int, kind: str | None = None, is_open: bool | None = None
    ) -> int:
        count = sa.select(sa.func.count()).where(*_of_findings(job_id, kind, is_open))
        return self._connection.scalar(count) or 0

    def earlier_pauses(self, job: Job, limit: int) -> list[Record]:
        """The latest stalls and pauses that ended in earlier attempts of this job."""
        attempts = sa.select(jobs.c.id).where(
            is_named(job.name, job.team), jobs.c.attempt < job.attempt
        )
        query = sa.select(findings).where(
            findings.c.job_id.in_(attempts),
            findings.c.kind.in_(("stall", "busy")),
            findings.c.closed_us.is_not(None),
        )
        query = query.order_by(findings.c.closed_us.desc()).limit(limit)
        return read_records(self._connection, query)

    def records_between(self, job_id: int, start_us: int, end_us: int, limit: int) -> list[Record]:
        """The latest findings that were open at some time in a window."""
        query = sa.select(findings).where(
            findings.c.job_id == job_id,
            findings.c.opened_us <= end_us,
            sa.or_(findings.c.closed_us.is_(None), findings.c.closed_us >= start_us),
        )
        return read_records(self._connection, query.order_by(findings.c.id.desc()).limit(limit))

    def _urgency(self) -> sa.ColumnElement[int]:
        return urgency_of(self._freshness.status, self._freshness.now_us)

    def _select(self) -> sa.Select[tuple[object, ...]]:
        columns = [*jobs.c, _latest_attempt(), *rollup_progress.c["step", "step_us"]]
        columns += [self._freshness.status, self._urgency().label("urgency")]
        return sa.select(*columns).select_from(jobs.outerjoin(rollup_progress))

    def _conditions(self, query: JobQuery) -> list[sa.ColumnElement[bool]]:
        conditions = [
            jobs.c.name != DELETED_NAME,
            of_team(query.team),
            is_current() if query.name is None else jobs.c.name == query.name,
        ]
        if query.status:
            conditions.append(self._freshness.status == query.status)
        if query.search:
            conditions.append(matches(query.search, self._freshness.status))
        return conditions

    def _listings(self, query: sa.Executable) -> list[JobListing]:
        width = len(jobs.c)
        return [
            JobListing(Job(*row[:width]), *row[width:]) for row in self._connection.execute(query)
        ]


def read_records(connection: sa.Connection, query: sa.Executable) -> list[Record]:
    return [
        Record(
            id=row.id,
            finding=msgspec.json.decode(row.body, type=Finding),
            opened_us=row.opened_us,
            closed_us=row.closed_us,
        )
        for row in connection.execute(query)
    ]


def _latest_attempt() -> sa.ScalarSelect[int]:
    namesake = jobs.alias("namesake")
    latest = sa.select(sa.func.max(namesake.c.attempt)).where(is_namesake(namesake))
    return latest.scalar_subquery()


def _of_findings(
    job_id: int, kind: str | None, is_open: bool | None
) -> list[sa.ColumnElement[bool]]:
    conditions = [findings.c.job_id == job_id]
    if kind is not None:
        conditions.append(findings.c.kind == kind)
    if is_open is not None:
        conditions.append(
            findings.c.closed_us.is_(None) if is_open else findings.c.closed_us.is_not(None)
        )
    return conditions
