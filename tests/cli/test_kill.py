"""`rankwatch run --on-hang kill` on real jobs: what is saved, who dies, and who is spared."""

import io
import pickle
import signal
import time
import zipfile

import pytest

from rankwatch.cli.remote import job_path
from rankwatch.cli.report import format_health
from tests.support.jobs import RANKWATCH, Job, forked, torchrun, watched
from tests.support.ports import free_port
from tests.support.processes import is_running
from tests.support.server import ServerProcess, wait_until

KILL = ("--hang-after", 1, "--on-hang", "kill", "--kill-after", 1)
# Rank 1 hangs at its fourth step, in the way that its argument says.
SCRIPT = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist

signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
is_first = not pathlib.Path("hung").exists()
store = dist.FileStore("first" if is_first else "second", 2)
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
for step in range(6):
    if step == 3 and dist.get_rank() == 1 and is_first:
        if not (worker := os.fork()):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(600)
        pathlib.Path("hung").write_text(str(worker))
        if sys.argv[1] == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        while not pathlib.Path("go").exists():
            time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
print("trained")
"""


def script_in(folder):
    (folder / "train.py").write_text(SCRIPT)
    return folder / "train.py"


def archive_of(server, name, **params):
    response = server.request("GET", job_path(name, "export", format="dumps", **params))
    return zipfile.ZipFile(io.BytesIO(response.content))


def test_torchrun_restarts_a_job_whose_rank_was_stopped(tmp_path):
    """With the server that `rankwatch run` starts by itself."""
    port, database = free_port(), tmp_path / "rankwatch.db"
    command = torchrun(2, script_in(tmp_path), "stopped", flags=["--max-restarts", 1])
    flags = ["--port", port, "--db", database, "--job", "j", *KILL]
    with Job(tmp_path, [*RANKWATCH, "run", *flags, "--", *command]) as job:
        assert job.wait() == 0, job.output
        assert job.output.count("trained") == 2
        (said,) = [each for each in job.messages if each.startswith("killed")]
        assert said.startswith("killed ranks 0,1, as --on-hang asks. stall: Rank 1 on ")
        assert " is stopped" in said
        assert not is_running(int((tmp_path / "hung").read_text()))


@pytest.fixture
def guarded_server(tmp_path):
    with ServerProcess(tmp_path / "server", "--token", "the-administrators") as server:
        yield server


def test_every_hosts_evidence_is_saved_and_nobody_else_is_blamed(guarded_server, tmp_path):
    """Two agents, whose token may only report. The culprit's peer fails as soon as that dies."""
    server, name, script = guarded_server, "two-hosts", script_in(tmp_path)
    wanted = {"team": "blue", "role": "report"}
    token = server.request("POST", "/api/v1/tokens", json=wanted).json()["token"]

    def host(rank):
        (rings := tmp_path / f"rings{rank}").mkdir()
        command = watched(
            server.url, name, [RANKWATCH[0], script, "asleep"], *KILL, "--token", token
        )
        return Job(tmp_path, command, {"RANK": rank, "RANKWATCH_RING_DIR": rings})

    with host(0) as waiting, host(1) as culprit:
        assert (culprit.wait(), waiting.wait() != 0) == (124, True), culprit.output
        health = server.wait_for_health(name, lambda health: health["status"] == "failed")
    assert "killed rank 1, as --on-hang asks. stall: Rank 1 on " in culprit.output
    (finding,) = health["findings"]
    assert (finding["kind"], finding["culprits"], finding["open"]) == ("stall", [1], True)
    assert finding["summary"].endswith("Then rankwatch killed the job.")
    assert (finding["evidence"]["kill"]["stacks"], finding["evidence"]["kill"]["dumps"]) == (2, 2)
    assert "saved first: 2 stacks and 2 Flight Recorder dumps" in format_health(health)
    archive = archive_of(server, name)
    stacks = archive.read("stacks.txt").decode().strip().split("\n\n")
    assert [("train.py:18 in" in each, "train.py:19 in" in each) for each in stacks] == [
        (False, True),
        (True, False),
    ]
    dumps = [pickle.loads(archive.read(f"gloo/rank_{rank}")) for rank in (0, 1)]
    assert [[each["retired"] for each in dump["entries"]] for dump in dumps] == [
        [True, True, True, False],
        [True, True, True],
    ]
    assert archive_of(server, name, ranks="1").namelist() == ["stacks.txt", "gloo/rank_1"]


def test_a_job_that_recovers_while_the_server_is_frozen_is_spared(tmp_path):
    command = forked(2, script_in(tmp_path), "asleep")
    (tmp_path / "train.py").write_text(SCRIPT + "while not os.path.exists('end'): time.sleep(0.1)")
    with (
        ServerProcess(tmp_path / "server") as server,
        Job(tmp_path, watched(server.url, "j", command, *KILL, "--kill-after", 3)) as job,
    ):
        opened_us = server.wait_for_health("j", lambda each: each["status"] == "hung")["updated_us"]
        server.process.send_signal(signal.SIGSTOP)
        try:
            began_s = time.monotonic()
            wait_until(lambda: time.monotonic() - began_s > 3.5)  # past --kill-after
            (tmp_path / "go").touch()
            job.wait_for_output("trained", 2)
        finally:
            server.process.send_signal(signal.SIGCONT)
        server.wait_for_health("j", lambda each: each["updated_us"] > opened_us + 6e6)
        (tmp_path / "end").touch()
        assert job.wait() == 0, job.output
    assert not any(each.startswith("killed") for each in job.messages)
