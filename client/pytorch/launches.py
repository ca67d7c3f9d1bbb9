"""Hands the operations of PyTorch's NCCL groups to the trace.

A synchronous call runs on the caller's stream and returns no Work, so our events stand around it.
An asynchronous one runs on a stream that Python cannot reach. Its end is bounded by an event after
its `wait`, and by PyTorch's watchdog. We keep its Work only where that keeps no tensor alive.
"""

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankwatch.client.cuda import trace
from rankwatch.client.cuda.driver import CudaError
from rankwatch.client.cuda.tasks import Line, Outcome, Task
from rankwatch.client.pytorch.dispatcher import hide_from_dynamo
from rankwatch.client.pytorch.works import unpatched
from rankwatch.client.recorder import Operation
from rankwatch.client.safety import guarded, warn_once
from rankwatch.client.session import Session
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, NO_PEER, Flag, State

_UNSEEN = Outcome(State.UNKNOWN)
# In the order of PyTorch's codes, which count from 1.
GROUP_ERRORS = {
    "TIMEOUT": "PyTorch's watchdog timed out",
    "COMM_ERROR": "NCCL reported an asynchronous error",
    "REMOTE_ERROR": "another rank reported an NCCL error",
}
ABORTED = "the process group was aborted"
_WORK_RESULTS = {1: GROUP_ERRORS["TIMEOUT"], 2: GROUP_ERRORS["COMM_ERROR"]}
_YES = ("1", "y", "yes", "t", "true")


@dataclass(slots=True)
class Launch:
    """A task, and the waits on its Work."""

    task: Task
    group: "weakref.ref[Any]"
    current_stream: Callable[[], int]
    trace: trace.Trace

    def before_wait(self) -> None:
        self._mark(self.trace.mark_gate)

    def after_wait(self, error: BaseException | None) -> None:
        if error is None:
            self._mark(self.trace.mark_end)
        elif isinstance(error, RuntimeError):  # PyTorch has aborted the communicator
            self.trace.cut_off(self.task.line, Outcome(State.FAILED, error))

    def _mark(self, mark: Callable[[Task, int], None]) -> None:
        try:
            mark(self.task, self.current_stream())
        except CudaError:
            if self.task.probe is None:
                self.trace.end(self.task, _UNSEEN)


class Launches:
    def __init__(self, torch: Any, c10d: Any, session: Session) -> None:
        self._torch = torch
        self._c10d = c10d
        self._session = session
        self._recorder = session.recorder
        self._trace: trace.Trace | None = None
        self._is_off = is_trace_off()
        self._lines: dict[int, dict[tuple[int, int], Line]] = {}  # by group, then device and peer
        self._inside_call: dict[int, Launch] = {}
        self._batches: dict[int, Launch | None] = {}  # by group, while it is coalescing

    @guarded
    def entering(self, operation: Operation, process_group: Any, ordinal: int) -> None:
        """An operation that gets no launch here ends as `unknown`."""
        tracer = self._trace or self._start_trace()
        if tracer is None:
            return
        is_batched = operation.group in self._batches
        if launch := self._batches.get(operation.group):
            tracer.add(launch.task, operation)
            for member in (launch.task.operations[0], operation):
                self._recorder.set_flags(member, Flag.OPAQUE)  # it may end long before the batch
        elif tracer.has_room:
            stream = functools.partial(self._torch._C._cuda_getCurrentRawStream, ordinal)
            try:
                line = self._line(tracer, operation, process_group, ordinal, is_batched)
                task = tracer.begin(line, stream(), self._recorder, [operation])
            except CudaError:  # PyTorch's own call will say what is wrong, if anything is
                return
            launch = Launch(task, weakref.ref(process_group), stream, tracer) if task else None
            if is_batched:
                self._batches[operation.group] = launch
        if launch:
            self._inside_call[operation.id] = launch

    def returned(self, operation: Operation, work: Any, *, is_bucket: bool) -> Launch | None:
        """The launch, if it is worth hearing of waits on the Work."""
        launch = self._inside_call.pop(operation.id, None)
        if launch is None:
            self._recorder.finish(operation, State.UNKNOWN)
            return None
        self._recorder.set_flags(operation, remove=Flag.WAITING)
        if operation.group in self._batches:
            return None  # nothing is launched before the batch ends
        return self._follow(launch, work, is_bucket=is_bucket)

    def raised(self, operation: Operation) -> None:
        """Call it after the operation's own end is recorded."""
        if launch := self._inside_call.pop(operation.id, None):
            launch.trace.end(launch.task, _UNSEEN)

    def batch_began(self, group: int) -> None:
        if unended := self._batches.get(group):
            unended.trace.end(unended.task, _UNSEEN)
        self._batches[group] = None

    def batch_ended(self, group: int, work: Any, error: BaseException | None) -> Launch | None:
        launch = self._batches.pop(group, None)
        if launch is not None and error is not None:
            launch.trace.end(launch.task, Outcome(State.FAILED, error))
        return self._follow(launch, work, is_bucket=False) if launch and not error else None

    def aborting(self, group: int) -> None:
        """An aborted kernel ends like any other, so this must come first."""
        if self._trace is not None:
            self._trace.poll()
            for line in self._lines.get(group, {}).values():
                self._trace.cut_off(line, Outcome(State.FAILED, RuntimeError(ABORTED)))

    def forget(self, group: int) -> None:
        self._lines.pop(group, None)

    def _start_trace(self) -> trace.Trace | None:
        if not self._is_off:
            try:
                self._trace = trace.shared()
            except (AttributeError, OSError) as error:
                self._is_off = True
                warn_of_driver(str(error))
            else:
                self._trace.start(self._session)
        return self._trace

    def _line(
        self, tracer: trace.Trace, operation: Operation, group: Any, ordinal: int, is_batched: bool
    ) -> Line:
        # Unless the group was connected eagerly, each pair of ranks has a communicator of its own.
        is_pair = operation.call.op >= FIRST_POINT_TO_POINT and not is_batched
        peer = operation.call.peer if is_pair and group.bound_device_id is None else NO_PEER
        lines = self._lines.setdefault(operation.group, {})
        line = lines.get((ordinal, peer))
        if line is None:
            errors = _GroupErrors(group, self._torch.device("cuda", ordinal))
            line = lines[ordinal, peer] = tracer.line(ordinal, errors.news)
        return line

    def _follow(self, launch: Launch, work: Any, *, is_bucket: bool) -> Launch | None:
        task = launch.task
        if work is not None:
            probe = self._probe(launch.group, work, is_bucket)
            task.probe = None if task.is_over else probe
            if probe is not None:
                return launch
        elif task.operations[0].call.op < FIRST_POINT_TO_POINT:
            launch.after_wait(None)
        if not task.end:  # as for a send in a batch that C++ opened
            launch.trace.end(task, _UNSEEN)
        return None

    def _probe(
        self, group: "weakref.ref[Any]", work: Any, is_bucket: bool
    ) -> Callable[[], Outcome | None] | None:
        try:
            result = unpatched(type(work), "get_future_result")(work)
        except (AttributeError, RuntimeError):
            return None
        # A Work keeps its tensors. DDP never frees a bucket, and with blocking waits, where there
        # is no watchdog, the host does not run ahead.
        held = work if is_bucket or waits_block() else None
        is_completed, world = unpatched(type(work), "is_completed"), self._c10d._world

        def probe() -> Outcome | None:
            try:
                is_prompt = held is not None and is_completed(held)
                code = int(result.value()) if result.done() else None
            except RuntimeError:  # a broken device, which our own events report
                return _UNSEEN
            if code:
                return Outcome(State.FAILED, RuntimeError(_WORK_RESULTS.get(code, "NCCL failed")))
            if is_prompt or code == 0:
                return Outcome(State.COMPLETED, late=not is_prompt)
            return None if group() in world.pg_names else _UNSEEN  # its watchdog has gone

        return probe


