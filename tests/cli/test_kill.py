"""`rankwatch run --on-hang kill` on real jobs: what is saved, who dies, and who is spared."""

import io
import pickle
import signal
import time
import zipfile

import psutil

from rankwatch.cli.remote import job_path
from tests.support.jobs import RANKWATCH, Job, forked, torchrun, unique_name, watched
from tests.support.ports import free_port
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


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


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


def test_every_hosts_evidence_is_saved_and_nobody_else_is_blamed(server, tmp_path):
    """Two agents, one for each rank. The culprit's peer would fail as soon as that dies."""
    name, script = unique_name("two-hosts"), script_in(tmp_path)

    def host(rank):
        (rings := tmp_path / f"rings{rank}").mkdir()
        command = watched(server.url, name, [RANKWATCH[0], script, "asleep"], *KILL)
        return Job(tmp_path, command, {"RANK": rank, "RANKWATCH_RING_DIR": rings})

    with host(0) as waiting, host(1) as culprit:
        assert (culprit.wait(), waiting.wait() != 0) == (124, True), culprit.output
        health = server.wait_for_health(name, lambda health: health["status"] == "failed")
    (finding,) = health["findings"]
    assert (finding["kind"], finding["culprits"], finding["open"]) == ("stall", [1], True)
    assert finding["summary"].endswith("Then rankwatch killed the job.")
    assert (finding["evidence"]["kill"]["stacks"], finding["evidence"]["kill"]["dumps"]) == (2, 2)
    archive = archive_of(server, name)
    assert "train.py:18 in <module>" in archive.read("stacks/rank_1.txt").decode()
    dumps = [pickle.loads(archive.read(f"gloo/rank_{rank}")) for rank in (0, 1)]
    assert [[each["retired"] for each in dump["entries"]] for dump in dumps] == [
        [True, True, True, False],
        [True, True, True],
    ]
    assert archive_of(server, name, ranks="1").namelist() == ["stacks/rank_1.txt", "gloo/rank_1"]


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
