"""PostgreSQL's partitions on a small file system that really fills up."""

from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from rankwatch.server import clock
from rankwatch.server.metrics import Counters
from rankwatch.server.retention import RetentionWorker
from rankwatch.server.store import Store, UnavailableError
from rankwatch.server.store.removal import Remover
from tests.server.store.segments.checks import large_block, stored_blocks
from tests.server.store.segments.test_partitions import rotate
from tests.server.store.test_full_disk import database, disk, fill  # noqa: F401
from tests.support.batches import Host, deliver
from tests.support.history import NO_LIMITS


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_the_room_of_a_job_that_shared_its_partition_is_used_again(disk, database):  # noqa: F811
    old, live, numbers = Host("old"), Host("live"), count(1)

    def report(host, blocks):
        numbered = [(next(numbers), large_block()) for _ in range(blocks)]
        deliver(store, replace(host.batch(), blocks=numbered))

    with closing(Store.open(database)) as store:
        for _ in range(8):
            report(old, 10)
            report(live, 1)
        rotate(store)
        with store.database.writing() as connection:  # a new database's pages are not on disk yet
            connection.exec_driver_sql("CHECKPOINT")
        # As after an autovacuum of the catalog. A new connection must write it, so none can open.
        for cache in disk.glob("tables/*/*/pg_internal.init"):
            cache.unlink()
        fill(disk)
        with pytest.raises(UnavailableError, match="No space left"):
            report(live, 10)
        with store.reading() as reader:
            old_job = reader.job("old")
        assert Remover(store.database, Counters().incidents).delete(old_job)
        RetentionWorker(store, Counters(), NO_LIMITS).sweep(clock.now_us())
        report(live, 50)  # far more than the reserve holds
        with store.reading() as reader:
            assert stored_blocks(store, reader.job("live")) == [large_block()] * 58
