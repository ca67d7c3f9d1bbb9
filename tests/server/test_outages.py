"""A real server loses nothing and raises no alarm when it, or its database, is away."""

import signal
import sqlite3
from contextlib import closing

from tests.support.batches import Host, event, lane, monotonic_us, open_event, post, pulse
from tests.support.server import ServerProcess, wait_until


def stall_until_hung(server, host):
    since_us = monotonic_us()
    state = {
        "pulses": [pulse(rank, progress_us=since_us, operations=5) for rank in host.ranks],
        "lanes": [lane(0, 3, 2), lane(1, 2, 2)],
        "open": [open_event(0, 3, since_us)],
    }
    wait_until(lambda: host.send(server, **state) and server.health(host.job)["status"] == "hung")
    return [(each["kind"], each["culprits"]) for each in server.health(host.job)["findings"]]


def finished(server, host):
    return [each["seq"] for each in server.events(host.job, rank=0) if each["finished_us"]]


def test_what_was_acknowledged_survives_sigkill(tmp_path):
    host = Host()
    with ServerProcess(tmp_path) as server:
        batch = host.batch([event(0, 1)])
        assert post(server, batch).status_code == 200
        server.stop(signal.SIGKILL)
        server.start()
        assert finished(server, host) == [1]
        assert post(server, batch).json()["new_stream"] is False
        assert finished(server, host) == [1]


def test_a_locked_sqlite_gives_503_and_no_false_silence(tmp_path):
    host = Host()
    with ServerProcess(tmp_path, "--hang-after", "1") as server:
        host.send(server, [event(0, 1)])
        with closing(sqlite3.connect(server.db, timeout=60, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            batch = host.batch([event(0, 2)])
            refused = post(server, batch)
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert finished(server, host) == [1]  # reading goes on
        assert post(server, batch).status_code == 200
        assert stall_until_hung(server, host) == [("stall", [1])]
        assert finished(server, host) == [1, 2]
    assert "Traceback" not in server.log


def test_the_server_outlives_a_restart_of_postgresql(tmp_path, postgres):
    host = Host()
    with ServerProcess(tmp_path, "--hang-after", "1", "--db", postgres.new_database()) as server:
        host.send(server, [event(0, 1)])
        postgres.stop()
        try:
            batch = host.batch([event(0, 2)])
            for refused in (post(server, batch), server.request("GET", "/api/v1/jobs")):
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
                assert postgres.password not in refused.text
            wait_until(lambda: "the database is away" in server.log)
        finally:
            postgres.start()
        assert post(server, batch).status_code == 200
        assert stall_until_hung(server, host) == [("stall", [1])]
        assert finished(server, host) == [1, 2]
    assert "the database is back" in server.log
    assert "Traceback" not in server.log
    assert postgres.password not in server.log
