"""Trouble on the host: no room, a wall clock that jumps, a partition, and neighbours."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from rankwatch.client import job_folder
from tests.client.agent.faulty_proxy import FaultyProxy
from tests.client.agent.scripted_job import (
    RANKS,
    ScriptedJob,
    assert_accounted,
    end_and_account,
    in_namespaces,
    recorded_events,
    wait_for_events,
)
from tests.client.programs import assert_nothing_left, wait_for_status, warnings_of
from tests.support.jobs import Job, run_to_end, unique_name, watched
from tests.support.paths import ROOT
from tests.support.server import wait_until

NOBODY = 65534
# Only the agent reads the wall clock, and only through `time`.
JUMPING_CLOCK = """
import pathlib, time
true_ns, jump = time.time_ns, pathlib.Path(__file__).with_name("jump_s")
time.time_ns = lambda: true_ns() + int(jump.read_text() or 0) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as a second user")


def with_tmpfs(folder, size, *, filled=False):
    """The ranks' command, with a small file system of their own at `folder`."""
    folder = shlex.quote(str(folder))
    script = f"mount -t tmpfs -o size={size} none {folder}"
    unshare = in_namespaces(["--mount"], script)
    filling = f"cat /dev/zero > {folder}/filler 2> /dev/null;" if filled else ""
    return [*unshare, "sh", "-c", f'{script} || exit; {filling} exec "$@"', "sh", *RANKS, 2]


def seen_by(job, path):
    return Path(f"/proc/{job.rank(0).pid}/root{path}")


def test_a_containers_small_shared_memory_is_left_to_the_job(server, tmp_path):
    env = {"RANKWATCH_RING_DIR": "", "TMPDIR": tmp_path / "rings"}
    with ScriptedJob(tmp_path, server.url, env, with_tmpfs("/dev/shm", "64m")) as job:
        job.do(50)
        assert list(seen_by(job, "/dev/shm").iterdir()) == []
        assert end_and_account(server, job) == {}
    assert job.messages == []


def test_rings_leave_nearly_full_shared_memory_to_the_job(server, tmp_path):
    *mounting, _, _, _ = with_tmpfs("/dev/shm", "600m")
    filling = ["sh", "-c", 'fallocate -l 590M /dev/shm/others && exec "$@"', "sh"]
    env = {"RANKWATCH_RING_DIR": "", "TMPDIR": tmp_path / "rings"}
    with ScriptedJob(tmp_path, server.url, env, [*mounting, *filling, *RANKS, 2]) as job:
        job.do(50)
        seen_by(job, "/dev/shm/batch").write_bytes(bytes(10 << 20))
        assert end_and_account(server, job) == {}
    assert job.messages == []


def test_with_no_room_to_spare_the_job_runs_unobserved(server, tmp_path):
    program = (
        "import os, rankwatch; from rankwatch.client import session\n"
        "rankwatch.init(); session.join(0, 1, os.__file__)\n"
        "with open('/dev/shm/batch', 'wb') as file: file.write(bytes(9 << 20))"
    )
    command = [*with_tmpfs("/dev/shm", "10m")[:-3], sys.executable, "-c", program]
    env = {"RANKWATCH_RING_DIR": "/dev/shm", "RANKWATCH_SERVER": server.url}
    [warning] = warnings_of(run_to_end(tmp_path, command, env))
    assert "the room in /dev/shm is left to the job" in warning


def test_with_the_temporary_folder_full_the_rings_go_to_shared_memory(server, tmp_path):
    (tmp_path / "full").mkdir()
    small = with_tmpfs("/dev/shm", "64m")[:-3]
    command = [*small, *with_tmpfs(tmp_path / "full", "64k", filled=True)]
    env = {"RANKWATCH_RING_DIR": "", "TMPDIR": tmp_path / "full"}
    with ScriptedJob(tmp_path, server.url, env, command) as job:
        job.do(50)
        assert len(list(seen_by(job, "/dev/shm").glob("*/*.ring"))) == 2
        assert end_and_account(server, job) == {}
    assert job.messages == []


def test_a_ring_that_another_rank_is_still_making_is_counted_once(tmp_path):
    """A fifth of 64 MB holds two rings, and not three."""
    program = (
        "import os; from rankwatch.client import session, settings\n"
        "def join(): session._create_ring(settings.Settings(server='', job='job'), {}, 2)\n"
        "def join_meanwhile(*names): os.rename = rename; join(); rename(*names)\n"
        "rename, os.rename = os.rename, join_meanwhile\n"
        "join(); os.system('ls /dev/shm/*')"
    )
    command = [*with_tmpfs("/dev/shm", "64m")[:-3], sys.executable, "-c", program]
    job = run_to_end(tmp_path, command, {"RANKWATCH_RING_DIR": "/dev/shm"})
    assert job.output.count(".ring") == 2


def test_a_job_whose_container_ends_with_its_rank_has_finished(server, tmp_path):
    """The rank is process 1, so the agent is killed before it can see the exit."""
    program = (
        "import os, time, rankwatch; from rankwatch.client import session\n"
        "rankwatch.init(); session.join(0, 1, os.__file__)\n"
        "while not os.path.exists('end'): time.sleep(0.01)"
    )
    container = in_namespaces(["--pid", "--fork", "--mount-proc"], "true")
    name = unique_name("container")
    env = {"RANKWATCH_SERVER": server.url, "RANKWATCH_JOB": name}
    with Job(tmp_path, [*container, sys.executable, "-c", program], env) as job:
        server.wait_for_health(name, bool)
        (tmp_path / "end").touch()
        assert job.wait() == 0, job.output
    health = wait_for_status(server, name)
    assert health["findings"] == []


