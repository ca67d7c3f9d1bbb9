"""Reads the jobs' figures for /metrics, in a few queries however many jobs there are."""

from collections import defaultdict
from dataclasses import dataclass

import msgspec
import sqlalchemy as sa

from rankwatch.server.store.jobs import is_current, is_namesake, of_team
from rankwatch.server.store.reader import Reader
from rankwatch.server.store.rows import Job
from rankwatch.server.store.schema import findings, jobs, outbox
from rankwatch.server.store.store import Store

_URGENCY = {"hung": 0, "failed": 1, "degraded": 2, "unknown": 3, "starting": 4, "healthy": 4}


class OpenFinding(msgspec.Struct):
    kind: str
    culprits: list[int]


@dataclass(frozen=True)
class JobMetrics:
    job: Job
    status: str
    is_latest: bool  # of its name's attempts that were not imported
    findings: list[OpenFinding]  # the root cause first
    dropped_events: int


@dataclass(frozen=True)
class DatabaseMetrics:
    """The figures of the current attempts that are recent and were not imported."""

    by_status: dict[str, int]
    jobs: list[JobMetrics]  # trouble first
    waiting_messages: int


def read_metrics(store: Store, since_us: int, max_jobs: int, team: str | None) -> DatabaseMetrics:
    later = jobs.alias("later")
    is_latest = ~sa.exists().where(
        is_namesake(later), later.c.attempt > jobs.c.attempt, ~later.c.imported
    )
    recent = (jobs.c.updated_us >= since_us, ~jobs.c.imported, is_current(), of_team(team))
    freshness = store.freshness()
    urgency = sa.case(_URGENCY, value=freshness.status, else_=len(_URGENCY))
    statuses = sa.select(freshness.status.label("status")).where(*recent).subquery()
    counts = sa.select(statuses.c.status, sa.func.count()).group_by(statuses.c.status)
    chosen = sa.select(jobs, freshness.status, is_latest).where(*recent)
    chosen = chosen.order_by(urgency, jobs.c.id.desc()).limit(max_jobs)
    with store.database.reading() as connection:
        shown = [(Job(*row[:-2]), row[-2], row[-1]) for row in connection.execute(chosen)]
        bodies = sa.select(findings.c.job_id, findings.c.body).where(
            findings.c.job_id.in_([job.id for job, *_ in shown]), findings.c.closed_us.is_(None)
        )
        found = defaultdict(list)
        for job_id, body in connection.execute(bodies.order_by(findings.c.place)):
            found[job_id].append(msgspec.json.decode(body, type=OpenFinding))
        dropped = Reader(connection, freshness, store.block_loader(), store.metadata_cache).dropped
        waiting = sa.select(sa.func.count()).select_from(outbox.join(jobs))
        waiting = waiting.where(outbox.c.due_us.is_not(None), of_team(team))
        return DatabaseMetrics(
            by_status={row[0]: row[1] for row in connection.execute(counts)},
            jobs=[
                JobMetrics(job, status, latest, found[job.id], sum(dropped(job.id).values()))
                for job, status, latest in shown
            ],
            waiting_messages=connection.scalar(waiting) or 0,
        )
