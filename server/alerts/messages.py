"""Builds the webhook's messages: a plain JSON document, and the same in Slack's shape."""

import html
import re
from dataclasses import replace
from typing import Any

from rankwatch.protocol.endpoint import finding_page_url
from rankwatch.protocol.names import content_id, storable
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.findings import Finding, Record
from rankwatch.server.analysis.rules import finding_document
from rankwatch.server.store import Job, Transition
from rankwatch.server.store.availability import DatabaseOutage
from rankwatch.server.store.verdicts import to_json

Document = dict[str, Any]

_MAX_SLACK_CHARS = 3000  # of a section's text
_CUT_ENTITY = re.compile(r"&[a-z]*(?=…$)")


def describe(dashboard_url: str, transition: Transition, now_us: int) -> str:
    """The plain document for a finding that opens or closes, as JSON."""
    job, record = transition.job, transition.record
    if transition.event == "opened":  # it may have closed before it was ever saved
        record = replace(record, closed_us=None)
    url = finding_page_url(dashboard_url, job.name, job.attempt, record.id)
    key = (job.name, job.attempt, job.started_us, record.id, transition.event, now_us)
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
    message = {
        "id": f"{content_id(*map(str, key)):016x}",
        "event": "opened" if record.open else "closed",
        "job": job and job.name,
        "attempt": job and job.attempt,
        "status": job.status if job else "unknown",
        "world_size": job and job.world_size,
        "url": url,
        "finding": finding_document(record),
    }
    return to_json(message)


def for_slack(message: Document) -> Document:
    """Convert it for Slack. A job's text stays plain, so it cannot link or ping anyone."""
    finding = message["finding"]
    kind = finding["kind"].replace("_", " ")
    subject = message["job"] or "rankwatch"
    status = f" The job is {message['status']}." if message["job"] else ""
    if message["event"] == "opened":
        headline = f"🔴 {subject}: {kind}.{status}"
        paragraphs = [headline, finding["summary"], finding["advice"]]
    else:
        lasted = finding.get("lasted_s")  # a message that waits since an upgrade has none
        after = f" after {wording.duration(round(lasted) * 1e6)}" if lasted and lasted >= 1 else ""
        headline = f"🟢 {subject}: {kind} is over{after}.{status}"
        paragraphs = [headline, f"It was: {finding['summary']}"]
    texts: list[Document] = [
        {"type": "plain_text", "text": _escaped(each), "emoji": False}
        for each in paragraphs
        if each
    ]
    link = f"<{_escaped(message['url'])}|Open in rankwatch>"
    texts.append({"type": "mrkdwn", "text": link, "verbatim": True})
    return {
        "text": _escaped(" ".join(paragraphs[:2])),  # for notifications
        "mrkdwn": False,
        "unfurl_links": False,
        "blocks": [{"type": "section", "text": text} for text in texts],
    }


def _escaped(text: str) -> str:
    return _CUT_ENTITY.sub("", storable(html.escape(text, quote=False), _MAX_SLACK_CHARS))
