"""Follows each Work to its end, and notices the handles that nobody waits on.

Completion is seen in `Work.wait`, or else by polling. Callbacks on futures would be exact, but
they take the GIL on Gloo's threads, and crash a process that exits with work in flight.
"""

import functools
import inspect
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic_ns
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from rankwatch.client.integrations.patching import Function, wrap
from rankwatch.client.integrations.pytorch.dispatcher import hide_from_dynamo
from rankwatch.client.recorder.operation import Operation
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.thread_frames import current_frames
from rankwatch.client.safety import guarded
from rankwatch.protocol.vocabulary import Flag, LeakKind, State

if TYPE_CHECKING:
    from rankwatch.client.integrations.pytorch.launches import Launch

_SHORTEST_POLL_S = 0.0005
_LONGEST_POLL_S = 0.05
_POLL_SHARE_OF_AGE = 0.05  # so a polled duration is at most this much too long
_PAUSE_A_HELD_WORK_S = 30e-6  # with thousands in flight, polling must not hog the GIL
# The Python object that we hold is the one that the caller gets, but only while we hold it.
# Nearly every handle is in use by this age, which saves looking at its caller's stack.
_HANDOVER_NS = 100_000_000
_COMPLETED = int(State.COMPLETED)  # an enum is slow to look up, to compare and to pack


@dataclass(slots=True, eq=False)
class Tracked:
    operation: Operation
    key: int
    work: Any  # None once we have released it
    awaits_handover: bool
    may_leak: bool
    reference: object = None  # weak; its callback says that the caller dropped the handle
    waiters: int = 0
    listener: "Launch | None" = None
    called_from: tuple[int, CodeType, int] | None = None  # thread, code and instruction

    def is_in_call(self) -> bool:
        """Whether the caller is still in the call that returns the Work."""
        if self.called_from is None:
            return False
        thread, code, instruction = self.called_from
        innermost = current_frames().get(thread)
        return innermost is not None and any(
            frame.f_code is code and frame.f_lasti == instruction
            for frame, _ in traceback.walk_stack(innermost)
        )


