"""Lets many PostgreSQL transactions write to one attempt at once, and keeps its positions in order.

A transaction takes a ticket from a sequence, and numbers its rows from `ticket << TICKET_BITS`. It
adds a row to `arrivals`, and leaves `jobs` alone. `publish` later moves `jobs.position` over the
arrivals, but never past a ticket that is still in use. So all rows up to `jobs.position` are
visible, and a reader that follows it misses nothing.

SQLite has one writer at a time, which counts on from `jobs.position` and needs none of this.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from rankwatch.server.store.database import Database
from rankwatch.server.store.schema import arrivals

TICKET_BITS = 20  # a transaction has at most 512 batches of 1,024 blocks
_STUCK_S = 6

# A writer shows itself by shared advisory locks, which block nobody: one for each of its attempts,
# and one for the last ticket before its own. Transaction ids would not do, because other
# databases hold them back, and a restore resets them.
_JOB_SPACE = 0x7277726A
_JOB_KEYS = 1 << 31
_TICKET_SPACE, _TICKET_KEY_BITS = 0x72777, 44
_TAKE_TICKET = f"""
SELECT nextval('tickets')
FROM (SELECT count(pg_advisory_xact_lock_shared({_JOB_SPACE}, mod(id, {_JOB_KEYS})::integer))
      FROM unnest(%s::bigint[]) AS id) AS attempts,
     (SELECT pg_advisory_xact_lock_shared({_TICKET_SPACE << _TICKET_KEY_BITS} + last_value)
      FROM tickets) AS earlier"""
_LOCKS = """
WITH locks AS MATERIALIZED (
    SELECT pid, objsubid = 2 AS is_pair, classid::bigint AS high, objid::bigint AS low FROM pg_locks
    WHERE locktype = 'advisory'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))"""
_WRITERS = f"""{_LOCKS}
SELECT job.low, min((ticket.high << 32 | ticket.low) - {_TICKET_SPACE << _TICKET_KEY_BITS})
FROM locks AS job JOIN locks AS ticket USING (pid)
WHERE job.is_pair AND job.high = {_JOB_SPACE}
  AND NOT ticket.is_pair AND ticket.high >> {_TICKET_KEY_BITS - 32} = {_TICKET_SPACE}
GROUP BY job.low"""
_END_STUCK_WRITERS = f"""{_LOCKS}
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE pid IN (SELECT pid FROM locks WHERE is_pair AND high = {_JOB_SPACE})
  AND state = 'active' AND wait_event_type = 'Client'
  AND query_start < now() - interval '{_STUCK_S} s'"""
# One statement, so that a server which freezes holds no lock. A crash that loses it does no harm.
_PUBLISH = f"""
WITH ready AS MATERIALIZED (
    SELECT job_id, max(position) AS position
    FROM arrivals LEFT JOIN unnest(%(keys)s::bigint[], %(tickets)s::bigint[]) AS writer(key, ticket)
      ON writer.key = mod(job_id, {_JOB_KEYS})
    WHERE position >> {TICKET_BITS} <= least(writer.ticket, %(last)s::bigint)
    GROUP BY job_id
), locked AS MATERIALIZED (
    SELECT ready.* FROM ready JOIN jobs ON jobs.id = ready.job_id
    FOR NO KEY UPDATE OF jobs SKIP LOCKED
), taken AS (
    DELETE FROM arrivals USING locked
    WHERE arrivals.job_id = locked.job_id AND arrivals.position <= locked.position
    RETURNING arrivals.*
), new AS (
    SELECT job_id, max(position) AS position, min(started_us) AS started_us,
           min(first_event_us) AS first_event_us, max(updated_us) AS updated_us,
           max(updated_us) FILTER (WHERE clock_went_back) AS corrected_us
    FROM taken GROUP BY job_id
)
UPDATE jobs SET
    position = greatest(jobs.position, new.position),
    settled = false,
    started_us = least(jobs.started_us, new.started_us),
    first_event_us = least(jobs.first_event_us, new.first_event_us),
    updated_us = coalesce(new.corrected_us, greatest(jobs.updated_us, new.updated_us))
FROM new WHERE jobs.id = new.job_id
RETURNING set_config('synchronous_commit', 'off', true)"""
_OLDEST = sa.select(arrivals.c.job_id, sa.func.min(arrivals.c.position)).group_by(arrivals.c.job_id)
_CATCH_UP = f"""
SELECT setval('tickets', needed)
FROM tickets, (SELECT max(position) >> {TICKET_BITS} AS needed FROM jobs) AS used
WHERE last_value < needed"""


class Arrival(NamedTuple):
    """A row of `arrivals`: what one transaction changes of an attempt."""

    job_id: int
    position: int
    started_us: int
    first_event_us: int
    updated_us: int
    clock_went_back: bool


def take_ticket(connection: sa.Connection, job_ids: Sequence[int]) -> int | None:
    """The position after which this transaction may write to these attempts. None on SQLite."""
    if connection.dialect.name == "sqlite":
        return None
    ticket: int = connection.exec_driver_sql(_TAKE_TICKET, (list(job_ids),)).scalar_one()
    return ticket << TICKET_BITS


def publish(database: Database) -> None:
    """Move each attempt's position over the arrivals that no open transaction precedes.

    It waits for no lock. What it has to skip is left for the next call, on any server.
    """
    with database.autocommitting() as connection:
        # In this order: whoever has a ticket up to `last` then shows in the locks, or has ended.
        last = connection.exec_driver_sql("SELECT last_value FROM tickets").scalar_one()
        writers = connection.exec_driver_sql(_WRITERS).all()
        keys, tickets = [row[0] for row in writers], [row[1] for row in writers]
        connection.exec_driver_sql(_PUBLISH, {"keys": keys, "tickets": tickets, "last": last})


def oldest_unpublished(database: Database) -> dict[int, int]:
    """For each attempt that has arrivals, the position of the first."""
    with database.autocommitting() as connection:
        return {row[0]: row[1] for row in connection.execute(_OLDEST)}


def end_stuck_writers(database: Database) -> None:
    """End the sessions of servers that froze within a statement, where no timeout applies."""
    with database.autocommitting() as connection:
        connection.exec_driver_sql(_END_STUCK_WRITERS)


def catch_up_tickets(connection: sa.Connection) -> None:
    """Put the next ticket above all positions, which schema 1 or a copy of the tables may hold."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(_CATCH_UP)
