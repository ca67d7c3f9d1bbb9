"""Objects on a real MinIO, with the background work run by hand."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from rankwatch.cli.remote import job_path
from rankwatch.protocol.batch import encode_batch
from rankwatch.server import clock
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.metrics import Counters
from rankwatch.server.store import OpenError, Store, space
from rankwatch.server.store.segments import mover
from rankwatch.server.store.segments.accounting import QUIET_US
from rankwatch.server.store.segments.health import open_objects
from rankwatch.server.store.segments.objects import ORPHAN_AFTER_US
from rankwatch.server.store.segments.placement import UploadedObject
from rankwatch.server.store.segments.worker import ObjectWorker
from tests.server.store.segments.checks import places, states, stored_blocks
from tests.server.test_retention import (
    DAY_US,
    finding_at,
    noise,
    settle,
    shrink_by,
    stored_seconds,
    sweep,
)
from tests.support.batches import Host, event
from tests.support.history import SECOND_US, Run


def connect(store, bucket, prefix="raw"):
    store.objects = open_objects(store.database, bucket.name, prefix)
    return ObjectWorker(store.database, store.objects, Counters(), None)


def work(worker, later_us=0):
    for _ in range(2):  # the first round only notes how far a running job has come
        while worker.work(clock.now_us() + later_us):
            pass


@pytest.fixture
def small_objects(monkeypatch):
    """Five of `noise`'s blocks fill one."""
    monkeypatch.setattr(mover, "OBJECT_BYTES", 48_000)


def test_a_small_job_gets_one_object_after_a_while_and_reads_the_same(each_api, bucket):
    run, store = Run(each_api, 1), each_api.store
    worker = connect(store, bucket)
    noise(run, 1, 20)
    each_api.monitor.tick()
    views = {"events": {"limit": 3000}, "timeline": {"end_us": 2 * SECOND_US}, "ranks/0": {}}

    def read():
        export = each_api.request("GET", job_path(run.name, "export"), format="csv").text
        return export, [run.get(name, **query) for name, query in views.items()]

    before, data = read(), stored_blocks(store, run.job)
    work(worker)
    assert bucket.sizes() == {}
    work(worker, mover.LONGEST_WAIT_US)
    ((key, size_bytes),) = bucket.sizes().items()
    assert (key.startswith("raw/"), size_bytes) == (True, sum(map(len, data)))
    assert (places(store), stored_blocks(store, run.job)) == ((0, 0, 20), data)
    assert read() == before


def test_two_servers_move_each_block_once(each_api, location, bucket, small_objects):
    run, store = Run(each_api, 1), each_api.store
    noise(run, 1, 30)
    settle(run)
    data = stored_blocks(store, run.job)
    with closing(Store.open(location)) as replica, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [connect(store, bucket), connect(replica, bucket)]))
        assert stored_blocks(replica, run.job) == data
    assert (len(bucket.sizes()), sum(bucket.sizes().values())) == (6, sum(map(len, data)))


def test_retention_removes_objects_and_keeps_only_the_pinned_bytes(each_api, bucket):
    run, store = Run(each_api, 1), each_api.store
    worker = connect(store, bucket)
    for first_s, seconds in ((1, 5), (100, 8), (300, 2)):
        noise(run, first_s, seconds)
        if first_s != 100:
            settle(run, *([finding_at(run, 301, "stall")] if first_s == 300 else []))
            work(worker)
    pinned, (_, mixed) = stored_blocks(store, run.job)[-2:], sorted(bucket.sizes().values())
    sweep(store, clock.now_us() + 2 * DAY_US, keep_events_days=1)
    work(worker)
    assert list(bucket.sizes().values()) == [mixed]
    with store.reading() as early_reader:
        job = early_reader.job(run.name)
        work(worker, 2 * QUIET_US)
        assert list(bucket.sizes().values()) == [sum(map(len, pinned))]
        store.objects._cache.clear()
        assert [block.data for block in early_reader.blocks(job.id)] == pinned


