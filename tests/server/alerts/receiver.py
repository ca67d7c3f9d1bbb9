"""A webhook's receiver on loopback, and findings to tell it of."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from rankwatch.server import clock
from rankwatch.server.alerts.notifier import Notifier
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.analysis.findings import Finding, Record, Verdict
from rankwatch.server.metrics import Counters
from tests.support.batches import Host, deliver

STALL = Finding(
    kind="stall", culprits=[1], summary="Rank 1.", advice="Look.", evidence={"n": np.int64(3)}
)
OPEN = Record(id=1, finding=STALL, opened_us=5)
CLOSED = replace(OPEN, closed_us=9)


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with `last_status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook/s3cret?a=1"
        self.statuses, self.last_status, self.retry_after = [], 200, ""
        self.tries, self.taken = [], []

    def events(self):
        return [message["event"] for message in self.taken]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = receiver.statuses.pop(0) if receiver.statuses else receiver.last_status
        receiver.tries.append((self.path, self.headers["Idempotency-Key"]))
        if status == 200:
            receiver.taken.append(message)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", receiver.retry_after)
        self.end_headers()

    def do_GET(self):
        self.server.tries.append((self.path, None))

    def log_message(self, *arguments):
        pass


@contextmanager
def receiving():
    with Receiver() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield running
        finally:
            running.shutdown()


def notifier_of(store, receiver, job="a/b", shape=None):
    deliver(store, Host(job).batch())
    return Notifier(store, Counters(), Webhook(receiver.url, shape), "https://ops.example/watch")


def save(store, *records):
    status = "hung" if any(record.open for record in records) else "healthy"
    store.save_verdict(1, Verdict(status=status, records=list(records)), 1)


def after(seconds):
    return lambda: clock.now_us() + round(seconds * 1e6)
