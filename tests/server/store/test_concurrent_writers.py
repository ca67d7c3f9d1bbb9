"""Many transactions write to one attempt at once, on a real PostgreSQL."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from rankwatch.protocol.batch import Clock, encode_batch
from rankwatch.protocol.metadata import Site
from rankwatch.server import clock
from rankwatch.server.analysis import Verdict
from rankwatch.server.incidents import IncidentLog
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.store import Store, arrivals, decode_events
from rankwatch.server.store.backfill import LateStream, backfill
from rankwatch.server.store.removal import Remover
from tests.support.batches import Host, deliver, event, monotonic_us
from tests.support.history import new_monitor
from tests.support.server import wait_until

SECOND_US = 1_000_000


@pytest.fixture
def location(postgres):
    return postgres.new_database()


def received(*batches):
    return [(validate_batch(encode_batch(each)), each.clock.sent_epoch_us) for each in batches]


def launched(store, count, job="j"):
    hosts = [Host(job, [rank], count) for rank in range(count)]
    store.ingest(received(*(host.batch() for host in hosts)))
    return hosts


def job_of(store, name="j"):
    with store.reading() as reader:
        return reader.job(name)


def events_after(store, position=0, name="j"):
    """The job's position, and the ranks and numbers of the events that follow `position`."""
    with store.reading() as reader:
        job = reader.job(name)
        events = decode_events(list(reader.blocks(job.id, position))).table()
    return job.position, events[["rank", "seq"]].tolist()


@contextmanager
def uncommitted(store, *batches):
    """Keeps a transaction open, with all its rows written, until the block exits."""
    is_written, may_commit = threading.Event(), threading.Event()

    def pause(results):
        is_written.set()
        may_commit.wait(60)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(store.ingest, received(*batches), pause)
        try:
            wait_until(lambda: is_written.is_set() or writing.done())
            yield
        finally:
            may_commit.set()
        writing.result()


def scalar(store, query):
    with store.database.reading() as connection:
        return connection.exec_driver_sql(query).scalar()


def wait_for_a_blocked_session(store):
    wait_until(lambda: scalar(store, "SELECT count(*) FROM pg_locks WHERE NOT granted"))


def test_an_open_transaction_blocks_no_other_host_and_no_reader_passes_it(store):
    slow, quick, third = launched(store, 3)
    (other_job,) = launched(store, 1, "other")
    deliver(store, third.batch([event(2, 1)]))
    before, _ = events_after(store)
    with uncommitted(store, slow.batch([event(0, 1)])):  # both repeat the job's groups and sites
        deliver(store, quick.batch([event(1, 1)]))
        deliver(store, other_job.batch([event(0, 1)]))
        assert events_after(store, before) == (before, [])
        assert events_after(store, name="other")[1] == [(0, 1)]
    assert events_after(store, before)[1] == [(0, 1), (1, 1)]
    assert store.publish_arrivals() == {}


def test_a_launch_goes_on_beside_an_open_transaction_and_the_reverse(store):
    hosts = [Host("j", [rank], 3) for rank in range(3)]
    deliver(store, hosts[0].batch())
    with uncommitted(store, hosts[0].batch([event(0, 1)])):
        assert deliver(store, hosts[1].batch([event(1, 1)])).attempt == 1
    with uncommitted(store, hosts[2].batch([event(2, 1)])):
        deliver(store, hosts[0].batch([event(0, 2)]))
    assert events_after(store)[1] == [(0, 1), (1, 1), (2, 1), (0, 2)]


def test_a_transaction_that_fails_holds_nothing_back(store):
    failing, quick = launched(store, 2)

    def fail(results):
        deliver(store, quick.batch([event(1, 1)]))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        store.ingest(received(failing.batch([event(0, 1)])), fail)
    assert list(store.publish_arrivals()) == [1]
    assert events_after(store)[1] == [(1, 1)]


@pytest.mark.parametrize("is_new", [False, True])
def test_a_retry_that_overtakes_its_batch_stores_nothing_twice(store, is_new):
    host = Host("j", [0])
    if not is_new:
        deliver(store, host.batch())
    batch = host.batch([event(0, 1)])
    with ThreadPoolExecutor(1) as pool, uncommitted(store, batch):
        retry = pool.submit(deliver, store, batch)
        wait_for_a_blocked_session(store)
    assert (retry.result().attempt, retry.result().new_blocks) == (1, 0)
    assert events_after(store)[1] == [(0, 1)]


def test_a_reader_that_follows_racing_writers_gets_each_event_once(store, location):
    """Four replicas get the same batches of two jobs, from their launch on, in different orders."""
    hosts = [Host(name, [rank], 6) for name in ("j", "k") for rank in range(6)]
    batches = received(
        *(
            host.batch([event(host.ranks[0], seq)], metadata=[Site(seq, "a"), Site(99 - seq, "b")])
            for host in hosts
            for seq in range(1, 16)
        )
    )

    def write(seed):
        shuffled = random.Random(seed).sample(batches, len(batches))
        with closing(Store.open(location)) as replica:
            groups = (shuffled[start : start + 4] for start in range(0, len(shuffled), 4))
            return [result for group in groups for result in replica.ingest(group)]

    position, seen = 0, []
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, seed) for seed in range(4)]
        wait_until(lambda: job_of(store) or writers[0].done())
        is_last = False
        while not is_last:
            is_last = all(each.done() for each in writers)
            store.publish_arrivals()
            position, new = events_after(store, position)
            seen += new
    results = [result for writer in writers for result in writer.result()]
    assert sorted(seen) == [(rank, seq) for rank in range(6) for seq in range(1, 16)]
    assert {each.attempt for each in results} == {1}
    assert sum(each.new_blocks for each in results) == len(batches)
    assert sum(each.new_stream for each in results) == len(hosts)


