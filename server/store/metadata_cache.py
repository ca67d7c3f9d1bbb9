"""Keeps what requests work out from an attempt's metadata, which for a huge job takes a second.

An entry is checked against the database at each use, so it also holds where others write to it.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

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


@dataclass
class _Entry:
    # Held while the value is computed, since a page asks for it in several requests at once.
    lock: threading.Lock = field(default_factory=threading.Lock)
    position: int | None = None
    value: Any = None


class MetadataCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[int, object], _Entry] = OrderedDict()

    def get(
        self,
        connection: sa.Connection,
        job_id: int,
        kinds: Sequence[str],
        name: object,
        compute: Callable[[], _Value],
    ) -> _Value:
        """What `compute` gives, or gave when the metadata of these kinds was the same or newer."""
        position = connection.scalar(_POSITION, {"job": job_id}) or 0
        with self._lock:
            entry = self._entries.setdefault((job_id, name), _Entry())
            self._entries.move_to_end((job_id, name))
            if len(self._entries) > _MAX_ENTRIES:
                self._entries.popitem(last=False)
        with entry.lock:
            change = {"job": job_id, "after": entry.position, "kinds": kinds}
            if entry.position is None or connection.scalar(_HAS_CHANGED, change):
                entry.value, entry.position = compute(), position
            entry.position = max(entry.position, position)
            return cast("_Value", entry.value)
