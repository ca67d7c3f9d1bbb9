"""`rankwatch serve --workers N`: real servers, and the parts that their processes share."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankwatch.cli.main import main
from rankwatch.protocol.batch import Origin, encode_batch
from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.retention import RetentionPolicy, RetentionWorker
from rankwatch.server.store import Store, availability
from rankwatch.server.store.presence import Presence
from rankwatch.server.workers import outages, supervisor
from rankwatch.server.workers.outages import CombinedOutages, WorkerOutages, create_channel
from rankwatch.server.workers.shared_state import SharedAvailability, SharedCounters, create_rows
from tests.server.test_database_outages import stall_until_hung
from tests.support.batches import Host, event
from tests.support.processes import is_running
from tests.support.server import ServerProcess, wait_until
from tests.support.teams import Cluster


def children(server):
    pid = server.process.pid
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def owners(server, connections):
    """For each connection, the server's process that holds it."""
    inode_of_port = {
        int(row[2].partition(":")[2], 16): row[9]
        for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
        if int(row[1].partition(":")[2], 16) == server.port
    }
    pid_of_link = {}
    for pid in children(server):
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                pid_of_link[os.readlink(path)] = pid
    ports = (each.sock.getsockname()[1] for each in connections if each.sock)
    return [pid_of_link.get(f"socket:[{inode_of_port.get(port)}]") for port in ports]


def ask(connection, method, path, body=None, token=None):
    """The status, after connecting again if need be, as an agent does."""
    while True:
        try:
            connection.request(
                method, path, body, {"Authorization": f"Bearer {token}"} if token else {}
            )
            with connection.getresponse() as response:
                response.read()
            return response.status
        except ConnectionError:
            connection.close()


def figures(server):
    text = httpx.get(f"{server.url}/metrics", trust_env=False).text  # on a new connection
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def test_workers_share_one_job_and_one_that_dies_is_replaced(tmp_path, location):
    hosts = [Host("j", [rank], 80) for rank in range(80)]
    with (
        ServerProcess(tmp_path, "--db", location, "--workers", "2") as server,
        ThreadPoolExecutor(20) as pool,
        contextlib.ExitStack() as stack,
    ):
        connections = [
            stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)))
            for _ in hosts
        ]

        def report(seq):
            def send(host, connection):
                body = encode_batch(host.batch([event(host.ranks[0], seq)]))
                return ask(connection, "POST", INGEST_PATH, body)

            assert set(pool.map(send, hosts, connections)) == {200}

        def is_even():
            assert {ask(each, "GET", "/healthz") for each in connections} == {200}
            counts = Counter(owners(server, connections))
            return len(counts) == 2 and min(counts.values()) >= 26

        report(1)
        assert ask(connections[0], "POST", INGEST_PATH, b"no batch") == 400
        wait_until(is_even)
        processes, victim = children(server), owners(server, connections)[0]
        assert len(processes) == 3
        os.kill(victim, signal.SIGKILL)
        report(2)
        wait_until(is_even)
        assert len(set(children(server)) - set(processes)) == 1

        wait_until(lambda: figures(server)["rankwatch_monitor_events_total",] == 160)
        for _ in range(4):  # whichever worker answers
            found = figures(server)
            assert found["rankwatch_ingest_events_total",] == 160
            assert found["rankwatch_incidents_total", "batch_refused"] == 1
            assert found["rankwatch_replaced_processes_total",] == 1
            assert found["rankwatch_monitor_jobs",] == 1
            assert found["process_open_fds",] > 80
        stored = sorted((each["rank"], each["seq"]) for each in server.events("j"))
        assert stored == [(rank, seq) for rank in range(80) for seq in (1, 2)]
        processes = children(server)
    assert not any(map(is_running, processes))
    assert "ended with signal 9; starting another" in server.log
    assert "Traceback" not in server.log


