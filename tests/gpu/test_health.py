"""The real NVML and driver give what the agent's hardware sources expect of them."""

import json
import subprocess
import sys
import time

import pytest

from rankwatch.client.agent.collect.hardware.gpus import Gpus
from rankwatch.client.agent.collect.hardware.nvml import NvmlSource
from rankwatch.client.agent.collect.hardware.source import RankView
from rankwatch.protocol.kernel_log import short_bus
from rankwatch.protocol.ring import GpuNote
from rankwatch.server.analysis.hardware import is_hardware_fault
from tests.support.paths import ROOT

pytestmark = pytest.mark.gpu

# It names its GPU, and on a line of input reads an address that it does not own.
PROGRAM = """
import json, torch
from rankwatch.client.cuda.driver import Driver

class Wild:
    __cuda_array_interface__ = {"shape": (1 << 28,), "typestr": "<f4", "version": 2}

own = torch.ones(8, device="cuda")
uuid = str(torch.cuda.get_device_properties(0).uuid)
print(json.dumps([vars(Driver().identify(0)), uuid]), flush=True)
if input():
    Wild.__cuda_array_interface__["data"] = own.data_ptr(), False
    torch.as_tensor(Wild(), device="cuda").sum().item()
"""


@pytest.fixture
def program(driver):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=ROOT, text=True, **pipes) as process:
        note, process.torch_uuid = json.loads(process.stdout.readline())
        process.ranks = [RankView(0, process.pid, (GpuNote(**note),))]
        yield process


@pytest.fixture
def gpus():
    return Gpus()


@pytest.fixture
def source(gpus):
    made = NvmlSource(gpus)
    yield made
    made.close()


def test_a_healthy_gpu_is_found_and_has_no_fault(program, gpus, source):
    (note,) = program.ranks[0].gpus
    assert list(source.read(program.ranks)) == []
    began_s = source.cpu_s()
    assert [each for _ in range(10) for each in source.read(program.ranks)] == []
    print(f"a reading of one GPU takes {(source.cpu_s() - began_s) * 100:.2f} ms of CPU")
    index = gpus.indices[short_bus(note.bus)]
    query = ["nvidia-smi", f"--id={index}", "--query-gpu=pci.bus_id", "--format=csv,noheader"]
    assert short_bus(subprocess.check_output(query, text=True).strip()) == short_bus(note.bus)
    assert note.uuid in gpus.instances or note.uuid == program.torch_uuid


def test_a_program_s_illegal_access_is_an_xid_that_is_not_the_hardware_s(program, gpus, source):
    assert list(source.read(program.ranks)) == []
    if gpus.instances:
        pytest.skip("under MIG, NVML gives an instance's Xids only to privileged users")
    program.communicate("go\n", timeout=60)
    assert program.returncode != 0
    seen, deadline_s = [], time.monotonic() + 10
    while not seen and time.monotonic() < deadline_s:
        seen = list(source.read(program.ranks))
    assert {each.code for each in seen} & {"13", "31", "43"}
    assert not any(is_hardware_fault(each._asdict()) for each in seen)
