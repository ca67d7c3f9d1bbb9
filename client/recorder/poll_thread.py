"""Polls a rank's unfinished work, writes its heartbeat, and answers requests for its stack.

Nothing depends on it to report a hang: when it falls silent, the agent learns that the GIL is held.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from rankwatch.client import job_folder
from rankwatch.client.agent.launcher import AgentLauncher
from rankwatch.client.poller import Poller
from rankwatch.client.recorder.exit_hooks import ExitHooks
from rankwatch.client.recorder.flight_dump import start_dump
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.thread_dump import dump_threads
from rankwatch.client.safety import guarded, warn_once
from rankwatch.protocol.ring import Word

PERIOD_S = 0.25
_STOP_LIMIT_S = 0.3


class PollThread:
    def __init__(self, recorder: Recorder, exit_hooks: ExitHooks, launcher: AgentLauncher) -> None:
        self._recorder = recorder
        self._exit_hooks = exit_hooks
        self._launcher = launcher
        self._pollers: list[Callable[[], float | None]] = []
        self._finalizers: list[Callable[[], None]] = []
        self._answered_request = self._answered_dump_request = 0
        self._next_period_s = 0.0
        self._poller = Poller(self._poll, self._clear_heartbeat, "rankwatch", interruptible_s=0)
        self.wake = self._poller.wake

    def add_poller(self, poll: Callable[[], float | None], finalize: Callable[[], None]) -> None:
        """`poll` returns the seconds until it wants its next call, or None if there is no hurry."""
        self._pollers.append(poll)
        self._finalizers.append(finalize)

    def stop(self) -> None:
        """Join the thread: one still inside the framework when Python ends would abort us."""
        self._poller.stop(_STOP_LIMIT_S)
        self._clear_heartbeat()
        for finalize in self._finalizers:
            finalize()

    def print_notices(self) -> None:
        for message in job_folder.claim_notices(self._launcher.folder):
            warn_once(message, message)

    def _poll(self) -> float:
        delays_s = [poll() or PERIOD_S for poll in self._pollers]
        if time.monotonic() >= self._next_period_s:
            self._next_period_s = time.monotonic() + PERIOD_S
            self._run_periodic_tasks()
        return min([*delays_s, PERIOD_S])

    def _clear_heartbeat(self) -> None:
        self._recorder.writer.words[Word.HEARTBEAT_NS] = 0

    @guarded
    def _run_periodic_tasks(self) -> None:
        words = self._recorder.writer.words
        words[Word.HEARTBEAT_NS] = time.monotonic_ns()
        self.print_notices()
        if not threading.main_thread().is_alive():  # the user's other threads hold up the exit
            self._exit_hooks.report_ending()
        if words[Word.STACK_REQUEST] != self._answered_request:
            self._answered_request = words[Word.STACK_REQUEST]
            self._report_stack()
        if words[Word.DUMP_REQUEST] != self._answered_dump_request:
            self._answered_dump_request = words[Word.DUMP_REQUEST]
            start_dump(self._recorder.writer, self._answered_dump_request)
        self._launcher.check_if_due()

    def _report_stack(self) -> None:
        dump = dump_threads(self._recorder.sites.code_map)
        with contextlib.suppress(OSError):  # py-spy may still take one
            self._recorder.writer.replace_note("thread_dump", asdict(dump))
