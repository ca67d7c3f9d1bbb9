"""Schemathesis finds no 500, and no answer that the schema does not describe.

RANKWATCH_FUZZ_SECONDS=100 makes a long run of it, with a new seed and on both databases.
"""

import os
import subprocess
import sys

import pytest

from rankwatch.protocol.metadata import Connection, Stack
from rankwatch.protocol.vocabulary import Op
from tests.support.batches import WORLD, Host, event, lane, monotonic_us, open_event
from tests.support.server import ServerProcess, wait_until

SECONDS = os.environ.get("RANKWATCH_FUZZ_SECONDS")
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)
# Made-up names would get no further than 404. Deleting has a job of its own, so the others stay.
CONFIG = """
[dictionaries]
jobs = { values = ["hung", "hung", "empty"] }
doomed = { values = ["doomed"] }
small = { values = [1, 1, 1, 1, 2, 3] }
groups = { values = ["0"] }
words = { values = ["", "all_reduce"] }
ranks = { values = ["", "0", "1-3"] }
cursors = { values = ["", "", "", "", "", "1", "1-1"] }

[parameters]
"path.job" = { dictionary = "jobs", probability = 0.9 }
attempt = { dictionary = "small", probability = 0.9 }
rank = { dictionary = "small", probability = 0.8 }
seq = { dictionary = "small", probability = 0.8 }
group = { dictionary = "groups", probability = 0.7 }
op = { dictionary = "words", probability = 0.8 }
ranks = { dictionary = "ranks", probability = 0.8 }
cursor = { dictionary = "cursors", probability = 0.8 }

[[operations]]
include-method = "DELETE"
parameters = { "path.job" = { dictionary = "doomed", probability = 0.5 } }
"""


def report_jobs(server):
    Host("empty").send(server, metadata=[], heartbeats=[])
    Host("doomed").send(server, [event(0, 1)])
    host, at_us = Host("hung", range(4)), monotonic_us() - 900_000
    events = [
        event(rank, seq, at_us + 1000 * seq + rank, op=op, step=seq)
        for rank in range(4)
        for seq in range(1, 30)
        for op in (Op.STEP, Op.ALL_REDUCE)
    ]
    metadata = [
        *host.introductions(),
        Connection(0, WORLD, "create_group", "completed", at_us, 5000),
        Stack(3, at_us, "py-spy", ["train.py:9 in load"]),
    ]

    def is_hung():
        lanes = [lane(rank, 29 + (rank < 3), 29) for rank in range(4)]
        waiting = [open_event(rank, 30, at_us + 50_000) for rank in range(3)]
        host.send(server, metadata=metadata, lanes=lanes, open=waiting)
        return server.health("hung")["status"] == "hung"

    host.send(server, events)
    wait_until(is_hung)


@pytest.mark.parametrize("path", ["a/helth", "a/ranks/-1", "a"])
def test_a_mistyped_path_is_not_found(server, path):
    assert server.request("GET", f"/api/v1/jobs/{path}").status_code == 404


@pytest.mark.parametrize("location", ["postgresql"] + ["sqlite"] * bool(SECONDS), indirect=True)
def test_no_request_breaks_the_api(location, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    quick = "--phases fuzzing --max-examples 10 --seed 1"
    effort = f"--phases coverage,fuzzing --max-time {SECONDS}" if SECONDS else quick
    flags = f"{effort} --checks {CHECKS} --suppress-health-check all --generation-database none"
    with ServerProcess(
        tmp_path, "--db", location, "--hang-after", "0.5", "--token", "s3cret"
    ) as server:
        report_jobs(server)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--header", "Authorization: Bearer s3cret"]
        done = subprocess.run([*command, *flags.split()], cwd=tmp_path)
    assert (done.returncode, "Traceback" in server.log) == (0, False), server.log
