"""Binds the few calls that we need of CUDA's driver library, which every framework shares.

None of them synchronises. Events, streams and contexts are the driver's own handles, as integers.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_uint, c_void_p
from itertools import pairwise
from typing import Any

from rankwatch.protocol.ring import GpuNote

LIBRARY = "libcuda.so.1"

NOT_READY = 600
LEGACY_STREAM_IN_CAPTURE = 906
RELAXED_CAPTURE = 2
DISABLE_TIMING = 2
_NON_BLOCKING_STREAM = 1
# After these the context is lost: ECC, NVLink, a kernel's fault, or the driver's own.
DEVICE_FAULTS = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 999})
_SIGNATURES: dict[str, list[Any]] = {
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDevicePrimaryCtxGetState": [c_int, POINTER(c_uint), POINTER(c_int)],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
}


class CudaError(RuntimeError):
    def __init__(self, meaning: str, name: str, code: int) -> None:
        super().__init__(f"{meaning} ({name}, {code})")
        self.is_device_fault = code in DEVICE_FAULTS


def may_time_events() -> bool:
    """Whether to time events. With one hardware queue, that has ended the overlap of streams."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() != "1"


class Driver:
    def __init__(self) -> None:
        """Raises OSError or AttributeError where there is no usable driver."""
        # Giving up the GIL can cost 5 ms to get it back, so calls that return at once keep it.
        self._patient = ctypes.CDLL(LIBRARY)
        self._quick = ctypes.PyDLL(LIBRARY)
        for library in (self._patient, self._quick):
            for name, arguments in _SIGNATURES.items():
                getattr(library, name).argtypes = arguments

    def devices_in_use(self) -> list[int]:
        """The ordinals of those on which this process has a context. Asking creates none."""
        count, device, flags, is_active = c_int(), c_int(), c_uint(), c_int()
        self._check(self._patient.cuDeviceGetCount(byref(count)))
        in_use = []
        for ordinal in range(count.value):
            self._check(self._patient.cuDeviceGet(byref(device), ordinal))
            state = self._patient.cuDevicePrimaryCtxGetState(device, byref(flags), byref(is_active))
            self._check(state)
            in_use += [ordinal] * bool(is_active.value)
        return in_use

    def identify(self, ordinal: int) -> GpuNote:
        """Only CUDA knows which GPU an ordinal means, after CUDA_VISIBLE_DEVICES and its order."""
        device, bus, uuid = c_int(), ctypes.create_string_buffer(32), (ctypes.c_char * 16)()
        self._check(self._patient.cuDeviceGet(byref(device), ordinal))
        self._check(self._patient.cuDeviceGetPCIBusId(bus, len(bus), device))
        self._check(self._patient.cuDeviceGetUuid_v2(uuid, device))
        parts = (uuid.raw[start:end].hex() for start, end in pairwise((0, 4, 6, 8, 10, 16)))
        return GpuNote(bus.value.decode(), "-".join(parts))

    def primary_context(self, ordinal: int) -> int:
        """The context that CUDA's runtime uses. Ask only for a device that is in use already."""
        device, context = c_int(), c_void_p()
        self._check(self._patient.cuDeviceGet(byref(device), ordinal))
        self._check(self._patient.cuDevicePrimaryCtxRetain(byref(context), device))
        return context.value or 0

    def enter(self, context: int) -> bool:
        """Make a context this thread's. True if it was not, and `leave` must follow."""
        current = c_void_p()
        self._check(self._quick.cuCtxGetCurrent(byref(current)))
        if current.value == context:
            return False
        self._check(self._quick.cuCtxPushCurrent_v2(context))
        return True

    def leave(self) -> None:
        self._check(self._quick.cuCtxPopCurrent_v2(byref(c_void_p())))

    @contextlib.contextmanager
    def beside_captures(self, context: int) -> Iterator[None]:
        """Let this thread query events, which would otherwise break any graph's capture."""
        entered = self.enter(context)
        try:
            mode = c_int(RELAXED_CAPTURE)
            self._check(self._quick.cuThreadExchangeStreamCaptureMode(byref(mode)))
            try:
                yield
            finally:
                self._quick.cuThreadExchangeStreamCaptureMode(byref(mode))
        finally:
            if entered:
                self.leave()

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        code = self._quick.cuStreamIsCapturing(stream, byref(status))
        if code == LEGACY_STREAM_IN_CAPTURE:
            return True
        self._check(code)
        return status.value != 0

    def create_event(self, *, is_timed: bool) -> int:
        event = c_void_p()
        self._check(self._patient.cuEventCreate(byref(event), 0 if is_timed else DISABLE_TIMING))
        return event.value or 0

    def destroy_event(self, event: int) -> None:
        self._check(self._patient.cuEventDestroy_v2(event))

    def record(self, event: int, stream: int) -> None:
        self._check(self._patient.cuEventRecord(event, stream))  # blocks while the queue is full

    def has_passed(self, event: int) -> bool:
        """Raises CudaError for a broken device, which must not look like one that is slow."""
        code = self._quick.cuEventQuery(event)
        if code == NOT_READY:
            return False
        self._check(code)
        return True

    def wait_until_free(self, event: int) -> None:
        """Query without the GIL: if another thread's call holds the driver up, we wait here."""
        self._patient.cuEventQuery(event)

    def elapsed_ns(self, start: int, end: int) -> int:
        milliseconds = c_float()
        self._check(self._quick.cuEventElapsedTime(byref(milliseconds), start, end))
        return round(milliseconds.value * 1e6)

    def create_stream(self) -> int:
        stream = c_void_p()
        self._check(self._patient.cuStreamCreate(byref(stream), _NON_BLOCKING_STREAM))
        return stream.value or 0

    def destroy_stream(self, stream: int) -> None:
        self._check(self._patient.cuStreamDestroy_v2(stream))

    def order_after(self, stream: int, event: int) -> None:
        """Hold a stream's later work back until the event, as last recorded, has passed."""
        self._check(self._patient.cuStreamWaitEvent(stream, event, 0))

    def _check(self, code: int) -> None:
        if code:
            meaning, name = c_char_p(), c_char_p()
            self._quick.cuGetErrorString(code, byref(meaning))
            self._quick.cuGetErrorName(code, byref(name))
            texts = meaning.value or b"unknown error", name.value or b"CUDA_ERROR"
            raise CudaError(texts[0].decode(), texts[1].decode(), code)
