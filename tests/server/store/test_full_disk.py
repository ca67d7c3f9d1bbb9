"""A real server, whose database is on a small file system that really fills up."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from rankwatch.cli.main import main
from rankwatch.protocol.batch import Clock
from rankwatch.server.clock import now_us
from tests.support.batches import Host, event, heartbeat, lane, monotonic_us, open_event, post
from tests.support.server import ServerProcess, wait_until


@pytest.fixture
def disk():
    folder = Path(tempfile.mkdtemp(prefix="rankwatch-disk-"))  # which postgres can enter
    try:
        mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "none", folder]
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        yield folder
        subprocess.run(["umount", "--lazy", folder], check=True)
    finally:
        folder.rmdir()


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, disk):
    if request.param == "sqlite":
        yield str(disk / "rankwatch.db")
        return
    import psycopg

    postgres = request.getfixturevalue("postgres")
    (disk / "tables").mkdir(0o700)
    shutil.chown(disk / "tables", "postgres")
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as connection:
        # It would change, at any moment, what is free and whether a new connection can open.
        connection.execute("ALTER SYSTEM SET autovacuum = off")
        connection.execute("SELECT pg_reload_conf()")
        connection.execute(f"CREATE TABLESPACE small LOCATION '{disk}/tables'")
        connection.execute("CREATE DATABASE cramped TABLESPACE small")
        yield postgres.url("cramped")
        connection.execute("DROP DATABASE cramped WITH (FORCE)")
        connection.execute("DROP TABLESPACE small")
        connection.execute("ALTER SYSTEM RESET autovacuum")
        connection.execute("SELECT pg_reload_conf()")


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            receiver.messages.append(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.messages = []
        threading.Thread(target=receiver.serve_forever, args=[0.05], daemon=True).start()
        yield receiver
        receiver.shutdown()


def hour_ago():
    """The clock of a batch whose job no longer reports, and so may be deleted."""
    return Clock(monotonic_us(), monotonic_us() + 3_600_000_000, now_us())


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(65536))
    assert os.statvfs(disk).f_bavail == 0


def test_on_a_full_disk_no_job_is_healthy_and_deleting_one_is_the_way_out(
    tmp_path, disk, database, webhook
):
    counts = np.random.default_rng(0).integers(1 << 50, size=8000).tolist()
    old, live = Host("old", [0]), Host("live")
    ((_, block),) = old.batch([event(0, n + 1, count=c) for n, c in enumerate(counts)]).blocks
    numbers = iter(range(1000, 10**6))

    hung_since_us = None

    def report(host, blocks=1, **parts):
        progress_us = hung_since_us or monotonic_us()
        parts["heartbeats"] = [
            heartbeat(r, progress_us=progress_us, operations=2) for r in host.ranks
        ]
        parts["lanes"] = [lane(rank, 2, 2) for rank in host.ranks]
        if hung_since_us:
            parts |= {
                "lanes": [lane(0, 3, 2), lane(1, 2, 2)],
                "open": [open_event(0, 3, progress_us)],
            }
        numbered = [(next(numbers), block) for _ in range(blocks)]
        return post(server, replace(host.batch(**parts), blocks=numbered))

    def outage_events():
        return [each["event"] for each in webhook.messages if each["finding"]["kind"] == "outage"]

    hook = f"http://127.0.0.1:{webhook.server_port}"
    with ServerProcess(
        tmp_path, "--db", database, "--hang-after", "2", "--webhook", hook
    ) as server:
        assert report(old, blocks=40, clock=hour_ago()).status_code == 200
        wait_until(lambda: report(live, 0) and server.health("live")["status"] == "healthy")
        fill(disk)
        wait_until(lambda: report(live, 4).status_code == 503)
        hung_since_us = monotonic_us()
        wait_until(lambda: report(live, 16).status_code == 503 and outage_events())
        wait_until(lambda: report(live, 16) and server.health("live")["status"] == "unknown")
        assert re.search("disk is full|No space left", server.health("live")["note"])
        metrics = server.request("GET", "/metrics").text
        assert "rankwatch_database_up 0" in metrics
        assert 'rankwatch_job_status{job_name="live",status="unknown"} 1' in metrics
        assert main(["status", "live", "--server", server.url]) == 4

        assert server.request("DELETE", "/api/v1/jobs/old").status_code == 200
        wait_until(lambda: report(live, 0).status_code == 200 and len(outage_events()) > 1)
        assert report(live, 20).status_code == 200
        wait_until(lambda: report(live, 0) and server.health("live")["status"] == "hung")
        assert outage_events() == ["opened", "closed"]
        assert "rankwatch_database_up 1" in server.request("GET", "/metrics").text
        server.wait_for_health("live", lambda health: health["incidents"].get("batch_deferred"))
    assert "Traceback" not in server.log


def test_a_server_starts_on_a_full_disk_and_deletes_a_job(tmp_path, disk):
    with ServerProcess(tmp_path, "--db", disk / "rankwatch.db") as server:
        Host("old").send(server, [event(0, 1)], clock=hour_ago())
        server.stop()
        fill(disk)
        server.start()
        assert len(server.events("old")) == 1
        assert server.request("DELETE", "/api/v1/jobs/old").status_code == 200
