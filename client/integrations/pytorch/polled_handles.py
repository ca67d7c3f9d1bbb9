"""Tells a thread that waits by polling `is_completed()` or `done()` from one that goes on.

It waits while it does nothing else between its polls: it spins or sleeps, and the rank neither
communicates nor steps, nor does its device finish work. Both hooks share this.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic_ns, thread_time_ns
from typing import Any, NamedTuple, Protocol

from rankwatch.client.integrations.patching import Function, wrap
from rankwatch.client.integrations.pytorch.dispatcher import hide_from_dynamo
from rankwatch.client.recorder.call_sites import CodeOwner, frames_from
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.thread_frames import current_frames
from rankwatch.client.safety import guarded
from rankwatch.protocol.ring import Word
from rankwatch.protocol.vocabulary import DeviceFlag

# What a loop that only polls may use: so much CPU time for each poll, and this share of a core.
_CPU_A_POLL_NS = 50_000
_IDLE_CPU_SHARE = 0.05
# A handle is no longer polled after so many of its gaps without a poll, and at least this long.
_GAPS_UNTIL_LEFT = 3
_LEFT_AFTER_NS = 1_000_000_000
_REVIEW_PERIOD_NS = 200_000_000
_THREAD_WAITS = (
    ("/threading.py", "join"),
    ("/threading.py", "_shutdown"),
    ("/concurrent/futures/_base.py", "result"),
)


class HandleObserver(Protocol):
    def operations_of(self, work: Any) -> Any:
        """What `mark_polled` takes, or None. The handle no longer counts as a leak."""

    def mark_polled(self, operations: Any, flag: int) -> bool:
        """Sets POLLED, CHECKED or neither. Returns whether any of them is still open."""


@dataclass(slots=True, eq=False)
class _PolledHandle:
    operations: Any
    last_ns: int = 0
    gap_ns: int = 0


class _PollCount(NamedTuple):
    polls: int
    cpu_ns: int
    at_ns: int


@dataclass(slots=True, eq=False)
class _PollingThread:
    native_id: int
    is_main: bool
    latest: _PollCount
    reviewed: _PollCount
    handles: set[_PolledHandle] = field(default_factory=set)
    went_on_ns: int = 0  # when it was last seen to do more than poll


class PolledHandles:
    def __init__(self, recorder: Recorder, observer: HandleObserver) -> None:
        self._recorder = recorder
        self._observer = observer
        self._handles: weakref.WeakKeyDictionary[Any, _PolledHandle] = weakref.WeakKeyDictionary()
        self._local = threading.local()
        self._threads: set[_PollingThread] = set()
        self._reviewed_ns = 0
        self._step = 0

    @guarded
    def note_future(self, future: Any, work: Any) -> None:
        if operations := self._observer.operations_of(work):
            self._handles[future] = _PolledHandle(operations)

    @guarded
    def note_poll(self, polled: Any, *, is_work: bool, is_done: bool) -> None:
        handle = self._handles.get(polled)
        if handle is None and is_work and (operations := self._observer.operations_of(polled)):
            handle = self._handles[polled] = _PolledHandle(operations)
        if handle is None or is_done:
            return
        now_ns = monotonic_ns()
        handle.gap_ns, handle.last_ns = now_ns - (handle.last_ns or now_ns), now_ns
        thread: _PollingThread | None = getattr(self._local, "thread", None)
        latest = _PollCount(thread.latest.polls + 1 if thread else 0, thread_time_ns(), now_ns)
        if thread is None:
            is_main = threading.get_ident() == threading.main_thread().ident
            thread = _PollingThread(threading.get_native_id(), is_main, latest, latest)
            thread.went_on_ns, self._local.thread = now_ns, thread
        thread.latest = latest
        thread.handles.add(handle)
        self._threads.add(thread)

    @guarded
    def review(self) -> None:
        """Marks the operations that are being polled. The poll thread calls it."""
        now_ns = monotonic_ns()
        if not self._threads or now_ns - self._reviewed_ns < _REVIEW_PERIOD_NS:
            return
        self._reviewed_ns, words = now_ns, self._recorder.writer.words
        progress_ns = words[Word.TRAINING_PROGRESS_NS] or words[Word.PROGRESS_NS]
        moved_ns = max(progress_ns, words[Word.DEVICE_MOVED_NS])
        if self._step != words[Word.STEP]:
            self._step, moved_ns = words[Word.STEP], now_ns
        for thread in list(self._threads):
            earlier, latest = thread.reviewed, thread.latest
            thread.reviewed = latest
            allowed_ns = (latest.polls - earlier.polls) * _CPU_A_POLL_NS
            allowed_ns += int((latest.at_ns - earlier.at_ns) * _IDLE_CPU_SHARE)
            if latest.cpu_ns - earlier.cpu_ns > allowed_ns or not self._holds_up_rank(thread):
                thread.went_on_ns = latest.at_ns
            thread.went_on_ns = max(thread.went_on_ns, moved_ns)
            self._mark(thread, now_ns)

    def _mark(self, thread: _PollingThread, now_ns: int) -> None:
        for handle in list(thread.handles):
            flag = DeviceFlag.CHECKED
            if now_ns - handle.last_ns > max(_LEFT_AFTER_NS, _GAPS_UNTIL_LEFT * handle.gap_ns):
                flag = 0
            elif handle.gap_ns and handle.last_ns - handle.gap_ns >= thread.went_on_ns:
                flag = DeviceFlag.POLLED  # its last two polls had nothing between them
            is_open = self._observer.mark_polled(handle.operations, flag)
            if not flag or not is_open:
                thread.handles.discard(handle)
        if not thread.handles:
            self._threads.discard(thread)

    def _holds_up_rank(self, thread: _PollingThread) -> bool:
        """False of a listener that polls beside a main thread which runs the user's code."""
        if thread.is_main or thread.native_id == self._recorder.writer.words[Word.STEPPING_THREAD]:
            return True
        frames = frames_from(current_frames().get(threading.main_thread().ident or 0))
        owner = self._recorder.sites.code_map.owner
        return all(owner(path) != CodeOwner.USER for path, _, _ in frames) or any(
            path.endswith(file) and name == method
            for path, _, name in frames
            for file, method in _THREAD_WAITS
        )


def patch_polls(torch: Any, find_handles: Callable[[], PolledHandles | None]) -> None:
    """Call it after the hook has patched Work."""

    def is_completed(original: Function, work: Any) -> Any:
        is_done = original(work)
        if handles := find_handles():
            handles.note_poll(work, is_work=True, is_done=is_done)
        return is_done

    def done(original: Function, future: Any) -> Any:
        is_done = original(future)
        if handles := find_handles():
            handles.note_poll(future, is_work=False, is_done=is_done)
        return is_done

    def get_future(original: Function, work: Any) -> Any:
        future = original(work)
        if handles := find_handles():
            handles.note_future(future, work)
        return future

    work_class = torch._C._distributed_c10d.Work
    for owner, name, hook in (
        (work_class, "is_completed", is_completed),
        (work_class, "get_future", get_future),
        (work_class, "get_future_result", get_future),
        (torch._C.Future, "done", done),
    ):
        if patch := wrap(owner, name, hook):
            hide_from_dynamo(torch, hook)
            hide_from_dynamo(torch, patch)
            patch._torchdynamo_disable = True
