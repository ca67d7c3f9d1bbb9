import os

from rankwatch.server import clock
from rankwatch.server.store.range_summaries import LIFETIME_US, expire_summaries
from tests.server.store.test_concurrent_writers import job_of, launched, received
from tests.support.batches import deliver, event


def read(store, after=0, name="j", **limits):
    with store.reading() as reader:
        job = reader.job(name)
        return reader.range_summaries(job.id, after, limits.pop("until", job.position), **limits)


def test_each_attempts_batches_get_one_unbroken_range_and_one_summary(store):
    (first, second), (other,) = launched(store, 2), launched(store, 1, "other")
    batches = (first.batch([event(0, 1)], [event(0, 2)]), other.batch(), second.batch())
    results = store.ingest(received(*batches), lambda own: bytes(own.keys()))
    assert results[0].position == results[2].after
    assert [each[1:] for each in read(store)] == [(results[2].position, bytes([0, 2]))]
    assert [each[1:] for each in read(store, name="other")] == [(results[1].position, bytes([1]))]


def test_summaries_say_which_blocks_lie_between_them(store):
    (host,) = launched(store, 1)
    large = os.urandom(3 << 20)
    one, two = (
        store.ingest(received(host.batch([event(0, seq)])), lambda _: large)[0] for seq in (1, 2)
    )
    (bare,) = store.ingest(received(host.batch([event(0, 3)])), lambda _: None)
    deliver(store, host.batch())
    (last,) = store.ingest(received(host.batch([event(0, 4)], [event(0, 5)])), lambda _: b"last")
    assert read(store) == [
        (0, one.position, large),
        (one.position, two.position, large),
        (bare.position, last.position, b"last"),
    ]
    assert [each.position for each in read(store, max_bytes=1)] == [one.position]
    assert [each.position for each in read(store, one.position, until=last.position - 1)] == [
        two.position
    ]
    assert read(store, last.position - 1) == []  # the reader has half of its blocks already


def test_summaries_go_when_they_are_read_or_a_minute_old(store):
    (host,) = launched(store, 1)
    one, two = (store.ingest(received(host.batch()), lambda _: b"x")[0] for _ in range(2))
    store.delete_range_summaries(job_of(store).id, one.position)
    expire_summaries(store.database, clock.now_us())
    assert [each.position for each in read(store)] == [two.position]
    expire_summaries(store.database, clock.now_us() + LIFETIME_US + 1)
    assert read(store) == []
