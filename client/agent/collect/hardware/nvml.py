"""Asks the NVML process about the ranks' GPUs, and tells which of its figures are faults."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rankwatch.client.agent.collect.hardware.gpus import Gpus
from rankwatch.client.agent.collect.hardware.source import (
    ErrorCounter,
    Observation,
    RankView,
    Source,
    rise_of,
)
from rankwatch.client.detached import python_command

MODULE = "rankwatch.client.agent.collect.hardware.nvml_process"
_MAX_STARTS = 3
# Of the highest clock. Under full load, an ordinary power cap takes it to about 70%.
_THROTTLED_SHARE = 0.6
_WARM_SHARE = 0.9


@dataclass(frozen=True)
class GpuReading:
    """A figure that the GPU does not give is None."""

    bus: str
    is_lost: bool
    index: int | None = None
    has_mig: bool = False
    ecc_errors: int | None = None
    remap_pending: int | None = None
    remap_failed: int | None = None
    throttle: str = ""
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    celsius: int | None = None
    links_down: Sequence[int] = ()
    link_errors: int | None = None


class GpuHealth:
    """Compares each reading of one GPU with the earlier ones."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._was_slow = False
        self._links_down: Sequence[int] = ()
        self._link_errors = ErrorCounter()

    def faults(self, reading: GpuReading) -> Iterator[tuple[str, str, bool]]:
        """Yields each one's code and text, and whether it is a lasting state."""
        if reading.is_lost:
            yield "lost", "NVML says that it is lost", True
        # Under MIG the counter is of all instances, and an Xid says whose error it was.
        if (count := self._rise("ecc", reading.ecc_errors)) and not reading.has_mig:
            yield "ecc", f"the count rose by {count}", False
        if self._rise("remap_failed", reading.remap_failed):
            yield "remap_failed", "a row remapping failed", False
        if self._rise("remap_pending", reading.remap_pending):
            yield "remap_pending", "a row remapping is pending", False
        if new := [link for link in reading.links_down if link not in self._links_down]:
            self._links_down = [*self._links_down, *new]
            yield "nvlink_down", f"link {', '.join(map(str, self._links_down))}", False
        if count := self._link_errors.many_errors(reading.link_errors):
            yield "nvlink_errors", f"the count rose by {count:,}", False
        yield from self._throttling(reading)

    def _throttling(self, reading: GpuReading) -> Iterator[tuple[str, str, bool]]:
        clock_mhz, max_mhz = reading.clock_mhz, reading.max_clock_mhz
        share = clock_mhz / max_mhz if clock_mhz and max_mhz else 1.0
        # The driver also reports a slowdown for a moment when it changes the clock.
        was_slow, self._was_slow = self._was_slow, share <= _THROTTLED_SHARE
        text = f"{clock_mhz} of {max_mhz} MHz" + f", {reading.celsius} °C" * bool(reading.celsius)
        if was_slow and self._was_slow:
            yield reading.throttle, text, True
        elif reading.throttle == "thermal" and _THROTTLED_SHARE < share <= _WARM_SHARE:
            yield "warm", text, False

    def _rise(self, name: str, count: int | None) -> int:
        rise = rise_of(self._counts.get(name), count)
        if count is not None:
            self._counts[name] = count
        return rise


class NvmlSource(Source):
    def __init__(self, gpus: Gpus) -> None:
        self.answers = 0  # lines so far; with `is_waiting`, it shows another thread a hang
        self.is_waiting = False
        self._gpus = gpus
        self._health: dict[str, GpuHealth] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._starts = 0
        self._cpu_s = 0.0

    def read(self, ranks: Sequence[RankView]) -> Iterator[Observation]:
        asked = sorted({(gpu.bus, gpu.uuid) for each in ranks for gpu in each.gpus})
        for message in self._ask(asked) if asked else ():
            if "xid" in message:
                where = message["bus"], message["instance"]
                yield self._gpus.xid(ranks, *where, message["xid"], "")
            elif "reading" in message:
                yield from self._judge(ranks, GpuReading(**message["reading"]))
            elif message.get("instance") is not None:
                self._gpus.instances[message["uuid"]] = message["instance"]
            elif "unavailable" in message:
                self._starts = _MAX_STARTS

    def cpu_s(self) -> float:
        return super().cpu_s() + self._cpu_s

    def kill(self) -> None:
        """Any thread may call this. It does not wait, because the process may be unable to die."""
        self._starts = _MAX_STARTS
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()

    def _judge(self, ranks: Sequence[RankView], reading: GpuReading) -> Iterator[Observation]:
        bus, gpus = reading.bus, self._gpus
        if reading.index is not None:
            gpus.indices[bus] = reading.index
        for code, text, is_lasting in self._health.setdefault(bus, GpuHealth()).faults(reading):
            users = gpus.users(ranks, bus)
            yield Observation("nvml", bus, code, text, users, gpus.name(bus), is_lasting)

    def _ask(self, gpus: list[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        if (process := self._process or self._start()) is None:
            return
        assert process.stdin is not None
        assert process.stdout is not None
        self.is_waiting = True
        try:
            with contextlib.suppress(BrokenPipeError):  # its last words may still be there to read
                process.stdin.write(json.dumps(gpus).encode() + b"\n")
                process.stdin.flush()
            for line in process.stdout:
                if not line.startswith(b'{"'):  # NVML prints its own warnings there
                    continue
                self.answers += 1
                message = json.loads(line)
                if "cpu_s" in message:
                    self._cpu_s = message["cpu_s"]
                    return
                yield message
        finally:
            self.is_waiting = False
        self.close()

    def _start(self) -> subprocess.Popen[bytes] | None:
        if self._starts < _MAX_STARTS:
            self._starts += 1
            self.answers = 0
            command = [*python_command(sys.executable, f"{MODULE}:serve"), "rankwatch-nvml"]
            with contextlib.suppress(OSError):
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
                )
        return self._process
