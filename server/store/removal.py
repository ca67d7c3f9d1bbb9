"""Removes what has expired or was deleted, in transactions short enough to let ingest through.

Every step can be repeated, so several servers may take the same one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa

from rankwatch.server.store.database import Database, lock_name, upsert
from rankwatch.server.store.rows import Job
from rankwatch.server.store.schema import (
    DELETED_NAME,
    blocks,
    expiries,
    facts,
    holdings,
    jobs,
    metadata,
    notices,
    rollups,
    streams,
    tallies,
)

_BLOCKS_AT_ONCE = 500
_ROLLUPS_AT_ONCE = 16
_REACHES = range(34)  # times have at most 54 bits
_BULKY = {blocks: _BLOCKS_AT_ONCE, rollups: _ROLLUPS_AT_ONCE, facts: 2000, holdings: 500}


@dataclass(frozen=True)
class Aging:
    """An attempt that still has something of one level."""

    job: Job
    expired_us: int  # what is left begins here
    stored_us: int  # when its rollups were last written; for an import, when it came


class Remover:
    def __init__(self, database: Database) -> None:
        self._database = database

    def aging(self, level: int, before_us: int) -> list[Aging]:
        """The attempts that have something of this level from before a time."""
        marked = sa.and_(expiries.c.job_id == jobs.c.id, expiries.c.level == level)
        stored_us = sa.func.coalesce(tallies.c.saved_us, jobs.c.updated_us)
        expired_us = sa.func.coalesce(expiries.c.before_us, jobs.c.first_event_us)
        query = (
            sa.select(jobs, expired_us, stored_us)
            .select_from(jobs.outerjoin(tallies).outerjoin(expiries, marked))
            .where(jobs.c.name != DELETED_NAME, expired_us <= jobs.c.updated_us)
            .where(sa.case((jobs.c.imported, stored_us), else_=expired_us) < before_us)
        )
        with self._database.reading() as connection:
            return [Aging(Job(*row[:-2]), *row[-2:]) for row in connection.execute(query)]

    def mark_expired(self, job: Job, level: int, before_us: int) -> None:
        later = "expiries.before_us < excluded.before_us"
        with self._changing(job) as connection:
            if connection.scalar(sa.select(jobs.c.name).where(jobs.c.id == job.id)):
                row = {"job_id": job.id, "level": level, "before_us": before_us}
                connection.execute(upsert(connection.dialect.name, expiries, later), row)

    def expire_blocks(self, job: Job, after_us: int, before_us: int, position: int) -> bool:
        """Remove some blocks that lie wholly between two times. Returns whether more are left."""
        expired = (
            blocks.c.reach.in_(_REACHES),
            blocks.c.last_us.between(after_us + 1, before_us - 1),
            blocks.c.first_us > after_us,
            blocks.c.position + 0 <= position,  # the sum keeps SQLite on the index by time
        )
        return self._remove_some(job, blocks, expired)

    def expire_rollups(self, job: Job, level: int, before_tile: int, part: int) -> bool:
        expired = (
            rollups.c.level == level,
            rollups.c.tile < before_tile,
            rollups.c.part + 0 <= part,
        )
        return self._remove_some(job, rollups, expired)

    def idle_jobs(self, before_us: int) -> list[Job]:
        """The attempts that were last written to before a time."""
        query = sa.select(jobs).select_from(jobs.outerjoin(tallies))
        query = query.where(jobs.c.settled, jobs.c.name != DELETED_NAME)
        written_us = sa.case((jobs.c.imported, tallies.c.saved_us), else_=jobs.c.updated_us)
        with self._database.reading() as connection:
            return [Job(*row) for row in connection.execute(query.where(written_us < before_us))]

    def delete(self, job: Job) -> bool:
        """Take an attempt out of sight at once; `purge` frees its room. False if it has changed."""
        hide = jobs.update().where(
            jobs.c.id == job.id, jobs.c.name == job.name, jobs.c.position == job.position
        )
        hide = hide.values(
            name=DELETED_NAME, attempt=jobs.c.id, settled=True, updated_us=0, term=jobs.c.term + 1
        )
        with self._changing(job) as connection:
            if not connection.execute(hide).rowcount:
                return False
            for table in (notices, streams):
                connection.execute(table.delete().where(table.c.job_id == job.id))
        return True

    def deleted_jobs(self) -> list[Job]:
        query = sa.select(jobs).where(jobs.c.name == DELETED_NAME)
        with self._database.reading() as connection:
            return [Job(*row) for row in connection.execute(query)]

    def purge(self, job: Job) -> bool:
        """Remove some of a deleted attempt's rows. Returns whether more are left."""
        if any(self._remove_some(job, table, ()) for table in _BULKY):
            return True
        with self._changing(job) as connection:
            connection.execute(sa.select(jobs.c.id).where(jobs.c.id == job.id).with_for_update())
            for table in reversed(metadata.sorted_tables):
                if "job_id" in table.c:
                    connection.execute(table.delete().where(table.c.job_id == job.id))
            connection.execute(jobs.delete().where(jobs.c.id == job.id))
        return False

    def _remove_some(
        self, job: Job, table: sa.Table, conditions: Sequence[sa.ColumnElement[bool]]
    ) -> bool:
        key = [column for column in table.primary_key if column.name != "job_id"]
        own = table.c.job_id == job.id
        with self._database.reading() as connection:  # most looks find nothing, and need no lock
            found = connection.execute(sa.select(*key).where(own, *conditions).limit(_BULKY[table]))
            rows = [{f"key_{name}": value for name, value in r._asdict().items()} for r in found]
        if rows:
            same = (column == sa.bindparam(f"key_{column.name}") for column in key)
            with self._changing(job) as connection:
                connection.execute(table.delete().where(own, *same), rows)
        return len(rows) == _BULKY[table]

    @contextmanager
    def _changing(self, job: Job) -> Iterator[sa.Connection]:
        with self._database.writing() as connection:
            lock_name(connection, job.name)
            yield connection
