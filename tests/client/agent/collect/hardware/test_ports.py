"""Ports, in sysfs as mlx5 and Linux's network core lay it out, and on a real veth."""

import sys

import pytest

from rankwatch.client.agent.collect.hardware.ports import EthernetPort, PortSource
from rankwatch.client.agent.collect.hardware.source import RankView
from rankwatch.protocol.ring import GpuNote
from tests.client.agent.collect.hardware.trees import link, seen, write
from tests.client.agent.scripted_job import in_namespaces
from tests.support.jobs import Job

RANK = RankView(3, 100, (GpuNote("0000:1B:00.0", "a"),), has_remote_peers=True)
NEAR, FAR = (
    "sys/devices/pci0000:15/0000:15:01.0/0000:16:00.0",
    "sys/devices/pci0000:97/0000:97:01.0",
)
DOWN = {"state": "1: DOWN", "phys_state": "2: Polling"}
COUNTERS = {"counters/link_downed": 4, "counters/symbol_error": 65000, "counters/port_xmit_data": 9}


def port(root, number):
    return root / f"sys/class/infiniband/mlx5_{number}/ports/1"


@pytest.fixture
def root(tmp_path):
    """The rank has opened 0 to 3. Of those, 1 is far from its GPU, 2 is idle and 3 has no cable."""
    (tmp_path / NEAR / "0000:1b:00.0").mkdir(parents=True)
    link(tmp_path / "sys/bus/pci/devices/0000:1b:00.0", tmp_path / NEAR / "0000:1b:00.0")
    for number in range(5):
        device = tmp_path / (FAR if number == 1 else NEAR) / f"0000:2{number}:00.0"
        adapter = device / f"infiniband/mlx5_{number}"
        state = DOWN if number == 3 else {"state": "4: ACTIVE", "phys_state": "5: LinkUp"}
        write(adapter / "ports/1", state | COUNTERS | {"link_layer": "InfiniBand"})
        link(adapter / "device", device)
        link(tmp_path / f"sys/class/infiniband/mlx5_{number}", adapter)
        write(tmp_path, {f"sys/class/infiniband_verbs/uverbs{number}/ibdev": f"mlx5_{number}"})
        if number < 4:
            link(tmp_path / f"proc/100/fd/{10 + number}", f"/dev/infiniband/uverbs{number}")
    return tmp_path


@pytest.fixture
def source(root):
    made = PortSource(str(root))
    assert seen(made.read([RANK])) == []
    for number in (0, 1, 3, 4):
        write(port(root, number), {"counters/port_xmit_data": 10**9})
    assert seen(made.read([RANK])) == []
    return made


def test_only_a_port_that_the_rank_sends_on_can_be_down(root, source):
    for number in range(5):
        write(port(root, number), DOWN | {"counters/link_downed": 5})
    (down,) = source.read([RANK])
    assert (down.device, down.code, down.ranks, down.is_lasting) == ("mlx5_0:1", "down", [3], True)
    assert down.text == "state DOWN, physical state Polling"
    assert seen(source.read([RANK._replace(has_remote_peers=False)])) == []


@pytest.mark.parametrize(
    ("files", "codes"),
    [
        ({"counters/link_downed": 5}, ["flapped"]),
        ({"counters/symbol_error": 65003}, []),
        ({"counters/symbol_error": 65400}, ["errors"]),
        ({"counters/symbol_error": 0, "counters/link_downed": 0}, []),
        ({"counters/symbol_error": "N/A (no PMA)"}, []),
        ({"state": "1: DOWN", "phys_state": "3: Disabled"}, ["disabled"]),
        ({"state": "1: DOWN", "phys_state": "3: Disabled", "link_layer": "Ethernet"}, ["down"]),
    ],
)
def test_infiniband(root, source, files, codes):
    write(port(root, 0), files)
    assert [each.code for each in source.read([RANK])] == codes


@pytest.mark.parametrize(
    ("files", "codes"),
    [
        ({"operstate": "down"}, ["down"]),
        ({"operstate": "down", "flags": "0x1002"}, ["disabled"]),
        ({"carrier_down_count": 2}, ["flapped"]),
        ({"statistics/rx_crc_errors": 900}, ["errors"]),
        ({"statistics/rx_dropped": 10**6}, []),
    ],
)
def test_ethernet(tmp_path, files, codes):
    write(tmp_path, {"operstate": "up", "flags": "0x1003", "carrier_down_count": 1})
    write(
        tmp_path, {"statistics/rx_crc_errors": 500, "statistics/rx_dropped": 0, "device/class": 2}
    )
    interface = EthernetPort("eth0", str(tmp_path))
    assert list(interface.read()) == []
    write(tmp_path, files)
    assert [each.code for each in interface.read()] == codes


ON_VETHS = """
import os, socket, subprocess, sys
from rankwatch.client.agent.collect.hardware.ports import PortSource
from rankwatch.client.agent.collect.hardware.source import RankView

def run(script):
    subprocess.run(["sh", "-ec", script], check=True)

listen = "import socket; s = socket.create_server(('', 99)); print(flush=True); input()"
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
with subprocess.Popen(["unshare", "--net", sys.executable, "-c", listen], **pipes) as peer:
    peer.stdout.readline()
    there = f"nsenter --net=/proc/{peer.pid}/ns/net ip"
    for number, name in enumerate(["used", "unused"]):
        run(f'''ip link add {name} type veth peer name {name} netns {peer.pid}
            ip address add 10.0.{number}.1/24 dev {name}; ip link set {name} up
            {there} address add 10.0.{number}.2/24 dev {name}; {there} link set {name} up''')
    run("mount -t sysfs none /sys")
    run("until grep -q up /sys/class/net/used/operstate; do sleep .02; done")
    connection = socket.create_connection(("10.0.0.2", 99))
    source, ranks = PortSource("/"), [RankView(0, os.getpid(), has_remote_peers=True)]
    print(list(source.read(ranks)))
    run("ip link set used down; ip link set unused down")
    print([(each.device, each.code) for each in source.read(ranks)])
"""


def test_a_rank_s_interface_is_found_by_its_real_connection(tmp_path):
    unshare = in_namespaces(["--net", "--mount"], "mount -t sysfs none /sys; ip link add type veth")
    with Job(tmp_path, [*unshare, sys.executable, "-c", ON_VETHS]) as job:
        assert job.wait() == 0, job.output
    assert job.output.splitlines() == ["[]", "[('used', 'disabled')]"]
