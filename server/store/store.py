"""The store's front: each method is one transaction, and is safe to call from any thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from rankwatch.server.analysis.findings import Record, Verdict
from rankwatch.server.counters import Counters
from rankwatch.server.delivery import Delivery
from rankwatch.server.store.attempts import attempt_for, open_attempt
from rankwatch.server.store.database import Database, lock_name
from rankwatch.server.store.errors import OpenError, UnavailableError
from rankwatch.server.store.ingest import write_delivery
from rankwatch.server.store.reader import Reader
from rankwatch.server.store.rows import Job, Receipt, Transition
from rankwatch.server.store.upgrade import upgrade
from rankwatch.server.store.verdicts import write_verdict


class Store:
    """Every method raises UnavailableError while the database cannot serve it."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.counters = Counters()
        # Each is called inside the transaction that saves the change, so it hears of it once.
        self.transition_listeners: list[Callable[[sa.Connection, Transition], None]] = []

    @classmethod
    def open(cls, location: str) -> "Store":
        """Open a path or a URL, creating or upgrading its schema. Raises OpenError."""
        database = Database(location)
        try:
            upgrade(database)
            database.use_write_ahead_log()
        except (UnavailableError, UnicodeError) as error:
            database.close()
            raise OpenError(f"cannot open the database {database.name}: {error}") from None
        except BaseException:
            database.close()
            raise
        return cls(database)

    def close(self) -> None:
        self.database.close()

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        with self.database.reading() as connection:
            yield Reader(connection)

    def ingest(self, delivery: Delivery, received_us: int) -> Receipt:
        """Store all of a delivery or, on any error, none of it."""
        with self.database.writing() as connection:
            job_id = attempt_for(connection, delivery, received_us)
            return write_delivery(connection, job_id, delivery, received_us)

    def save_verdict(
        self,
        job_id: int,
        verdict: Verdict,
        position: int,
        *,
        settle: bool = False,
        saved: Sequence[Record] = (),
    ) -> bool:
        """Save a verdict on the data up to `position`, skipping the records already `saved`.

        Returns whether the job is now settled, which it is not if more data came meanwhile.
        """
        with self.database.writing() as connection:
            job, transitions = write_verdict(connection, job_id, verdict, position, settle, saved)
            for transition in transitions:
                for listener in self.transition_listeners:
                    listener(connection, transition)
        return job is not None and job.settled

    def import_job(self, deliveries: Sequence[Delivery], verdict: Verdict) -> Job:
        """Store a new attempt whole, with a verdict that the monitor leaves alone.

        The deliveries share a job and a world size. Each is taken to arrive at its `sent_epoch_us`.
        """
        origin, clock = deliveries[0].origin, deliveries[0].clock
        with self.database.writing() as connection:
            lock_name(connection, origin.job)
            reported_us = clock.taken_us + clock.sent_epoch_us - clock.sent_us
            job_id = open_attempt(connection, origin, reported_us, imported=True)
            for delivery in deliveries:
                write_delivery(connection, job_id, delivery, delivery.clock.sent_epoch_us)
            job, _ = write_verdict(connection, job_id, verdict, 0, False, ())
        assert job is not None
        return job
