"""Keeps what requests work out from an attempt's metadata, which for a huge job takes a second.

An entry is checked against the database at each use, so it also holds where others write to it.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from rankwatch.server.store.schema import jobs, metadata

_MAX_ENTRIES = 16
_Value = TypeVar("_Value")
_POSITION = sa.select(jobs.c.position).where(jobs.c.id == sa.bindparam("job"))
# `+ ""` keeps the planner on the index by position, where the rows to look at are few.
_HAS_CHANGED = sa.select(
    sa.exists().where(
        metadata.c.job_id == sa.bindparam("job"),
        metadata.c.position > sa.bindparam("after"),
        (metadata.c.kind + "").in_(sa.bindparam("kinds", expanding=True)),
    )
)


class MetadataCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[int, object], tuple[int, Any]] = OrderedDict()

    def get(
        self,
        connection: sa.Connection,
        job_id: int,
        kinds: Sequence[str],
        name: object,
        compute: Callable[[], _Value],
    ) -> _Value:
        """What `compute` gives, or gave when the metadata of these kinds was the same."""
        position = connection.scalar(_POSITION, {"job": job_id}) or 0
        with self._lock:
            after, known = self._entries.get((job_id, name), (position + 1, None))
        change = {"job": job_id, "after": after, "kinds": kinds}
        is_stale = after > position or connection.scalar(_HAS_CHANGED, change)
        value: _Value = compute() if is_stale else known
        with self._lock:
            self._entries[job_id, name] = position, value
            self._entries.move_to_end((job_id, name))
            if len(self._entries) > _MAX_ENTRIES:
                self._entries.popitem(last=False)
        return value
