"""Hardware evidence, from a real agent to a real server and a recording."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from rankwatch.cli.main import main
from rankwatch.client.agent.collect.hardware.cgroup import Cgroups, find_cgroup
from rankwatch.client.agent.collect.hardware.source import RankView
from tests.client.agent.scripted_job import ScriptedJob, wait_for_events
from tests.client.programs import assert_nothing_left
from tests.rig.health import GpuFigures
from tests.support.jobs import Job, unique_name
from tests.support.paths import ROOT
from tests.support.server import ServerProcess, wait_until

RANKS = [sys.executable, "-m", "tests.client.agent.hardware_ranks"]


@contextlib.contextmanager
def limited(controller, *limits_by_version):
    """Makes a cgroup below this process's own. Yields the start of a command that runs in it."""
    if (own := find_cgroup("/", "self", controller)) is None:
        pytest.skip(f"no cgroup of the {controller} controller is mounted")
    folder = Path(own.folders[0], unique_name("rankwatch-test"))

    def is_removed():
        with contextlib.suppress(OSError):  # until its last process is gone
            folder.rmdir()
        return not folder.exists()

    try:
        try:
            folder.mkdir()
            for name, limit in limits_by_version[own.version - 1].items():
                if "sw" not in name or (folder / name).exists():  # a kernel may lack swap
                    (folder / name).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"cannot make a cgroup with a {controller} limit: {error}")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
    finally:
        wait_until(is_removed)


def death_in(health):
    return next((each for each in health["findings"] if each["kind"] == "dead_rank"), None)


def test_a_real_memory_limit_is_named_live_after_a_restart_and_in_the_recording(tmp_path, capsys):
    size = 300 << 20
    v1 = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
    env = {"PYTHONPATH": ROOT, "RANKWATCH_RECORD": tmp_path / "recording"}
    with (
        limited("memory", v1, {"memory.max": size, "memory.swap.max": 0}) as inside,
        ServerProcess(tmp_path / "server") as server,
        ScriptedJob(tmp_path, server.url, env, [*inside, *RANKS]) as job,
    ):
        job.do(3)
        wait_for_events(server, job.name, 6)
        job.rank(1).send_signal(signal.SIGUSR1)
        job.flow()
        live = death_in(server.wait_for_health(job.name, death_in))
        server.stop()
        server.start()
        stuck_s = death_in(server.health(job.name))["evidence"]["stuck_s"]
        health = server.wait_for_health(  # until the restarted server has judged the job itself
            job.name, lambda health: death_in(health)["evidence"]["stuck_s"] > stuck_s
        )
        job.rank(0).terminate()
        assert_nothing_left(job)
    assert main(["analyze", str(tmp_path / "recording"), "--json"]) == 0
    for finding in (live, death_in(health), death_in(json.loads(capsys.readouterr().out))):
        assert finding["culprits"] == [1]
        assert finding["summary"].endswith("killed by the cgroup's memory limit (300 MiB).")
        assert finding["advice"].startswith("Ask for more memory")
        assert finding["evidence"]["hardware"][0]["code"] == "memory_limit"


def test_a_real_cpu_quota_is_seen(tmp_path):
    spinning = [sys.executable, "-Sc", "print('in', flush=True)\nwhile True: pass"]
    with (
        limited("cpu", {"cpu.cfs_quota_us": 5000}, {"cpu.max": "5000 100000"}) as inside,
        Job(tmp_path, [*inside, *spinning]) as job,
    ):
        job.wait_for_output("in")
        cgroups = Cgroups("/")
        seen = wait_until(lambda: list(cgroups.read([RankView(0, job.process.pid)])))
    assert (seen[0].code, seen[0].text[:10]) == ("cpu_quota", "0.05 cores")


def has_loaded_nvml(job):
    for process in job.processes():
        with contextlib.suppress(psutil.Error):
            if any("libnvidia-ml" in each.path for each in process.memory_maps()):
                return True
    return False


def test_an_nvml_that_hangs_delays_neither_a_verdict_nor_the_agent_s_exit(server, tmp_path):
    figures = GpuFigures(tmp_path / "nvml")
    figures.set(6, hangs=1)
    env = figures.environment | {"PYTHONPATH": ROOT}
    with ScriptedJob(tmp_path, server.url, env, [*RANKS, 2, 6]) as job:
        job.do(3)
        wait_until(lambda: has_loaded_nvml(job))
        job.rank(1).kill()
        assert death_in(server.wait_for_health(job.name, death_in))["culprits"] == [1]
        job.rank(0).terminate()
        assert_nothing_left(job)
