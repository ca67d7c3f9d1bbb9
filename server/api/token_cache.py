"""Keeps teams' tokens in memory, so that checking one takes no query."""

import asyncio
import contextlib
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

from rankwatch.protocol.teams import team_of_token
from rankwatch.server.store import UnavailableError
from rankwatch.server.store.database import Database
from rankwatch.server.store.tokens import StoredToken, digest_of, read_tokens

_RELOAD_AFTER_S = 1.0
_MAX_AGE_S = 2.0  # another replica's revocation holds here after this
_MIN_PERIOD_S = 0.1  # between loads, however many wrong tokens come
_MAX_BATCH_WAIT_S = 0.5


class TokenCache:
    """Reloads the tokens while they are in use. Call it from the event loop alone."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_digest: dict[str, StoredToken] = {}
        self._loaded_s = self._tried_s = -math.inf
        self._loader = ThreadPoolExecutor(1, "rankwatch-tokens")
        self._next_load: Future[None] | None = None  # one whose query has not begun

    async def find(self, token: str) -> StoredToken | None:
        """A team's token, which may be revoked, or None. Raises UnavailableError."""
        if not team_of_token(token):
            return None
        digest = digest_of(token)
        known, now_s = self._by_digest.get(digest), time.monotonic()
        if known is None:  # another replica may just have created it
            await self.reload()
        elif known.revoked_us is not None:
            return known
        elif now_s - self._loaded_s < _MAX_AGE_S:
            if now_s - self._tried_s > _RELOAD_AFTER_S:
                self._start_load()
        elif known.role == "report":
            # Ingest has to see a batch that the database delays, or its host would seem silent.
            with contextlib.suppress(UnavailableError, asyncio.TimeoutError):
                await asyncio.wait_for(self.reload(), _MAX_BATCH_WAIT_S)
        else:
            await self.reload()
        return self._by_digest.get(digest)

    async def reload(self) -> None:
        """Wait until the cache holds all that was committed before this call."""
        await asyncio.shield(asyncio.wrap_future(self._start_load()))

    def _start_load(self) -> Future[None]:
        load = self._next_load
        if load is None:
            load = self._next_load = Future()
            self._loader.submit(self._load, load)
        return load

    def _load(self, done: Future[None]) -> None:
        time.sleep(max(0.0, self._tried_s + _MIN_PERIOD_S - time.monotonic()))
        self._tried_s = began_s = time.monotonic()
        self._next_load = None
        try:
            self._by_digest = {each.digest: each for each in read_tokens(self._database)}
        except Exception as error:
            done.set_exception(error)
        else:
            self._loaded_s = began_s
            done.set_result(None)
