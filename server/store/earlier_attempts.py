"""Counts how the attempts before a listed one ended, back to the last that finished."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

import sqlalchemy as sa

from rankwatch.server.store.schema import findings, jobs

Outcome = Literal["crashed", "hung", "failed", "stopped"]

# By the kind of the attempt's root cause. A mismatch ends it in a crash or a hang.
_OUTCOMES: dict[str | None, Outcome] = {
    None: "stopped",
    "dead_rank": "crashed",
    "mismatch": "failed",
}
TEARDOWN_US = 30_000_000  # an attempt's last reports can come after its restart has begun


def count_earlier_failures(
    connection: sa.Connection, job_ids: Sequence[int]
) -> dict[int, Counter[Outcome]]:
    earlier = jobs.alias("earlier")

    def precedes(listed: sa.FromClause) -> sa.ColumnElement[bool]:
        same_job = (earlier.c.name == listed.c.name) & (earlier.c.team == listed.c.team)
        return same_job & (earlier.c.attempt < listed.c.attempt) & ~earlier.c.imported

    last_finished = sa.select(sa.func.coalesce(sa.func.max(earlier.c.attempt), 0))
    last_finished = last_finished.where(precedes(jobs), earlier.c.status == "finished")
    listed = (
        sa.select(
            *jobs.c["id", "name", "team", "attempt", "started_us"],
            last_finished.scalar_subquery().label("since"),
        )
        .where(jobs.c.id.in_(job_ids), ~jobs.c.imported)
        .cte("listed")
        .prefix_with("MATERIALIZED", dialect="postgresql")
    )
    cause = sa.and_(
        findings.c.job_id == earlier.c.id, findings.c.place == 0, findings.c.closed_us.is_(None)
    )
    query = (
        sa.select(listed.c.id, findings.c.kind, sa.func.count())
        .select_from(listed.join(earlier, precedes(listed)).outerjoin(findings, cause))
        .where(earlier.c.attempt > listed.c.since, earlier.c.status.in_(("failed", "hung")))
        .where(earlier.c.updated_us <= listed.c.started_us + TEARDOWN_US)
        .group_by(listed.c.id, findings.c.kind)
    )
    counts = defaultdict[int, Counter[Outcome]](Counter)
    for job_id, kind, count in connection.execute(query):
        counts[job_id][_OUTCOMES.get(kind, "hung")] += count
    return dict(counts)
