"""Connections and transactions, and all that differs between SQLite and PostgreSQL."""

import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from rankwatch.server.store.availability import Availability
from rankwatch.server.store.errors import OpenError, UnavailableError
from rankwatch.server.store.location import describe, parse_location
from rankwatch.server.store.process_lock import ProcessLock
from rankwatch.server.store.reserve import ReserveFile, fill_table
from rankwatch.server.store.schema import reserve

_WAIT_S = 5  # for a lock or a connection; then the caller is told to come back
_CHECKPOINT_WAIT_MS = 100  # for readers; the next write tries again
_PROBE_ROWS = 100
_POOL_SIZE = 16
_LOCK_SPACE = 0x72776368  # keeps our advisory locks apart from other programs'

# The second frees the locks of a replica that froze in the middle of a transaction.
_SET_TIMEOUTS = (
    f"SELECT set_config('lock_timeout', '{_WAIT_S}s', true), "
    f"set_config('idle_in_transaction_session_timeout', '{_WAIT_S + 1}s', true)"
)


class Database:
    def __init__(self, location: str) -> None:
        self._url = parse_location(location)
        self.name = describe(self._url)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        # SQLite's own lock is polled with growing sleeps, which starves some of many writers.
        self._sqlite_writer: threading.Lock | ProcessLock = threading.Lock()
        self.availability = Availability()
        self.reserve_file = ReserveFile(self.name) if self.is_sqlite else None
        self._keeps_reserve = False
        try:
            self._engine = self._create_engine()
        except ImportError:
            raise OpenError(
                "PostgreSQL needs the driver psycopg 3: pip install 'psycopg[binary]'"
            ) from None
        except sa.exc.ArgumentError:
            raise OpenError(f"the options in the URL of {self.name} are not valid") from None

    def _create_engine(self) -> sa.Engine:
        if self.is_sqlite:
            options: dict[str, object] = {"timeout": _WAIT_S, "isolation_level": None}
        else:
            defaults = {"connect_timeout": _WAIT_S, "client_encoding": "utf8"}
            options = {key: value for key, value in defaults.items() if key not in self._url.query}
        engine = sa.create_engine(
            self._url,
            connect_args=options,
            pool_size=_POOL_SIZE,
            pool_timeout=_WAIT_S,
            pool_pre_ping=not self.is_sqlite,
            hide_parameters=True,
        )
        if self.is_sqlite:
            sa.event.listen(engine, "connect", _configure_sqlite)
        return engine

    def use_write_ahead_log(self) -> None:
        """Let SQLite read while it writes. This changes the file, so first see that it is ours."""
        deadline_s = time.monotonic() + _WAIT_S
        while self.is_sqlite:
            try:
                with self._connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                return
            except UnavailableError:  # SQLite does not wait for this lock itself
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(0.05)

    def keep_reserve(self) -> None:
        """From now on, hold space back for deleting. On a full disk, reading must still work."""
        self._keeps_reserve = True
        with suppress(UnavailableError):
            if self.reserve_file is not None:
                self.reserve_file.hold(0)
            elif not self._fill_reserve_table(1):
                self.release_reserve_table()  # a failed insert keeps its pages too

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """A transaction that sees one moment of the database."""
        with self._recording_failures(), self._connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection
            connection.commit()  # a rollback would make psycopg forget its prepared statements

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """A transaction that commits unless the block raises."""
        with self._recording_failures(), self._transaction(frees_space=False) as connection:
            yield connection
        self.availability.record_write()

    @contextmanager
    def deleting(self) -> Iterator[sa.Connection]:
        """A transaction that frees space. In an outage it uses SQLite's reserve."""
        with self._recording_failures(), self._transaction(frees_space=True) as connection:
            yield connection

    @contextmanager
    def autocommitting(self) -> Iterator[sa.Connection]:
        """A PostgreSQL connection on which each statement is a transaction of its own."""
        with self._recording_failures(), self._connect() as connection:
            yield connection.execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def borrowing_reserve(self) -> Iterator[None]:
        """Free PostgreSQL's reserve during an outage, for a delete that also adds a row."""
        if self.is_sqlite or self.availability.outage is None:
            yield
            return
        self.release_reserve_table()
        try:
            yield
        finally:
            self._fill_reserve_table(1)  # else the next batches would take the room

    def release_reserve_table(self) -> None:
        with self.deleting() as connection:
            connection.exec_driver_sql("TRUNCATE reserve")

    def restore_reserve_table(self) -> bool:
        """Refill the reserve if the disk has as much room again. Returns whether it did."""
        has_room = self._fill_reserve_table(2)
        self.release_reserve_table()  # a failed insert keeps its pages too
        return has_room and self._fill_reserve_table(1)

    def _fill_reserve_table(self, times: int) -> bool:
        try:
            with self._transaction(frees_space=False) as connection:
                fill_table(connection, times)
        except UnavailableError:
            return False
        return True

    def probe(self) -> None:
        """End an outage that no other write has ended, if the database takes data again."""
        if not self.availability.may_have_recovered:
            return
        rows = [{"filler": "p" * 400}] * _PROBE_ROWS
        with suppress(UnavailableError):  # the outage then goes on
            with self._transaction(frees_space=False) as connection:
                connection.execute(reserve.insert(), rows)
            with self.writing() as connection:
                connection.execute(reserve.delete().where(reserve.c.filler == rows[0]["filler"]))

    @contextmanager
    def _recording_failures(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self.availability.record_failure(str(error))
            raise

    @contextmanager
    def _transaction(self, *, frees_space: bool) -> Iterator[sa.Connection]:
        uses_reserve = frees_space and self.availability.outage is not None
        if self.reserve_file is None:
            with self._connect() as connection:
                connection.exec_driver_sql(_SET_TIMEOUTS)
                yield connection
                connection.commit()
            return
        if not self._sqlite_writer.acquire(timeout=_WAIT_S):
            raise UnavailableError("database is locked")
        has_failed = False
        try:
            if uses_reserve:
                self.reserve_file.release(margin=True)
                self._checkpoint()
            with self._connect() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
                if self._keeps_reserve and not frees_space:
                    self.reserve_file.cover(connection)
                connection.commit()
        except UnavailableError:
            has_failed = True
            raise
        finally:
            try:
                if self._keeps_reserve:
                    self._shrink_log(self.reserve_file, is_urgent=has_failed or uses_reserve)
            finally:
                self._sqlite_writer.release()

    def _shrink_log(self, reserve_file: ReserveFile, *, is_urgent: bool) -> None:
        with suppress(UnavailableError, OSError):  # the next write tries again, and reports it
            if is_urgent or reserve_file.is_log_too_large:
                reserve_file.release(margin=False)
                self._checkpoint()
                reserve_file.hold(0)

    def _checkpoint(self) -> None:
        """Move SQLite's log into the database, and give the log's space back to the disk."""
        with self._connect() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_WAIT_MS}").close()
            try:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {_WAIT_S * 1000}").close()

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        with translating_errors(), self._engine.connect() as connection:
            yield connection

    def connect_apart(self) -> sa.Connection:
        """A connection without transactions, which the caller keeps and must invalidate."""
        with translating_errors():
            return self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")

    def prepare_to_fork(self) -> None:
        """Close all connections, which must not cross a fork, and share the writers' lock."""
        self._engine.dispose()
        self._sqlite_writer = ProcessLock()

    def close(self) -> None:
        if self._keeps_reserve and self.reserve_file is not None:
            self.reserve_file.release(margin=False)  # the last connection to close checkpoints
        self._engine.dispose()


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except (sa.exc.IntegrityError, sa.exc.DataError):
        raise  # a fault of ours, which waiting does not cure
    except sa.exc.DBAPIError as error:
        reason = str(error.orig).strip().partition("\n")[0]
        raise UnavailableError(" ".join(reason.split())) from None
    except sa.exc.TimeoutError:
        raise UnavailableError("all connections are busy") from None


