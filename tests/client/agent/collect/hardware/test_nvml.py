"""The NVML process and the real binding, on the rig's model of NVML."""

import subprocess
import sys

import psutil
import pytest

from rankwatch.client.agent.collect.hardware import watcher
from rankwatch.client.agent.collect.hardware.gpus import Gpus
from rankwatch.client.agent.collect.hardware.nvml import GpuHealth, GpuReading, NvmlSource
from rankwatch.client.agent.collect.hardware.source import RankView
from rankwatch.protocol.ring import GpuNote
from tests.client.agent.collect.hardware.trees import seen
from tests.rig import health
from tests.support.jobs import with_word
from tests.support.server import wait_until


def on_gpu(rank, gpu, instance=0):
    return RankView(rank, 0, (GpuNote(health.bus_of(gpu), health.uuid_of(gpu, instance)),))


RANKS = [on_gpu(0, 5), on_gpu(1, 3)]


@pytest.fixture
def source(figures):
    made = NvmlSource(Gpus())
    yield made
    made.close()


def nvml_processes():
    return with_word(psutil.Process().children(), "rankwatch-nvml")


def test_only_what_happens_to_the_job_s_gpus_during_the_job_counts(figures, source):
    figures.xid(3, 79)
    figures.set(3, ecc_errors=7, remap_failed=1, remap_pending=1, links=2, link1_up=0)
    figures.set(5, ecc_errors=health.UNSUPPORTED, remap_failed=health.UNSUPPORTED)
    assert seen(source.read(RANKS)) == []
    figures.xid(4, 48)
    figures.set(4, ecc_errors=1, lost=1)
    assert seen(source.read(RANKS)) == []
    figures.xid(3, 48)
    figures.set(3, ecc_errors=9)
    xid, ecc = source.read(RANKS)
    assert (xid.source, xid.code, xid.name, xid.device) == ("xid", "48", "GPU 3", "0000:a3:00")
    assert (ecc.code, ecc.text, ecc.ranks) == ("ecc", "the count rose by 2", [1])
    figures.set(5, remap_pending=1, lost=1)
    assert seen(source.read(RANKS)) == [("lost", [0])]


def test_which_clocks_are_throttled(figures, source):
    for reasons, clock_mhz, expected in [
        (health.POWER_CAP, 700, []),
        (health.SET_CLOCKS, 210, []),
        (health.IDLE | health.SW_THERMAL, 210, []),
        (health.SW_THERMAL, 1395, []),
        (health.SW_THERMAL | health.POWER_CAP, 1100, ["warm"]),
        (health.HW_THERMAL | health.HW_SLOWDOWN, 400, ["thermal"]),
        (health.POWER_BRAKE | health.HW_SLOWDOWN, 400, ["power_brake"]),
        (health.HW_SLOWDOWN, 400, ["slowdown"]),
    ]:
        figures.set(3, reasons=0)
        assert seen(source.read(RANKS)) == []
        figures.set(3, reasons=reasons, clock_mhz=clock_mhz, celsius=93)
        assert {each.code for each in source.read(RANKS)} <= {"warm"}  # one reading may be a blip
        second = list(source.read(RANKS))
        assert [each.code for each in second] == expected, reasons
    assert second[0].text == "400 of 1410 MHz, 93 °C"


def test_under_mig_an_instance_s_error_is_only_its_own_rank_s(figures, source):
    ranks = [on_gpu(0, 2, instance=1), on_gpu(1, 2, instance=2)]
    figures.set(2, mig=1)
    assert seen(source.read(ranks)) == []
    figures.set(2, ecc_errors=1)
    figures.xid(2, 94, instance=2)
    figures.xid(2, 94, instance=7)
    figures.xid(2, 95)
    assert seen(source.read(ranks)) == [("94", [1]), ("95", [0, 1])]


def test_nvlinks_are_compared_with_how_they_were_found(figures):
    program = """if True:
        import sys, pathlib
        from rankwatch.client.agent.collect.hardware import nvml_process as module
        module._LINK_PERIOD_S, module._LINK_CPU_SHARE = 0, 1e9
        session = module.NvmlSession()
        for name, value in [("link0_errors", 5), ("link2_up", 0)]:
            *_, last = session.answer([(sys.argv[1], "")])
            print(last["reading"]["links_down"], last["reading"]["link_errors"])
            pathlib.Path(sys.argv[2], f"3.{name}").write_text(str(value))
        *_, last = session.answer([])
        print(last["reading"]["links_down"])
    """
    figures.set(3, links=4, link1_up=0)
    command = [sys.executable, "-c", program, health.bus_of(3), figures.environment["RIG_NVML"]]
    assert subprocess.check_output(command, text=True).splitlines() == ["[] 0", "[] 10", "[2]"]


def test_link_errors_count_only_when_they_are_many():
    gpu = GpuHealth()
    readings = [{"link_errors": 9000}, {"link_errors": 9003}, {}, {"link_errors": 9500}]
    readings += [{"link_errors": 0}, {"links_down": [2]}, {"links_down": [2]}]
    codes = [[f[0] for f in gpu.faults(GpuReading("", False, **each))] for each in readings]
    assert codes == [[], [], [], ["nvlink_errors"], [], ["nvlink_down"], []]


def test_a_crash_of_nvml_loses_no_baseline(figures, source):
    assert seen(source.read(RANKS)) == []
    figures.set(3, crashes=1, ecc_errors=1)
    assert seen(source.read(RANKS)) == []
    figures.set(3, crashes=0)
    assert seen(source.read(RANKS)) == [("ecc", [1])]


def test_without_a_gpu_no_process_starts(source):
    assert seen(source.read([RankView(0, 0)])) == []
    assert nvml_processes() == []


def test_a_hang_of_nvml_is_evidence_and_holds_nothing_up(figures, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "UNRESPONSIVE_US", 400_000)
    hardware = watcher.HardwareWatcher(str(tmp_path))
    figures.set(5, lost=1)
    wait_until(lambda: hardware.collect(RANKS, is_urgent=True))
    assert hardware.collect(RANKS, is_urgent=True) == []  # what has not changed is not sent again
    figures.set(3, hangs=1)
    (event,) = wait_until(lambda: hardware.collect(RANKS, is_urgent=True))
    assert (event.code, event.ranks, event.is_over) == ("unresponsive", [0, 1], False)
    figures.set(5, lost=0)
    figures.set(3, hangs=0)
    ended = set()
    wait_until(
        lambda: (
            ended.update(e.code for e in hardware.collect(RANKS, is_urgent=True) if e.is_over)
            or ended == {"lost", "unresponsive"}
        )
    )
    figures.set(3, hangs=1)
    hardware.collect(RANKS, is_urgent=True)
    (process,) = nvml_processes()
    hardware.close()
    wait_until(lambda: not process.is_running())
