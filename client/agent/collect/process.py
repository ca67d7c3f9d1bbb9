"""Reads from /proc whether a process that is not our child is working, and how it ended."""

import contextlib
import fcntl
import os
import struct
import time
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.client.agent.collect.device import DeviceReading
from rankwatch.client.agent.collect.pidfd import early_descriptors, open_pidfd
from rankwatch.protocol.vocabulary import Activity

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_WORKING_CPU_SHARE = 0.08  # low, because a rank may share its core with many others
_WORKING_IO_BYTES_PER_S = 4096  # above a loop that prints "still waiting"
_SHORTEST_SAMPLE_US = 400_000
_MAX_DESCENDANTS = 256
_SAME_WORK_US = 1_000_000  # a kernel that is launched this soon after work goes on with it
_BURST_US = 2_000_000  # shorter work, by other threads of an idle rank, is a dump or a log's flush
_BACKEND_THREADS = (b"gloo_", b"pt_gloo_", b"pt_nccl_", b"NCCL ")
_PIDFD_GET_INFO = 0xC040FF0B  # since Linux 6.15 it keeps the status of a process that was reaped
_PIDFD_INFO = struct.Struct("=Q52xi")
_PIDFD_INFO_EXIT = 8


def monotonic_us() -> int:
    return time.monotonic_ns() // 1000


@dataclass(frozen=True)
class _Stat:
    state: str
    parent: int
    cpu_ticks: int
    start_ticks: int
    wait_status: int


class _Usage(NamedTuple):
    cpu_ticks: int = 0
    io_bytes: int = 0


class _Sample(NamedTuple):
    at_us: int
    processes: dict[int, _Usage]  # the rank and its descendants
    main_thread: _Usage
    side_threads: dict[int, _Usage]


def _work_between(earlier: _Sample, later: _Sample, *, main_thread_of: int = 0) -> Activity:
    """Classify the activity between two samples. Of `main_thread_of`, only that thread counts."""
    ticks = io_bytes = 0
    for pid, used in later.processes.items():
        before = earlier.processes.get(pid, _Usage())
        if pid == main_thread_of:
            used, before = later.main_thread, earlier.main_thread
        ticks += used.cpu_ticks - before.cpu_ticks
        io_bytes += used.io_bytes - before.io_bytes
    for thread in () if main_thread_of else later.side_threads.keys() & earlier.side_threads.keys():
        used, before = later.side_threads[thread], earlier.side_threads[thread]
        ticks -= used.cpu_ticks - before.cpu_ticks
        io_bytes -= used.io_bytes - before.io_bytes
    elapsed_s = (later.at_us - earlier.at_us) / 1e6
    if io_bytes >= _WORKING_IO_BYTES_PER_S * elapsed_s:
        return Activity.DOING_IO
    if ticks / _TICKS_PER_S >= _WORKING_CPU_SHARE * elapsed_s:
        return Activity.COMPUTING
    return Activity.ASLEEP


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int | str) -> _Stat | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
    if len(fields) < 50:
        return None
    cpu_ticks = sum(map(int, fields[11:15]))
    return _Stat(fields[0].decode(), int(fields[1]), cpu_ticks, int(fields[19]), int(fields[49]))


def _io_bytes(pid: int | str) -> int:
    return sum(map(int, _read(f"/proc/{pid}/io").split()[1:4:2]))


def _usage_of(pid: int | str) -> _Usage | None:
    stat = _stat(pid)
    return _Usage(stat.cpu_ticks, _io_bytes(pid)) if stat else None


