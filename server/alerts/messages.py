"""Builds a webhook's message as a plain JSON document."""

from dataclasses import replace

from rankwatch.protocol.endpoint import finding_page_url
from rankwatch.protocol.names import content_id
from rankwatch.server.analysis.findings import Finding, Record
from rankwatch.server.analysis.rules import finding_document
from rankwatch.server.store import Job, Transition
from rankwatch.server.store.availability import DatabaseOutage
from rankwatch.server.store.verdicts import to_json


def describe(dashboard_url: str, transition: Transition, now_us: int) -> str:
    """The plain document for a finding that opens, closes or has its job killed, as JSON."""
    job, record = transition.job, transition.record
    if transition.event == "opened":  # it may have closed before it was ever saved
        record = replace(record, closed_us=None)
    url = finding_page_url(dashboard_url, job.name, job.attempt, record.id, job.team)
    key = (job.team, job.name, job.attempt, job.started_us, record.id, transition.event, now_us)
    return _document(key, url, job, record)


def describe_outage(dashboard_url: str, outage: DatabaseOutage, closed_us: int | None) -> str:
    """The same document for an outage of the database, which concerns every job."""
    finding = Finding(
        kind="outage",
        halts=False,
        culprits=[],
        summary=f"The server cannot use its database, so no job is watched: {outage.cause}.",
        advice="If its disk is full, free some space or delete a job. Agents keep their events.",
        evidence={"cause": outage.cause},
    )
    record = Record(id=0, finding=finding, opened_us=outage.began_us, closed_us=closed_us)
    key = (dashboard_url, outage.began_us, "opened" if record.open else "closed")
    return _document(key, dashboard_url, None, record)


def _document(key: tuple[object, ...], url: str, job: Job | None, record: Record) -> str:
    opening = "killed" if "kill" in record.finding.evidence else "opened"
    message = {
        "id": f"{content_id(*map(str, key)):016x}",
        "event": opening if record.open else "closed",
        "job": job and job.name,
        "team": job.team or None if job else None,
        "attempt": job and job.attempt,
        "status": job.status if job else "unknown",
        "world_size": job and job.world_size,
        "url": url,
        "finding": finding_document(record),
    }
    return to_json(message)
