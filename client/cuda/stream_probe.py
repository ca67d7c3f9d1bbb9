"""Finds out whether the device of a rank that has gone quiet is idle, working or stuck.

A host spins while it waits for its device, so its use of the CPU cannot tell. A probe is an event
at the end of a stream: it passes at once, later, or never. Its thread serves both hooks, and is
apart from the trace's because recording blocks while a stream's queue is full.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankwatch.client.cuda.driver import CudaError, Driver
from rankwatch.client.cuda.gpu_note import note_gpu
from rankwatch.client.poller import Poller
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.thread_frames import current_frames
from rankwatch.client.safety import guarded
from rankwatch.protocol.ring import Word

DEFAULT_STREAM = 0
_PERIOD_S = 0.2
_QUIET_NS = 200_000_000
_PROMPT_LOOK_NS = 1_000_000_000
_IDLE_ANSWER_S = 0.01  # an idle stream has passed a probe by then, also on a shared GPU
_STOP_LIMIT_S = 0.1
# Where `synchronize` waits for the whole device, and where for one stream or event.
_DEVICE_WAITS = ("/torch/cuda/__init__.py", "/torch/accelerator/__init__.py")
_STREAM_WAITS = "/torch/cuda/streams.py"


@dataclass(slots=True)
class _Probe:
    context: int
    stream: int
    event: int = 0
    pending_since_ns: int = 0


class StreamProbe:
    def __init__(
        self,
        driver: Driver,
        recorder: Recorder,
        list_streams: Callable[[], Iterable[tuple[int, int]]],
    ) -> None:
        """`list_streams` gives the device and the stream of each place that communicates."""
        self._driver = driver
        self._recorder = recorder
        self._words = recorder.writer.words
        self._list_streams = list_streams
        self._probes: dict[tuple[int, int], _Probe] = {}
        self._noted_ordinals: set[int] = set()
        self._progress_ns = 0  # the rank's, at the last look
        self._blocked_since_ns = 0  # the main thread's, in a `synchronize`
        self._poller = Poller(self._poll, self._destroy_events, "rankwatch-probe")

    def stop(self) -> None:
        self._poller.stop(_STOP_LIMIT_S)
        self._words[Word.DEVICE_BUSY_NS] = 0

    def _poll(self) -> float:
        self._note_new_gpus()
        progress_ns = self._words[Word.TRAINING_PROGRESS_NS] or self._words[Word.PROGRESS_NS]
        if time.monotonic_ns() - progress_ns >= _QUIET_NS:
            self._look(progress_ns)
        return _PERIOD_S

    @guarded
    def _note_new_gpus(self) -> None:
        for ordinal in {ordinal for ordinal, _ in self._list_streams()} - self._noted_ordinals:
            self._noted_ordinals.add(ordinal)
            note_gpu(self._driver, self._recorder, ordinal)

    @guarded
    def _look(self, progress_ns: int) -> None:
        since_ns = time.monotonic_ns()
        if progress_ns != self._progress_ns:
            self._progress_ns = progress_ns
            if since_ns - progress_ns < _PROMPT_LOOK_NS:  # the device has not been seen idle since
                since_ns = progress_ns
            self._words[Word.DEVICE_BUSY_NS] = self._blocked_since_ns = 0
            for probe in self._probes.values():
                probe.pending_since_ns = 0
        try:
            used = set(self._list_streams())
            ordinals = [ordinal for ordinal, _ in used] or self._driver.devices_in_use()
            defaults = {(ordinal, DEFAULT_STREAM) for ordinal in ordinals}
            probes = {key: self._probe_of(*key) for key in used | defaults}
            self._check(probes.values(), since_ns)
        except CudaError as error:
            self._words[Word.DEVICE_BUSY_NS] = 0
            if error.is_device_fault:
                self._recorder.errors.report_device_error(error)
            return
        # A rank that never communicates from the default stream may train on any of the others.
        main = [probes[key] for key in used & defaults or probes]
        self._publish(probes.values(), main, since_ns)

    def _probe_of(self, ordinal: int, stream: int) -> _Probe:
        if (ordinal, stream) not in self._probes:
            self._probes[ordinal, stream] = _Probe(self._driver.primary_context(ordinal), stream)
        return self._probes[ordinal, stream]

    def _check(self, probes: Iterable[_Probe], since_ns: int) -> None:
        recorded = []
        for probe in probes:
            if probe.pending_since_ns:
                if not self._has_passed(probe):
                    continue
                probe.pending_since_ns = self._blocked_since_ns = 0
                self._words[Word.DEVICE_MOVED_NS] = time.monotonic_ns()
            if self._record(probe, since_ns):
                recorded.append(probe)
        if recorded:
            time.sleep(_IDLE_ANSWER_S)
        for probe in recorded:
            probe.pending_since_ns = 0 if self._has_passed(probe) else since_ns

    def _record(self, probe: _Probe, since_ns: int) -> bool:
        """False during a capture. If one begins meanwhile, it ignores an event that nobody uses."""
        driver, busy_ns = self._driver, self._words[Word.DEVICE_BUSY_NS]
        with driver.beside_captures(probe.context):
            if driver.is_capturing(probe.stream):
                return False
            probe.event = probe.event or driver.create_event(is_timed=False)
            self._words[Word.DEVICE_BUSY_NS] = busy_ns or since_ns  # in case the queue is full
            driver.record(probe.event, probe.stream)
            self._words[Word.DEVICE_BUSY_NS] = busy_ns
            return not driver.is_capturing(probe.stream)

    def _has_passed(self, probe: _Probe) -> bool:
        with self._driver.beside_captures(probe.context):
            self._driver.wait_until_free(probe.event)
            return self._driver.has_passed(probe.event)

    def _publish(self, probes: Iterable[_Probe], main: list[_Probe], since_ns: int) -> None:
        now_ns, place = time.monotonic_ns(), _place_of_synchronize()
        if place.endswith(_DEVICE_WAITS):
            self._words[Word.SYNCHRONIZING_NS] = now_ns
        # It may wait for a stream that we do not know.
        is_blocked = place.endswith((*_DEVICE_WAITS, _STREAM_WAITS))
        self._blocked_since_ns = (self._blocked_since_ns or since_ns) if is_blocked else 0
        if not is_blocked and not any(probe.pending_since_ns for probe in main):
            self._words[Word.MAIN_STREAM_IDLE_NS] = now_ns
        times_ns = [self._blocked_since_ns, *(probe.pending_since_ns for probe in probes)]
        self._words[Word.DEVICE_BUSY_NS] = min(filter(None, times_ns), default=0)

    def _destroy_events(self) -> None:
        for probe in self._probes.values():
            if probe.event:
                with contextlib.suppress(CudaError), self._driver.beside_captures(probe.context):
                    self._driver.destroy_event(probe.event)


def _place_of_synchronize() -> str:
    """The file of the `synchronize` that the main thread is in, if it is in one."""
    frame = current_frames().get(threading.main_thread().ident or 0)
    return frame.f_code.co_filename if frame and frame.f_code.co_name == "synchronize" else ""
