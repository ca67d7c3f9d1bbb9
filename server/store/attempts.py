"""Decides which attempt of a job each stream belongs to, and has its batches written there."""

from collections.abc import Sequence

import sqlalchemy as sa

from rankwatch.protocol.batch import Origin
from rankwatch.server.clock import estimate_offset
from rankwatch.server.store.database import lock_name
from rankwatch.server.store.errors import ConflictError, UnavailableError
from rankwatch.server.store.ingest import STREAM_COLUMNS, AttemptWriter, StreamRow, ranks_in
from rankwatch.server.store.jobs import is_named
from rankwatch.server.store.rows import Job, ValidBatch, WriteResult
from rankwatch.server.store.schema import deleted_attempts, jobs, streams

ReceivedBatch = tuple[ValidBatch, int]  # with the time at which it was received

_FIRST_VERDICT_US = 15_000_000  # how long `starting` holds if no monitor takes the attempt
_LIVE_NAMESAKES = sa.and_(
    jobs.c.name == sa.bindparam("name"),
    jobs.c.team == sa.bindparam("team"),
    jobs.c.imported == sa.false(),
)
_STREAM_SEARCHES = [
    sa.select(*STREAM_COLUMNS).where(
        streams.c.job_id.in_(sa.select(jobs.c.id).where(_LIVE_NAMESAKES, among)),
        streams.c.stream.in_(sa.bindparam("streams", expanding=True)),
    )
    # A name can have thousands of old attempts, so they are searched only as a last resort.
    for among in (jobs.c.settled == sa.false(), sa.true())
]
_LATEST_OF_LAUNCH = (
    sa.select(jobs.c.id)
    .where(_LIVE_NAMESAKES)
    .where(jobs.c.launch == sa.bindparam("launch"), jobs.c.world_size == sa.bindparam("size"))
    .order_by(jobs.c.attempt.desc())
    .limit(1)
)
_LOCK_JOB = sa.select(jobs).where(jobs.c.id == sa.bindparam("id")).with_for_update(key_share=True)


def write_batches(
    connection: sa.Connection, name: str, team: str, received: Sequence[ReceivedBatch]
) -> list[WriteResult | ConflictError]:
    """Write batches that all have this job name and team."""
    lock_name(connection, name)  # the hosts of a launch all arrive at once
    attempts = _Attempts(connection, name, team, {batch.origin.stream for batch, _ in received})
    outcomes: list[WriteResult | ConflictError] = []
    for batch, received_us in received:
        try:
            outcomes.append(attempts.add(batch, received_us))
        except ConflictError as error:
            outcomes.append(error)
    attempts.flush()
    return outcomes


def open_attempt(
    connection: sa.Connection,
    origin: Origin,
    team: str,
    reported_us: int,
    *,
    imported: bool = False,
) -> Job:
    """Insert a job's next attempt. The caller holds the lock on the job's name."""
    named = is_named(origin.job, team)
    attempts = connection.scalar(sa.select(sa.func.max(jobs.c.attempt)).where(named)) or 0
    deleted = sa.select(deleted_attempts.c.attempt).where(
        deleted_attempts.c.name == origin.job, deleted_attempts.c.team == team
    )
    attempts = max(attempts, connection.scalar(deleted) or 0)
    opening = jobs.insert().values(
        team=team,
        name=origin.job,
        attempt=attempts + 1,
        launch=origin.launch,
        world_size=origin.world_size,
        status="starting",
        note="",
        started_us=reported_us,
        first_event_us=reported_us,
        updated_us=reported_us,
        position=0,
        judged_position=0,
        settled=False,
        imported=imported,
        fencing_token=0,
        fresh_until_us=reported_us + _FIRST_VERDICT_US,
    )
    return Job.from_row(connection.execute(opening.returning(jobs)).one())


class _AttemptRanks:
    """An attempt's ranks and first exit so far, which tell a further host from a restart."""

    def __init__(self, connection: sa.Connection, writer: AttemptWriter) -> None:
        self._ranks: set[int] = set()
        self._first_exit_us: int | None = None
        query = sa.select(*STREAM_COLUMNS).where(streams.c.job_id == writer.job.id)
        for values in connection.execute(query).all():
            self.include(StreamRow(*values))
        for row in writer.streams.values():
            self.include(row)

    def include(self, row: StreamRow) -> None:
        self._ranks |= ranks_in(row.ranks)
        if row.first_exit_us is not None:
            exit_us = row.first_exit_us + row.offset_us
            self._first_exit_us = min(exit_us, self._first_exit_us or exit_us)

    def admits(self, batch: ValidBatch, offset_us: int) -> bool:
        """Whether a new stream belongs here. A restart repeats a rank, or began after an exit."""
        start_us, exit_us = batch.first_start_us, self._first_exit_us
        if start_us is not None and exit_us is not None and exit_us < start_us + offset_us:
            return False
        return self._ranks.isdisjoint(batch.joined_ranks)


class _Attempts:
    """Routes batches to the attempts of one job name, within one transaction."""

    def __init__(self, connection: sa.Connection, name: str, team: str, expected: set[str]) -> None:
        self._connection = connection
        self._named = {"name": name, "team": team}
        self._writers: dict[int, AttemptWriter] = {}
        self._writer_of_stream: dict[str, AttemptWriter] = {}
        self._ranks_by_job: dict[int, _AttemptRanks] = {}
        self._latest: dict[tuple[str, int], int | None] = {}  # by launch and world size
        for query in _STREAM_SEARCHES:
            if unknown := list(expected - self._writer_of_stream.keys()):
                for values in connection.execute(query, self._named | {"streams": unknown}).all():
                    row = StreamRow(*values)
                    writer = self._writer_of_stream[row.stream] = self._writer(row.job_id)
                    writer.streams[row.stream] = row

    def add(self, batch: ValidBatch, received_us: int) -> WriteResult:
        stream = batch.origin.stream
        writer = self._writer_of_stream.get(stream)
        if writer is None:
            writer = self._writer_of_stream[stream] = self._attempt_for(batch, received_us)
        receipt = writer.add(batch, received_us)
        if (ranks := self._ranks_by_job.get(writer.job.id)) is not None:
            ranks.include(writer.streams[stream])
        return receipt

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def _writer(self, job_id: int) -> AttemptWriter:
        if job_id not in self._writers:
            row = self._connection.execute(_LOCK_JOB, {"id": job_id}).first()
            if row is None:
                raise UnavailableError("a job was deleted while its batch was being stored")
            self._writers[job_id] = AttemptWriter(self._connection, Job.from_row(row))
        return self._writers[job_id]

    def _attempt_for(self, batch: ValidBatch, received_us: int) -> AttemptWriter:
        """The attempt of a new stream, which is opened if need be."""
        connection, origin = self._connection, batch.origin
        offset_us = estimate_offset(batch.clock, received_us, None).value_us
        launch = (origin.launch, origin.world_size)
        if launch not in self._latest:
            wanted = self._named | {"launch": origin.launch, "size": origin.world_size}
            self._latest[launch] = connection.scalar(_LATEST_OF_LAUNCH, wanted)
        if (latest := self._latest[launch]) is not None:
            writer = self._writer(latest)
            if latest not in self._ranks_by_job:
                self._ranks_by_job[latest] = _AttemptRanks(connection, writer)
            if self._ranks_by_job[latest].admits(batch, offset_us):
                return writer
        job = open_attempt(connection, origin, batch.team, batch.clock.taken_us + offset_us)
        self._latest[launch] = job.id
        return self._writer(job.id)
