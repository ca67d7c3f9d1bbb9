"""Forks a server's processes, replaces those that die or freeze, and stops them in order.

The supervisor starts no thread and keeps no connection, so it can fork at any time. Its children
share its imported libraries, and start within a second.
"""

import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from rankwatch.server.workers.shared_state import BACKGROUND

_LOOK_S = 0.1
_FROZEN_LOOKS = 300  # looks and not seconds, since all of them may have been suspended together
_SHORTEST_LIFE_S = 1.0  # a process that fails at its start is not replaced any faster
_STOP_TIMEOUT_S = 14.0  # for each of two steps; longer than one post to the webhook
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}

_log = logging.getLogger("rankwatch")


@dataclass
class _Child:
    pid: int
    started_s: float
    beat_s: float = 0.0
    still_looks: int = 0


class Supervisor:
    """Runs `work(index)` in one process for each of the shared rows."""

    def __init__(self, rows: np.ndarray, work: Callable[[int], None]) -> None:
        self._rows = rows
        self._work = work
        self._children: dict[int, _Child] = {}
        self._due_s = dict.fromkeys(range(len(rows)), 0.0)  # when to start those that are missing
        self._is_stopping = False

    def run(self, before_stopping: Callable[[], None]) -> None:
        """Returns after SIGTERM or SIGINT, once all processes have ended."""
        for number in _STOP_SIGNALS:
            signal.signal(number, self._ask_to_stop)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, no child can be awaited
        self._rows["beat_s"] = time.monotonic()
        try:
            while not self._is_stopping:
                self._start_missing()
                time.sleep(_LOOK_S)
                for index in list(self._children):
                    self._watch(index)
        finally:
            before_stopping()
            # The workers first, so that the last verdicts cover all that they took.
            self._stop(self._children.keys() - {BACKGROUND})
            self._stop(self._children.keys())

    def _ask_to_stop(self, number: int, frame: object) -> None:
        self._is_stopping = True

    def _start_missing(self) -> None:
        for index, due_s in list(self._due_s.items()):
            if time.monotonic() >= due_s:
                try:
                    pid = self._rows["pid"][index] = self._fork(index)
                except OSError as error:
                    _log.error("cannot start %s: %s", _name_of(index), error.strerror)
                    self._due_s[index] = time.monotonic() + _SHORTEST_LIFE_S
                else:
                    self._children[index] = _Child(pid, time.monotonic())
                    del self._due_s[index]

    def _fork(self, index: int) -> int:
        supervisor = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until the child has its handlers
        try:
            if not (pid := os.fork()):
                self._run_child(index, supervisor)
            return pid
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _run_child(self, index: int, supervisor: int) -> NoReturn:
        status = 1
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all; we keep the order
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            if os.getppid() == supervisor:  # else it died before the kernel was asked to tell
                self._work(index)
            status = 0
        except Exception:
            _log.exception("%s failed", _name_of(index))
        finally:
            os._exit(status)

    def _watch(self, index: int) -> None:
        child = self._children[index]
        if (status := self._reap(index)) is not None:
            if not self._is_stopping:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                _log.warning("%s ended with %s; starting another", _name_of(index), how)
            self._rows["replacements"][index] += 1
            self._due_s[index] = child.started_s + _SHORTEST_LIFE_S
            return
        earlier_s, child.beat_s = child.beat_s, self._rows["beat_s"][index]
        child.still_looks = child.still_looks + 1 if child.beat_s == earlier_s else 0
        if child.still_looks == _FROZEN_LOOKS:
            _log.warning("%s is frozen; killing it", _name_of(index))
            os.kill(child.pid, signal.SIGKILL)

    def _reap(self, index: int, options: int = os.WNOHANG) -> int | None:
        """The child's exit status, if it has ended."""
        pid, status, usage = os.wait4(self._children[index].pid, options)
        if not pid:
            return None
        del self._children[index]
        self._rows["ended_cpu_s"][index] += usage.ru_utime + usage.ru_stime
        return os.waitstatus_to_exitcode(status)

    def _stop(self, indices: Iterable[int]) -> None:
        left = list(indices)
        for index in left:
            os.kill(self._children[index].pid, signal.SIGTERM)
            os.kill(self._children[index].pid, signal.SIGCONT)
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        while (
            left := [i for i in left if self._reap(i) is None]
        ) and time.monotonic() < deadline_s:
            time.sleep(_LOOK_S / 5)
        for index in left:
            os.kill(self._children[index].pid, signal.SIGKILL)
            self._reap(index, 0)


def _name_of(index: int) -> str:
    return "the background process" if index == BACKGROUND else f"worker {index}"