def test_every_worker_keeps_to_a_new_token_and_to_its_revocation(tmp_path):
    with Cluster(tmp_path, "--workers", "2") as cluster, contextlib.ExitStack() as stack:
        server, by_worker = cluster.server, {}

        def reaches_both():
            connection = http.client.HTTPConnection("127.0.0.1", server.port, 60)
            ask(stack.enter_context(closing(connection)), "GET", "/healthz")
            by_worker.update((pid, connection) for pid in owners(server, [connection]) if pid)
            return len(by_worker) == 2

        def statuses(method, path):
            return {ask(each, method, path, token=new["token"]) for each in by_worker.values()}

        for team in ("alpha", "beta"):
            cluster.send(Host(f"{team}-job"), team)
        wait_until(reaches_both)
        new = cluster.create_token("alpha", "read")
        assert statuses("GET", "/api/v1/jobs/alpha-job/health") == {200}
        assert statuses("GET", "/api/v1/jobs/beta-job/health") == {404}
        assert statuses("DELETE", "/api/v1/jobs/alpha-job") == {403}
        server.request("DELETE", f"/api/v1/tokens/{new['id']}").raise_for_status()
        wait_until(lambda: statuses("GET", "/api/v1/jobs/alpha-job/health") == {401})


def test_no_host_is_silent_for_a_frozen_worker_and_a_new_monitor_judges(tmp_path):
    with ServerProcess(tmp_path, "--workers", "2", "--hang-after", "1") as server:
        host = Host()
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as connection:
            assert ask(connection, "POST", INGEST_PATH, encode_batch(host.batch())) == 200
            (worker,) = owners(server, [connection])
            os.kill(worker, signal.SIGSTOP)
            time.sleep(7)  # a host is silent after 5 s
            os.kill(worker, signal.SIGCONT)
        assert server.health(host.job)["findings"] == []
        os.kill(children(server)[0], signal.SIGKILL)  # the background process
        assert stall_until_hung(server, host) == [("stall", [1])]
        assert "the background process ended with signal 9" in server.log


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_server(tmp_path, how):
    with ServerProcess(tmp_path, "--workers", "2") as server:
        processes = wait_until(lambda: len(children(server)) == 3 and children(server))
        parent = server.process
        if how == signal.SIGINT:  # a terminal sends it to all of them
            for pid in (parent.pid, *processes):
                os.kill(pid, how)
        else:
            os.kill(processes[1], signal.SIGSTOP)
            parent.kill()
        assert parent.wait(30) == (0 if how == signal.SIGINT else -how)
        wait_until(lambda: not any(map(is_running, processes)))
    assert "Traceback" not in server.log
    assert "starting another" not in server.log
    socket.create_server(("127.0.0.1", server.port)).close()


def test_a_second_server_cannot_share_the_workers_port(tmp_path, capsys):
    with ServerProcess(tmp_path, "--workers", "2") as server:
        flags = ["--workers", "2", "--port", str(server.port), "--db", str(tmp_path / "b.db")]
        assert main(["serve", *flags]) != 0
    assert f"port {server.port} is in use" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "1000"])
def test_a_bad_number_of_workers_is_refused(text, monkeypatch, capsys):
    monkeypatch.setenv("RANKWATCH_WORKERS", text)
    assert main(["serve"]) != 0
    assert "RANKWATCH_WORKERS: " in capsys.readouterr().err


