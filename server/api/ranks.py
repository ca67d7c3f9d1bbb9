"""What is known of each rank: its process, and how long it took to connect."""

from rankwatch.protocol.facts import Connection, Ending, Group, Process
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.api import schemas
from rankwatch.server.decoding import state_of
from rankwatch.server.store import Job, Reader


def read_ranks(reader: Reader, job: Job) -> schemas.RankList:
    processes = {each.fact.rank: each.fact for each in reader.facts_of(job.id, Process)}
    ranks: dict[int, schemas.Rank] = {}
    for stream in reader.streams(job.id):
        pulses = state_of(stream).pulses[["rank", "joined", "activity", "step", "operations"]]
        for rank, joined, activity, step, operations in pulses.tolist():
            if rank in ranks and not joined:
                continue
            process = processes.get(rank)
            ranks[rank] = schemas.Rank(
                rank=rank,
                host=process.host if process else stream.host,
                pid=process.pid if process else None,
                joined=bool(joined),
                hook=process.hook if process else None,
                activity=Activity(activity).word,
                step=step,
                operations=operations,
                versions=process.versions if process else {},
                settings=process.settings if process else {},
            )
    return schemas.RankList(ranks=[ranks[rank] for rank in sorted(ranks)])


def read_connections(reader: Reader, job: Job, rank: int | None) -> schemas.ConnectionList:
    groups = {each.fact.id: each.fact for each in reader.facts_of(job.id, Group)}
    streams = {stream.stream: stream for stream in reader.streams(job.id)}
    exits_us = {each.fact.rank: each.fact.exited_us for each in reader.facts_of(job.id, Ending)}
    connections = []
    for stored in reader.facts_of(job.id, Connection):
        fact, stream = stored.fact, streams[stored.stream]
        if rank is not None and fact.rank != rank:
            continue
        state, duration_ms = fact.state, fact.duration_ns / 1e6
        if state == "started":
            exit_us = exits_us.get(fact.rank)
            state = "unknown" if exit_us else "started"
            duration_ms = max(0, (exit_us or stream.taken_us) - fact.started_us) / 1e3
        group = groups.get(fact.group)
        connections.append(
            schemas.Connection(
                rank=fact.rank,
                group=group.name if group else None,
                phase=fact.phase,
                state=state,
                duration_ms=duration_ms,
                host=stream.host,
                members=group.members if group else None,
                started_us=fact.started_us + stored.offset_us,
                error=fact.error or None,
            )
        )
    connections.sort(key=lambda each: (each.rank, each.started_us))
    return schemas.ConnectionList(connections=connections)
