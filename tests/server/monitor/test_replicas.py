"""Two real servers on one database: either takes any batch, and one at a time monitors a job."""

import signal
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa

from rankwatch.protocol.vocabulary import Dtype
from rankwatch.server.analysis import Verdict
from rankwatch.server.store import Store, SupersededError
from rankwatch.server.store.leases import Leases, check_fence
from rankwatch.server.store.schema import outbox
from tests.server.alerts.receiver import Receiver
from tests.support.batches import (
    Host,
    deliver,
    event,
    heartbeat,
    lane,
    monotonic_us,
    open_event,
    post,
)
from tests.support.history import new_monitor
from tests.support.server import ServerProcess, wait_until


def test_a_dead_or_frozen_monitor_is_replaced_with_no_second_alert(tmp_path, postgres):
    location = postgres.new_database()
    host = Host()
    since_us = monotonic_us()
    stalled = {
        "heartbeats": [heartbeat(rank, progress_us=since_us, operations=5) for rank in host.ranks],
        "lanes": [lane(0, 3, 2), lane(1, 2, 2)],
        "open": [open_event(0, 3, since_us)],
    }
    with closing(Store.open(location)) as store, Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        flags = ("--hang-after", "1", "--db", location, "--webhook", receiver.url)

        def job():
            with store.reading() as reader:
                return reader.job(host.job)

        def stall_until(server, condition):
            wait_until(lambda: host.send(server, **stalled) and condition())

        def findings(server):
            found = server.health(host.job)["findings"]
            return [(each["id"], each["kind"], each["culprits"], each["open"]) for each in found]

        def judges(server):
            return "rankwatch_monitor_jobs 1.0" in server.request("GET", "/metrics").text

        # Both start before the host reports, or it would fall silent meanwhile.
        with (
            ServerProcess(tmp_path / "one", *flags) as one,
            ServerProcess(tmp_path / "other", *flags) as other,
        ):
            batch = host.batch([event(0, 1), event(1, 1)])
            assert post(one, batch).status_code == 200
            assert post(other, batch).json()["new_stream"] is False
            stall_until(other, lambda: job().status == "hung" and (judges(one) or judges(other)))
            first, second = (one, other) if judges(one) else (other, one)
            assert (job().fencing_token, findings(second)) == (1, [(1, "stall", [1], True)])

            first.process.send_signal(signal.SIGSTOP)
            try:
                stall_until(second, lambda: job().fencing_token == 2)
            finally:
                first.process.send_signal(signal.SIGCONT)
            stall_until(first, lambda: "the database is back" in first.log)
            assert (job().fencing_token, findings(first)) == (2, [(1, "stall", [1], True)])

            second.stop(signal.SIGKILL)
            stall_until(first, lambda: job().fencing_token == 3)
            host.send(first, [event(0, 3), event(1, 3)], lanes=[lane(0, 3, 3), lane(1, 3, 3)])
            wait_until(lambda: job().status == "healthy")
            assert findings(first) == [(1, "stall", [1], False)]
            assert [each["seq"] for each in first.events(host.job, rank=0)] == [1, 3]
        receiver.shutdown()
        with store.database.reading() as connection:
            told = connection.execute(sa.select(outbox.c.finding_id, outbox.c.number)).all()
        assert sorted(told) == [(1, 1), (1, 2)]  # opened, closed
    assert "Traceback" not in first.log + second.log


def test_a_server_can_leave_the_verdicts_to_another(tmp_path, location):
    host = Host(ranks=[0, 1, 2])
    rows = [event(0, 1), event(1, 1, dtype=Dtype.INT32), event(2, 1)]
    with ServerProcess(tmp_path / "front", "--db", location, "--no-monitor") as front:
        host.send(front, rows, lanes=[lane(rank, 1, 1) for rank in host.ranks])
        with ServerProcess(tmp_path / "monitor", "--db", location) as monitor:
            wait_until(lambda: front.health(host.job)["findings"])
            assert "rankwatch_monitor_jobs 1.0" in monitor.request("GET", "/metrics").text
            assert "rankwatch_monitor_events_total 0.0" in front.request("GET", "/metrics").text
        (finding,) = front.health(host.job)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("mismatch", [1])


def test_one_server_at_a_time_holds_a_job(store):
    with closing(Leases(store.database)) as ours, closing(Leases(store.database)) as theirs:
        assert ours.hold({1, 2}) == {1, 2}
        assert theirs.hold({1, 2}) == set()
        ours.close()
        wait_until(lambda: theirs.hold({1, 2}) == {1, 2})


def test_huge_jobs_spread_over_the_replicas(postgres):
    location = postgres.new_database()
    with closing(Store.open(location)) as one, closing(Store.open(location)) as other:
        for world_size in (8192, 8192, 8192, 2):
            now_us = deliver(one, Host(world_size=world_size).batch()).offset_us + monotonic_us()
        monitors = [new_monitor(store) for store in (one, other)]
        for monitor in monitors * 2:
            monitor.tick(now_us)
        assert (monitors[0].leases.held, monitors[1].leases.held) == ({1, 4}, {2})
        monitors[1].tick(now_us + 2_000_000)
        assert monitors[1].leases.held == {2, 3}


def test_a_monitor_that_was_replaced_can_write_nothing(store):
    host = Host()
    job_id = deliver(store, host.batch()).job_id
    old, new = Leases(store.database).fence(job_id), Leases(store.database).fence(job_id)
    store.save_verdict(
        job_id, Verdict(status="healthy", records=[]), 1, fencing_token=new.fencing_token
    )
    with pytest.raises(SupersededError):
        store.save_verdict(
            job_id, Verdict(status="hung", records=[]), 1, fencing_token=old.fencing_token
        )
    with pytest.raises(SupersededError), store.database.writing() as connection:
        check_fence(connection, old)
    with store.reading() as reader:
        assert reader.job(host.job).status == "healthy"