def test_a_frozen_process_is_killed_and_replaced():
    program = f"""
import os, signal, time
from {supervisor.__package__} import shared_state, supervisor
supervisor._FROZEN_LOOKS = 3
rows = shared_state.create_rows(1)
def work(index):
    os.kill(os.getppid(), signal.SIGTERM) if rows["replacements"][0] else time.sleep(60)
supervisor.Supervisor(rows, work).run(lambda: None)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=50)
    assert (ran.returncode, b"is frozen; killing it" in ran.stderr) == (0, True)


def test_the_server_is_not_well_while_one_of_its_processes_is_down(api):
    rows = create_rows(2)
    rows["beat_s"] = time.monotonic()
    api._app._api.state.counters = SharedCounters(rows, 1)
    assert api.request("GET", "/healthz").status_code == 200
    rows["beat_s"][0] -= 11
    assert api.request("GET", "/healthz").status_code == 503


def test_a_replacement_keeps_the_counts_and_not_the_gauges():
    rows = create_rows(3)
    one, other = SharedCounters(rows, 1), SharedCounters(rows, 2)
    one.events, one.queued_bytes, other.events, other.queued_bytes = 5, 100, 7, 10
    SharedCounters(rows, 1).events += 1
    assert (other.events, other.total().events, other.total().queued_bytes) == (7, 13, 10)


def test_what_the_workers_store_makes_a_sweep_due(api):
    rows = create_rows(2)
    policy = RetentionPolicy(keep_events_days=None, keep_jobs_days=None, max_bytes=1000)
    retention = RetentionWorker(api.store, SharedCounters(rows, 0), policy)
    assert not retention._has_grown(0, 10)
    SharedCounters(rows, 1).batch_bytes += 101
    assert retention._has_grown(0, 10)


def test_an_outage_of_the_database_holds_for_all_processes(monkeypatch):
    rows = create_rows(2)
    one, other = SharedAvailability(rows, 0), SharedAvailability(rows, 1)
    one.record_failure("disk is full")
    other.record_failure("I/O error")
    other.record_write()  # too soon
    assert (one.outage, one.outage.cause) == (other.outage, "disk is full")
    monkeypatch.setattr(availability, "_QUIET_S", 0)
    other.record_write()
    assert one.outage is None
    one.record_failure("locked")
    assert other.outage.cause == "locked"


def test_the_judging_process_learns_of_each_workers_delays(monkeypatch):
    monkeypatch.setattr(outages, "_FORWARD_S", 0)
    rows, (sending, receiving) = create_rows(2), create_channel()
    with sending, receiving:
        worker, combined = WorkerOutages(rows, 1, sending), CombinedOutages(rows, receiving)
        worker.beat()
        assert [combined.was_interrupted(), combined.was_interrupted()] == [True, False]
        assert not combined.is_behind()
        streams = {f"{number:🙂>255}" for number in range(70)}
        for stream in streams:
            worker.defer("vision", stream)
        worker.beat()
        assert combined.take_delayed_streams() == {"vision": streams}
        assert (combined.was_interrupted(), combined.is_behind()) == (False, True)
        for number in range(60_000):  # more than the channel holds
            worker.defer("vision", f"{number:032}")
        worker.beat()
        assert combined.was_interrupted()


def test_a_server_is_behind_while_a_batch_is_overdue(monkeypatch):
    detector, now_s = OutageDetector(), time.monotonic()
    with detector.storing("", lambda: Origin("j", "s", "h", 1, "")):
        assert not detector.is_behind()
        monkeypatch.setattr(time, "monotonic", lambda: now_s + 5)
        assert detector.is_behind()
    monkeypatch.setattr(time, "monotonic", lambda: now_s + 10)
    assert not detector.is_behind()


def test_replicas_see_one_that_is_behind_or_frozen_but_not_one_that_left(postgres):
    with (
        closing(Store.open(postgres.new_database())) as store,
        closing(Presence(store.database)) as one,
        closing(Presence(store.database)) as other,
    ):
        assert not one.report(is_behind=True)
        assert other.report(is_behind=False)
        assert not one.report(is_behind=False)
        assert not other.report(is_behind=False)
        wait_until(lambda: other.report(is_behind=False), timeout_s=10)  # `one` has stood still
        one.close()
        wait_until(lambda: not other.report(is_behind=False), timeout_s=10)


def test_the_hosts_of_a_frozen_replica_are_not_silent(tmp_path, postgres):
    flags, host = ("--db", postgres.new_database(), "--hang-after", "1"), Host()
    with (
        ServerProcess(tmp_path / "front", *flags, "--no-monitor") as front,
        ServerProcess(tmp_path / "monitor", *flags) as monitor,
    ):
        host.send(front)
        front.process.send_signal(signal.SIGSTOP)
        time.sleep(7)  # a host is silent after 5 s
        findings = monitor.health(host.job)["findings"]
        front.process.send_signal(signal.SIGCONT)
    assert findings == []
