"""Tells whether another server on this PostgreSQL database is frozen, or keeps batches waiting.

Each server keeps a session, and uses it twice a second. The session's name says how the server is
doing, and its idle time shows a freeze. Nothing is written, and a dead server leaves no trace.
"""

import contextlib

import sqlalchemy as sa

from rankwatch.server.store.database import Database, translating_errors
from rankwatch.server.store.errors import UnavailableError

_FROZEN_S = 2
_GONE_S = 20  # by then its agents have timed out, and have tried another server
_WELL, _BEHIND = "rankwatch: taking batches", "rankwatch: behind"
_REPORT = sa.text(f"""
SELECT EXISTS (
    SELECT FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()
      AND state_change > now() - interval '{_GONE_S} s'
      AND (application_name = :behind
           OR application_name = :well AND state_change < now() - interval '{_FROZEN_S} s')
), set_config('application_name', :own, false)""")


class Presence:
    """This server's session. Only one thread may use it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: sa.Connection | None = None

    def report(self, *, is_behind: bool) -> bool:
        """Say how this server is doing. Returns whether another one keeps its hosts waiting."""
        names = {"well": _WELL, "behind": _BEHIND, "own": _BEHIND if is_behind else _WELL}
        try:
            self._connection = self._connection or self._database.connect_apart()
            with translating_errors():
                return bool(self._connection.scalar(_REPORT, names))
        except UnavailableError:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(UnavailableError), translating_errors():
                connection.invalidate()
                connection.close()