def test_a_job_is_not_deleted_under_a_write(store):
    (host,) = launched(store, 1)
    remover, job = Remover(store.database, IncidentLog()), job_of(store)
    with ThreadPoolExecutor(1) as pool, uncommitted(store, host.batch([event(0, 1)])):
        deletion = pool.submit(remover.delete, job)
        wait_for_a_blocked_session(store)
    assert not deletion.result()
    store.publish_arrivals()
    assert events_after(store)[1] == [(0, 1)]


def test_a_batch_that_waited_for_a_deletion_opens_another_attempt(store):
    (host,) = launched(store, 1)
    remover, job = Remover(store.database, IncidentLog()), job_of(store)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor(2) as pool, store.database.writing() as connection:
        connection.exec_driver_sql("LOCK deleted_attempts")  # the deletion's last step
        deletion = pool.submit(remover.delete, job)
        wait_for_a_blocked_session(store)
        writing = pool.submit(deliver, store, host.batch([event(0, 1)]))
        wait_until(lambda: scalar(store, waiting) == 2)
    assert (deletion.result(), writing.result().attempt) == (True, 2)
    assert events_after(store)[1] == [(0, 1)]


def test_a_write_unsettles_a_job_that_was_settled_meanwhile(store):
    slow, quick = launched(store, 2)
    verdict, position = Verdict(status="finished", records=[]), job_of(store).position
    with uncommitted(store, slow.batch([event(0, 1)])):
        assert store.save_verdict(1, verdict, position, settle=True)
        deliver(store, quick.batch())
        assert not store.save_verdict(1, verdict, position, settle=True)
    assert not job_of(store).settled
    assert events_after(store, position)[1] == [(0, 1)]


def test_a_lock_on_the_jobs_row_keeps_no_batch_waiting(store):
    (host,) = launched(store, 1)
    with store.database.writing() as connection:
        connection.exec_driver_sql("UPDATE jobs SET note = 'a slow monitor'")
        deliver(store, host.batch([event(0, 1)]))
    new_monitor(store).tick()
    assert events_after(store)[1] == [(0, 1)]


def test_hosts_whose_reports_wait_behind_an_open_transaction_are_not_silent(store):
    slow, quick = launched(store, 2)
    monitor, began_us, host_us = new_monitor(store), clock.now_us(), monotonic_us()

    def kinds_after(seconds, *hosts):
        for second in seconds:
            now_us, taken_us = began_us + second * SECOND_US, host_us + second * SECOND_US
            for host in hosts:
                deliver(store, host.batch(clock=Clock(taken_us, taken_us, now_us)))
            monitor.tick(now_us)
        with store.reading() as reader:
            return [record.finding.kind for record in reader.records(1)]

    with uncommitted(store, slow.batch()):
        assert kinds_after(range(15), quick) == []
    assert kinds_after(range(15, 18), slow, quick) == []
    assert kinds_after(range(18, 40), quick) == ["silent"]


def test_a_writer_that_froze_within_a_statement_is_ended(store, monkeypatch):
    (host,) = launched(store, 1)
    at_once = arrivals._END_STUCK_WRITERS.replace(f"'{arrivals._STUCK_S} s'", "'0 s'")
    monkeypatch.setattr(arrivals, "_END_STUCK_WRITERS", at_once)
    frozen = store.database.connect_apart()
    frozen.exec_driver_sql("BEGIN")
    arrivals.take_ticket(frozen, [1])
    deliver(store, host.batch([event(0, 1)]))
    arrivals.end_stuck_writers(store.database)  # between statements, PostgreSQL's timeout applies
    assert events_after(store)[1] == []
    frozen.connection.driver_connection.pgconn.exec_(b"COPY reserve FROM STDIN")
    wait_until(lambda: arrivals.end_stuck_writers(store.database) or not store.publish_arrivals())
    frozen.invalidate()
    assert events_after(store)[1] == [(0, 1)]


def test_tickets_catch_up_with_tables_that_were_copied_without_them(store, location):
    (host,) = launched(store, 1)
    for seq in (1, 2, 3):
        deliver(store, host.batch([event(0, seq)]))
    position = job_of(store).position
    with store.database.writing() as connection:
        connection.exec_driver_sql("SELECT setval('tickets', 1)")
    with closing(Store.open(location)) as reopened:
        deliver(reopened, host.batch([event(0, 4)]))
    assert events_after(store, position)[1] == [(0, 4)]


def test_a_recording_is_added_while_another_host_writes(store):
    live, recorded = Host("j", [0], 2), Host("j", [1], 2)
    deliver(store, live.batch())
    batches = [batch for batch, _ in received(*(recorded.batch([event(1, n)]) for n in (1, 2)))]
    times = batches[-1].clock
    late = LateStream(
        origin=recorded.origin,
        team="",
        ranks=frozenset([1]),
        started_us=recorded.started_us,
        last_taken_us=times.taken_us,
        offset_us=times.sent_epoch_us - times.sent_us,
        batches=lambda: batches,
    )
    with uncommitted(store, live.batch([event(0, 1)])):
        assert backfill(store, [late])[recorded.origin].events == 2
    assert events_after(store)[1] == [(0, 1), (1, 1), (1, 2)]
