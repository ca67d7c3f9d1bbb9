"""Slow calls, made off the agent's main loop so that it notices an exit at once."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Background:
    """Runs calls in one daemon thread, and hands each result to a callback on the main loop."""

    def __init__(self) -> None:
        self.ready_descriptor, self._signal_descriptor = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]]] = (
            queue.SimpleQueue()
        )
        self._results: queue.SimpleQueue[tuple[Any, Callable[[Any], None]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(
        self, call: Callable[[], Result], then: Callable[[Result | Exception], None]
    ) -> None:
        self._calls.put((call, then))

    def deliver_results(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.ready_descriptor, 4096)
        while not self._results.empty():
            result, then = self._results.get()
            then(result)

    def _work(self) -> None:
        while True:
            call, then = self._calls.get()
            try:
                result = call()
            except Exception as error:
                result = error
            self._results.put((result, then))
            os.write(self._signal_descriptor, b".")
