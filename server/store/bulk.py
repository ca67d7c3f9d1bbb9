"""Reads and writes many rows at once, past the drivers' slow handling of each.

A row to write has all columns, in the table's order, and no two have the same primary key.
"""

import sqlite3
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from typing import Any

import msgspec
import sqlalchemy as sa

from rankwatch.server.store.database import driver_cursor

Rows = Sequence[tuple[Any, ...]]
_JOINS_BYTES_SINCE = (3, 40)  # an older SQLite may cut joined bytes at the first zero
_ROWS_A_STATEMENT = (64, 8, 1)  # few sizes, so that their statements stay prepared


def read_rows(connection: sa.Connection, query: sa.Select[Any], blob: str = "") -> Rows:
    """The rows of a query of texts and integers. Its last column may be the bytes named `blob`.

    SQLite's driver gives up the GIL for each row, and in a busy server waits a millisecond to get
    it back. So there, all rows come as one.
    """
    if connection.dialect.name != "sqlite" or sqlite3.sqlite_version_info < _JOINS_BYTES_SINCE:
        return [tuple(row) for row in connection.execute(query)]
    found = query.subquery().c
    values = (sa.func.length(each) if each.name == blob else each for each in found)
    joined = sa.cast(sa.func.group_concat(found[blob], ""), sa.LargeBinary) if blob else sa.null()
    as_one = sa.select(sa.func.json_group_array(sa.func.json_array(*values)), joined)
    text, data = connection.execute(as_one).one()
    rows = msgspec.json.decode(text, type=list[tuple[Any, ...]])
    if data is None:
        return rows
    ends = accumulate(row[-1] for row in rows)
    return [(*row[:-1], data[end - row[-1] : end]) for row, end in zip(rows, ends, strict=True)]


def insert_rows(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        _insert_on_sqlite(connection, table, rows)
        return
    statement = f"COPY {table.name} ({_names(table)}) FROM STDIN (FORMAT BINARY)"
    with driver_cursor(connection) as cursor, cursor.copy(statement) as copy:
        copy.set_types(_types(table, connection.dialect))
        for row in rows:
            copy.write_row(row)


def upsert_rows(
    connection: sa.Connection,
    table: sa.Table,
    rows: Rows,
    *,
    replace_if: str = "true",
    skip_if: str = "false",
) -> None:
    """Insert rows in their order. One replaces the stored row with its key if `replace_if` holds.

    PostgreSQL locks a stored row even if it stays. `skip_if` names rows, as `new`, to leave out.
    """
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        _insert_on_sqlite(connection, table, rows, _replace(table, replace_if))
        return
    insert = _insert(table, connection.dialect)
    columns = tuple(map(list, zip(*rows, strict=True)))
    connection.exec_driver_sql(
        f"{insert} WHERE NOT ({skip_if}){_replace(table, replace_if)}", columns
    )


def _insert_on_sqlite(
    connection: sa.Connection, table: sa.Table, rows: Rows, ending: str = ""
) -> None:
    """The driver gives up the GIL for each statement that it runs, so one takes many rows."""
    into = f"INSERT INTO {table.name} ({_names(table)}) VALUES "
    row, start = f"({', '.join('?' * len(table.c))})", 0
    for size in _ROWS_A_STATEMENT:
        end = len(rows) - (len(rows) - start) % size
        values = [tuple(chain(*rows[at : at + size])) for at in range(start, end, size)]
        if values:
            connection.exec_driver_sql(into + ", ".join([row] * size) + ending, values)
        start = end


@cache
def _insert(table: sa.Table, postgresql: sa.Dialect) -> str:
    into = f"INSERT INTO {table.name} ({_names(table)})"
    arrays = (
        f"{'%s' if column.nullable else '%b'}::{name}[]"  # only nulls have no binary form
        for column, name in zip(table.c, _types(table, postgresql), strict=True)
    )
    return f"{into} SELECT * FROM unnest({', '.join(arrays)}) AS new({_names(table)})"


@cache
def _replace(table: sa.Table, condition: str) -> str:
    keys = ", ".join(f'"{each.name}"' for each in table.primary_key)
    changes = ", ".join(
        f'"{each.name}" = excluded."{each.name}"' for each in table.c if not each.primary_key
    )
    return f" ON CONFLICT ({keys}) DO UPDATE SET {changes} WHERE {condition}"


@cache
def _names(table: sa.Table) -> str:
    return ", ".join(f'"{each.name}"' for each in table.c)


@cache
def _types(table: sa.Table, postgresql: sa.Dialect) -> list[str]:
    return [each.type.compile(postgresql).lower() for each in table.c]
