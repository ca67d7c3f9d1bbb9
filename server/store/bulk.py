"""Writes many rows with one statement, past SQLAlchemy's handling of each value."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa


def insert_rows(
    connection: sa.Connection,
    table: sa.Table,
    rows: Sequence[tuple[Any, ...]],
    *,
    replace_if: str | None = None,
) -> None:
    """Each row has all columns, in the table's order, and no two have the same primary key.

    With `replace_if`, a row replaces the stored one that has its key where that condition holds.
    """
    if not rows:
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(_statement(table, replace_if, None), list(rows))
    else:
        columns = tuple(map(list, zip(*rows, strict=True)))
        connection.exec_driver_sql(_statement(table, replace_if, connection.dialect), columns)


@cache
def _statement(table: sa.Table, replace_if: str | None, postgresql: sa.Dialect | None) -> str:
    if postgresql is None:
        source = f"VALUES ({', '.join('?' * len(table.c))})"
    else:
        arrays = (
            f"{'%s' if each.nullable else '%b'}::{each.type.compile(postgresql)}[]"
            for each in table.c  # an array of nothing but nulls has no binary form
        )
        source = f"SELECT * FROM unnest({', '.join(arrays)})"
    names = {each: f'"{each.name}"' for each in table.c}
    text = f"INSERT INTO {table.name} ({', '.join(names.values())}) {source}"
    if replace_if is None:
        return text
    keys = ", ".join(names[each] for each in table.primary_key)
    changes = ", ".join(
        f"{name} = excluded.{name}" for each, name in names.items() if not each.primary_key
    )
    return f"{text} ON CONFLICT ({keys}) DO UPDATE SET {changes} WHERE {replace_if}"
