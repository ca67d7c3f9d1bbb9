"""Finds blocks by time, at a cost that does not grow with the job's age."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import sqlalchemy as sa

from rankwatch.protocol.tables import Table
from rankwatch.server.analysis.rules import kinds_of
from rankwatch.server.store.errors import JobDeletedError
from rankwatch.server.store.rows import Block, Job
from rankwatch.server.store.schema import REACH_BITS, blocks, findings, jobs
from rankwatch.server.store.segments.loader import BLOCKS, BlockLoader

_ENTRY_FIELDS = ("position", "first_us", "last_us", "first_rank", "last_rank", "events")
INDEX_ENTRY = np.dtype([(name, "<i8") for name in _ENTRY_FIELDS])  # what the index says of a block
_MINOR_KINDS = kinds_of("pause", "trend")  # once closed, their events expire as any others
_MAX_SCANNED = 40_000
_BLOCKS_AT_ONCE = 500
PAGE_BLOCKS = 64  # bounds what a scan holds in memory
_EVERY_REACH = range(64 - REACH_BITS)  # naming them lets the index be searched by time


def _number(name: str) -> sa.BindParameter[int]:
    return sa.bindparam(name, type_=sa.BigInteger)


_OF_JOB = blocks.c.job_id == _number("job")
_ENTRIES = sa.select(*blocks.c[_ENTRY_FIELDS]).where(_OF_JOB)
_GREATEST_REACH = sa.select(sa.func.max(blocks.c.reach)).where(_OF_JOB)
_AFTER = _ENTRIES.where(blocks.c.position > _number("after")).order_by(blocks.c.position)
_AT = BLOCKS.where(_OF_JOB, blocks.c.position.in_(sa.bindparam("positions", expanding=True)))


@cache
def _searches(greatest_reach: int) -> tuple[sa.Executable, sa.Executable]:
    """How many blocks overlap a window, up to the limit, and those that may hold some ranks."""
    overlapping = sa.union_all(
        *(
            _ENTRIES.where(
                blocks.c.reach == reach,
                blocks.c.last_us >= _number("start"),
                blocks.c.last_us
                < _number("end") + sa.literal(1 << REACH_BITS + reach, sa.BigInteger),
                blocks.c.first_us <= _number("end"),
            )
            for reach in range(greatest_reach + 1)
        )
    ).subquery()
    some = sa.select(overlapping.c.position).limit(_MAX_SCANNED + 1).subquery()
    of_ranks = sa.select(overlapping).where(
        overlapping.c.first_rank <= _number("last_rank"),
        overlapping.c.last_rank >= _number("first_rank"),
    )
    return sa.select(sa.func.count()).select_from(some), of_ranks.limit(_number("most"))


class BlockIndex:
    """The methods that return blocks raise ObjectStoreError if their bytes cannot be read."""

    def __init__(self, connection: sa.Connection, loader: BlockLoader) -> None:
        self._connection = connection
        self._loader = loader

    def between(
        self, job_id: int, start_us: int, end_us: int, ranks: range, limit: int
    ) -> Table | None:
        """The entries of the blocks that overlap a window and these ranks, or None for too many."""
        values = {"job": job_id, "start": start_us, "end": end_us}
        count, search = _searches(self._connection.scalar(_GREATEST_REACH, {"job": job_id}) or 0)
        if self._connection.scalar(count, values) > _MAX_SCANNED:
            return None
        values |= {"first_rank": ranks.start, "last_rank": ranks.stop - 1, "most": limit + 1}
        return self._entries(search, values, limit)

    def after(self, job_id: int, position: int, limit: int) -> Table | None:
        """The entries of the blocks after a position, or None if they are more than `limit`."""
        return self._entries(_AFTER.limit(limit + 1), {"job": job_id, "after": position}, limit)

    def take(self, job_id: int, positions: Sequence[int]) -> list[Block]:
        """The blocks at these positions, in order."""
        found: list[Block] = []
        for start in range(0, len(positions), _BLOCKS_AT_ONCE):
            values = {"job": job_id, "positions": positions[start : start + _BLOCKS_AT_ONCE]}
            found += self._loader.load(self._connection, job_id, _AT, values)
        return sorted(found, key=lambda block: block.position)

    def page(
        self, job_id: int, after: int, *conditions: sa.ColumnElement[bool], is_dense: bool = False
    ) -> list[Block]:
        """The first few blocks after a position that meet the conditions.

        With `is_dense`, most blocks meet them, so objects are read ahead.
        """
        query = BLOCKS.where(blocks.c.job_id == job_id, blocks.c.position > after, *conditions)
        query = query.order_by(blocks.c.position).limit(PAGE_BLOCKS)
        return self._loader.load(self._connection, job_id, query, ahead=is_dense)

    def page_in_window(
        self, job: Job, after: int, start_us: int, end_us: int, ranks: range
    ) -> list[Block]:
        """The next few blocks up to `job.position` that overlap a window and these ranks."""
        if self._connection.scalar(sa.select(jobs.c.name).where(jobs.c.id == job.id)) != job.name:
            raise JobDeletedError  # an attempt loses its name before its rows
        in_window = (blocks.c.last_us >= start_us, blocks.c.first_us <= end_us)
        if not after and start_us > 0:
            # The subtraction keeps a planner from walking all positions up to the first match.
            before = sa.select(sa.func.min(blocks.c.position - 1)).where(*in_window)
            before = before.where(blocks.c.job_id == job.id, blocks.c.reach.in_(_EVERY_REACH))
            after = self._connection.scalar(before) or 0
        of_ranks = (blocks.c.first_rank < ranks.stop, blocks.c.last_rank >= ranks.start)
        conditions = (*in_window, *of_ranks, blocks.c.position <= job.position)
        return self.page(job.id, after, *conditions, is_dense=2 * len(ranks) > job.world_size)

    def last_in_object(self, job_id: int, after: int, until: int) -> int | None:
        """The position of the last block between two that is in an object."""
        query = sa.select(sa.func.max(blocks.c.position)).where(
            blocks.c.job_id == job_id,
            blocks.c.position.between(after + 1, until),
            blocks.c.segment_start.is_not(None),
        )
        last: int | None = self._connection.scalar(query)
        return last

    def before_findings(self, job_id: int, since_us: int) -> list[tuple[int, int]]:
        """For each finding since a time, when the last events before it ended, and it opened."""
        quiet_us = sa.select(sa.func.max(blocks.c.last_us)).where(
            blocks.c.job_id == job_id, blocks.c.reach == 0, blocks.c.last_us <= findings.c.opened_us
        )
        query = sa.select(quiet_us.scalar_subquery(), findings.c.opened_us).where(
            findings.c.job_id == job_id,
            findings.c.opened_us >= since_us,
            findings.c.closed_us.is_(None) | findings.c.kind.not_in(_MINOR_KINDS),
        )
        rows = self._connection.execute(query.order_by(findings.c.opened_us))
        return [(last_us or opened_us, opened_us) for last_us, opened_us in rows]

    def _entries(self, query: sa.Executable, values: dict[str, int], limit: int) -> Table | None:
        rows = self._connection.execute(query, values).all()
        return np.array(list(map(tuple, rows)), INDEX_ENTRY) if len(rows) <= limit else None
