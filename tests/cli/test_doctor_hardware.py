"""`rankwatch doctor` lists the sources of hardware evidence."""

from rankwatch.cli.doctor import hardware
from tests.client.agent.collect.hardware.trees import write
from tests.rig.health import GpuFigures


def test_sources_that_are_there_and_that_are_not(tmp_path, monkeypatch):
    for name, value in GpuFigures(tmp_path / "nvml").environment.items():
        monkeypatch.setenv(name, value)
    nvml, *others = hardware.check_hardware(str(tmp_path))
    assert (nvml.result, nvml.detail) == ("ok", "NVML sees 8 GPUs")
    assert [each.result for each in others] == ["skip"] * 3
    files = {
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE",
        "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN",
        "sys/class/net/eth0/operstate": "up",
        "dev/kmsg": "",
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "35 24 0:30 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/memory.events": "oom_kill 0",
    }
    write(tmp_path, files)
    _, ports, kernel, cgroup = hardware.check_hardware(str(tmp_path))
    assert ports.detail.endswith(": mlx5_0:1, eth0")
    assert (kernel.result, cgroup.detail) == ("ok", "it gives memory events (v2)")


def test_an_nvml_that_hangs_is_a_warning(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(hardware, "NVML_LIMIT_S", 0.2)
    check = hardware.check_nvml()
    assert (check.result, check.detail) == ("warn", "NVML gave no answer in 0.2 s")
