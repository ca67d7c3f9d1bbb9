"""Records each call that the Python hook sees. native/source/hook.h does the same in C++."""

import contextlib
import sys
from types import FrameType
from typing import Any

from rankwatch.client.integrations.pytorch.launches import Launches
from rankwatch.client.integrations.pytorch.operators import (
    GLOO_TRANSPORT,
    Operator,
    is_call_through,
)
from rankwatch.client.integrations.pytorch.polled_handles import PolledHandles
from rankwatch.client.integrations.pytorch.split_log import SplitLog
from rankwatch.client.integrations.pytorch.tracker import TorchTracker
from rankwatch.client.integrations.pytorch.works import Works
from rankwatch.client.recorder.call_sites import CodeOwner
from rankwatch.client.recorder.operation import Operation, RecordedGroup
from rankwatch.client.safety import contain, guarded
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, Op, State

_BAD_ARGUMENTS = (TypeError, ValueError, NotImplementedError)


class PythonObserver:
    def __init__(self, tracker: TorchTracker) -> None:
        torch, session = tracker.torch, tracker.session
        self.recorder = tracker.recorder
        self.works = Works(torch, self.recorder, session.poll_thread.wake)
        self._tracker = tracker
        self._unbox_group, self._unbox_work = (
            tracker.c10d.ProcessGroup.unbox,
            tracker.c10d.Work.unbox,
        )
        # The user's TorchFunctionMode or tensor subclass must not see us read a tensor's size.
        self._unseen_by_modes = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)
        self.gpu = Launches(torch, tracker.c10d, session)
        self.polled_handles = PolledHandles(self.recorder, self.works)
        self._split_log = SplitLog(self.recorder)
        session.poll_thread.add_poller(self.works.poll, self.works.finalize)

    def forget(self, group: RecordedGroup) -> None:
        self.gpu.forget(group.entry.id)
        self.works.forget(group.entry.id)
        self._split_log.forget(group.entry.id)

    def enter(
        self, operator: Operator, args: tuple[Any, ...], caller: FrameType | None
    ) -> Operation | None:
        recorder = self.recorder
        try:
            process_group = self._unbox_group(args[operator.group])
            group = self._tracker.group_to_record(process_group)
            if group is None:
                return None
            if (in_flight := sys.exc_info()[1]) is not None:
                recorder.errors.report_handling(in_flight)
            with self._unseen_by_modes():
                call, flags = operator.describe(args, group.members)
                gpu = operator.gpu_of(args) if flags & Flag.DEVICE else None
                splits = operator.output is not None and operator.splits_of(
                    args, len(group.members)
                )
            site, route = recorder.sites.find(caller), None
            if not flags & Flag.DEVICE:
                group = self._tracker.cpu_side(process_group, group)
            if splits:
                call = self._split_log.add(group, call, *splits)
            if gpu is not None and self._tracker.runs_nccl(process_group):
                if call.tag and not splits:
                    call = call._replace(tag=0)  # NCCL ignores tags
                gpu = None if operator.leaves_device_open(args) else gpu
                route = self.gpu.route(group, process_group, call, gpu)
                if route and self.gpu.captures(route, group, call, site, flags):
                    return None
            device_flags = route.device_flags if route else 0
            operation = recorder.begin(group, call, site, flags, None, device_flags)
        except Exception as error:
            recorder.count_lost(incomplete=True)
            contain(error)
            return None
        if route is not None:
            self.gpu.entering(operation, process_group, route)
        return operation

    def returned(
        self,
        operation: Operation,
        operator: Operator,
        args: tuple[Any, ...],
        result: Any,
        caller: FrameType | None,
    ) -> None:
        try:
            boxed = result[-1] if type(result) is tuple else result
            work = None if boxed is None else self._unbox_work(boxed)
            on_device = operation.flags & Flag.DEVICE
            handle = caller is not None and operator.is_named_in(caller.f_code)
            synchronous = operator.is_synchronous(args)
            launch = None
            if on_device:
                launch = self.gpu.returned(
                    operation, work, gets_handle=handle, is_synchronous=synchronous
                )
            elif work is None:
                self.recorder.finish(operation, State.COMPLETED)
            if work is None:
                return
            # A device's sends and receives need no wait, and a batch has one handle for all.
            optional = on_device and (launch is None or operator.op >= FIRST_POINT_TO_POINT)
            may_leak = handle and not synchronous and not optional and self._issued_by_user(caller)
            if not on_device:
                self.works.track(
                    operation,
                    work,
                    caller if handle else None,
                    synchronous=synchronous,
                    may_leak=may_leak,
                )
            elif handle and launch is not None:
                self.works.track_handle(operation, work, launch, caller, may_leak=may_leak)
        except Exception as error:
            self.recorder.finish(operation, State.UNKNOWN)
            contain(error)

    def _issued_by_user(self, frame: FrameType | None) -> bool:
        """Whether the caller is outside PyTorch, whose modules (as Join) pass handles to C++."""
        while frame is not None and is_call_through(frame.f_code):
            frame = frame.f_back
        return frame is not None and self.recorder.sites.owner(frame) != CodeOwner.INTERNAL

    @guarded
    def raised(self, operation: Operation, error: BaseException) -> None:
        # Gloo communicates on its own threads, so a collective that raises in the call was
        # refused for its arguments. Sends, receives and a device's connection do fail there.
        op = operation.call.op
        if operation.flags & Flag.DEVICE:
            is_refused = isinstance(error, _BAD_ARGUMENTS)
        else:
            is_refused = op != Op.MONITORED_BARRIER and (
                op < FIRST_POINT_TO_POINT or GLOO_TRANSPORT not in str(error)
            )
        if is_refused:
            self.recorder.refuse(operation, error)
        else:
            self.recorder.finish(operation, State.FAILED, error)
        self.gpu.raised(operation)

    @guarded
    def batch_began(self, process_group: Any) -> None:
        if group := self._tracker.known_group(process_group):
            self.gpu.batch_began(group.entry.id)

    @guarded
    def batch_ended(self, process_group: Any, work: Any, error: BaseException | None) -> None:
        group = self._tracker.known_group(process_group)
        launch = self.gpu.batch_ended(group.entry.id, work, error) if group else None
        if launch is not None:
            self.works.track_handle(launch.task.operations[0], work, launch, None, may_leak=False)

    @guarded
    def aborting(self, process_group: Any) -> None:
        if group := self._tracker.known_group(process_group):
            self.gpu.aborting(group.entry.id)
