"""Many batches in one transaction, and their way on to the monitor."""

import queue
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from rankwatch.protocol.batch import Clock, encode_batch
from rankwatch.protocol.blocks import FormatError
from rankwatch.server.analysis import Limits
from rankwatch.server.ingest.writer import BatchWriter, PendingBatch
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor import event_reader
from rankwatch.server.monitor.event_reader import Consumer, DecodedEvents, EventCache, EventReader
from rankwatch.server.store import ConflictError, WriteResult
from tests.support.batches import Host, deliver, event, heartbeat


def store_together(store, batches, counters=None, cache=None):
    """Each batch's outcome. They queue up behind a first batch, and so share a transaction."""
    queued = [
        PendingBatch(encode_batch(batch), batch.clock.sent_epoch_us, time.monotonic(), None)
        for batch in batches
    ]
    answered = queue.Queue()

    def answer(group):
        if group[0] is opener:
            for pending in queued:
                writer.submit(pending)
        else:
            answered.put(group)

    opener = PendingBatch(b"", 0, time.monotonic(), None)
    with closing(
        BatchWriter(store, Limits(), counters or Counters(), cache or EventCache(), answer)
    ) as writer:
        writer.submit(opener)
        assert len(answered.get(timeout=60)) == len(queued)
    return [pending.outcome for pending in queued]


def shown(store, cache, job, *positions):
    """What consumers that start at these positions are shown, as (rank, seq, enqueued_us)."""
    seen = [[] for _ in positions]

    def note(own):
        names = ("rank", "seq", "enqueued_us")
        return lambda events: own.extend(zip(*(events[n].tolist() for n in names), strict=True))

    consumers = [Consumer(each, note(own)) for each, own in zip(positions, seen, strict=True)]
    with store.reading() as reader:
        found = reader.job(job)
    while any(consumer.position < found.position for consumer in consumers):
        EventReader(store, cache, found.id).feed(consumers, found.position)
    return seen


def test_bad_and_repeated_batches_do_not_touch_the_others_in_their_transaction(store):
    hosts = [Host("j", [rank], 8) for rank in range(8)]
    good = [host.batch([event(rank, 1)]) for rank, host in enumerate(hosts)]
    grown = replace(hosts[0].batch([event(0, 5)]), origin=replace(hosts[0].origin, world_size=9))
    outside = hosts[1].batch([event(8, 1)])
    damaged = replace(good[2], blocks=[(9, good[2].blocks[0][1][:-1])])
    restart = Host("j", [3], 8).batch([event(3, 7)])
    counters = Counters()
    outcomes = store_together(
        store, [*good[:4], outside, good[0], damaged, *good[4:], restart, grown], counters
    )
    kinds = (
        [WriteResult] * 4
        + [FormatError, WriteResult, FormatError]
        + [WriteResult] * 5
        + [ConflictError]
    )
    assert list(map(type, outcomes)) == kinds
    assert [each.attempt for each in outcomes if isinstance(each, WriteResult)] == [1] * 9 + [2]
    assert (counters.events, counters.repeated_blocks) == (9, 1)
    with store.reading() as reader:
        assert [block.events for block in reader.blocks(reader.job("j", 1).id)] == [1] * 8


def test_a_bug_that_one_batch_brings_out_fails_only_that_batch(store, monkeypatch, caplog):
    ingest = store.ingest

    def buggy(arrivals, summary_of):
        if any(batch.origin.job == "cursed" for batch, _ in arrivals):
            raise ZeroDivisionError
        return ingest(arrivals, summary_of)

    monkeypatch.setattr(store, "ingest", buggy)
    outcomes = store_together(store, [Host(name).batch() for name in ("a", "cursed", "b")])
    assert list(map(type, outcomes)) == [WriteResult, ZeroDivisionError, WriteResult]
    assert len(caplog.records) == 1


def test_a_state_from_the_future_does_not_outrank_those_after_it(store):
    host = Host(ranks=[0])
    now = host.batch().clock
    deliver(store, host.batch(clock=Clock(10**15, 10**15, now.sent_epoch_us)))
    job_id = deliver(store, host.batch(heartbeats=[heartbeat(0, step=2)], clock=now)).job_id
    with store.reading() as reader:
        (stream,) = reader.streams(job_id)
    assert (stream.decode_state().heartbeats["step"][0], stream.reported_us) == (
        2,
        now.sent_epoch_us,
    )


@pytest.mark.parametrize("slice_events", [1, 1000])
def test_cached_and_stored_events_are_each_shown_once(store, monkeypatch, slice_events):
    monkeypatch.setattr(event_reader, "_SLICE_EVENTS", slice_events)
    hosts = [Host("j", [rank], 3) for rank in range(3)]
    cache = EventCache()
    cache.keep_only([1])
    for seq in range(1, 7):
        batches = [host.batch([event(rank, seq)]) for rank, host in enumerate(hosts)]
        if seq == 3:  # as through another replica
            for batch in batches:
                deliver(store, batch)
        else:
            store_together(store, batches + batches[:1] * (seq == 5), cache=cache)
    assert isinstance(cache.take(1, 0, 3), DecodedEvents)
    with store.reading() as reader:
        fourth = list(reader.blocks(1))[3].position
    whole, part = shown(store, cache, "j", 0, fourth)
    (from_the_store,) = shown(store, cache, "j", 0)
    assert [each[:2] for each in whole] == [(r, seq) for seq in range(1, 7) for r in range(3)]
    assert (whole, part) == (from_the_store, from_the_store[4:])
    assert np.ptp([time.time_ns() // 1000, *(each[2] for each in whole)]) < 600e6
