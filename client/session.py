"""Makes this process a rank: creates its ring when it joins a job, and flushes it at exit."""

import contextlib
import importlib.util
import multiprocessing.util
import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace

import rankwatch
from rankwatch.client import job_folder, safety
from rankwatch.client.agent.launcher import AgentLauncher
from rankwatch.client.integrations import nccl
from rankwatch.client.launch_key import launch_key
from rankwatch.client.recorder.call_sites import CodeMap, masked
from rankwatch.client.recorder.exit_hooks import ExitHooks
from rankwatch.client.recorder.poll_thread import PollThread
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.ring_writer import RingWriter
from rankwatch.client.recorder.step_counter import StepCounter
from rankwatch.client.safety import guarded, warn_once
from rankwatch.client.settings import Settings, host_name, reported_settings
from rankwatch.protocol.metadata import Ending, Loss, Process
from rankwatch.protocol.names import storable
from rankwatch.protocol.ring import Layout, Word
from rankwatch.protocol.vocabulary import MAX_WORLD_SIZE

_FLUSH_LIMIT_S = 1.0
FLUSH_LIMIT_UNDER_RUN_S = 0.4  # that command waits too, and together we may add 2 s
RING_EVENTS = range(16, 1 << 24)
_HOST_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
USUAL_HOST_RANKS = 8

settings: Settings | None = None
current: "Session | None" = None


class Session:
    def __init__(
        self, settings: Settings, rank: int, world_size: int, code_map: CodeMap, launch: str
    ) -> None:
        self.world_size = world_size
        join = {
            "rank": rank,
            "world_size": world_size,
            "pid": os.getpid(),
            "joined_us": time.monotonic_ns() // 1000,
            "launch": launch,
            "code_map": asdict(code_map),
            "report": os.environ.get("RANKWATCH_REPORT", ""),
        }
        folder, writer = _create_ring(settings, join, _host_ranks(world_size))
        self.recorder = Recorder(rank, writer, code_map)
        self._process: Process | None = None
        self._hang_after_s = settings.hang_after_s
        self._kill_after_s = settings.kill_after_s
        self._errors = 0
        self._first_error = ""
        safety.job_folder_path, safety.on_error = folder, self._count_error
        self._exit_hooks = ExitHooks(self.recorder)
        self._launcher = AgentLauncher(folder, settings)
        self._is_finalizing = sys.is_finalizing  # our own globals may be gone by then
        self._closed = False
        self.function_ending: Ending | None = None
        self.step_counter = StepCounter()
        self.on_leaving: list[Callable[[], None]] = []
        self._launcher.check()
        self.poll_thread = PollThread(self.recorder, self._exit_hooks, self._launcher)

    def is_current(self) -> bool:
        """False once the process has left this job, was forked, or is being torn down."""
        return not self._is_finalizing() and self is current

    def report_process(self, hook: str, versions: dict[str, str]) -> None:
        self._process = Process(
            rank=self.recorder.rank,
            host=host_name(),
            pid=os.getpid(),
            started_us=0,  # the agent reads it from outside
            hook=hook,
            versions={"rankwatch": rankwatch.__version__, "python": platform.python_version()}
            | versions,
            settings=reported_settings(os.environ),
            kill_after_s=self._kill_after_s,
        )
        self.set_hang_after(self._hang_after_s)

    def set_hang_after(self, hang_after_s: float) -> None:
        self._hang_after_s = hang_after_s
        if self._process is not None:
            self.recorder.writer.write_metadata(replace(self._process, hang_after_s=hang_after_s))

    def _count_error(self, error: Exception) -> None:
        self._errors += 1
        if not self._first_error:
            self._first_error = storable(masked(f"{type(error).__name__}: {error}"), 200)
        if self._errors.bit_count() == 1:  # an error at every call must not fill the notes
            self._report_errors()

    def _report_errors(self) -> None:
        detail = f"errors in rankwatch may have lost events; report this bug ({self._first_error})"
        self.recorder.writer.write_metadata(
            Loss(self.recorder.rank, "internal_error", self._errors, detail)
        )

    def close(self) -> None:
        """Record how the script ended, and wait briefly until the agent has sent that.

        A container or a Slurm step may take the agent down with us. Recording goes on after
        this, for collectives in later exit handlers.
        """
        if self._closed:
            return
        self._closed = True
        self.poll_thread.stop()
        self._exit_hooks.report_ending()
        if self._errors:
            self._report_errors()
        words = self.recorder.writer.words
        words[Word.CLOSING] = 1
        has_started_agent = self._launcher.check()  # or nobody would report, and remove our files
        limit_s = FLUSH_LIMIT_UNDER_RUN_S if "RANKWATCH_HOME" in os.environ else _FLUSH_LIMIT_S
        deadline_s = time.monotonic() + limit_s
        while not words[Word.FLUSHED] and time.monotonic() < deadline_s:
            time.sleep(0.005)
            if not has_started_agent and not words[Word.FLUSHED]:
                has_started_agent = self._launcher.check()  # a dying one still holds the folder
        self.poll_thread.print_notices()
        if not words[Word.FLUSHED] and self._launcher.keeps_failing():
            self.recorder.writer.remove()

    def end_function(self, error: BaseException | None) -> None:
        """Close a rank that is a function in a worker, which may be killed at any time now."""
        if not self._closed:
            self.function_ending = self._exit_hooks.report_function_ending(error)
            self.close()

    def leave(self) -> None:
        """End this rank while the process goes on, to join another job."""
        self.poll_thread.stop()
        now_us = time.monotonic_ns() // 1000
        ending = self.function_ending or Ending(self.recorder.rank, now_us, code=0)
        self.recorder.writer.write_metadata(replace(ending, exited_us=now_us))
        for callback in self.on_leaving:
            callback()


