"""A real server with --blocks, whose MinIO is killed or frozen."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from rankwatch.cli.remote import job_path
from rankwatch.server.store import Store
from rankwatch.server.store.segments.health import open_objects
from tests.server.store.segments.checks import large_block, places, stored_blocks
from tests.support.batches import Host, heartbeat, lane, monotonic_us, open_event, post
from tests.support.server import ServerProcess, clean_environment, wait_until

BLOCKS = 12  # of `large_block`, in one batch, which make an object of their own


class LargeHost:
    def __init__(self, server):
        self.host, self.server = Host("large", [0]), server
        self._numbers = count(1)

    def send(self):
        blocks = [(next(self._numbers), large_block()) for _ in range(BLOCKS)]
        self.latest = replace(self.host.batch(), blocks=blocks)
        assert post(self.server, self.latest).status_code == 200


def stall(server, host, since_us):
    """Report that rank 0 waits for rank 1. Returns whether the server has named it."""
    host.send(
        server,
        heartbeats=[heartbeat(rank, progress_us=since_us, operations=2) for rank in host.ranks],
        lanes=[lane(0, 3, 2), lane(1, 2, 2)],
        open=[open_event(0, 3, since_us)],
    )
    health = server.health(host.job)
    return health["status"] == "hung" and health["findings"][0]["culprits"] == [1]


def metric(server, name):
    lines = server.request("GET", "/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"rankwatch_{name} "))


@pytest.mark.parametrize(("fault", "kind"), [("killed", "sqlite"), ("frozen", "postgresql")])
def test_while_the_store_is_away_hangs_are_named_and_nothing_is_lost(
    request, tmp_path, minio, bucket, fault, kind
):
    location = str(tmp_path / "rankwatch.db")
    if kind == "postgresql":
        location = request.getfixturevalue("postgres").new_database()
    flags = ("--db", location, "--blocks", f"s3://{bucket.name}/raw", "--hang-after", "2")
    with ServerProcess(tmp_path, *flags) as server, closing(Store.open(location)) as store:
        large, hung = LargeHost(server), Host("hung")
        large.send()
        assert places(store) == (0, 0, BLOCKS)
        assert list(bucket.sizes().values()) == [BLOCKS * len(large_block())]

        with getattr(minio, fault)(), ThreadPoolExecutor(40) as pool:
            paths = [job_path("large", "events"), job_path("large", "export")] * 20
            reads = [pool.submit(server.request, "GET", path) for path in paths]
            since_us = monotonic_us()
            for _ in range(3):
                large.send()
            assert post(server, large.latest).status_code == 200  # as after a lost answer
            wait_until(lambda: stall(server, hung, since_us))
            assert {each.result().status_code for each in reads} == {503}
            assert all(f"s3://{bucket.name}/raw" in e.result().json()["detail"] for e in reads)
            for view in ("health", "ranks/0", "performance"):
                server.get(job_path("large", view))
            wait_until(lambda: metric(server, "object_store_up") == 0)
            assert (metric(server, "database_up"), places(store)[2]) == (1, BLOCKS)

        def goes_straight_to_an_object():
            before = places(store)[2]
            large.send()
            return places(store)[2] == before + BLOCKS

        wait_until(lambda: metric(server, "object_store_up"))
        wait_until(lambda: metric(server, "object_store_takes_uploads"))
        assert goes_straight_to_an_object()
        server.stop(signal.SIGKILL)
        store.objects = open_objects(store.database, bucket.name, "raw")
        with store.reading() as reader:
            assert stored_blocks(store, reader.job("large")) == [large_block()] * 5 * BLOCKS
    assert "the database is away" not in server.log
    assert ("the object store is back" in server.log, "Traceback" in server.log) == (True, False)


def test_a_server_that_starts_in_an_outage_or_without_the_flag_names_a_hang(
    tmp_path, minio, bucket
):
    flags, host = ("--hang-after", "2"), Host("large")
    with ServerProcess(
        tmp_path, *flags, "--no-monitor", "--workers", "2", "--blocks", f"s3://{bucket.name}"
    ) as server:
        blocks = [(number, large_block()) for number in range(100, 100 + BLOCKS)]
        assert post(server, replace(host.batch(), blocks=blocks)).status_code == 200
    assert list(bucket.sizes().values()) == [BLOCKS * len(large_block())]
    since_us = monotonic_us()
    with (
        minio.frozen(),
        ServerProcess(tmp_path, *flags, "--blocks", f"s3://{bucket.name}") as server,
    ):
        wait_until(lambda: stall(server, host, since_us))
        server.wait_for_health("large", lambda health: "comparison_skipped" in health["incidents"])
        server.stop(signal.SIGKILL)
    with ServerProcess(tmp_path, *flags) as server:
        assert "start this server with --blocks" in server.log
        answer = server.request("GET", job_path("large", "events"))
        assert (answer.status_code, "without --blocks" in answer.json()["detail"]) == (503, True)
        assert stall(server, host, since_us)
    assert "Traceback" not in server.log


def test_the_flags_twin_refuses_an_address_without_echoing_it(tmp_path, bucket):
    command = [sys.executable, "-m", "rankwatch", "serve", "--db", tmp_path / "a.db"]
    environment = clean_environment(RANKWATCH_BLOCKS="s3://me:hunter2@bucket/raw")
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "RANKWATCH_BLOCKS: must be s3://BUCKET" in result.stderr
    assert "hunter2" not in result.stderr
