"""Measures how much room the data takes, and makes freed room usable again."""

import sqlalchemy as sa

from rankwatch.server.store.database import Database, translating_errors
from rankwatch.server.store.reserve import log_bytes_for, margin_bytes_for
from rankwatch.server.store.schema import TABLES, blocks, jobs, reserve, segments
from rankwatch.server.store.segments.accounting import (
    OBJECT,
    PARTITION_ROW_BYTES,
    waste_limit_bytes,
)
from rankwatch.server.store.segments.partitions import open_partition_name

_SAMPLED_BYTES = 8 << 20
# Beside its data, a PostgreSQL row takes a header, its small columns and its index entries, and
# pages are never quite full.
_ROW_BYTES = 300
_SLACK = 1.15
_SPARE_SQLITE_BYTES = 16 << 20
_SQLITE_PAGES_AT_ONCE = 1000
_SQLITE_PAGES_IN_MARGIN = 64  # moving a page changes others too
_LOGS_OF_OVERHEAD = 3  # the log, the reserve for its checkpoint, and what arrives between sweeps
_DATA_TABLES = [table for table in TABLES.sorted_tables if table is not reserve]
_OBJECT_BYTES = sa.select(sa.func.sum(segments.c.size_bytes - segments.c.dead_bytes)).where(
    segments.c.state == OBJECT
)
_SEGMENT_BYTES = (  # of one block
    f"CASE WHEN segment_start IS NULL THEN (size_bytes + {PARTITION_ROW_BYTES}) * {_SLACK} "
    "ELSE size_bytes END"
)


def data_limit_bytes(max_bytes: int, *, has_segments: bool = False) -> int:
    """How much data may be held, so that all files and objects stay within `max_bytes`."""
    overhead_bytes = _LOGS_OF_OVERHEAD * log_bytes_for(max_bytes) + margin_bytes_for(max_bytes)
    if has_segments:
        overhead_bytes += 2 * waste_limit_bytes(max_bytes)
    return max(max_bytes - overhead_bytes, max_bytes // 2)


def used_bytes(database: Database) -> int:
    """The data, and SQLite's log and reserve."""
    reserve_file = database.reserve_file
    return data_bytes(database) + (reserve_file.overhead_bytes if reserve_file else 0)


def data_bytes(database: Database) -> int:
    """The data's size, with objects and without freed room. For PostgreSQL it is an estimate."""
    with database.reading() as connection:
        if database.is_sqlite:
            pages, free, page_bytes = _sqlite_pages(connection)
            return (pages - free) * page_bytes + int(connection.scalar(_OBJECT_BYTES) or 0)
        return _postgresql_bytes(connection)


def ended_history_bytes(database: Database) -> int:
    """A lower bound on what ended attempts hold besides events. It reads all such rows."""
    ended = sa.select(jobs.c.id).where(jobs.c.settled)
    sums = [
        sa.select(sa.func.sum(sum(map(sa.func.length, large), sa.literal(0)))).where(
            table.c.job_id.in_(ended)
        )
        for table in _DATA_TABLES
        if "job_id" in table.c and table is not blocks and (large := _large_columns(table))
    ]
    with database.reading() as connection:
        return sum(int(connection.scalar(each) or 0) for each in sums)


def reclaim(database: Database, max_bytes: int | None = None) -> bool:
    """Take one step towards reusing freed room. Returns whether another would help.

    SQLite reuses it by itself. Its file shrinks here when much is free, when it is too large, or
    when its disk may be full. PostgreSQL reuses it after a vacuum, which it would otherwise begin
    only when a fifth of a table is dead.
    """
    is_in_outage = database.availability.outage is not None
    if not database.is_sqlite:
        with database.reading() as connection:  # only the open partition takes new rows
            names = ", ".join([*TABLES.tables, open_partition_name(connection)])
        connection = database.connect_apart()
        with translating_errors(), connection:
            connection.exec_driver_sql(f"VACUUM (SKIP_LOCKED) {names}")
        return False
    with database.reading() as connection:
        pages, free, page_bytes = _sqlite_pages(connection)
    file_limit_bytes = max_bytes and data_limit_bytes(max_bytes) + log_bytes_for(max_bytes)
    is_too_large = file_limit_bytes is not None and pages * page_bytes > file_limit_bytes
    is_sparse = free >= max(pages // 4, _SPARE_SQLITE_BYTES // page_bytes)
    if not (free and (is_in_outage or is_too_large or is_sparse)):
        return False
    at_once = _SQLITE_PAGES_IN_MARGIN if is_in_outage or is_too_large else _SQLITE_PAGES_AT_ONCE
    with database.deleting() as connection:
        for _ in range(at_once):  # Python's driver would stop after the first page
            connection.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()
        return _sqlite_pages(connection)[0] < pages


def _sqlite_pages(connection: sa.Connection) -> list[int]:
    names = ("page_count", "freelist_count", "page_size")
    return [connection.exec_driver_sql(f"PRAGMA {name}").scalar_one() for name in names]


def _large_columns(table: sa.Table) -> list[sa.Column[object]]:
    return [column for column in table.c if isinstance(column.type, sa.LargeBinary | sa.Text)]


def _postgresql_bytes(connection: sa.Connection) -> int:
    sizes = connection.exec_driver_sql(
        "SELECT pg_relation_size(name), pg_total_relation_size(name) "
        "FROM unnest(CAST(%(names)s AS regclass[])) AS name",
        {"names": [table.name for table in _DATA_TABLES]},
    ).all()
    estimates = [_estimate(table, *each) for table, each in zip(_DATA_TABLES, sizes, strict=True)]
    return int(connection.exec_driver_sql(f"SELECT {' + '.join(estimates)}").scalar_one())


def _estimate(table: sa.Table, heap_bytes: int, file_bytes: int) -> str:
    """SQL for the bytes of a table's live rows."""
    if not heap_bytes:
        return "0"
    share = min(1, _SAMPLED_BYTES / heap_bytes)
    terms = [f"coalesce(pg_column_size({column.name}), 0)" for column in _large_columns(table)]
    sampled = f"coalesce(sum({' + '.join([*terms, str(_ROW_BYTES)])}), 0)"
    total = f"least({file_bytes}, {sampled} * {_SLACK / share:.9f})"
    if table is blocks:
        total += f" + coalesce(sum({_SEGMENT_BYTES}), 0) / {share:.12f}"
    return (
        f"(SELECT {total} FROM {table.name} TABLESAMPLE SYSTEM ({100 * share:.9f}) REPEATABLE (1))"
    )
