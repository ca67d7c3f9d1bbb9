"""Ingest's own objects, through the real writer."""

import queue
import time
from contextlib import closing
from dataclasses import replace

import pytest

from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.blocks import FormatError
from rankwatch.server import clock
from rankwatch.server.analysis import Limits
from rankwatch.server.ingest.writer import BatchWriter, PendingBatch
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import EventCache
from rankwatch.server.store.segments.accounting import QUIET_US
from tests.server.store.segments.checks import large_block, places, stored_blocks
from tests.server.store.segments.test_objects import connect, work
from tests.support.batches import Host, event

BLOCKS = 12


class Writer(BatchWriter):
    def __init__(self, store):
        self.answers = queue.SimpleQueue()
        super().__init__(store, Limits(), Counters(), EventCache(), self._collect)

    def _collect(self, answered):
        for each in answered:
            self.answers.put(each)

    def send(self, *batches):
        """Sends batches as one group. Returns their indices and outcomes, as they are answered."""
        bodies = enumerate(map(encode_batch, batches))
        group = [PendingBatch(body, clock.now_us(), time.monotonic(), n) for n, body in bodies]
        self._queue.extend(group)
        self._has_work.set()
        answered = [self.answers.get(timeout=60) for _ in group]
        return {each.reply: each.outcome for each in answered}


def large(host, first=0):
    return replace(host.batch(), blocks=[(first + n, large_block()) for n in range(BLOCKS)])


def blocks_of(store, host):
    with store.reading() as reader:
        return stored_blocks(store, reader.job(host.job))


def test_a_bad_batch_and_a_repeated_one_store_no_block_twice(store, bucket):
    worker, host, small = connect(store, bucket), Host(), Host()
    bad = host.batch([event(7, 1)])  # the job has no rank 7, and its number is used again below
    with closing(Writer(store)) as writer:
        outcomes = writer.send(bad, large(host, 10), small.batch([event(0, 1)]))
        assert (type(outcomes[0]), outcomes[1].new_blocks) == (FormatError, BLOCKS)
        assert places(store)[2] == BLOCKS
        assert writer.send(large(host, 10))[0].new_blocks == 0
        assert writer.send(large(host, 12))[0].new_blocks == 2
        good = replace(host.batch(), blocks=[(1, large_block())])
        assert writer.send(bad, good, large(host, 30))[1].new_blocks == 1
    work(worker)
    work(worker, 10 * QUIET_US)
    assert blocks_of(store, host) == [large_block()] * (2 * BLOCKS + 3)
    dead_bytes = sum(bucket.sizes().values()) - (2 * BLOCKS + 3) * len(large_block())
    assert 0 < dead_bytes < 1000  # the small job's block, and the bad one twice


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_states_overtake_an_upload_and_only_the_first_batch_waits_for_it(store, minio, bucket):
    worker = connect(store, bucket)
    moving, stuck = Host("one", [0], 2), Host("one", [1], 2)
    with closing(Writer(store)) as writer, minio.frozen():
        assert list(writer.send(large(moving), stuck.batch())) == [1, 0]
        assert list(writer.send(large(moving, 100), stuck.batch())) == [0, 1]
        assert places(store) == (2 * BLOCKS, 0, 0)
    store.objects.writers.shutdown()  # lets the late upload end, which makes it an orphan
    store.objects.ping()
    work(worker)
    work(worker, 10 * QUIET_US)
    assert (places(store), len(bucket.sizes())) == ((0, 0, 2 * BLOCKS), 1)
    assert blocks_of(store, moving) == [large_block()] * 2 * BLOCKS
