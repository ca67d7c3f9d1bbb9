"""What rankwatch is compared with: the same events, stored as one row each and not analysed."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from rankwatch.protocol.blocks import decode_block
from rankwatch.protocol.tables import EVENT
from rankwatch.server.store.database import Database

_BLOCKS_A_TRANSACTION = 32
_metadata = sa.MetaData()
_rows = sa.Table(
    "baseline_events",
    _metadata,
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in EVENT.names),
    sa.Index("baseline_by_rank", "rank", "enqueued_us"),
)


def events_a_cpu_second(location: str, blocks: Sequence[bytes]) -> float:
    """Through SQLAlchemy's bulk insert, with no HTTP. Only this process's time counts."""
    database = Database(location)
    with database.writing() as connection:
        _metadata.create_all(connection)
    began_s, count = time.process_time(), 0
    for first in range(0, len(blocks), _BLOCKS_A_TRANSACTION):
        with database.writing() as connection:
            for block in blocks[first : first + _BLOCKS_A_TRANSACTION]:
                events = decode_block(block).tolist()
                rows = [dict(zip(EVENT.names, event, strict=True)) for event in events]
                connection.execute(_rows.insert(), rows)
                count += len(rows)
    spent_s = time.process_time() - began_s
    with database.writing() as connection:
        _metadata.drop_all(connection)
    database.close()
    return count / spent_s
