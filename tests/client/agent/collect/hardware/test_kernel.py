"""The kernel's log and cgroups, as files in the kernel's formats."""

import pytest

from rankwatch.client.agent.collect.hardware.cgroup import find_cgroup
from rankwatch.client.agent.collect.hardware.gpus import Gpus
from rankwatch.client.agent.collect.hardware.kernel import KernelSource
from rankwatch.client.agent.collect.hardware.source import RankView
from rankwatch.client.agent.collect.hardware.watcher import HardwareWatcher
from rankwatch.protocol.ring import GpuNote
from tests.client.agent.collect.hardware.trees import link, seen, write
from tests.support.server import wait_until

RANKS = [RankView(0, 100, (GpuNote("0000:3B:00.0", "a"),)), RankView(1, 101)]
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
KILL = "Memory cgroup out of memory: Killed process {} (python) total-vm:9000kB"
V2 = "35 24 0:30 {} /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "40 36 0:36 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
JOB, TASK = "sys/fs/cgroup/job", "sys/fs/cgroup/job/task"


def log(root, *lines, priority=4):
    with (root / "dev/kmsg").open("a") as file:
        file.writelines(f"{priority},812,91234118201,-;{line}\n SUBSYSTEM=pci\n" for line in lines)


def events(oom=0, oom_kill=0, high=0):
    return f"low 0\nhigh {high}\nmax 0\noom {oom}\noom_kill {oom_kill}\noom_group_kill 0"


def cpu_stat(periods, throttled):
    return f"usage_usec 5\nnr_periods {periods}\nnr_throttled {throttled}\nthrottled_usec 7"


@pytest.fixture
def root(tmp_path):
    write(tmp_path, {f"proc/{pid}/cgroup": "0::/job/task" for pid in (100, 101)})
    write(tmp_path, {"proc/self/mountinfo": V2.format("/"), "dev/kmsg": f"4,1,5,-;{XID}"})
    write(tmp_path / JOB, {"memory.max": 256 << 20, "memory.events": events(3, 3)})
    write(tmp_path / JOB, {"cpu.max": "200000 100000", "cpu.stat": cpu_stat(900, 900)})
    write(tmp_path / TASK, {"memory.max": "max", "memory.events": events(0, 3)})
    write(tmp_path / TASK, {"cpu.max": "max 100000", "cpu.stat": cpu_stat(0, 0)})
    link(tmp_path / "proc/self/ns/pid", "pid:[4026531836]")
    return tmp_path


@pytest.fixture
def source(root):
    made = KernelSource(Gpus(), str(root))
    assert seen(made.read(RANKS)) == []  # the old line and the old counts are not the job's
    yield made
    made.close()


def test_only_the_kernel_s_new_lines_on_the_job_s_gpus_and_pids_count(root, source):
    log(root, XID.replace("3b", "5e"), KILL.format(777), "nvswitch0: SXid (PCI:0000:3b:00.0): 79,")
    log(root, XID, priority=12)
    assert seen(source.read(RANKS)) == []
    log(root, XID, KILL.format(101))
    xid, kill = source.read(RANKS)
    assert (xid.code, xid.ranks, xid.text, xid.name) == ("79", [0], XID, "GPU 0000:3b:00")
    assert (kill.source, kill.code, kill.ranks) == ("kernel", "oom_kill", [1])


def test_in_a_container_the_kernel_s_pids_mean_nothing(root):
    (root / "proc/self/ns/pid").unlink()
    link(root / "proc/self/ns/pid", "pid:[4026532555]")
    source = KernelSource(Gpus(), str(root))
    log(root, KILL.format(101))
    assert seen(source.read(RANKS)) == []
    source.close()


def test_a_kill_is_laid_to_a_limit_only_if_one_was_hit(root, source):
    write(root, {f"{TASK}/memory.events": events(0, 4)})
    assert seen(source.read(RANKS)) == [("oom_kill", [0, 1])]
    write(root, {f"{TASK}/memory.events": events(0, 5), f"{JOB}/memory.events": events(4, 5)})
    (kill,) = source.read(RANKS)
    assert (kill.code, kill.text, kill.device) == ("memory_limit", "256 MiB", "/job/task")
    assert seen(source.read(RANKS)) == []


def test_a_rank_that_someone_else_killed_is_not_the_cgroup_s_victim(root, source):
    write(root, {f"{TASK}/memory.events": events(0, 4)})
    log(root, KILL.format(777))
    ranks = [RANKS[0], RANKS[1]._replace(has_exited=True, was_killed=True)]
    assert seen(source.read(ranks)) == [("oom_kill", [0])]


def test_throttling_counts_when_it_is_frequent(root, source):
    write(root, {f"{JOB}/cpu.stat": cpu_stat(950, 902), f"{TASK}/memory.events": events(0, 3, 5)})
    assert seen(source.read(RANKS)) == []
    write(
        root, {f"{JOB}/cpu.stat": cpu_stat(1000, 942), f"{TASK}/memory.events": events(0, 3, 900)}
    )
    memory, cpu = source.read(RANKS)
    assert (memory.code, cpu.code) == ("memory_high", "cpu_quota")
    assert cpu.text == "2 cores, used up in 80% of the periods"


@pytest.mark.parametrize(
    ("listed", "mount", "expected"),
    [
        ("0::/", V2.format("/"), ["sys/fs/cgroup"]),
        ("0::/../other", V2.format("/"), None),
        ("0::/pods/b", V2.format("/pods/a"), None),
        ("3:cpu,cpuacct:/docker/1\n0::/", V1.format("/docker/1"), ["sys/fs/cgroup/cpu,cpuacct"]),
        ("3:cpu,cpuacct:/docker/1\n0::/", V2.format("/"), None),
        ("", V2.format("/"), None),
    ],
)
def test_a_cgroup_is_found_through_its_mount(tmp_path, listed, mount, expected):
    write(tmp_path, {"proc/7/cgroup": listed, "proc/self/mountinfo": mount})
    found = find_cgroup(str(tmp_path), 7, "cpu")
    assert (found and list(found.folders)) == (expected and [f"{tmp_path}/{e}" for e in expected])


def test_a_flood_of_one_xid_is_one_event_with_its_first_line(root):
    hardware, ranks = HardwareWatcher(str(root)), [RANKS[1]._replace(gpus=RANKS[0].gpus)]
    log(root, *(f"NVRM: Xid (PCI:0000:3b:00): 13, line {number}" for number in range(50)))
    (event,) = wait_until(lambda: hardware.collect(ranks, is_urgent=True))
    hardware.close()
    assert (event.rank, event.code, event.text[-6:]) == (1, "13", "line 0")


def test_sources_that_are_absent_are_no_error(tmp_path):
    assert seen(KernelSource(Gpus(), str(tmp_path)).read(RANKS)) == []
