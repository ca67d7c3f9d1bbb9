"""Reads and writes the attempts' summaries, which outlast the attempts, and hosts' clearances."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from rankwatch.server.store.database import Database, lock_name, upsert
from rankwatch.server.store.jobs import is_named, of_team
from rankwatch.server.store.rows import Job
from rankwatch.server.store.schema import (
    DELETED_NAME,
    cleared_hosts,
    jobs,
    streams,
    summaries,
)


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A stretch of an attempt in which `share` of every rank's time was lost."""

    kind: str  # of the finding, or "restart"
    start_us: int
    end_us: int
    share: float = 1.0


@dataclass(frozen=True, kw_only=True)
class HostFault:
    """A finding that points at one host. It holds no text of the job's."""

    host: str
    finding_id: int
    kind: str
    at_us: int
    hardware: list[str]  # the evidence, if there is any
    # The chance that any one host of the attempt is the culprit, if all are sound. It is 1 where
    # being the culprit says nothing about the host.
    chance: float = 1.0
    job_key: int = 0  # the same for all attempts of a job
    repeat_keys: tuple[int, ...] = ()  # faults that share one may be a single bug of a program


@dataclass(frozen=True, kw_only=True)
class AttemptSummary:
    id: int  # the attempt's
    team: str
    name: str  # DELETED_NAME once the attempt is gone
    attempt: int
    imported: bool
    world_size: int
    started_us: int  # for a restart, the end of the attempt before
    ended_us: int
    losses: list[Loss]  # they do not overlap
    faults: list[HostFault]
    hosts: list[str]


_LOSSES = msgspec.json.Decoder(list[Loss])
_FAULTS = msgspec.json.Decoder(list[HostFault])
_IS_UP_TO_DATE = sa.and_(
    summaries.c.id == jobs.c.id, summaries.c.position == jobs.c.position, jobs.c.settled
)
_LACKS_SUMMARY = sa.and_(jobs.c.name != DELETED_NAME, ~sa.exists().where(_IS_UP_TO_DATE))


class SummaryReader:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def stored(
        self, since_us: int, until_us: int, team: str | None, name: str | None, *, with_hosts: bool
    ) -> Iterator[AttemptSummary]:
        """The summaries that touch a period. Some may be out of date: see `unsummarized`."""
        left_out = ("position",) if with_hosts else ("position", "hosts", "faults")
        query = sa.select(*(each for each in summaries.c if each.name not in left_out))
        query = query.where(summaries.c.ended_us >= since_us, summaries.c.started_us <= until_us)
        if team is not None:
            query = query.where(summaries.c.team == team)
        if name is not None:
            query = query.where(summaries.c.name == name)
        for row in self._connection.execute(query):
            values = row._asdict()
            values["losses"] = _LOSSES.decode(row.losses)
            values["faults"] = _FAULTS.decode(row.faults) if with_hosts else []
            values["hosts"] = msgspec.json.decode(zlib.decompress(row.hosts)) if with_hosts else []
            yield AttemptSummary(**values)

    def unsummarized(
        self, since_us: int = 0, team: str | None = None, name: str | None = None
    ) -> list[Job]:
        """The attempts whose summary is missing or out of date, as that of a live one always is."""
        query = sa.select(jobs).where(_LACKS_SUMMARY, jobs.c.updated_us >= since_us, of_team(team))
        if name is not None:
            query = query.where(jobs.c.name == name)
        return [Job.from_row(row) for row in self._connection.execute(query.order_by(jobs.c.id))]

    def previous_attempt(self, job: Job) -> Job | None:
        """The attempt of this name before it, leaving out imports."""
        query = sa.select(jobs).where(
            is_named(job.name, job.team), jobs.c.attempt < job.attempt, ~jobs.c.imported
        )
        row = self._connection.execute(query.order_by(jobs.c.attempt.desc()).limit(1)).first()
        return Job.from_row(row) if row else None

    def placement(self, job_id: int) -> list[tuple[str, str]]:
        """Each stream's host, and the ranks that joined there, as in "0-7"."""
        query = sa.select(*streams.c["host", "ranks"])
        query = query.where(streams.c.job_id == job_id, streams.c.host != "")
        return [(host, ranks) for host, ranks in self._connection.execute(query)]

    def cleared_us(self) -> dict[str, int]:
        """When each host was last cleared."""
        rows = self._connection.execute(sa.select(cleared_hosts))
        return {row.host: row.cleared_us for row in rows}


def save_summary(database: Database, job: Job, summary: AttemptSummary) -> None:
    """Stores a summary, unless its attempt has changed or was deleted meanwhile."""
    row = vars(summary) | {
        "position": job.position if job.settled else 0,
        "losses": msgspec.json.encode(summary.losses).decode(),
        "faults": msgspec.json.encode(summary.faults).decode(),
        "hosts": zlib.compress(msgspec.json.encode(summary.hosts)),
    }
    unchanged = sa.select(jobs.c.id).where(
        jobs.c.id == job.id, jobs.c.name == job.name, jobs.c.position == job.position
    )
    with database.writing() as connection:
        lock_name(connection, job.name)
        if connection.scalar(unchanged) is not None:
            connection.execute(upsert(connection.dialect.name, summaries), row)


def expire_summaries(database: Database, before_us: int) -> None:
    """Removes the summaries of deleted attempts that ended before a time."""
    expired = (summaries.c.ended_us < before_us, summaries.c.name == DELETED_NAME)
    with database.reading() as connection:  # most looks find nothing, and need no lock
        if not connection.scalar(sa.select(sa.exists().where(*expired))):
            return
    with database.deleting() as connection:
        connection.execute(summaries.delete().where(*expired))


def clear_host(database: Database, host: str, now_us: int) -> None:
    with database.writing() as connection:
        row = {"host": host, "cleared_us": now_us}
        connection.execute(upsert(connection.dialect.name, cleared_hosts), row)