class _GroupErrors:
    """What a group's watchdog has noted. It never takes that back, though the job may go on."""

    def __init__(self, process_group: Any, device: Any) -> None:
        self._group = weakref.ref(process_group)
        self._device = device
        self._known = self._read()

    def news(self) -> BaseException | None:
        earlier, self._known = self._known, self._read()
        if self._known == earlier or self._known not in GROUP_ERRORS:
            return None
        return RuntimeError(GROUP_ERRORS[self._known])

    def _read(self) -> str:
        group: Any = self._group()
        try:
            return str(group._get_backend(self._device).get_error().name)
        except (AttributeError, RuntimeError):
            return ""


def is_trace_off() -> bool:
    return os.environ.get("RANKWATCH_GPU_TRACE") == "off"


def warn_of_driver(problem: str) -> None:
    warn_once(
        "driver",
        f"cannot use NVIDIA's driver ({problem}). Training goes on; the end of each operation on "
        "a device is unknown.",
    )


@functools.cache
def waits_block() -> bool:
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return any(os.environ.get(name, "").lower() in _YES for name in names)


def patch_group_class(torch: Any, find_observer: Callable[[], Any]) -> None:
    """Batches and aborts do not pass the dispatcher."""
    group_class = torch._C._distributed_c10d.ProcessGroup

    original_start, original_end = group_class._start_coalescing, group_class._end_coalescing
    original_abort = group_class.abort

    @functools.wraps(original_abort)
    def abort(self: Any, *args: Any, **kwargs: Any) -> Any:
        if observer := find_observer():
            observer.aborting(self)
        return original_abort(self, *args, **kwargs)

    @functools.wraps(original_start)
    def start_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original_start(self, *args, **kwargs)
        if observer := find_observer():
            observer.batch_began(self)
        return result

    @functools.wraps(original_end)
    def end_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
        observer = find_observer()
        if observer is None:
            return original_end(self, *args, **kwargs)
        try:
            work = original_end(self, *args, **kwargs)
        except BaseException as error:
            observer.batch_ended(self, None, error)
            raise
        observer.batch_ended(self, work, None)
        return work

    patches: dict[str, Any] = {
        "_start_coalescing": start_coalescing,
        "_end_coalescing": end_coalescing,
        "abort": abort,
    }
    for name, patch in patches.items():
        hide_from_dynamo(torch, patch)
        patch._torchdynamo_disable = True
        setattr(group_class, name, patch)
