"""What every source of hardware evidence takes and gives, and the thread that reads one."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from rankwatch.protocol.ring import GpuNote

PERIOD_S = 5.0
_LONGEST_PERIOD_S = 30.0
_CPU_SHARE = 0.0004  # of a core, for each thread; a costlier reading is made less often
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO


class RankView(NamedTuple):
    """What a source may know of a rank. It is a copy, because sources run on other threads."""

    rank: int
    pid: int
    gpus: tuple[GpuNote, ...] = ()
    has_remote_peers: bool = False
    has_exited: bool = False
    was_killed: bool = False  # by SIGKILL


class Observation(NamedTuple):
    source: str
    device: str
    code: str
    text: str
    ranks: Sequence[int]
    name: str = ""
    is_lasting: bool = False  # a state, which is over once a reading lacks it; else an event


class Source:
    def read(self, ranks: Sequence[RankView]) -> Iterator[Observation]:
        """What is wrong now, or has happened since the last reading. The first is the baseline."""
        raise NotImplementedError

    def cpu_s(self) -> float:
        """A clock that advances by what readings cost."""
        return time.thread_time()

    def close(self) -> None:
        """Called on the source's thread, after its last reading."""


class SourceThread:
    """Reads a source periodically. A driver can block any reading, so the agent only polls this."""

    def __init__(self, source: Source) -> None:
        self.ranks: Sequence[RankView] = ()
        self.results: SimpleQueue[Observation | Exception | None] = SimpleQueue()  # None ends one
        self._source = source
        self._reading_since_s = 0.0
        self._is_closed = False
        self._asked = self._answered = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def read_now(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, deadline_s: float) -> None:
        """Wait for the reading that was asked for, unless an earlier one is stuck."""
        now_s = time.monotonic()
        if not 0 < self._reading_since_s < now_s - 1:
            with self._changed:
                self._changed.wait_for(lambda: self._answered >= self._asked, deadline_s - now_s)

    def close(self) -> None:
        self._is_closed = True
        self.read_now()

    def _run(self) -> None:
        costs_s = [0.0, 0.0]  # the lower of two counts, because one may include a discovery
        while True:
            period_s = min(max(PERIOD_S, min(costs_s) / _CPU_SHARE), _LONGEST_PERIOD_S)
            with self._changed:
                self._changed.wait_for(lambda: self._asked > self._answered, period_s)
                asked = self._asked
            if self._is_closed:
                return self._source.close()
            began_s, self._reading_since_s = self._source.cpu_s(), time.monotonic()
            try:
                for observation in self._source.read(self.ranks):
                    self.results.put(observation)
            except Exception as error:
                self.results.put(error)
            self.results.put(None)
            costs_s, self._reading_since_s = [costs_s[1], self._source.cpu_s() - began_s], 0.0
            with self._changed:
                self._answered = asked
                self._changed.notify_all()


class ErrorCounter:
    """Tells whether a counter of corrected errors rises fast. Healthy links have a few."""

    _WINDOW_S = 60.0
    _MANY = 100

    def __init__(self) -> None:
        self._last: int | None = None
        self._rises: list[tuple[float, int]] = []

    def many_errors(self, count: int | None) -> int:
        """Takes a reading. Returns the errors of the last minute if they are many and go on."""
        now_s, rise = time.monotonic(), rise_of(self._last, count)
        self._last = self._last if count is None else count
        self._rises = [each for each in self._rises if each[0] > now_s - self._WINDOW_S]
        self._rises += [(now_s, rise)] * bool(rise)
        total = sum(each for _, each in self._rises)
        return total if rise and total >= self._MANY else 0


def rise_of(before: int | None, now: int | None) -> int:
    """By how much a counter rose. One that is absent, or was reset, did not."""
    return 0 if before is None or now is None else max(0, now - before)


def read_text(*parts: str) -> str:
    """A file of /proc or /sys, or nothing if it is absent or forbidden."""
    try:
        with open(os.path.join(*parts), "rb", buffering=0) as file:
            return os.fsdecode(file.read().strip())
    except OSError:
        return ""


def read_number(*parts: str) -> int | None:
    text = read_text(*parts)
    return int(text) if text.isdecimal() else None


def list_folder(*parts: str) -> list[str]:
    try:
        return sorted(os.listdir(os.path.join(*parts)))
    except OSError:
        return []


def link_target(*parts: str) -> str:
    try:
        return os.readlink(os.path.join(*parts))
    except OSError:
        return ""


def has_host_pids(root: str) -> bool:
    """Whether our pids are those of the kernel's log. In most containers they are not."""
    return link_target(root, "proc/self/ns/pid") == _HOST_PID_NAMESPACE
