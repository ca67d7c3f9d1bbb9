"""Runs several jobs at a time, since they mostly wait, and no more than the machine can bear."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_STAGGER_S = 0.25  # a job's start is its most costly moment

Task = Callable[[bool], Any]  # it is told whether it runs alone


class CrowdedError(Exception):
    """Raised by a task that the others have disturbed. It is then run again, alone."""


class Pool:
    """Tasks start in order. One whose load exceeds the capacity runs alone."""

    def __init__(self, capacity: float) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._queued: deque[tuple[float, Task, Future]] = deque()
        self._running: dict[Future, float] = {}
        self._is_closed = False
        threading.Thread(target=self._dispatch, daemon=True).start()

    def submit(self, load: float, task: Task) -> Future:
        future = Future()
        with self._changed:
            self._queued.append((load, task, future))
            self._changed.notify_all()
        return future

    def close(self) -> None:
        """Drops what has not started, and waits for the rest."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running)

    def _has_room(self) -> bool:
        if not self._queued or not self._running:
            return bool(self._queued)
        return sum(self._running.values()) + self._queued[0][0] <= self._capacity

    def _dispatch(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._has_room())
                if self._is_closed:
                    return
                load, task, future = self._queued.popleft()
                if not (future.running() or future.set_running_or_notify_cancel()):
                    continue
                self._running[future] = load
            threading.Thread(target=self._run, args=(load, task, future), daemon=True).start()
            time.sleep(_STAGGER_S)

    def _run(self, load: float, task: Task, future: Future) -> None:
        try:
            future.set_result(task(load > self._capacity))
        except CrowdedError:
            with self._changed:
                self._queued.appendleft((math.inf, task, future))
        except BaseException as error:  # pytest's skip is no Exception
            future.set_exception(error)
        with self._changed:
            del self._running[future]
            self._changed.notify_all()