def join(
    rank: int, world_size: int, framework_file: str, rendezvous_url: str = ""
) -> Session | None:
    """The session of this rank, begun now if need be. None if it cannot be recorded."""
    global current
    if not 0 <= rank < world_size <= MAX_WORLD_SIZE:
        return None
    if current is not None:
        is_same = (current.recorder.rank, current.world_size) == (rank, world_size)
        if is_same and current.function_ending is None:
            return current
        current.leave()
        current = None
    if settings is None:
        return None
    current = _begin(settings, rank, world_size, framework_file, rendezvous_url)
    nccl.note_hook(current.recorder.writer.ring_path if current else "", rank, world_size)
    return current


def _begin(
    settings: Settings, rank: int, world_size: int, framework_file: str, rendezvous_url: str
) -> Session | None:
    if "RANKWATCH_PYTHON" not in os.environ and importlib.util.find_spec("numpy") is None:
        warn_once("numpy", "the agent needs NumPy. Training goes on, unobserved.")
        return None
    launch = launch_key(os.environ, rendezvous_url)
    try:
        code_map = CodeMap.of_this_process(framework_file)
        begun = Session(settings, rank, world_size, code_map, launch)
    except OSError as error:
        warn_once(
            "ring",
            f"cannot create the event ring ({error}); set RANKWATCH_RING_DIR to a folder with "
            "room. Training goes on, unobserved.",
        )
        return None
    if multiprocessing.parent_process() is not None:  # its children leave without atexit
        multiprocessing.util.Finalize(None, close, exitpriority=-1000)
    return begun


@guarded
def close() -> None:
    if current is not None:
        current.close()


@guarded
def end_function(error: BaseException | None) -> None:
    if current is not None:
        current.end_function(error)


def forget() -> None:
    """Drop the session in a forked child, such as a DataLoader worker, which is not this rank."""
    global current
    current = safety.on_error = None


def _create_ring(
    settings: Settings, join: dict[str, object], host_ranks: int
) -> tuple[str, RingWriter]:
    layout = ring_layout()

    def create_in(folder: str) -> tuple[str, RingWriter]:
        job_folder.check_room_for_rings(folder, layout.total_bytes, host_ranks)
        return folder, RingWriter(folder, layout, join)

    *better, last = job_folder.folders_of(settings)
    for folder in better:
        with contextlib.suppress(OSError):
            return create_in(folder)
    return create_in(last)


def _host_ranks(world_size: int) -> int:
    texts = (os.environ.get(name, "") for name in _HOST_RANKS)
    return min(world_size, next((int(t) for t in texts if t.isdecimal()), USUAL_HOST_RANKS))


def ring_layout() -> Layout:
    text = os.environ.get("RANKWATCH_RING_EVENTS", "")
    if text.isdecimal() and int(text) in RING_EVENTS:
        return Layout(log_slots=int(text))
    if text:
        limits = f"from {RING_EVENTS[0]} to {RING_EVENTS[-1]}"
        warn_once("ring size", f"RANKWATCH_RING_EVENTS is not a number {limits}, and is ignored.")
    return Layout()
