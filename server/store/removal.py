"""Removes what has expired or was deleted, in transactions short enough to let ingest through.

Every step can be repeated, so several servers may take the same one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa

from rankwatch.server.incidents import Incident, IncidentLog, Reason
from rankwatch.server.store.database import Database, lock_name, upsert
from rankwatch.server.store.incidents import write_incident
from rankwatch.server.store.rows import Job
from rankwatch.server.store.schema import (
    DELETED_NAME,
    TABLES,
    arrivals,
    blocks,
    deleted_attempts,
    expiries,
    findings,
    jobs,
    metadata,
    outbox,
    resource_samples,
    rollup_progress,
    rollups,
    streams,
    summaries,
)
from rankwatch.server.store.segments.accounting import PLACE_COLUMNS, Place, lock_blocks, release
from rankwatch.server.store.segments.partitions import erase

_BLOCKS_AT_ONCE = 500
_ROLLUPS_AT_ONCE = 16
_REACHES = range(34)  # times have at most 54 bits
_BULKY = {
    rollups: _ROLLUPS_AT_ONCE,
    metadata: 2000,
    resource_samples: 500,
    findings: 500,
    outbox: 500,
    streams: 500,
}
_ROWS_ON_A_FULL_DISK = 32  # the transaction must fit the reserve
_KEPT_FINDINGS = 100


@dataclass(frozen=True)
class ExpiryCandidate:
    """An attempt that still has something of one level."""

    job: Job
    expired_us: int  # what is left begins here
    stored_us: int  # when its rollups were last written; for an import, when it came


class Remover:
    """Deletes rows. Given a `loss`, a method counts them as incidents of that reason."""

    def __init__(self, database: Database, log: IncidentLog) -> None:
        self._database = database
        self._log = log

    def candidates(self, level: int, before_us: int) -> list[ExpiryCandidate]:
        """The attempts that have something of this level from before a time."""
        marked = sa.and_(expiries.c.job_id == jobs.c.id, expiries.c.level == level)
        stored_us = sa.func.coalesce(rollup_progress.c.saved_us, jobs.c.updated_us)
        expired_us = sa.func.coalesce(expiries.c.before_us, jobs.c.first_event_us)
        query = (
            sa.select(jobs, expired_us, stored_us)
            .select_from(jobs.outerjoin(rollup_progress).outerjoin(expiries, marked))
            .where(jobs.c.name != DELETED_NAME, expired_us <= jobs.c.updated_us)
            .where(sa.case((jobs.c.imported, stored_us), else_=expired_us) < before_us)
        )
        with self._database.reading() as connection:
            return [ExpiryCandidate(Job(*row[:-2]), *row[-2:]) for row in connection.execute(query)]

    def mark_expired(self, job: Job, level: int, before_us: int) -> None:
        later = "expiries.before_us < excluded.before_us"
        with self._database.borrowing_reserve(), self._changing(job) as connection:
            if connection.scalar(sa.select(jobs.c.name).where(jobs.c.id == job.id)):
                row = {"job_id": job.id, "level": level, "before_us": before_us}
                connection.execute(upsert(connection.dialect.name, expiries, later), row)

    def expire_blocks(
        self, job: Job, after_us: int, before_us: int, position: int, loss: Reason | None
    ) -> bool:
        """Remove some blocks that lie wholly between two times. Returns whether more are left."""
        expired = (
            blocks.c.reach.in_(_REACHES),
            blocks.c.last_us.between(after_us + 1, before_us - 1),
            blocks.c.first_us > after_us,
            blocks.c.position + 0 <= position,  # the sum keeps SQLite on the index by time
        )
        return self._remove_blocks(job, expired, loss)

    def expire_history(self, job: Job) -> bool:
        """Remove some closed findings and samples of held objects, but not the latest."""
        last_id = sa.select(sa.func.max(findings.c.id)).where(findings.c.job_id == job.id)
        last_us = sa.select(sa.func.max(resource_samples.c.at_us)).where(
            resource_samples.c.job_id == job.id
        )
        oldest_kept = last_id.correlate(None).scalar_subquery() - _KEPT_FINDINGS
        old_findings = (findings.c.closed_us.is_not(None), findings.c.id <= oldest_kept)
        old_messages = (outbox.c.due_us.is_(None), outbox.c.finding_id <= oldest_kept)
        old_samples = (resource_samples.c.at_us < last_us.correlate(None).scalar_subquery(),)
        return (
            self._remove_some(job, findings, old_findings, "history_over_max_size")
            or self._remove_some(job, outbox, old_messages)
            or self._remove_some(job, resource_samples, old_samples, "history_over_max_size")
        )

    def expire_rollups(self, job: Job, level: int, before_tile: int, part: int) -> bool:
        expired = (
            rollups.c.level == level,
            rollups.c.tile < before_tile,
            rollups.c.part + 0 <= part,
        )
        return self._remove_some(job, rollups, expired)

    def idle_jobs(self, before_us: int) -> list[Job]:
        """The ended attempts that were last written to before a time, oldest first."""
        query = sa.select(jobs).select_from(jobs.outerjoin(rollup_progress))
        query = query.where(jobs.c.settled, jobs.c.name != DELETED_NAME)
        written_us = sa.case((jobs.c.imported, rollup_progress.c.saved_us), else_=jobs.c.updated_us)
        query = query.where(written_us < before_us).order_by(written_us)
        with self._database.reading() as connection:
            return [Job.from_row(row) for row in connection.execute(query)]

    def delete(self, job: Job) -> bool:
        """Take an attempt out of sight at once; `purge` frees its room. False if it has changed."""
        hide = jobs.update().where(
            jobs.c.id == job.id, jobs.c.name == job.name, jobs.c.position == job.position
        )
        hide = hide.where(~sa.exists().where(arrivals.c.job_id == job.id))
        hide = hide.values(
            name=DELETED_NAME,
            attempt=jobs.c.id,
            settled=True,
            updated_us=0,
            fencing_token=jobs.c.fencing_token + 1,
        )
        with self._database.borrowing_reserve(), self._changing(job) as connection:
            # First wait for its writers, so that the next statement sees their arrivals.
            connection.execute(sa.select(jobs.c.id).where(jobs.c.id == job.id).with_for_update())
            if not connection.execute(hide).rowcount:
                return False
            unsent = outbox.c.job_id == job.id, outbox.c.due_us.is_not(None)
            connection.execute(outbox.delete().where(*unsent))
            nameless = summaries.update().values(name=DELETED_NAME)
            connection.execute(nameless.where(summaries.c.id == job.id))
            higher = "deleted_attempts.attempt < excluded.attempt"
            row = {"name": job.name, "team": job.team, "attempt": job.attempt}
            connection.execute(upsert(connection.dialect.name, deleted_attempts, higher), row)
        return True

    def deleted_jobs(self) -> list[Job]:
        query = sa.select(jobs).where(jobs.c.name == DELETED_NAME)
        with self._database.reading() as connection:
            return [Job.from_row(row) for row in connection.execute(query)]

    def purge(self, job: Job) -> bool:
        """Remove some of a deleted attempt's rows. Returns whether more are left."""
        if self._remove_blocks(job, (), erases=True):
            return True
        if any(self._remove_some(job, table, ()) for table in _BULKY):
            return True
        with self._changing(job) as connection:
            lock_blocks(connection, job.id)  # before the job's row, as everywhere
            connection.execute(sa.select(jobs.c.id).where(jobs.c.id == job.id).with_for_update())
            _delete_blocks(connection, job, (), erases=True)  # any that came meanwhile
            for table in reversed(TABLES.sorted_tables):
                if "job_id" in table.c:
                    connection.execute(table.delete().where(table.c.job_id == job.id))
            connection.execute(jobs.delete().where(jobs.c.id == job.id))
        return False

    def _remove_blocks(
        self,
        job: Job,
        conditions: Sequence[sa.ColumnElement[bool]],
        loss: Reason | None = None,
        *,
        erases: bool = False,
    ) -> bool:
        limit = self._rows_at_once(_BLOCKS_AT_ONCE)
        query = sa.select(blocks.c.position).where(blocks.c.job_id == job.id, *conditions)
        with self._database.reading() as connection:
            positions = connection.scalars(query.limit(limit)).all()
        if not positions:
            return False
        with self._database.deleting() as connection:
            lost = _delete_blocks(
                connection, job, [blocks.c.position.in_(positions)], erases=erases
            )
            if loss is not None and lost:
                write_incident(connection, job.id, loss, Incident(lost, ""))
        if loss is not None:
            self._log.add(None, loss, lost)
        return len(positions) == limit

    def _rows_at_once(self, usual: int) -> int:
        is_in_outage = self._database.availability.outage is not None
        return min(usual, _ROWS_ON_A_FULL_DISK) if is_in_outage else usual

    def _remove_some(
        self,
        job: Job,
        table: sa.Table,
        conditions: Sequence[sa.ColumnElement[bool]],
        loss: Reason | None = None,
    ) -> bool:
        key = [column for column in table.primary_key if column.name != "job_id"]
        own = table.c.job_id == job.id
        limit = self._rows_at_once(_BULKY[table])
        with self._database.reading() as connection:  # most looks find nothing, and need no lock
            found = connection.execute(sa.select(*key).where(own, *conditions).limit(limit))
            rows = [{f"key_{name}": value for name, value in r._asdict().items()} for r in found]
        if not rows:
            return False
        lost = 0
        with self._changing(job) as connection:
            if loss is None:
                same = (column == sa.bindparam(f"key_{column.name}") for column in key)
                connection.execute(table.delete().where(own, *same), rows)
            else:
                (column,) = key
                among = column.in_([row[f"key_{column.name}"] for row in rows])
                lost = connection.execute(table.delete().where(own, among)).rowcount
                if lost:
                    write_incident(connection, job.id, loss, Incident(lost, ""))
        if loss is not None:
            self._log.add(None, loss, lost)
        return len(rows) == limit

    @contextmanager
    def _changing(self, job: Job) -> Iterator[sa.Connection]:
        with self._database.deleting() as connection:
            lock_name(connection, job.name)
            yield connection


def _delete_blocks(
    connection: sa.Connection,
    job: Job,
    conditions: Sequence[sa.ColumnElement[bool]],
    *,
    erases: bool,
) -> int:
    """Delete blocks from the index, and return their number of events.

    Bytes in a segment go with the whole segment. With `erases`, those in partitions go now.
    """
    lock_blocks(connection, job.id)
    delete = blocks.delete().where(blocks.c.job_id == job.id, *conditions)
    rows = connection.execute(
        delete.returning(*blocks.c["position", "events"], *PLACE_COLUMNS)
    ).all()
    if erases:
        in_partitions = (row for row in rows if row.segment and row.segment_start is None)
        erase(connection, job.id, ((row.segment, row.position) for row in in_partitions))
    release(connection, (Place(*row[2:]) for row in rows))
    return sum(row.events for row in rows)
