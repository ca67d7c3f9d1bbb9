"""NVML reports on the GPU that CUDA names for a rank, whatever CUDA_VISIBLE_DEVICES says."""

import pytest

from tests.nccl.case import JOBS
from tests.nccl.plugin.jobs import c_program, watched_job
from tests.rig import build, health
from tests.support.jobs import Job, forked, unique_name, watched


@pytest.mark.either_hook
def test_a_hot_gpu_degrades_the_job_and_its_xid_explains_the_death(harness, hook, tmp_path):
    server, name, figures = (
        harness.server,
        unique_name("lost"),
        health.GpuFigures(tmp_path / "nvml"),
    )
    figures.set(3, reasons=health.HW_THERMAL, clock_mhz=400, celsius=94)
    figures.set(1, lost=1)  # a neighbour's
    env = build.environment("A") | figures.environment | {"CUDA_VISIBLE_DEVICES": "6,3"}
    with Job(tmp_path, watched(server.url, name, forked(2, JOBS / "lost_gpu.py")), env) as job:

        def finding(kind):
            def of_kind(health):
                return [each for each in health["findings"] if each["kind"] == kind]

            (found,) = of_kind(server.wait_for_health(name, of_kind))
            return found

        hot = finding("hardware")
        assert hot["culprits"] == [1]
        assert "is throttled by heat (400 of 1410 MHz, 94 °C)" in hot["summary"]
        figures.xid(3, 79)
        (tmp_path / "fail").touch()
        death = finding("dead_rank")
        assert (death["culprits"], death["evidence"]["hardware"][0]["code"]) == ([1], 79)
        assert death["advice"].startswith("That points at the hardware")
        job.wait_for_output("reported Xid 79: the GPU has fallen off the bus")


def test_the_nccl_plugin_names_a_c_program_s_gpus(harness, tmp_path):
    figures = health.GpuFigures(tmp_path / "nvml")
    figures.set(4, lost=1)
    variables = figures.environment | {"CUDA_VISIBLE_DEVICES": "7,4,0"}
    with watched_job(harness.server, tmp_path, [c_program(), "stall", 3], variables) as (
        _,
        name,
    ):

        def entries(health):
            found = (each["evidence"].get("hardware", ()) for each in health["findings"])
            return {(e["device"], e["code"], *e["ranks"]) for each in found for e in each}

        assert entries(harness.server.wait_for_health(name, entries)) == {("0000:a4:00", "lost", 1)}
