"""Passes summaries of stored blocks from the server that took them to the one that judges the job.

A summary is opaque here. It covers the blocks that one transaction added to an attempt, and is
committed with them. It can be worked out again from those blocks, so it is kept for a minute at
most, and PostgreSQL does not log it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from rankwatch.server import clock
from rankwatch.server.store.bulk import insert_rows
from rankwatch.server.store.database import Database, driver_cursor
from rankwatch.server.store.rows import WriteResult
from rankwatch.server.store.schema import range_summaries

LIFETIME_US = 60_000_000

# Given one attempt's results, by their index among the batches, returns their summary or None.
SummaryOf = Callable[[dict[int, WriteResult]], bytes | None]

_SIZES = sa.text("""
SELECT position, length(data), coalesce((
    SELECT max(blocks.position) FROM blocks
    WHERE blocks.job_id = own.job_id AND blocks.position <= own.after_position), 0)
FROM range_summaries AS own
WHERE job_id = :job AND position > :after AND position <= :until AND after_position >= :after
ORDER BY position LIMIT 1000""").bindparams(
    *(sa.bindparam(name, type_=sa.BigInteger) for name in ("job", "after", "until"))
)
_DATA = (
    "SELECT position, data FROM range_summaries WHERE job_id = {0} AND position BETWEEN {0} AND {0}"
)


class RangeSummary(NamedTuple):
    """Covers all blocks after one position and up to another.

    Positions have gaps, so `after` is that of the last block before the range. A reader that has
    come to `after` or further has no block left to read before this summary.
    """

    after: int
    position: int
    data: bytes


def write_summaries(
    connection: sa.Connection, outcomes: Sequence[WriteResult | Exception], summary_of: SummaryOf
) -> None:
    by_job: dict[int, dict[int, WriteResult]] = {}
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, WriteResult):
            by_job.setdefault(outcome.job_id, {})[index] = outcome
    rows = [
        (job_id, results[max(results)].position, results[min(results)].after, clock.now_us(), data)
        for job_id, results in by_job.items()
        if (data := summary_of(results)) is not None
    ]
    insert_rows(connection, range_summaries, rows)


def read_summaries(
    connection: sa.Connection, job_id: int, after: int, until: int, max_bytes: int
) -> list[RangeSummary]:
    """The first summaries that lie wholly between two positions: at least one, if there is any."""
    starts: dict[int, int] = {}
    total_bytes = 0
    wanted = {"job": job_id, "after": after, "until": until}
    for position, size_bytes, start in connection.execute(_SIZES, wanted).all():
        total_bytes += size_bytes
        if starts and total_bytes > max_bytes:
            break
        starts[position] = start
    if not starts:
        return []
    key = (job_id, min(starts), max(starts))
    if connection.dialect.name == "sqlite":
        data = {row[0]: row[1] for row in connection.exec_driver_sql(_DATA.format("?"), key)}
    else:
        with driver_cursor(connection) as cursor:
            data = dict(cursor.execute(_DATA.format("%s"), key, binary=True).fetchall())
    return [RangeSummary(start, position, data[position]) for position, start in starts.items()]


def delete_summaries(database: Database, job_id: int, until: int) -> None:
    _delete(database, range_summaries.c.job_id == job_id, range_summaries.c.position <= until)


def expire_summaries(database: Database, now_us: int) -> None:
    """Delete those that nobody took, and those from before this clock was set back."""
    is_old = ~range_summaries.c.saved_us.between(now_us - LIFETIME_US, now_us + LIFETIME_US)
    with database.reading() as connection:  # most looks find nothing, and need no lock
        if not connection.scalar(sa.select(sa.exists().where(is_old))):
            return
    _delete(database, is_old)


def _delete(database: Database, *conditions: sa.ColumnElement[bool]) -> None:
    key = range_summaries.c["job_id", "position"]
    free = sa.select(*key).where(*conditions).with_for_update(skip_locked=True).correlate(None)
    with database.deleting() as connection:
        connection.execute(range_summaries.delete().where(sa.tuple_(*key).in_(free)))