def test_with_the_disk_full_blocks_wait_in_memory_and_those_lost_are_counted(server, tmp_path):
    (tmp_path / "full").mkdir()
    command = with_tmpfs(tmp_path / "full", "64k", filled=True)
    env = {"RANKWATCH_SPOOL_DIR": tmp_path / "full", "RANKWATCH_RING_EVENTS": 1 << 16}
    with (
        FaultyProxy(server, "shut") as proxy,
        ScriptedJob(tmp_path, proxy.url, env, command) as job,
    ):
        job.do(25_000)
        proxy.wait_for("shut", lambda batch: batch.state.lanes["finished"].min() == 25_000)
        job.kill_agent()
        job.do(26_000)
        proxy.mode = "open"
        server.wait_for_health(job.name, bool)
        assert end_and_account(server, job).keys() == {"undelivered"}
    assert [each["seq"] for each in server.events(job.name, rank=0)][-1000:] == [
        *range(25_001, 26_001)
    ]


def test_a_recording_on_a_full_disk_waits_for_room_and_the_server_does_not(server, tmp_path):
    (tmp_path / "full").mkdir()
    command = with_tmpfs(tmp_path / "full", "1m", filled=True)
    with ScriptedJob(tmp_path, server.url, {"RANKWATCH_RECORD": tmp_path / "full"}, command) as job:
        job.do(30)
        wait_for_events(server, job.name, 2 * 30)
        job.wait_for_output("cannot write the recording")
        folder = seen_by(job, tmp_path / "full")
        (folder / "filler").unlink()
        wait_until(lambda: len(recorded_events(folder)) == 2 * 30)
        assert end_and_account(server, job) == {}
    assert len(warnings_of(job)) == 1


def test_a_wall_clock_that_jumps_moves_no_event(server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(JUMPING_CLOCK)
    (tmp_path / "jump_s").write_text("0")
    began_us = time.time_ns() // 1000
    with (
        FaultyProxy(server) as proxy,
        ScriptedJob(tmp_path, proxy.url, {"PYTHONPATH": tmp_path}) as job,
    ):
        job.flow()
        for jump_s in (0, 7200, -86400):
            (tmp_path / "jump_s").write_text(str(jump_s))
            proxy.wait_for(
                "open",
                lambda batch, jump_s=jump_s: (
                    batch.blocks
                    and abs(batch.clock.sent_epoch_us / 1e6 - time.time() - jump_s) < 99
                ),
            )
        assert end_and_account(server, job) == {}
    times_us = [event["enqueued_us"] for event in server.events(job.name)]
    assert began_us < min(times_us) < max(times_us) < time.time_ns() // 1000


def test_a_partition_makes_one_host_silent_until_it_heals(tmp_path):
    unshare = in_namespaces(["--net"], "ip link add name port0 type veth peer name cable")
    command = [*unshare, sys.executable, "-m", "tests.client.agent.partition", tmp_path]
    with Job(tmp_path, command, {"PYTHONPATH": ROOT}) as story:
        assert story.wait() == 0, story.output
    assert story.output == "silent: host-1\nrecovered\n"


def test_jobs_share_a_host_and_a_name_and_each_run_tells_only_its_own_verdict(server, tmp_path):
    name = unique_name("twin")

    def start(folder, port, job_name=name):
        shared = dict.fromkeys(("RANKWATCH_RING_DIR", "RANKWATCH_SPOOL_DIR"), tmp_path)
        command = watched(server.url, job_name, [*RANKS, 2])
        return ScriptedJob(tmp_path / folder, "", shared | {"MASTER_PORT": port}, command, job_name)

    with start("first", 1) as first, start("other", 1, unique_name("other")) as other:
        first.do(5)
        other.do(7)
        wait_for_events(server, name, 2 * 5)
        with start("second", 2) as second:
            second.do(9)
            server.wait_for_health(name, lambda health: health["attempt"] == 2)
            second.rank(1).kill()
            second.wait_for_output("rankwatch: dead_rank: ")
            first.do(11)
            first.end()
            second.rank(0).kill()
            assert second.wait() == 1
        assert assert_accounted(server, name, 2 * 11, attempt=1) == {}
        assert end_and_account(server, other) == {}
        with start("again", 1) as again:
            again.do(13)
            again.end()
            assert assert_accounted(server, name, 2 * 13, attempt=3) == {}
    assert len(first.messages) == len(other.messages) == len(again.messages) == 1


@needs_root
def test_another_user_can_read_neither_the_rings_nor_the_token(server, tmp_path):
    def as_nobody(*command):
        done = subprocess.run(command, user=NOBODY, group=NOBODY, cwd="/", capture_output=True)
        return done.stdout if done.returncode == 0 else None

    command = watched(server.url, "private", [*RANKS, 2], "--token", "hunter2-hunter2")
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o1777)
        with ScriptedJob(tmp_path, "", {"RANKWATCH_RING_DIR": shared}, command) as job:
            job.do(3)
            [folder] = Path(shared).iterdir()
            assert as_nobody("ls", shared) == f"{folder.name}\n".encode()
            assert as_nobody("ls", folder) is None
            assert {as_nobody("cat", ring) for ring in folder.glob("*.ring")} == {None}
            for process in (job.process, job.agent(), job.rank(0)):
                assert b"hunter2" not in as_nobody("cat", f"/proc/{process.pid}/cmdline")
                assert as_nobody("cat", f"/proc/{process.pid}/environ") is None
            job.end()
            assert_nothing_left(job)
        folder.mkdir(0o777)
        os.chown(folder, NOBODY, NOBODY)
        with pytest.raises(PermissionError, match="belongs to someone else"):
            job_folder.create_file(str(folder / "1-1.notes"))
