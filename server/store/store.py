"""The store's transactions. Each method is one, and is safe to call from any thread."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

from rankwatch.server import clock
from rankwatch.server.analysis.findings import Record, Verdict
from rankwatch.server.incidents import IncidentLog
from rankwatch.server.store.arrivals import oldest_unpublished, publish
from rankwatch.server.store.attempts import (
    JobName,
    ReceivedBatch,
    UnknownStreamsError,
    open_attempt,
    write_batches,
)
from rankwatch.server.store.database import Database, allow_idling, lock_name
from rankwatch.server.store.errors import (
    ConflictError,
    OpenError,
    UnavailableError,
)
from rankwatch.server.store.incidents import write_incidents
from rankwatch.server.store.ingest import AttemptWriter
from rankwatch.server.store.jobs import Freshness
from rankwatch.server.store.metadata_cache import MetadataCache
from rankwatch.server.store.range_summaries import SummaryOf, delete_summaries, write_summaries
from rankwatch.server.store.reader import Reader
from rankwatch.server.store.rows import Job, Steps, ValidBatch, WriteResult
from rankwatch.server.store.segments.loader import PATIENCE_S, BlockLoader
from rankwatch.server.store.segments.objects import ObjectStore
from rankwatch.server.store.upgrade import upgrade
from rankwatch.server.store.verdicts import write_verdict
from rankwatch.server.store.webhook_outbox import BodyOf, add_messages


class Store:
    """Reads and writes jobs. Any method raises UnavailableError while the database is away."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.metadata_cache = MetadataCache()
        self.objects: ObjectStore | None = None  # set by --blocks
        self.outbox_body: BodyOf | None = None  # if set, each saved transition queues messages
        self.has_own_webhook = False  # whether one goes to the server's, besides the team's

    @classmethod
    def open(cls, location: str) -> "Store":
        """Open a path or a URL, creating or upgrading its schema. Raises OpenError."""
        database = Database(location)
        try:
            _upgrade_with_reserve(database)
            database.use_write_ahead_log()
            database.keep_reserve()
        except (UnavailableError, UnicodeError) as error:
            database.close()
            raise OpenError(f"cannot open the database {database.name}: {error}") from None
        except BaseException:
            database.close()
            raise
        return cls(database)

    def close(self) -> None:
        if self.objects is not None:
            self.objects.close()
        self.database.close()

    @contextmanager
    def reading(self, patience_s: float = PATIENCE_S) -> Iterator[Reader]:
        """A reader that waits for the object store for `patience_s` in all."""
        with self.database.reading() as connection:
            yield Reader(
                connection, self.freshness(), self.block_loader(patience_s), self.metadata_cache
            )

    def block_loader(self, patience_s: float = PATIENCE_S) -> BlockLoader:
        return BlockLoader(self.database, self.objects, patience_s)

    def freshness(self) -> Freshness:
        outage = self.database.availability.outage
        return Freshness(clock.now_us(), outage.cause if outage else None)

    def save_incidents(self, log: IncidentLog) -> None:
        """Add the log's pending incidents to their attempts. Only one thread may call this."""
        if pending := log.pending():
            with self.database.writing() as connection:
                write_incidents(connection, pending)
            log.mark_saved(pending)

    def ingest(
        self, received: Sequence[ReceivedBatch], summary_of: SummaryOf | None = None
    ) -> list[WriteResult | ConflictError]:
        """Store batches in their order, each with its time of arrival. On an error none stays.

        An attempt's batches get one unbroken range of positions. What `summary_of` returns for
        them is committed with them; see range_summaries.py.
        """
        locked: set[JobName] = set()
        outcomes = None
        while outcomes is None:
            try:
                with self.database.writing() as connection:
                    outcomes = write_batches(connection, received, locked)
                    if summary_of is not None:
                        write_summaries(connection, outcomes, summary_of)
            except UnknownStreamsError as error:
                locked |= error.names
        if not self.database.is_sqlite:
            with suppress(UnavailableError):  # the batches are safe, and the next call shows them
                publish(self.database)
        return outcomes

    def publish_arrivals(self) -> dict[int, int]:
        """Move the attempts' positions over what `ingest` had to leave; see arrivals.py.

        Returns the first position that was waiting, for each attempt that had one.
        """
        waiting = {} if self.database.is_sqlite else oldest_unpublished(self.database)
        if waiting:
            publish(self.database)
        return waiting

    def delete_range_summaries(self, job_id: int, until: int) -> None:
        delete_summaries(self.database, job_id, until)

    def save_verdict(
        self,
        job_id: int,
        verdict: Verdict,
        position: int,
        *,
        settle: bool = False,
        saved: Sequence[Record] = (),
        fencing_token: int | None = None,
        fresh_until_us: int | None = None,
        steps: Steps | None = None,
    ) -> bool:
        """Save a verdict on the data up to `position`, skipping the records already `saved`.

        Returns whether the job is now settled, which it is not if more data came meanwhile.
        Raises SupersededError if the job is gone, or has another fencing token.
        """
        with self.database.writing() as connection:
            job, transitions = write_verdict(
                connection,
                job_id,
                verdict,
                position,
                settle,
                saved,
                fencing_token,
                fresh_until_us,
                steps,
            )
            if self.outbox_body is not None:
                for transition in transitions:
                    add_messages(connection, transition, self.outbox_body, self.has_own_webhook)
        return job.settled

    def import_job(self, batches: Iterable[ValidBatch], verdict: Verdict) -> Job:
        """Store a new attempt whole, with a verdict that the monitor leaves alone.

        The batches share a job and a world size. Each is taken to arrive at its `sent_epoch_us`.
        """
        rest = iter(batches)
        first = next(rest)
        origin, times = first.origin, first.clock
        with self.database.writing() as connection:
            allow_idling(connection)
            lock_name(connection, origin.job)
            reported_us = times.taken_us + times.sent_epoch_us - times.sent_us
            opened = open_attempt(connection, origin, first.team, reported_us, imported=True)
            writer = AttemptWriter(connection, opened)
            for batch in chain([first], rest):
                writer.add(batch, batch.clock.sent_epoch_us)
                writer.flush()
            job, _ = write_verdict(connection, opened.id, verdict, 0, False, ())
        return job


def _upgrade_with_reserve(database: Database) -> None:
    """Even to open a database, SQLite needs some room on its disk."""
    try:
        upgrade(database)
    except UnavailableError as error:
        if database.reserve_file is None or "disk" not in str(error):
            raise
        database.reserve_file.release(margin=True)
        upgrade(database)
