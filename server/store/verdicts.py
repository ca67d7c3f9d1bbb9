"""Writes a verdict, and tells which findings it opens and closes."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from rankwatch.protocol.names import storable
from rankwatch.server.analysis.findings import Record, Verdict
from rankwatch.server.store.database import upsert
from rankwatch.server.store.errors import SupersededError
from rankwatch.server.store.jobs import read_records
from rankwatch.server.store.rows import Job, Steps, Transition
from rankwatch.server.store.schema import arrivals, findings, jobs

_MAX_LINE_CHARS = 4096


def to_json(document: object) -> str:
    """Encode a finding or a message. Evidence may hold NumPy's numbers and arrays."""
    return msgspec.json.encode(document, enc_hook=lambda numbers: numbers.tolist()).decode()


def write_verdict(
    connection: sa.Connection,
    job_id: int,
    verdict: Verdict,
    position: int,
    settle: bool,
    saved: Sequence[Record],
    fencing_token: int | None = None,
    fresh_until_us: int | None = None,
    steps: Steps | None = None,
) -> tuple[Job, list[Transition]]:
    """Returns the job as it now is, and the transitions. See `Store.save_verdict`."""
    top = next((record.finding for record in verdict.records if record.open), None)
    has_read_all = (jobs.c.position == position) & ~sa.exists().where(arrivals.c.job_id == job_id)
    update = jobs.update().values(
        status=verdict.status,
        note=storable(verdict.note, _MAX_LINE_CHARS),
        summary=storable(top.summary, _MAX_LINE_CHARS) if top else None,
        judged_position=position,
        kill_order=to_json(verdict.kill_order) if verdict.kill_order else None,
        settled=has_read_all if settle else False,
    )
    if fresh_until_us is not None:
        update = update.values(fresh_until_us=fresh_until_us)
    if steps is not None:
        update = update.values(steps._asdict())
    if fencing_token is not None:
        update = update.where(jobs.c.fencing_token == fencing_token)
    row = connection.execute(update.where(jobs.c.id == job_id).returning(jobs)).first()
    if row is None:
        raise SupersededError("this server no longer monitors the job")
    job = Job.from_row(row)
    # A closed finding has no place, so a new finding does not move it.
    stored = {record.id: (place * record.open, record) for place, record in enumerate(saved)}
    placed = [(place * record.open, record) for place, record in enumerate(verdict.records)]
    changed = [
        (place, record) for place, record in placed if (place, record) != stored.get(record.id)
    ]
    if not changed:
        return job, []
    transitions = _transitions(connection, job, [record for _, record in changed])
    rows = [
        {
            "job_id": job_id,
            "id": record.id,
            "place": place,
            "kind": record.finding.kind,
            "opened_us": record.opened_us,
            "closed_us": record.closed_us,
            "body": to_json(record.finding),
        }
        for place, record in changed
    ]
    connection.execute(upsert(connection.dialect.name, findings), rows)
    return job, transitions


def _transitions(connection: sa.Connection, job: Job, records: list[Record]) -> list[Transition]:
    """A finding opens each time that its urgency rises. An expected pause has none."""
    query = sa.select(findings).where(findings.c.job_id == job.id)
    query = query.where(findings.c.id.in_([record.id for record in records]))
    stored = {each.id: each.finding.urgency * each.open for each in read_records(connection, query)}
    transitions = []
    for record in records:
        was, now = stored.get(record.id, 0), record.finding.urgency
        if now > was and (record.open or record.id not in stored):
            transitions.append(Transition(job, record, "opened"))
        if not record.open and (was or (now and record.id not in stored)):
            transitions.append(Transition(job, record, "closed"))
    return transitions