class Works:
    def __init__(self, torch: Any, recorder: Recorder, wake_poller: Callable[[], None]) -> None:
        self._recorder = recorder
        self._wake_poller = wake_poller
        work_class = torch._C._distributed_c10d.Work
        self._is_completed = unpatched(work_class, "is_completed")
        self._get_future = unpatched(work_class, "get_future")
        self.by_key: dict[int, Tracked] = {}
        self._held: dict[int, Tracked] = {}
        self._latest_of_thread: dict[int, Tracked] = {}
        self._opaque_of_lane: dict[int, Operation] = {}
        self._has_future: defaultdict[int, dict[int, bool]] = defaultdict(dict)  # by group and op
        self._poller_is_idle = True

    def forget(self, group: int) -> None:
        self._has_future.pop(group, None)

    def track(
        self,
        operation: Operation,
        work: Any,
        caller: FrameType | None,
        *,
        synchronous: bool,
        may_leak: bool,
    ) -> None:
        """Follow a call on the CPU. `caller` gets the Work, and is None if that stays in C++."""
        recorder, handle = self._recorder, caller is not None
        flags = Flag.HANDLE * handle
        if not self._can_poll(work, operation):
            flags |= Flag.OPAQUE
        if self._opaque_of_lane and (earlier := self._opaque_of_lane.pop(id(operation.lane), None)):
            recorder.finish(earlier, State.UNKNOWN)
        if flags == Flag.OPAQUE:
            # C++ waits for it unseen, so it stays open until the lane moves on.
            self._opaque_of_lane[id(operation.lane)] = operation
            recorder.set_flags(operation, flags, Flag.WAITING)
            return
        tracked = Tracked(operation, id(work), work, handle, may_leak)
        if synchronous and flags == Flag.HANDLE:
            # The commonest call. Its wait comes at once, so the open record is as good as it is.
            operation.flags |= flags
            self.by_key[tracked.key] = self._held[tracked.key] = tracked
            return
        recorder.set_flags(operation, flags, 0 if handle and synchronous else Flag.WAITING)
        self._hold(tracked, work, caller)
        if self._poller_is_idle and not (handle and synchronous):
            self._poller_is_idle = False
            self._wake_poller()

    def track_handle(
        self,
        operation: Operation,
        work: Any,
        listener: "Launch | None",
        caller: FrameType | None,
        *,
        may_leak: bool,
    ) -> None:
        """Follow only what the caller does with a Work. On a device, `wait` just orders streams."""
        # The trace owns the operation. A finished copy makes all that we would record of it void.
        copy = replace(operation, finished_ns=operation.enqueued_ns)
        tracked = Tracked(copy, id(work), work, True, may_leak, listener=listener)
        self._hold(tracked, work, caller)

    def _hold(self, tracked: Tracked, work: Any, caller: FrameType | None) -> None:
        if tracked.awaits_handover:
            thread = threading.get_ident()
            if caller is not None:  # not the frame itself, which would keep its tensors alive
                tracked.called_from = (thread, caller.f_code, caller.f_lasti)
            if (previous := self._latest_of_thread.get(thread)) is not None:
                previous.awaits_handover = False
                if previous.operation.flags & Flag.DEVICE:  # it keeps GPU memory alive
                    self._release(previous)
            self._latest_of_thread[thread] = tracked
            tracked.reference = weakref.ref(work, functools.partial(self._on_dropped, tracked))
            self.by_key[tracked.key] = tracked
        if tracked.may_leak:
            operation = tracked.operation
            self._recorder.leaks.add(operation.site, LeakKind.UNWAITED_WORK, operation.id)
        self._held[tracked.key] = tracked

    def _can_poll(self, work: Any, operation: Operation) -> bool:
        """Whether a Work has a future. Gloo's send, receive and reduce-scatter have none."""
        kinds, op = self._has_future[operation.group], operation.call.op
        known = kinds.get(op)
        if known is None:
            try:
                known = self._get_future(work) is not None
            except RuntimeError:
                known = False
            kinds[op] = known
        return known

    @guarded
    def waiting(self, tracked: Tracked) -> None:
        tracked.waiters += 1
        self._consume(tracked)
        if tracked.listener is not None:
            tracked.listener.before_wait()
        if not tracked.operation.flags & Flag.WAITING:
            self._recorder.set_flags(tracked.operation, Flag.WAITING)

    @guarded
    def waited(self, tracked: Tracked, work: Any, error: BaseException | None) -> None:
        tracked.waiters -= 1
        operation = tracked.operation
        if tracked.listener is not None:
            tracked.listener.after_wait(error)
        if error is None:
            self._recorder.finish(operation, _COMPLETED)
        elif not operation.finished_ns and not operation.flags & Flag.OPAQUE:
            # Only the wait may have timed out, or been interrupted. The poller will know.
            # The caller may well try again, so its wait is counted from the first try.
            self._recorder.set_flags(operation, remove=Flag.WAITING | Flag.HANDLE)
            self._check(operation, work)
            if not operation.finished_ns:
                return
        else:
            failed = isinstance(error, RuntimeError)
            self._recorder.finish(operation, State.FAILED if failed else State.UNKNOWN, error)
        self.by_key.pop(tracked.key, None)
        tracked.reference = None
        self._release(tracked)

    @guarded
    def followed(self, tracked: Tracked) -> None:
        """The caller took the future, and so may be waiting unseen."""
        self._consume(tracked)
        operation = tracked.operation
        if operation.flags & Flag.DEVICE:
            if tracked.listener is not None:
                tracked.listener.followed()
            self._release(tracked)
        elif operation.flags & Flag.HANDLE and not operation.flags & Flag.OPAQUE:
            self._recorder.set_flags(operation, remove=Flag.HANDLE)

    def operations_of(self, work: Any) -> list[Operation] | None:
        """Those of a handle that the caller polls, which then is no leak."""
        if (tracked := self.by_key.get(id(work))) is None:
            return None
        self._consume(tracked)
        if tracked.listener is None:
            return [tracked.operation]
        self._release(tracked)
        return list(tracked.listener.task.operations)

    def mark_polled(self, operations: list[Operation], flag: int) -> bool:
        return sum(self._recorder.mark_polled(each, flag) for each in operations) > 0

    def _consume(self, tracked: Tracked) -> None:
        tracked.awaits_handover = False
        if tracked.may_leak:
            tracked.may_leak = False
            self._recorder.leaks.release(tracked.operation.site, LeakKind.UNWAITED_WORK)

    @guarded
    def _on_dropped(self, tracked: Tracked, reference: object) -> None:
        if self.by_key.pop(tracked.key, None) is None or not self._recorder.is_ours():
            return
        tracked.reference = None
        operation = tracked.operation
        if tracked.may_leak:
            self._consume(tracked)
            self._recorder.leaks.add(operation.site, LeakKind.DROPPED_WORK, operation.id)
        self._recorder.finish(operation, State.UNKNOWN)

    def _release(self, tracked: Tracked) -> None:
        if tracked.work is not None:  # else its key may be another's by now
            self._held.pop(tracked.key, None)
            if tracked.reference is None:  # nothing will say when the caller drops it
                self.by_key.pop(tracked.key, None)
            tracked.work = None

    def _check(self, operation: Operation, work: Any) -> None:
        if self._is_completed(work):
            try:
                self._get_future(work).value()
            except RuntimeError as error:
                self._recorder.finish(operation, State.FAILED, error)
            else:
                self._recorder.finish(operation, State.COMPLETED)

    @guarded
    def poll(self) -> float | None:
        """Finish what has completed, and release it. Returns the delay until the next poll."""
        self._poller_is_idle = len(self._held) * _PAUSE_A_HELD_WORK_S < _SHORTEST_POLL_S
        youngest_ns = None
        for tracked in list(self._held.values()):
            operation, work = tracked.operation, tracked.work
            if work is None or tracked.waiters:
                continue
            pollable = not operation.flags & Flag.OPAQUE
            if pollable and not operation.finished_ns:
                self._check(operation, work)
            age_ns = monotonic_ns() - operation.enqueued_ns
            if pollable and not operation.finished_ns:
                youngest_ns = age_ns
            elif not tracked.awaits_handover or (
                age_ns > _HANDOVER_NS and not tracked.is_in_call()
            ):
                self._release(tracked)
        if youngest_ns is None:
            self._poller_is_idle = True
            handing_over = any(not each.waiters for each in list(self._held.values()))
            return _LONGEST_POLL_S if handing_over else None
        by_age_s = min(youngest_ns * 1e-9 * _POLL_SHARE_OF_AGE, _LONGEST_POLL_S)
        by_number_s = len(self._held) * _PAUSE_A_HELD_WORK_S
        self._poller_is_idle = by_age_s > max(2 * _SHORTEST_POLL_S, by_number_s)
        return max(by_age_s, by_number_s, _SHORTEST_POLL_S)

    def finalize(self) -> None:
        """A last look, as the process exits. What has not completed stays open in the ring."""
        for tracked in list(self._held.values()):
            tracked.awaits_handover = False
        self.poll()
        for operation in self._opaque_of_lane.values():
            self._recorder.finish(operation, State.UNKNOWN)


