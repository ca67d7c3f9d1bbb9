"""Sums an attempt up. An ended one is summed up once and stored; a live one, at each request."""

from contextlib import suppress

from rankwatch.server.history.faults import Placement, find_host_faults
from rankwatch.server.history.losses import find_losses, is_restart, restart_began_us
from rankwatch.server.rollups.query import RollupQuery
from rankwatch.server.store import Job, Reader, Store, UnavailableError
from rankwatch.server.store.removal import Remover
from rankwatch.server.store.summaries import AttemptSummary, save_summary

_FOREVER_US = 1 << 62
_LONGEST_RESTART_US = 3_600_000_000
_COARSE_BIN_US = 60_000_000


def summarize(reader: Reader, job: Job, *, with_hosts: bool = True) -> AttemptSummary:
    records = reader.jobs.history(job.id)
    started_us, resumed_us = job.started_us, None
    previous = None if job.imported else reader.summaries.previous_attempt(job)
    if previous is not None and is_restart(job, previous):
        started_us = restart_began_us(job, previous)
        resumed_us = _resumed_us(reader, job, previous)
    placement = Placement(job.world_size, reader.summaries.placement(job.id) if with_hosts else [])
    return AttemptSummary(
        id=job.id,
        team=job.team,
        name=job.name,
        attempt=job.attempt,
        imported=job.imported,
        world_size=job.world_size,
        started_us=started_us,
        ended_us=job.updated_us,
        losses=[] if job.imported else find_losses(records, started_us, job.updated_us, resumed_us),
        faults=find_host_faults(job, placement, records) if with_hosts else [],
        hosts=placement.hosts,
    )


def _resumed_us(reader: Reader, job: Job, previous: Job) -> int:
    """When a restart made its first step or, in a job without steps, its first call."""
    rollups = RollupQuery(reader, job)
    level = rollups.level_for(job.first_event_us, _COARSE_BIN_US)
    window = job.first_event_us, job.first_event_us + _LONGEST_RESTART_US
    marks = (each for part in rollups.stored_parts(level, *window, "marks") for each in part.marks)
    if steps := [each.steps for each in marks if len(each.steps)]:
        return min(int((each["at_us"] - each["total_us"]).min()) for each in steps)
    if previous.step and not job.step and job.status != "finished":  # it has yet to step
        return min(job.updated_us, job.started_us + _LONGEST_RESTART_US)
    parts = rollups.stored_parts(level, *window, "totals")
    ranks = (each.ranks for part in parts for each in part.totals if len(each.ranks))
    return min((int(each["first_us"].min()) for each in ranks), default=job.started_us)


def read_summaries(
    reader: Reader,
    since_us: int = 0,
    until_us: int = _FOREVER_US,
    team: str | None = None,
    name: str | None = None,
    *,
    with_hosts: bool = False,
) -> list[AttemptSummary]:
    """Of the attempts that touch a period, deleted ones included."""
    stored = reader.summaries.stored(since_us, until_us, team, name, with_hosts=with_hosts)
    found = {each.id: each for each in stored}
    for job in reader.summaries.unsummarized(since_us, team, name):
        found[job.id] = summarize(reader, job, with_hosts=with_hosts)
    return list(found.values())


def store_summaries(store: Store, limit: int) -> None:
    """Stores the summaries of some ended attempts that have none, as after an upgrade."""
    with store.reading() as reader:
        ended = [job for job in reader.summaries.unsummarized() if job.settled][:limit]
        made = [(job, summarize(reader, job)) for job in ended]
    for job, summary in made:
        save_summary(store.database, job, summary)


def delete_attempt(store: Store, remover: Remover, job: Job) -> bool:
    """Deletes an attempt, and keeps its summary without the name. False if it has changed."""
    with store.reading() as reader:
        # The next attempt's restart is measured from this one's end.
        lacking = reader.summaries.unsummarized(0, job.team, job.name)
        pair = [each for each in lacking if each.attempt >= job.attempt][:2]
        made = [(each, summarize(reader, each)) for each in pair]
    with suppress(UnavailableError):  # on a full disk, deleting must still work
        for each, summary in made:
            save_summary(store.database, each, summary)
    return remover.delete(job)
