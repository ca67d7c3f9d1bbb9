"""The process that calls NVML. It answers each line of JSON with the figures of the GPUs named.

NVML can crash, or hang in the kernel where not even SIGKILL ends a thread. In a process of its own,
that neither stops the agent nor keeps it from exiting.
"""

import contextlib
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from rankwatch.protocol.kernel_log import short_bus

Message = dict[str, Any]

_MAX_EVENTS = 256  # in one reading
_WHOLE_GPU = 0xFFFFFFFF  # an event's instance, if it is not of one MIG instance
_LINK_PERIOD_S = 30.0  # a GPU has up to 18 links, which makes them the costliest to read
_LINK_CPU_SHARE = 0.00005  # of a core, for each GPU
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class NvmlGpu:
    def __init__(self, bus: str) -> None:
        self.handle: Any = None
        self._bus = bus
        self._is_lost = False
        self._unsupported: set[tuple[object, ...]] = set()
        self._facts: Message = {}
        self._links: list[int] = []  # those that were up at the start
        self._links_due_s = 0.0

    def open(self, events: Any) -> None:
        with self._noting_a_loss():
            self.handle = pynvml.nvmlDeviceGetHandleByPciBusId(self._bus)
        if self.handle is None:
            return
        if events is not None:
            self._ask(pynvml.nvmlDeviceRegisterEvents, pynvml.nvmlEventTypeXidCriticalError, events)
        self._facts = {
            "index": self._ask(pynvml.nvmlDeviceGetIndex),
            "max_clock_mhz": self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            "has_mig": bool((self._ask(pynvml.nvmlDeviceGetMigMode) or [0])[0]),
        }
        links = range(pynvml.NVML_NVLINK_MAX_LINKS)
        self._links = [each for each in links if self._ask(pynvml.nvmlDeviceGetNvLinkState, each)]

    def instance_of(self, uuid: str) -> int | None:
        with contextlib.suppress(pynvml.NVMLError):
            if self._facts.get("has_mig"):
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
                return int(pynvml.nvmlDeviceGetGpuInstanceId(handle))
        return None

    def read(self) -> Message:
        reading: Message = {"bus": short_bus(self._bus), **self._facts}
        if self.handle is not None:
            self._is_lost = False
            uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
            reading["ecc_errors"] = self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *uncorrected)
            if rows := self._ask(pynvml.nvmlDeviceGetRemappedRows):
                reading["remap_pending"], reading["remap_failed"] = rows[2:]
            reading |= self._read_clock() | self._read_links()
        return reading | {"is_lost": self._is_lost}

    def _read_clock(self) -> Message:
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # its name before driver 535
            reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        if not reasons or reasons & pynvml.nvmlClocksEventReasonGpuIdle:
            return {}
        for bit, name in (
            (pynvml.nvmlClocksEventReasonHwThermalSlowdown, "thermal"),
            (pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown, "power_brake"),
            (pynvml.nvmlClocksEventReasonSwThermalSlowdown, "thermal"),
            (pynvml.nvmlClocksEventReasonHwSlowdown, "slowdown"),
        ):
            if reasons & bit:
                return {
                    "throttle": name,
                    "clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
                    "celsius": self._ask(
                        pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU
                    ),
                }
        return {}  # a power cap, or clocks that someone has set

    def _read_links(self) -> Message:
        if not self._links or time.monotonic() < self._links_due_s:
            return {}
        began_s = time.process_time()
        down = [e for e in self._links if self._ask(pynvml.nvmlDeviceGetNvLinkState, e) == 0]
        counts = [
            self._ask(pynvml.nvmlDeviceGetNvLinkErrorCounter, link, counter)
            for link in self._links
            for counter in (
                pynvml.NVML_NVLINK_ERROR_DL_RECOVERY,
                pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT,
            )
        ]
        period_s = max(_LINK_PERIOD_S, (time.process_time() - began_s) / _LINK_CPU_SHARE)
        self._links_due_s = time.monotonic() + period_s
        # A sum that lacks one counter would seem to rise when that is read again.
        errors = None if None in counts else sum(counts)
        return {"links_down": down, "link_errors": errors}

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The answer, or None. What the GPU does not support is asked only once."""
        key = (function, *(each for each in arguments if isinstance(each, int)))
        if key in self._unsupported or self._is_lost:
            return None
        with self._noting_a_loss(key):
            return function(self.handle, *arguments)
        return None

    @contextlib.contextmanager
    def _noting_a_loss(self, key: tuple[object, ...] = ()) -> Iterator[None]:
        try:
            yield
        except pynvml.NVMLError as error:
            self._is_lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            if error.value in _UNSUPPORTED:
                self._unsupported.add(key)


class NvmlSession:
    def __init__(self) -> None:
        """Raises NVMLError."""
        pynvml.nvmlInit()
        self._gpus: dict[str, NvmlGpu] = {}
        self._instances: dict[str, int | None] = {}
        self._events = None
        with contextlib.suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()

    def answer(self, asked: list[tuple[str, str]]) -> Iterator[Message]:
        """Yields in parts, so that what was read before a hang is not lost."""
        yield from self._new_xids()
        for bus, uuid in asked:
            if bus not in self._gpus:
                self._gpus[bus] = NvmlGpu(bus)
                self._gpus[bus].open(self._events)
            if uuid not in self._instances:
                instance = self._instances[uuid] = self._gpus[bus].instance_of(uuid)
                yield {"uuid": uuid, "instance": instance}
        for gpu in self._gpus.values():
            yield {"reading": gpu.read()}

    def _new_xids(self) -> Iterator[Message]:
        for _ in range(0 if self._events is None else _MAX_EVENTS):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError:  # none is left, or a GPU is lost, which its reading will say
                return
            instance = None if event.gpuInstanceId == _WHOLE_GPU else event.gpuInstanceId
            for bus, gpu in self._gpus.items():
                if gpu.handle is not None and bytes(gpu.handle) == bytes(event.device):
                    yield {"xid": event.eventData, "bus": short_bus(bus), "instance": instance}


def _send(message: Message) -> None:
    print(json.dumps(message), flush=True)


def _exit_with_the_agent() -> None:
    poller = select.poll()
    poller.register(sys.stdin, 0)  # a closed pipe is reported whatever the mask
    poller.poll()
    os._exit(0)


def serve() -> None:
    threading.Thread(target=_exit_with_the_agent, daemon=True).start()
    try:
        session = NvmlSession()
    except pynvml.NVMLError as error:
        return _send({"unavailable": str(error)})
    for line in sys.stdin:
        for message in session.answer(json.loads(line)):
            _send(message)
        _send({"cpu_s": time.process_time()})
    return None


def describe() -> None:
    """For `rankwatch doctor`: prints how many GPUs NVML sees, or why it sees none."""
    try:
        pynvml.nvmlInit()
        _send({"gpus": pynvml.nvmlDeviceGetCount()})
    except pynvml.NVMLError as error:
        is_absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        _send({"unavailable": str(error), "is_absent": is_absent})