def unpatched(work_class: Any, name: str) -> Any:
    return inspect.unwrap(getattr(work_class, name))


def following_methods(work_class: Any) -> list[str]:
    """The methods of Work after which the caller may be waiting unseen."""
    names = "get_future get_future_result synchronize block_current_stream boxed"
    return [name for name in names.split() if hasattr(work_class, name)]


def patch_work_class(torch: Any, find_works: Callable[[], Works | None]) -> None:
    work_class = torch._C._distributed_c10d.Work
    original_wait = work_class.wait

    @functools.wraps(original_wait)
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        works = find_works()
        tracked = works.by_key.get(id(self)) if works else None
        if works is None or tracked is None:
            return original_wait(self, *args, **kwargs)
        if tracked.may_leak or tracked.listener or not tracked.operation.flags & Flag.WAITING:
            works.waiting(tracked)
        else:  # all that `waiting` does for a synchronous call, without the cost of its guard
            tracked.waiters += 1
            tracked.awaits_handover = False
        try:
            result = original_wait(self, *args, **kwargs)
        except BaseException as error:
            works.waited(tracked, self, error)
            raise
        works.waited(tracked, self, None)
        return result

    def follow(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        works = find_works()
        if works and (tracked := works.by_key.get(id(self))):
            works.followed(tracked)
        return original(self, *args, **kwargs)

    work_class.wait = wait  # not through `wrap`, which would add a call to every collective
    patches: list[Any] = [wrap(work_class, name, follow) for name in following_methods(work_class)]
    patches.append(wait)
    for patch in patches:
        hide_from_dynamo(torch, patch)
        patch._torchdynamo_disable = True  # like the method that it replaces, it is never traced
