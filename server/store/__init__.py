"""The database, on SQLite or PostgreSQL. Nothing outside this package knows SQL."""

from rankwatch.server.store.errors import (
    ConflictError,
    ObjectStoreError,
    OpenError,
    SupersededError,
    UnavailableError,
)
from rankwatch.server.store.reader import Reader
from rankwatch.server.store.rows import (
    Block,
    Job,
    Stream,
    Transition,
    ValidBatch,
    WriteResult,
    decode_events,
)
from rankwatch.server.store.store import Store
