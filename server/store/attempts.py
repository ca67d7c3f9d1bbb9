"""Decides which attempt of a job each stream belongs to, and has its batches written there."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from rankwatch.protocol.batch import Origin
from rankwatch.server.clock import estimate_offset
from rankwatch.server.store.admission import Admission
from rankwatch.server.store.arrivals import take_ticket
from rankwatch.server.store.database import lock_name, search_by_index
from rankwatch.server.store.errors import ConflictError
from rankwatch.server.store.ingest import AttemptWriter, flush_together, lock_streams
from rankwatch.server.store.jobs import is_named
from rankwatch.server.store.rows import Job, ValidBatch, WriteResult
from rankwatch.server.store.schema import deleted_attempts, jobs, streams

ReceivedBatch = tuple[ValidBatch, int]  # with the time at which it was received
JobName = tuple[str, str]  # with its team

_FIRST_VERDICT_US = 15_000_000  # how long `starting` holds if no monitor takes the attempt
# This lock is shared, and only keeps the attempt from being deleted.
_WATCHED = (
    sa.select(jobs).where(jobs.c.imported == sa.false()).with_for_update(read=True, key_share=True)
)
_UNSETTLED = _WATCHED.where(
    jobs.c.name.in_(sa.bindparam("names", expanding=True)), jobs.c.settled == sa.false()
)
_NAMESAKES = _WATCHED.where(
    jobs.c.name == sa.bindparam("name"), jobs.c.team == sa.bindparam("team")
)
_WITH_STREAMS = _NAMESAKES.where(
    sa.exists().where(
        streams.c.job_id == jobs.c.id, streams.c.stream.in_(sa.bindparam("streams", expanding=True))
    )
)
_LATEST_OF_LAUNCH = (
    _NAMESAKES.where(jobs.c.launch == sa.bindparam("launch"))
    .where(jobs.c.world_size == sa.bindparam("size"))
    .order_by(jobs.c.attempt.desc())
    .limit(1)
)


class UnknownStreamsError(Exception):
    """The transaction must begin again, with the locks on these names."""

    def __init__(self, names: set[JobName]) -> None:
        self.names = names


def write_batches(
    connection: sa.Connection, received: Sequence[ReceivedBatch], locked: set[JobName]
) -> list[WriteResult | ConflictError]:
    """Write batches, under the locks of their own streams and of the names in `locked`.

    Only a stream that no unsettled attempt has needs its job's name locked. Names are locked
    before rows, so this raises UnknownStreamsError if it finds that one is missing.
    """
    search_by_index(connection)
    for name, _ in sorted(locked):  # all servers lock in one order
        lock_name(connection, name)
    attempts = _Attempts(connection, received, locked)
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


class _Attempts:
    """Routes batches to their attempts, within one transaction."""

    def __init__(
        self, connection: sa.Connection, received: Sequence[ReceivedBatch], locked: set[JobName]
    ) -> None:
        self._connection = connection
        self._admissions: dict[int, Admission] = {}
        self._latest: dict[tuple[JobName, str, int], AttemptWriter | None] = {}  # by launch, size
        self._added: dict[int, list[tuple[ValidBatch, int]]] = defaultdict(list)  # with offsets
        expected: dict[JobName, set[str]] = defaultdict(set)
        for batch, _ in received:
            expected[batch.origin.job, batch.team].add(batch.origin.stream)

        found = self._candidates(expected, locked)
        wanted = {job.id: expected[job.name, job.team] for job in found.values()}
        rows = lock_streams(connection, wanted)
        for row in rows:
            job = found[row.job_id]
            expected[job.name, job.team].discard(row.stream)
        if missing := {name for name, unknown in expected.items() if unknown} - locked:
            raise UnknownStreamsError(missing)

        # After the locks, so that a stream's positions rise, and its wait holds nobody back.
        job_ids = sorted({row.job_id for row in rows})
        after = take_ticket(connection, job_ids) if job_ids else None
        self._writers = {each: AttemptWriter(connection, found[each], after) for each in job_ids}
        self._writer_of_stream: dict[tuple[str, str, str], AttemptWriter] = {}
        for row in rows:
            writer = self._writers[row.job_id]
            writer.streams[row.stream] = row
            self._writer_of_stream[writer.job.name, writer.job.team, row.stream] = writer

    def add(self, batch: ValidBatch, received_us: int) -> WriteResult:
        key = batch.origin.job, batch.team, batch.origin.stream
        writer = self._writer_of_stream.get(key)
        if writer is None:
            writer = self._writer_of_stream[key] = self._attempt_for(batch, received_us)
        result = writer.add(batch, received_us)
        self._added[result.job_id].append((batch, result.offset_us))
        return result

    def flush(self) -> None:
        flush_together(self._connection, self._writers.values())

    def _candidates(
        self, expected: dict[JobName, set[str]], locked: set[JobName]
    ) -> dict[int, Job]:
        """The attempts that may hold these streams, by id."""
        execute = self._connection.execute
        rows: list[sa.Row[tuple[object, ...]]] = []
        if names := [name for name, _ in expected.keys() - locked]:
            rows += execute(_UNSETTLED, {"names": names})
        # A name can have thousands of old attempts, so they are searched only as a last resort.
        for name, team in locked:
            wanted = {"name": name, "team": team, "streams": list(expected[name, team])}
            rows += execute(_WITH_STREAMS, wanted)
        return {job.id: job for job in map(Job.from_row, rows) if (job.name, job.team) in expected}

    def _attempt_for(self, batch: ValidBatch, received_us: int) -> AttemptWriter:
        """The attempt of a new stream, which is opened if need be."""
        origin = batch.origin
        offset_us = estimate_offset(batch.clock, received_us, None).value_us
        launch = ((origin.job, batch.team), origin.launch, origin.world_size)
        if launch not in self._latest:
            self._latest[launch] = self._latest_stored(batch)
        writer = self._latest[launch]
        if writer is None or not self._admission(writer.job).admits(batch, offset_us):
            reported_us = batch.clock.taken_us + offset_us
            job = open_attempt(self._connection, origin, batch.team, reported_us)
            writer = AttemptWriter(self._connection, job)  # nobody else sees it yet
            self._latest[launch] = self._writers[job.id] = writer
        return writer

    def _latest_stored(self, batch: ValidBatch) -> AttemptWriter | None:
        origin = batch.origin
        wanted = {"name": origin.job, "launch": origin.launch, "size": origin.world_size}
        row = self._connection.execute(_LATEST_OF_LAUNCH, wanted | {"team": batch.team}).first()
        if row is None:
            return None
        job = Job.from_row(row)
        if job.id not in self._writers:
            after = take_ticket(self._connection, [job.id])
            self._writers[job.id] = AttemptWriter(self._connection, job, after)
        return self._writers[job.id]

    def _admission(self, job: Job) -> Admission:
        if job.id not in self._admissions:
            self._admissions[job.id] = Admission(self._connection, job)
        admission = self._admissions[job.id]
        for batch, offset_us in self._added.pop(job.id, ()):
            admission.include(batch, offset_us)
        return admission