def test_the_size_limit_counts_objects_and_removes_them(each_api, bucket, small_objects):
    run, store = Run(each_api, 1), each_api.store
    worker = connect(store, bucket)
    empty_bytes = space.data_bytes(store.database)
    noise(run, 1, 30)
    settle(run)
    work(worker)
    full_bytes = sum(bucket.sizes().values())
    assert space.data_bytes(store.database) >= empty_bytes + full_bytes
    shrink_by(store, 150_000, clock.now_us())
    work(ObjectWorker(store.database, store.objects, Counters(), max_bytes=0))
    assert sum(bucket.sizes().values()) == sum(map(len, stored_blocks(store, run.job)))
    assert full_bytes - 180_000 < sum(bucket.sizes().values()) < full_bytes - 80_000
    assert stored_seconds(run)[-1] == 30


def test_deleting_a_job_removes_its_objects_and_no_other(each_api, bucket, tmp_path):
    store = each_api.store
    worker = connect(store, bucket)
    bucket.client.put_object(Bucket=bucket.name, Key="raw/2020-01-01/mine.blocks", Body=b"mine")
    deleted, kept = Run(each_api, 1), Run(each_api, 1)
    with closing(Store.open(str(tmp_path / "other.db"))) as other:
        connect(other, bucket)
        other.objects.put(b"another database is writing this, under the same prefix")
    noise(kept, 1, 2)
    settle(kept)
    work(worker)
    others = bucket.sizes()
    noise(deleted, 1, 2)
    settle(deleted)
    work(worker)
    assert (len(others), len(bucket.sizes())) == (3, 4)
    assert each_api.request("DELETE", f"/api/v1/jobs/{deleted.name}").status_code == 200
    sweep(store, clock.now_us())
    work(worker, 1000 * DAY_US)
    assert (bucket.sizes(), stored_seconds(kept)) == (others, [1, 2])


def test_an_orphan_is_collected_and_a_batch_that_then_comes_for_it_loses_nothing(store, bucket):
    worker, host = connect(store, bucket), Host()
    batch = host.batch([event(0, 1)])
    ((number, data),) = batch.blocks
    upload = UploadedObject(store.objects.put(data), {(host.origin.stream, number): (0, data)})
    work(worker, ORPHAN_AFTER_US // 2)
    assert len(bucket.sizes()) == 1  # another server may be about to commit it
    work(worker, 2 * ORPHAN_AFTER_US)
    assert (bucket.sizes(), "uploading" in states(store)) == ({}, False)

    valid = replace(validate_batch(encode_batch(batch)), upload=upload)
    store.ingest([(valid, clock.now_us())])
    with store.reading() as reader:
        assert stored_blocks(store, reader.job(host.job)) == [data]


def test_an_object_that_someone_removed_gives_503_and_is_named(api, bucket):
    run = Run(api, 1)
    noise(run, 1, 1)
    settle(run)
    work(connect(api.store, bucket))
    (key,) = bucket.sizes()
    bucket.client.delete_object(Bucket=bucket.name, Key=key)
    answer = api.request("GET", job_path(run.name, "events"))
    assert (answer.status_code, f"{key} is missing" in answer.json()["detail"]) == (503, True)
    assert (api.store.objects.outage, api.store.database.availability.outage) == (None, None)


def test_a_wrong_bucket_prefix_or_secret_is_refused_by_name(api, bucket, monkeypatch):
    run, database = Run(api, 1), api.store.database
    with pytest.raises(OpenError, match="s3://no-such-bucket/raw answers NoSuchBucket"):
        open_objects(database, "no-such-bucket", "raw")
    noise(run, 1, 1)
    settle(run)
    work(connect(api.store, bucket))
    with pytest.raises(OpenError, match=f"that are not in s3://{bucket.name}/typo. Name the"):
        open_objects(database, bucket.name, "typo")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")
    with pytest.raises(OpenError, match="SignatureDoesNotMatch") as caught:
        open_objects(database, bucket.name, "raw")
    assert ("hunter2" in str(caught.value), len(bucket.sizes())) == (False, 1)
