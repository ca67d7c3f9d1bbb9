"""How much room the data takes, and making freed room usable again."""

import sqlalchemy as sa

from rankwatch.server.store.database import Database, translating_errors
from rankwatch.server.store.schema import blocks, metadata, rollups

_SAMPLED_BYTES = 8 << 20
# Beside its data, a PostgreSQL row takes a header, its small columns and its index entries, and
# pages are never quite full.
_ROW_BYTES = 300
_SLACK = 1.15
_SPARE_SQLITE_BYTES = 16 << 20
_SQLITE_PAGES_AT_ONCE = 1000


def used_bytes(database: Database) -> int:
    """Without the room that was freed. For PostgreSQL it is estimated from a sample."""
    with database.reading() as connection:
        if database.is_sqlite:
            pages, free, page_bytes = _sqlite_pages(connection)
            return (pages - free) * page_bytes
        return sum(_postgresql_bytes(connection, table) for table in metadata.sorted_tables)


def reclaim(database: Database) -> bool:
    """Take one step towards reusing freed room. Returns whether another would help.

    SQLite reuses it by itself, and its file shrinks here when much is free. PostgreSQL reuses it
    after a vacuum, which it would otherwise begin only when a fifth of a table is dead.
    """
    if not database.is_sqlite:
        connection = database.connect_apart()
        with translating_errors(), connection:
            connection.exec_driver_sql("VACUUM (SKIP_LOCKED) blocks, rollups")
        return False
    with database.writing() as connection:
        pages, free, page_bytes = _sqlite_pages(connection)
        if free < max(pages // 4, _SPARE_SQLITE_BYTES // page_bytes):
            return False
        for _ in range(_SQLITE_PAGES_AT_ONCE):  # Python's driver would stop after the first page
            connection.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()
        return _sqlite_pages(connection)[0] < pages


def _sqlite_pages(connection: sa.Connection) -> list[int]:
    names = ("page_count", "freelist_count", "page_size")
    return [connection.exec_driver_sql(f"PRAGMA {name}").scalar_one() for name in names]


def _postgresql_bytes(connection: sa.Connection, table: sa.Table) -> int:
    sizes = f"SELECT pg_relation_size('{table.name}'), pg_total_relation_size('{table.name}')"
    heap_bytes, file_bytes = connection.exec_driver_sql(sizes).one()
    if table not in (blocks, rollups) or not heap_bytes:
        return int(file_bytes)
    share = min(1, _SAMPLED_BYTES / heap_bytes)
    large = (column.name for column in table.c if isinstance(column.type, sa.LargeBinary))
    row_bytes = " + ".join(f"pg_column_size({name})" for name in large)
    sampled = connection.exec_driver_sql(
        f"SELECT sum({row_bytes} + {_ROW_BYTES}) FROM {table.name} "
        f"TABLESAMPLE SYSTEM ({100 * share:.9f}) REPEATABLE (1)"
    ).scalar()
    return min(int(file_bytes), round(int(sampled or 0) * _SLACK / share))