def _threads_of(pid: int) -> list[int]:
    try:
        return [int(tid) for tid in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def _backend_threads(pid: int) -> list[int]:
    names = {tid: _read(f"/proc/{pid}/task/{tid}/comm") for tid in _threads_of(pid)}
    return [tid for tid, name in names.items() if name.startswith(_BACKEND_THREADS)]


def children_of(pid: int) -> list[int]:
    lists = (_read(f"/proc/{pid}/task/{tid}/children") for tid in _threads_of(pid))
    return [int(child) for listed in lists for child in listed.split()]


def parent_of(pid: int) -> int:
    stat = _stat(pid)
    return stat.parent if stat else 0


def environment_of(pid: int) -> dict[str, str]:
    entries = _read(f"/proc/{pid}/environ").decode(errors="replace").split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


class WatchedProcess:
    def __init__(self, pid: int, known_alive_us: int) -> None:
        self.pid = pid
        self.parent = 0
        self.started_us = known_alive_us
        self.exited_us = 0
        self.wait_status: int | None = None
        self.activity = Activity.UNKNOWN
        self.work = Activity.UNKNOWN
        self.worked_us = 0
        self.side_threads: list[int] = []  # what they use, and the backend for them, is no work
        self.exit_descriptor = early_descriptors.pop(pid, None)  # readable once it has exited
        self._start_ticks = -1
        self._baseline: _Sample | None = None
        self._slept_until_us = 0
        if stat := _stat(pid):
            suspended_s = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
            started_us = int((stat.start_ticks / _TICKS_PER_S - suspended_s) * 1e6)
            if started_us <= known_alive_us + 1_000_000:  # else the pid has been used again
                self.parent, self._start_ticks = stat.parent, stat.start_ticks
                self.started_us = max(1, min(started_us, known_alive_us))
                self.exit_descriptor = self.exit_descriptor or open_pidfd(pid)
        self.check_exit()

    def check_exit(self) -> bool:
        """Whether it has ended. Ask promptly: older kernels drop the status with the zombie."""
        if self.exited_us:
            return True
        stat = _stat(self.pid)
        if stat is not None and stat.start_ticks == self._start_ticks:
            if stat.state not in "ZX":
                return False
            self.wait_status = stat.wait_status
        elif self.exit_descriptor is not None:
            with contextlib.suppress(OSError):
                request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                mask, status = _PIDFD_INFO.unpack(
                    fcntl.ioctl(self.exit_descriptor, _PIDFD_GET_INFO, request)
                )
                self.wait_status = status if mask & _PIDFD_INFO_EXIT else None
        self.mark_ended(monotonic_us())
        return True

    def mark_ended(self, at_us: int) -> None:
        self.exited_us = at_us
        self.activity = Activity.ENDED
        self.close()

    def close(self) -> None:
        if self.exit_descriptor is not None:
            os.close(self.exit_descriptor)
            self.exit_descriptor = None

    def note_progress(self) -> None:
        """Mark it as computing without a sample, because it has just communicated."""
        self.activity = Activity.COMPUTING
        self._baseline = None

    def sample(self, device: DeviceReading, *, holds_gil: bool, disturbed: bool) -> None:
        """Compare its use of CPU and I/O, with its workers', against the previous sample.

        `disturbed` says that we asked it for a stack, which is no work of its own.
        """
        now_us = monotonic_us()
        stat = _stat(self.pid)
        if stat is None:
            return
        if self.activity == Activity.STOPPED and stat.state not in "Tt":
            self._baseline = None  # a kill order must find at once that it has been resumed
        if self._baseline and now_us - self._baseline.at_us < _SHORTEST_SAMPLE_US:
            return
        baseline = self._baseline
        sample = self._baseline = self._take_sample(now_us)
        if stat.state in "Tt":
            self.activity = Activity.STOPPED
            return
        if device.moved_us > self.worked_us:
            self.work, self.worked_us = Activity.COMPUTING, device.moved_us
        if device.busy_since_us and not holds_gil:  # the host may be spinning, which is no work
            self.activity = Activity.WAITING_FOR_DEVICE
            if device.busy_since_us > self.worked_us + _SAME_WORK_US:
                self.work, self.worked_us = self.activity, device.busy_since_us
            return
        if baseline is None:
            self.activity = Activity.UNKNOWN
            return
        activity = Activity.DOING_IO if stat.state == "D" else _work_between(baseline, sample)
        if holds_gil and activity != Activity.DOING_IO:
            activity = Activity.HOLDING_GIL
        working = (Activity.DOING_IO, Activity.COMPUTING)
        if activity in working:
            if disturbed and self.activity not in working:
                return
            if stat.state != "D" and self._is_burst(baseline, sample):
                return
            self.work, self.worked_us = activity, baseline.at_us
        elif activity == Activity.ASLEEP:
            self._slept_until_us = now_us
        self.activity = activity

    def _is_burst(self, earlier: _Sample, later: _Sample) -> bool:
        return (
            self.activity == Activity.ASLEEP
            and later.at_us - self._slept_until_us < _BURST_US < later.at_us - self.worked_us
            and _work_between(earlier, later, main_thread_of=self.pid) == Activity.ASLEEP
        )

    def _take_sample(self, now_us: int) -> _Sample:
        processes: dict[int, _Usage] = {}
        pending = [self.pid]
        while pending and len(processes) < _MAX_DESCENDANTS:
            pid = pending.pop()
            if usage := _usage_of(pid):
                processes[pid] = usage
                pending += children_of(pid)
        side = self.side_threads and self.side_threads + _backend_threads(self.pid)
        side_usage = {tid: used for tid in side if (used := _usage_of(f"{self.pid}/task/{tid}"))}
        main_usage = _usage_of(f"{self.pid}/task/{self.pid}") or _Usage()
        return _Sample(now_us, processes, main_usage, side_usage)
