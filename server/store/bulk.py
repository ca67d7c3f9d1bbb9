"""Writes many rows with one statement, past SQLAlchemy's slow handling of each value.

Each row has all columns, in the table's order, and no two have the same primary key.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from rankwatch.server.store.database import driver_cursor

Rows = Sequence[tuple[Any, ...]]


def insert_rows(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_insert(table, None), list(rows))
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
        connection.exec_driver_sql(_insert(table, None) + _replace(table, replace_if), list(rows))
        return
    insert = _insert(table, connection.dialect)
    columns = tuple(map(list, zip(*rows, strict=True)))
    connection.exec_driver_sql(
        f"{insert} WHERE NOT ({skip_if}){_replace(table, replace_if)}", columns
    )


@cache
def _insert(table: sa.Table, postgresql: sa.Dialect | None) -> str:
    into = f"INSERT INTO {table.name} ({_names(table)})"
    if postgresql is None:
        return f"{into} VALUES ({', '.join('?' * len(table.c))})"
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
