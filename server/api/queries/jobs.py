"""The list of jobs, and each job's health and findings."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import HTTPException, Query

from rankwatch.protocol.names import format_ranks
from rankwatch.server.analysis.findings import Record
from rankwatch.server.analysis.rules import category_of, finding_document
from rankwatch.server.api import schemas
from rankwatch.server.api.routes.parameters import Limit, PageCursor, RankFilter, cursor_numbers
from rankwatch.server.incidents import NOTES, Incident, Reason
from rankwatch.server.store import Job, Reader
from rankwatch.server.store.job_list import Urgency
from rankwatch.server.store.jobs import JobListing, JobQuery

_CLOSED_IN_HEALTH = 20
_MAX_CONCURRENT = 20


def read_jobs(reader: Reader, query: JobQuery, cursor: str | None, limit: int) -> schemas.JobList:
    after = None
    if cursor:
        urgency, job_id = cursor_numbers(cursor, 2)
        after = urgency, job_id
    found = reader.jobs.listings(query, after, limit + 1)
    page = found[:limit]
    tops = reader.jobs.top_findings([each.job.id for each in page if each.job.summary])
    failures = reader.jobs.earlier_failures([each.job.id for each in page if each.job.attempt > 1])
    summaries = []
    for listing in page:
        top = tops.get(listing.job.id)
        summaries.append(
            schemas.JobSummary(
                **_heading(listing),
                summary=listing.job.summary,
                kind=top.kind if top else None,
                category=category_of(top.kind) if top else None,
                culprits=format_ranks(top.culprits) if top else "",
                earlier_failures=failures.get(listing.job.id, {}),
                in_trouble=listing.urgency > Urgency.RUNNING,
            )
        )
    return schemas.JobList(
        jobs=summaries,
        total=reader.jobs.count(query),
        next_cursor=f"{page[-1].urgency}-{page[-1].job.id}" if len(found) > limit else None,
    )


def read_health(reader: Reader, job: Job) -> schemas.Health:
    jobs = reader.jobs
    listing, dropped = jobs.listing(job.id), reader.dropped(job.id)
    incidents = reader.incidents(job.id)
    notes = [_why_stale(reader, incidents)] if listing.status != job.status else []
    notes.append(job.note)
    notes += [NOTES[key].format(each.detail) for key, each in incidents.items() if key in NOTES]
    closed = jobs.history(job.id, is_open=False, limit=_CLOSED_IN_HEALTH)
    others = jobs.concurrent(job, _MAX_CONCURRENT) if listing.latest_attempt > 1 else []
    return schemas.Health(
        **_heading(listing),
        note=" ".join(filter(None, notes)),
        dropped_events=sum(dropped.values()),
        dropped_by_reason=dropped,
        incidents={reason: each.count for reason, each in incidents.items()},
        findings=[_finding(record) for record in jobs.open_records(job.id) + closed],
        closed_findings=jobs.count_findings(job.id, is_open=False),
        concurrent_attempts=[
            schemas.ConcurrentAttempt(attempt=each.job.attempt, status=each.status)
            for each in others
        ],
    )


def _why_stale(reader: Reader, incidents: dict[Reason, Incident]) -> str:
    if (cause := reader.freshness.outage_cause) is not None:
        return f"The server cannot store reports, so a hang would be missed: {cause}."
    if "unknown_data" in incidents:  # its own note says why
        return ""
    note = "No recent reports of all hosts have been judged, so a hang would be missed."
    if deferred := incidents.get("batch_deferred"):
        note += f" The server has put off batches, the latest from {deferred.detail}."
    return note


@dataclass
class FindingQuery:
    kind: schemas.KnownKind | None = None
    open: bool | None = None
    rank: Annotated[RankFilter, Query(description="A culprit.")] = None
    limit: Limit = 100
    cursor: PageCursor = None


def read_finding(reader: Reader, job: Job, finding_id: int) -> schemas.Finding:
    records = reader.jobs.history(job.id, before_id=finding_id + 1, limit=1)
    if not records or records[0].id != finding_id:
        raise HTTPException(404, f"attempt {job.attempt} has no finding {finding_id}")
    return _finding(records[0])


def read_findings(reader: Reader, job: Job, query: FindingQuery) -> schemas.FindingPage:
    jobs, limit = reader.jobs, query.limit
    before_id = cursor_numbers(query.cursor, 1)[0] if query.cursor else None
    if query.rank is None:
        total = jobs.count_findings(job.id, query.kind, query.open)
        records = jobs.history(job.id, query.kind, query.open, before_id=before_id, limit=limit + 1)
    else:
        records = jobs.history(job.id, query.kind, query.open)
        records = [record for record in records if query.rank in record.finding.culprits]
        total = len(records)
        records = [record for record in records if before_id is None or record.id < before_id]
    return schemas.FindingPage(
        findings=[_finding(record) for record in records[:limit]],
        total=total,
        next_cursor=str(records[limit - 1].id) if len(records) > limit else None,
    )


def _finding(record: Record) -> schemas.Finding:
    return schemas.Finding(**finding_document(record))


def _heading(listing: JobListing) -> dict[str, Any]:
    job = listing.job
    last_steps_per_s = 1e6 / listing.step_us if listing.step_us else None
    steps_per_s = job.steps_per_s if listing.status == job.status else None
    if listing.status in ("hung", "failed") and not job.imported and (job.step or listing.step):
        steps_per_s = 0.0
    elif listing.status == "finished" or job.step is None:
        steps_per_s = last_steps_per_s
    return {
        "job": job.name,
        "team": job.team or None,
        "status": listing.status,
        "world_size": job.world_size,
        "attempt": job.attempt,
        "attempts": listing.latest_attempt,
        "imported": job.imported,
        "started_us": job.started_us,
        "updated_us": job.updated_us,
        "step": job.step or listing.step,
        "steps_per_s": steps_per_s,
        "last_steps_per_s": last_steps_per_s,
    }
