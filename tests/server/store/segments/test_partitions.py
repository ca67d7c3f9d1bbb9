import gzip
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rankwatch.server import clock
from rankwatch.server.store import Store
from rankwatch.server.store.segments import placement
from rankwatch.server.store.segments.accounting import QUIET_US
from rankwatch.server.store.segments.partitions import Partitions
from tests.server.store.segments.checks import large_block, partitions, places, stored_blocks
from tests.server.store.test_schema import copy_as_version_1
from tests.server.test_retention import DAY_US, finding_at, noise, settle, stored_seconds, sweep
from tests.support.batches import Host, deliver, event
from tests.support.history import SECOND_US, Run


def rotate(store, days=1):
    Partitions(store.database, None, None).rotate(clock.now_us() + days * DAY_US)


def expire_before(run, at_s):
    now_us = clock.now_us()
    age_us = now_us - run.origin_us - at_s * SECOND_US
    sweep(run.api.store, now_us, keep_events_days=age_us / DAY_US)


def test_expired_events_go_with_their_partition_and_pinned_ones_stay(postgres_api):
    run, store = Run(postgres_api, 1), postgres_api.store
    for day, first_s in enumerate((1, 200, 400), 1):
        noise(run, first_s, 10)
        noise(run, first_s + 100, 2)
        rotate(store, day)
    settle(run, finding_at(run, 301, "stall"))
    before = stored_blocks(store, run.job)
    assert places(store) == (0, 36, 0)

    expire_before(run, 350)
    assert sorted(partitions(store)) == [f"block_data_{n}" for n in (2, 3, 4)]
    with store.database.reading() as connection:  # no row of it was deleted
        assert connection.exec_driver_sql("SELECT count(*) FROM block_data_2").scalar() == 12
    sweep(store, clock.now_us() + QUIET_US)
    assert sorted(partitions(store)) == ["block_data_3", "block_data_4"]
    assert (places(store), stored_blocks(store, run.job)) == ((2, 12, 0), before[22:])


def test_a_block_that_comes_again_in_a_later_partition_is_stored_once(postgres_api):
    host, store = Host(), postgres_api.store
    batch = host.batch([event(0, 1)])
    deliver(store, batch)
    rotate(store)
    assert (len(partitions(store)), deliver(store, batch).new_blocks) == (2, 0)
    with store.database.reading() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM block_data").scalar() == 1


def test_a_partition_that_is_being_read_stays_and_holds_up_nobody(postgres_api):
    run, store = Run(postgres_api, 1), postgres_api.store
    noise(run, 1, 3)
    settle(run)
    rotate(store)
    with store.reading() as reader:
        blocks = list(reader.blocks(run.job.id))
        expire_before(run, 100)
        deliver(store, Host().batch([event(0, 1)]))
        assert (len(partitions(store)), store.database.availability.outage) == (2, None)
        assert list(reader.blocks(run.job.id)) == blocks
    expire_before(run, 100)
    assert "block_data_1" not in partitions(store)


def test_a_reader_finds_blocks_that_moved_after_its_snapshot(postgres_api):
    run, store = Run(postgres_api, 1), postgres_api.store
    noise(run, 1, 10)
    noise(run, 200, 2)
    settle(run)
    rotate(store)
    kept = stored_blocks(store, run.job)[10:]
    with store.reading() as reader:
        job = reader.job(run.name)
        expire_before(run, 100)
        sweep(store, clock.now_us() + QUIET_US)
        assert "block_data_1" not in partitions(store)
        assert [block.data for block in reader.blocks(job.id)] == kept


def test_a_partition_that_a_late_transaction_writes_to_is_not_dropped(postgres_api, monkeypatch):
    run, store = Run(postgres_api, 1), postgres_api.store
    noise(run, 1, 1)
    settle(run)
    partition_name = placement.partition_name

    def expire_before_the_write(segment):
        rotate(store)
        expire_before(run, 100)  # after which no block of the closed partition is visible
        return partition_name(segment)

    with monkeypatch.context() as patch:
        patch.setattr(placement, "partition_name", expire_before_the_write)
        late = Run(postgres_api, 1, age_s=0)
        noise(late, 1000, 1)
    sweep(store, clock.now_us())
    assert (stored_seconds(run), stored_seconds(late)) == ([], [1000])
    assert sorted(partitions(store)) == ["block_data_1", "block_data_2"]


def test_two_servers_keep_the_partitions_within_the_size_limit(postgres):
    url, host, max_bytes = postgres.new_database(), Host(), 10_000_000
    with (
        closing(Store.open(url)) as store,
        closing(Store.open(url)) as replica,
        ThreadPoolExecutor(2) as pool,
    ):
        for lap in range(10):
            blocks = [(25 * lap + number, large_block()) for number in range(25)]
            deliver(store, replace(host.batch(), blocks=blocks))
            stores = (store, replica)
            list(pool.map(lambda each: sweep(each, clock.now_us(), max_bytes=max_bytes), stores))
            assert sum(partitions(store).values()) < max_bytes
        assert 250 * len(large_block()) > max_bytes
        with store.reading() as reader:
            job = reader.job(host.job)
            lost = reader.dropped(job.id)["over_max_size"]
        assert stored_blocks(store, job) == [large_block()] * (250 - lost // 8000)


def test_a_deleted_job_leaves_no_byte_among_those_of_others(postgres_api):
    deleted, other, store = Run(postgres_api, 1), Run(postgres_api, 1), postgres_api.store
    for run in (deleted, other):
        noise(run, 1, 3)
    assert postgres_api.request("DELETE", f"/api/v1/jobs/{deleted.name}").status_code == 200
    sweep(store, clock.now_us())
    with store.database.reading() as connection:
        left = connection.exec_driver_sql("SELECT job_id FROM block_data").scalars().all()
    assert (left, stored_seconds(other)) == ([other.job.id] * 3, [1, 2, 3])


def test_the_upgrade_from_schema_1_copies_no_block(postgres, tmp_path):
    import psycopg

    path, url = tmp_path / "old.db", postgres.new_database()
    packed = Path(__file__).parents[1] / "schema-1-attempts.sqlite.gz"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    copy_as_version_1(path, url)
    rows = "SELECT pg_relation_filenode('blocks'), ctid::text, xmin::text, data FROM blocks"
    with psycopg.connect(url, autocommit=True) as connection:
        before = connection.execute(rows).fetchall()
        with closing(Store.open(url)) as store:
            sweep(store, clock.now_us())
            assert (connection.execute(rows).fetchall(), len(before) > 0) == (before, True)
            deliver(store, Host().batch([event(0, 1)]))
            assert places(store) == (len(before), 1, 0)
