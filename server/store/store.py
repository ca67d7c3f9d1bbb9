"""The store's front: each method is one transaction, and is safe to call from any thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np

from rankwatch.protocol.names import storable
from rankwatch.server.analysis.findings import Record, Verdict
from rankwatch.server.delivery import Delivery
from rankwatch.server.store.database import Database, upsert
from rankwatch.server.store.errors import OpenError, UnavailableError
from rankwatch.server.store.ingest import write_delivery
from rankwatch.server.store.reader import Reader
from rankwatch.server.store.rows import Receipt
from rankwatch.server.store.schema import findings, jobs
from rankwatch.server.store.upgrade import upgrade

_MAX_LINE_CHARS = 4096


class Store:
    """Every method raises UnavailableError while the database cannot serve it."""

    def __init__(self, database: Database) -> None:
        self._database = database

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
        self._database.close()

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        with self._database.reading() as connection:
            yield Reader(connection)

    def ingest(self, delivery: Delivery, received_us: int) -> Receipt:
        """Store all of a delivery or, on any error, none of it."""
        with self._database.writing() as connection:
            return write_delivery(connection, delivery, received_us)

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
        rows = [
            {
                "job_id": job_id,
                "id": record.id,
                "place": place,
                "kind": record.finding.kind,
                "opened_us": record.opened_us,
                "closed_us": record.closed_us,
                "body": msgspec.json.encode(record.finding, enc_hook=_from_numpy).decode(),
            }
            for place, record in enumerate(verdict.records)
            if place >= len(saved) or record != saved[place]
        ]
        top = next((record.finding for record in verdict.records if record.open), None)
        update = jobs.update().values(
            status=verdict.status,
            note=storable(verdict.note, _MAX_LINE_CHARS),
            summary=storable(top.summary, _MAX_LINE_CHARS) if top else None,
            judged_position=position,
            settled=jobs.c.position == position if settle else False,
        )
        with self._database.writing() as connection:
            settled = connection.scalar(update.where(jobs.c.id == job_id).returning(jobs.c.settled))
            if rows:
                connection.execute(upsert(connection.dialect.name, findings), rows)
        return bool(settled)


def _from_numpy(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise NotImplementedError(f"evidence cannot hold a {type(value).__name__}")
