"""The agent checks each kill order itself. Here a scripted server gives orders that are wrong."""

import json
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from rankwatch.protocol.metadata import HostKill
from rankwatch.protocol.parsing import decode_batch
from rankwatch.protocol.vocabulary import Activity
from tests.client.agent.scripted_job import ScriptedJob
from tests.support.server import wait_until

ASKING = {"RANKWATCH_ON_HANG": "kill", "RANKWATCH_KILL_AFTER": "0.1"}


class ScriptedServer(ThreadingHTTPServer):
    """A test double. It answers each batch with `order`, and keeps the agent's reports."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.order, self.batches, self.reports = None, 0, []
        self.activities = []

    def give(self, step, order_id=1, lifetime_s=10):
        """Returns once the agent has had the order several times."""
        expires_us = time.monotonic_ns() // 1000 + int(lifetime_s * 1e6)
        self.order = {"id": order_id, "step": step, "reason": "a test", "expires_us": expires_us}
        enough = self.batches + 5
        wait_until(lambda: self.batches >= enough or any(each.killed for each in self.reports))

    def prepare(self, order_id):
        self.give("prepare", order_id)
        wait_until(lambda: any(each.order == order_id for each in self.reports))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        batch = decode_batch(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.reports += [each for each in batch.metadata if isinstance(each, HostKill)]
        self.server.activities = batch.state.heartbeats["activity"].tolist()
        self.server.batches += 1
        answer = {"attempt": 1, "hang_after_s": 10, "new_stream": False, "report_period_s": 0.1}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer | {"kill_order": self.server.order}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def are_alive(ranks):
    return [each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in ranks]


def test_a_job_that_has_not_asked_obeys_no_order(scripted, tmp_path):
    with ScriptedJob(tmp_path, scripted.url) as job:
        job.do(1)
        for step in ("prepare", "kill", "finish"):
            scripted.give(step)
        assert (job.end(), scripted.reports) == (1, [])


def test_only_a_fresh_order_on_ranks_that_have_not_moved_is_obeyed(scripted, tmp_path):
    with ScriptedJob(tmp_path, scripted.url, ASKING) as job:
        job.do(1)
        ranks = [job.rank(0), job.rank(1)]
        scripted.give("finish")  # of a hang in which this host had no part
        scripted.prepare(2)
        scripted.give("kill", 2, lifetime_s=-0.1)  # it comes late
        job.do(2)
        scripted.give("kill", 2)  # the ranks have moved since
        job.do(3)
        assert are_alive(ranks) == [True, True]

        ranks[1].send_signal(signal.SIGSTOP)
        scripted.prepare(3)
        scripted.give("kill", 3)
        wait_until(lambda: are_alive(ranks) == [False, False])
        assert wait_until(lambda: scripted.reports[-1].killed) == [0, 1]


def test_once_another_host_has_killed_ranks_that_moved_are_killed_too(scripted, tmp_path):
    with ScriptedJob(tmp_path, scripted.url, ASKING) as job:
        job.do(1)
        scripted.prepare(1)
        job.do(2)
        scripted.give("finish")
        assert job.wait() != 0
        assert wait_until(lambda: scripted.reports[-1].killed) == [0, 1]


def test_a_rank_that_has_woken_outlives_every_order_from_earlier_reports(scripted, tmp_path):
    with ScriptedJob(tmp_path, scripted.url, ASKING) as job:
        job.do(1)
        ranks = [job.rank(0), job.rank(1)]
        ranks[1].send_signal(signal.SIGSTOP)
        wait_until(lambda: Activity.STOPPED in scripted.activities)
        scripted.prepare(2)
        ranks[1].send_signal(signal.SIGCONT)
        scripted.give("kill", 2)
        time.sleep(4)  # as long as the server of a large job may take to hear of it
        assert are_alive(ranks) == [True, True]
        scripted.give("kill", 2)
        wait_until(lambda: are_alive(ranks) == [False, False])
