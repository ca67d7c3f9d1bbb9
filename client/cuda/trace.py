"""The asynchronous trace: tells when a GPU starts and finishes what the host has enqueued.

A task is registered before the library's call, so a hang inside the call is seen too. No lock that
a caller needs is held across a CUDA call. The trace never synchronises, and never aborts.
"""

import atexit
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from time import monotonic_ns

from rankwatch.client.cuda.driver import CudaError, Driver
from rankwatch.client.cuda.event_pool import Device
from rankwatch.client.cuda.tasks import Outcome, Task, TaskQueue
from rankwatch.client.poller import Poller
from rankwatch.client.recorder.operation import Operation
from rankwatch.client.recorder.recorder import Recorder, is_timeout
from rankwatch.client.safety import contain, guarded
from rankwatch.client.session import Session
from rankwatch.protocol.ring import Word
from rankwatch.protocol.vocabulary import DeviceFlag, Flag, LeakKind, State

MAX_TASKS = 1024  # about as far as CUDA lets the host run ahead
_TASKS_A_POLL = 256  # bounds how long a poll keeps the GIL
SHORTEST_PAUSE_S = 0.002
SHORTEST_PROBE_PAUSE_S = 0.0005  # a probe's end is timed by the poll, not by the device
LONGEST_PAUSE_S = 0.05
PAUSE_SHARE_OF_AGE = 0.05
LOOK_AHEAD = 4  # tasks; all of them once the first is in doubt
DOUBT_AFTER_NS = 500_000_000
HUNG_AFTER_NS = 2_000_000_000
LAST_CHANCE_S = 0.1
STOP_LIMIT_S = 0.3
# The pool's growth counts as a round only when it doubles past this. It then takes more events
# than MAX_TASKS can hold to look like a leak.
FIRST_ROUND_EVENTS = 511

_shared: "Trace | None" = None
# The native hook has a pool of its own. This gives its live events, and those of them in use.
native_events: Callable[[], tuple[int, int]] | None = None


def shared() -> "Trace":
    """This process's trace. Raises OSError or AttributeError where there is no driver."""
    global _shared
    if _shared is None or _shared.pid != os.getpid():
        _shared = Trace(Driver())
        atexit.register(_shared.stop)
    return _shared