@contextmanager
def driver_cursor(connection: sa.Connection) -> Iterator[Any]:
    """A cursor of psycopg's, for COPY and binary results. Its errors are raised as SQLAlchemy's."""
    driver = connection.dialect.loaded_dbapi
    try:
        with closing(connection.connection.cursor()) as cursor:
            yield cursor
    except driver.Error as error:
        # Only a broken one is given up, since on a full disk PostgreSQL may refuse a new one.
        if connection.dialect.is_disconnect(error, connection.connection, None):
            connection.invalidate()
        raise sa.exc.DBAPIError.instance(None, None, error, driver.Error) from None


def _configure_sqlite(connection: sqlite3.Connection, record: object) -> None:
    with closing(connection.cursor()) as cursor:
        if cursor.execute("PRAGMA page_count").fetchone() == (0,):  # only a new file can choose
            cursor.execute("PRAGMA auto_vacuum = INCREMENTAL")
        cursor.execute("PRAGMA foreign_keys = ON")
        cursor.execute("PRAGMA secure_delete = FAST")  # else deleted pages all go through the log
        cursor.execute("PRAGMA synchronous = NORMAL")  # a commit outlives the process, with no sync
        cursor.execute("PRAGMA wal_autocheckpoint = 8192")  # pages; each checkpoint syncs twice
        cursor.execute("PRAGMA journal_size_limit = 67108864")


def allow_idling(connection: sa.Connection) -> None:
    """Lift PostgreSQL's limit on pauses in this transaction: an import's batches come slowly."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")


def search_by_index(connection: sa.Connection) -> None:
    """Keep PostgreSQL from scanning tables in this transaction.

    It keeps a plan that it made while a table was small, and a launch fills one in seconds.
    """
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"
        )


def lock_name(connection: sa.Connection, name: str) -> None:
    """Exclude other transactions that lock this name. SQLite's writers already run in turn."""
    if connection.dialect.name == "postgresql":
        key = _LOCK_SPACE << 32 | zlib.crc32(name.encode())
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))


def upsert(
    dialect: str, table: sa.Table, where: str | None = None, **changes: object
) -> postgresql.Insert | sqlite.Insert:
    """An insert that updates the row with the same key, if `where` holds: to its own values,
    except for those in `changes`."""
    insert = postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)
    values = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_=values | changes,
        where=None if where is None else sa.text(where),
    )
