"""The list of jobs, and each job's health and findings."""

from typing import Any

from rankwatch.protocol.names import format_ranks
from rankwatch.server.analysis.findings import Kind, Record
from rankwatch.server.api import schemas
from rankwatch.server.api.parameters import cursor_numbers
from rankwatch.server.store import Job, Reader
from rankwatch.server.store.catalog import JobQuery, Listing


def read_jobs(reader: Reader, query: JobQuery, cursor: str | None, limit: int) -> schemas.JobList:
    after = None
    if cursor:
        urgency, job_id = cursor_numbers(cursor, 2)
        after = urgency, job_id
    found = reader.catalog.listings(query, after, limit + 1)
    page = found[:limit]
    tops = reader.catalog.top_findings([each.job.id for each in page if each.job.summary])
    summaries = []
    for listing in page:
        top = tops.get(listing.job.id)
        summaries.append(
            schemas.JobSummary(
                **_heading(listing),
                summary=listing.job.summary,
                kind=top.kind if top else None,
                culprits=format_ranks(top.culprits) if top else "",
            )
        )
    return schemas.JobList(
        jobs=summaries,
        total=reader.catalog.count(query),
        next_cursor=f"{page[-1].urgency}-{page[-1].job.id}" if len(found) > limit else None,
    )


def read_health(reader: Reader, job: Job) -> schemas.Health:
    dropped = reader.dropped(job.id)
    return schemas.Health(
        **_heading(reader.catalog.listing(job.id)),
        note=job.note,
        dropped_events=sum(dropped.values()),
        dropped_by_reason=dropped,
        findings=[_finding(record) for record in reader.records(job.id)],
    )


def read_findings(
    reader: Reader,
    job: Job,
    *,
    kind: Kind | None,
    is_open: bool | None,
    culprit: int | None,
    cursor: str | None,
    limit: int,
) -> schemas.FindingPage:
    records = [
        record
        for record in sorted(reader.records(job.id), key=lambda record: -record.id)
        if kind in (None, record.finding.kind)
        and is_open in (None, record.open)
        and (culprit is None or culprit in record.finding.culprits)
    ]
    total = len(records)
    if cursor:
        (last_id,) = cursor_numbers(cursor, 1)
        records = [record for record in records if record.id < last_id]
    return schemas.FindingPage(
        findings=[_finding(record) for record in records[:limit]],
        total=total,
        next_cursor=str(records[limit - 1].id) if len(records) > limit else None,
    )


def _finding(record: Record) -> schemas.Finding:
    return schemas.Finding(
        **vars(record.finding),
        id=record.id,
        open=record.open,
        opened_us=record.opened_us,
        closed_us=record.closed_us,
    )


def _heading(listing: Listing) -> dict[str, Any]:
    job = listing.job
    return {
        "job": job.name,
        "status": job.status,
        "world_size": job.world_size,
        "attempt": job.attempt,
        "attempts": listing.latest_attempt,
        "imported": job.imported,
        "started_us": job.started_us,
        "updated_us": job.updated_us,
        "step": listing.step,
        "steps_per_s": 1e6 / listing.step_us if listing.step_us else None,
    }