class Trace:
    def __init__(self, driver: Driver) -> None:
        self.pid = os.getpid()
        self._live_events = 0
        self._driver = driver
        self._devices: dict[int, Device] = {}
        self._queues: dict[TaskQueue, None] = {}  # those with tasks
        self._tasks = 0
        self._session: Session | None = None
        self._lock = threading.RLock()  # the garbage collector and signal handlers interrupt us
        self._polling = threading.Lock()
        self._poller: Poller | None = None

    @property
    def live_events(self) -> int:
        """Those that this process created and has not destroyed."""
        return self._live_events + (native_events()[0] if native_events else 0)

    @property
    def events_in_use(self) -> int:
        kept = sum(each.kept_events for each in list(self._devices.values()))
        return self._live_events - kept + (native_events()[1] if native_events else 0)

    @property
    def has_room(self) -> bool:
        """False if one more task would not be followed: too many are open, or we have stopped."""
        return self._tasks < MAX_TASKS and self.is_running

    @property
    def is_running(self) -> bool:
        return self._poller is not None

    def start(self, session: Session | None) -> None:
        """Poll from now on, and keep the count of events in this session's leaks."""
        with self._lock:
            if self._poller is None:
                self._poller = Poller(self.poll, self._clean_up, "rankwatch-cuda")
            if session is not None and session is not self._session:
                self._session = session
                session.poll_thread.add_poller(lambda: None, self.stop)
                for _ in range(self._live_events):
                    session.recorder.leaks.add(
                        0, LeakKind.CUDA_EVENT, FIRST_ROUND_EVENTS.bit_length()
                    )

    def stop(self) -> None:
        """Let go of every task and event, in bounded time. Harmless a second time."""
        poller, self._poller = self._poller, None
        if poller is not None and self.pid == os.getpid():
            poller.stop(STOP_LIMIT_S)
            self._give_up()

    def new_queue(self, ordinal: int, find_error: Callable[[], BaseException | None]) -> TaskQueue:
        device = self._devices.get(ordinal)
        if device is None:
            device = Device(self._driver, ordinal, self._count_events)
            device = self._devices.setdefault(ordinal, device)
        return TaskQueue(device, find_error)

    def begin(
        self,
        queue: TaskQueue,
        stream: int,
        recorder: Recorder | None,
        operations: list[Operation],
        on_end: Callable[[Outcome], None] | None = None,
    ) -> Task | None:
        """Begin a task, just before the library's call. None during a graph's capture."""
        enqueued_ns = monotonic_ns()
        start = queue.device.mark(stream)
        if not start:
            return None
        task = Task(queue, recorder, operations, enqueued_ns, start, on_end=on_end)
        with self._lock:
            queue.tasks.append(task)
            self._queues[queue] = None
            self._tasks += 1
        if (poller := self._poller) is not None:
            poller.wake()
        return task

    def add(self, task: Task, operation: Operation) -> None:
        """One more member of a batch. It starts and ends with the others."""
        with self._lock:
            task.operations.append(operation)
            if task.recorder is not None and task.is_over:
                task.recorder.finish(operation, State.UNKNOWN)
            elif task.recorder is not None and task.started_ns:
                task.recorder.start(operation, task.started_ns)

    def launched(self, task: Task, *, has_handle: bool, is_concurrent: bool) -> None:
        """The library's call has returned. `has_handle`: we will hear of any wait for it."""
        with self._lock:
            task.is_unawaited = has_handle
            if (recorder := task.recorder) is None:
                return
            for operation in task.operations:
                recorder.set_flags(operation, Flag.HANDLE * has_handle, Flag.WAITING)
                if is_concurrent or operation.device_flags & DeviceFlag.CONNECTING:
                    recorder.set_device_flags(
                        operation,
                        DeviceFlag.CONCURRENT * is_concurrent,
                        DeviceFlag.CONNECTING | DeviceFlag.BUILDING,
                    )

    def note_awaited(self, task: Task, *, is_certain: bool) -> None:
        """A stream waits for it or, if that is not certain, the caller may be waiting unseen."""
        with self._lock:
            was_unawaited, task.is_unawaited = task.is_unawaited, False
            if not was_unawaited or (recorder := task.recorder) is None:
                return
            for operation in task.operations:
                if not is_certain:
                    recorder.set_device_flags(operation, DeviceFlag.CONCURRENT)
                recorder.set_flags(operation, remove=Flag.HANDLE)

    def note_error(self, error: CudaError) -> None:
        """Any error but a fault is about our events, and says nothing of the job."""
        if error.is_device_fault and self._session is not None:
            self._session.recorder.errors.report_device_error(error)

    def mark_wait(self, task: Task, stream: int) -> None:
        """Record an event before a stream begins to wait for a task that runs on another."""
        self._mark(task, "wait_event", stream)

    def mark_end(self, task: Task, stream: int) -> None:
        """Record the task's end event, on a stream whose next work comes after the task."""
        self._mark(task, "end", stream)

    def _mark(self, task: Task, name: str, stream: int) -> None:
        if task.is_over or task.end:
            return
        device = task.queue.device
        event = device.mark(stream)
        with self._lock:
            if not task.is_released and not task.end and not getattr(task, name):
                setattr(task, name, event)
                return
        device.give_back(event)

    def end(self, task: Task, outcome: Outcome) -> None:
        """Record a task's end. Only the first call counts; a poll takes its events back."""
        state, error, finished_ns, late = outcome
        if state == State.COMPLETED and task.async_error is not None:
            state, error = State.FAILED, task.async_error
        with self._lock:
            if task.is_over:
                return
            task.is_over = True
        if (recorder := task.recorder) is not None:
            for operation in task.operations:
                if task.started_ns:
                    operation.started_ns = max(task.started_ns, operation.enqueued_ns)
                operation.blocked_ns = task.blocked_ns or operation.blocked_ns
                operation.flags |= Flag.LATE_END * late
                recorder.finish(operation, state, error, finished_ns)
        on_end, task.on_end, task.probe = task.on_end, None, None
        if on_end is not None:
            on_end(Outcome(state, error))

    def cut_off(self, queue: TaskQueue, outcome: Outcome) -> None:
        """End what a communicator still has: it is being aborted or was destroyed."""
        for task in self._tasks_of(queue):
            self.end(task, outcome)

    def poll(self) -> float | None:
        """Read the events. Any thread may. Returns the seconds until it is worth doing again."""
        if not self._polling.acquire(blocking=False):
            return SHORTEST_PAUSE_S
        try:
            pauses_s = [self._poll_queue(queue) for queue in list(self._queues)]
        finally:
            self._polling.release()
        if self._session is not None and self.pid == os.getpid():
            self._session.recorder.writer.words[Word.POLLED_NS] = monotonic_ns()
        return min(pauses_s, default=None)

    def _poll_queue(self, queue: TaskQueue) -> float:
        try:
            with self._driver.beside_captures(queue.device.context):
                self._advance(queue)
        except CudaError as error:
            self.note_error(error)
            self.cut_off(queue, Outcome(State.UNKNOWN, error))  # some may have completed before it
        except Exception as error:
            self.cut_off(queue, Outcome(State.UNKNOWN, error))
            contain(error)
        released = self._release_ended(queue)
        if released >= _TASKS_A_POLL:
            return 0.0
        if not queue.tasks:
            return SHORTEST_PAUSE_S
        first = queue.tasks[0]
        age_s = (monotonic_ns() - max(first.enqueued_ns, first.started_ns, queue.free_ns)) * 1e-9
        shortest_s = SHORTEST_PROBE_PAUSE_S if first.probe else SHORTEST_PAUSE_S
        return min(max(age_s * PAUSE_SHARE_OF_AGE, shortest_s), LONGEST_PAUSE_S)

    def _advance(self, queue: TaskQueue) -> None:
        tasks = [task for task in self._tasks_of(queue, _TASKS_A_POLL) if not task.is_over]
        if not tasks:
            return
        self._driver.wait_until_free(tasks[0].start)
        ended: list[tuple[Task, Outcome]] = []
        running = None
        for position, task in enumerate(tasks):
            outcome = task.look(queue.free_ns) or self._overtaken(task, tasks, position)
            if outcome is None:
                running = task if task.started_ns else None
                break
            ended.append((task, outcome))
            # A late end would delay the next one's start. Its own start is the better guess.
            queue.free_ns = (
                task.started_ns if outcome.late else outcome.finished_ns or monotonic_ns()
            )
        # Asked after the events were read, since an error also lets them pass.
        if (error := queue.find_error()) is not None:
            for task in self._tasks_of(queue):
                task.async_error = error
            if running is None and len(ended) < len(tasks) and is_timeout(str(error)):
                self._report_timed_out(tasks[len(ended)])
        for task, outcome in ended:
            self.end(task, outcome)
        if running is not None:
            self._report_started(running)
            if (
                running.is_unawaited
                and running.wait_event
                and self._driver.has_passed(running.wait_event)
            ):
                self.note_awaited(running, is_certain=True)
            if running.async_error is not None:
                self.end(running, Outcome(State.FAILED, running.async_error))

    def _overtaken(self, task: Task, tasks: list[Task], position: int) -> Outcome | None:
        """Complete a task once a later one has ended, since its probe may answer late or never."""
        probe = task.probe
        if probe is None or not task.started_ns:
            return None
        is_in_doubt = monotonic_ns() - task.started_ns > DOUBT_AFTER_NS
        for later in tasks[position + 1 : None if is_in_doubt else position + 1 + LOOK_AHEAD]:
            if later.has_completed():
                return probe() or Outcome(State.COMPLETED, late=True)
        return None

    def _report_timed_out(self, task: Task) -> None:
        """Flag a task as timed out. It stays open, to show that its device never started it."""
        with self._lock:
            for operation in task.operations:
                if task.recorder is not None:
                    task.recorder.set_flags(operation, Flag.TIMED_OUT)

    def _report_started(self, task: Task) -> None:
        with self._lock:
            for operation in task.operations:
                if task.recorder is not None and operation.state == State.ENQUEUED:
                    task.recorder.start(operation, task.started_ns)

    def _tasks_of(self, queue: TaskQueue, most: int | None = None) -> list[Task]:
        with self._lock:
            return list(itertools.islice(queue.tasks, most))

    def _release_ended(self, queue: TaskQueue) -> int:
        device, released = queue.device, 0
        with self._lock:
            while queue.tasks and queue.tasks[0].is_over:
                task = queue.tasks.popleft()
                task.is_released = True
                if task.ready_ns:
                    task.start = device.renew_reference(task.start, task.ready_ns)
                for event in (task.start, task.wait_event, task.end):
                    device.give_back(event)
                released += 1
            self._tasks -= released
            if not queue.tasks:
                self._queues.pop(queue, None)
        return released

    @guarded
    def _clean_up(self) -> None:
        deadline_s = time.monotonic() + LAST_CHANCE_S
        while self.poll() is not None and time.monotonic() < deadline_s:
            time.sleep(SHORTEST_PAUSE_S)
        self._give_up()
        with self._polling:
            for queue in list(self._queues):
                self._release_ended(queue)
            for device in list(self._devices.values()):
                with contextlib.suppress(CudaError):  # they stay counted
                    device.destroy_kept_events()

    def _give_up(self) -> None:
        """End all tasks as unknown. Those that have hung stay open in the ring, as evidence."""
        for queue in list(self._queues):
            tasks = [task for task in self._tasks_of(queue) if not task.is_over]
            moved_ns = max(tasks[0].enqueued_ns, tasks[0].started_ns, queue.free_ns) if tasks else 0
            for task in tasks:
                if monotonic_ns() - moved_ns > HUNG_AFTER_NS:
                    task.recorder = None
                self.end(task, Outcome(State.UNKNOWN))

    def _count_events(self, change: int) -> None:
        with self._lock:
            self._live_events += change
            if self._session is not None:
                leaks = self._session.recorder.leaks
                if change > 0:
                    doublings = max(self._live_events, FIRST_ROUND_EVENTS).bit_length()
                    leaks.add(0, LeakKind.CUDA_EVENT, doublings)
                else:
                    leaks.release(0, LeakKind.CUDA_EVENT)
