"""Lists the sources of hardware evidence that the agent could read here. None is required."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from rankwatch.cli.doctor import Check
from rankwatch.client.agent.collect.hardware import nvml
from rankwatch.client.agent.collect.hardware.cgroup import MemoryEvents, find_cgroup
from rankwatch.client.agent.collect.hardware.kernel import open_kernel_log
from rankwatch.client.agent.collect.hardware.source import list_folder, read_text
from rankwatch.client.detached import python_command

NVML_LIMIT_S = 30.0
_WITHOUT_NVML = "Findings will not say whether a GPU failed or was throttled."
_SHOWN_PORTS = 8


def check_hardware(root: str = "/") -> Iterator[Check]:
    yield check_nvml()
    yield _check_ports(root)
    yield _check_kernel_log(root)
    yield _check_cgroup(root)


def check_nvml() -> Check:
    if find_spec("pynvml") is None:
        advice = f"{_WITHOUT_NVML} Install it: pip install nvidia-ml-py"
        return Check("nvml", "warn", "nvidia-ml-py is not installed", advice)
    command = python_command(sys.executable, f"{nvml.MODULE}:describe")
    # Not `run`, which would wait for a process that the driver keeps from dying.
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        output, _ = process.communicate(timeout=NVML_LIMIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        advice = "A failing GPU often hangs the driver. If nvidia-smi hangs too, reboot this host."
        return Check("nvml", "warn", f"NVML gave no answer in {NVML_LIMIT_S:g} s", advice)
    if process.returncode:
        return Check("nvml", "warn", f"NVML crashed (status {process.returncode})", _WITHOUT_NVML)
    answer = json.loads(output.splitlines()[-1])
    if "gpus" in answer:
        return Check("nvml", "ok", f"NVML sees {answer['gpus']} GPU{'s' * (answer['gpus'] != 1)}")
    if answer["is_absent"]:
        return Check("nvml", "skip", "there is no libnvidia-ml.so.1")
    return Check("nvml", "warn", f"NVML does not start: {answer['unavailable']}", _WITHOUT_NVML)


def _check_ports(root: str) -> Check:
    infiniband, net = (os.path.join(root, "sys/class", name) for name in ("infiniband", "net"))
    ports = [
        f"{adapter}:{port}"
        for adapter in list_folder(infiniband)
        for port in list_folder(infiniband, adapter, "ports")
        if "ACTIVE" in read_text(infiniband, adapter, "ports", port, "state")
    ]
    ports += [name for name in list_folder(net) if read_text(net, name, "operstate") == "up"]
    if not ports:
        return Check("ports", "skip", "sysfs shows no InfiniBand or Ethernet port that is up")
    more = f" and {len(ports) - _SHOWN_PORTS} more" * (len(ports) > _SHOWN_PORTS)
    return Check("ports", "ok", f"sysfs shows these up: {', '.join(ports[:_SHOWN_PORTS])}{more}")


def _check_kernel_log(root: str) -> Check:
    try:
        os.close(open_kernel_log(root))
    except OSError as error:
        return Check("kernel", "skip", f"/dev/kmsg cannot be read ({error.strerror})")
    return Check("kernel", "ok", "/dev/kmsg gives Xid errors and out-of-memory kills")


def _check_cgroup(root: str) -> Check:
    memory, cpu = (find_cgroup(root, "self", controller) for controller in ("memory", "cpu"))
    gives = []
    if memory and MemoryEvents(memory).folder:
        gives.append(f"memory events (v{memory.version})")
    if cpu and any("nr_throttled" in read_text(each, "cpu.stat") for each in cpu.folders):
        gives.append(f"CPU throttling (v{cpu.version})")
    if not gives:
        return Check("cgroup", "skip", "this process's cgroup cannot be read")
    return Check("cgroup", "ok", f"it gives {' and '.join(gives)}")
