"""Detects when the server could not take batches, so that hosts are not reported silent for it."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankwatch.protocol.batch import Origin

_OVERDUE_S = 1.0
_MAX_STREAMS = 1 << 16  # a server with no monitor never takes them


class OutageDetector:
    """Ingest records its delays here, and the monitor's thread reads them."""

    def __init__(self) -> None:
        self._interrupted = False
        self._beat_s: float | None = None
        self._deferred_s = -math.inf
        self._lock = threading.Lock()
        self._waiting: dict[object, tuple[float, str, Callable[[], Origin | None]]] = {}
        self._senders: dict[object, Origin | None] = {}  # of the overdue ones, each read once
        self._delayed: dict[str, set[str]] = {}  # by team

    def interrupt(self) -> None:
        """Record that the server could take no host's batches."""
        self._interrupted = True

    def beat(self) -> None:
        """Record that the event loop runs. A gap means that the process was stopped or starved."""
        if self._beat_s is not None and is_overdue(self._beat_s):
            self.interrupt()
        self._beat_s = time.monotonic()

    def defer(self, team: str, stream: str) -> None:
        """Record that a batch of this stream was put off."""
        self._deferred_s = time.monotonic()
        with self._lock:
            if len(streams := self._delayed.setdefault(team, set())) < _MAX_STREAMS:
                streams.add(stream)

    @contextmanager
    def storing(self, team: str, sender: Callable[[], Origin | None]) -> Iterator[None]:
        """Time a batch's wait for the database, during which its agent sends nothing newer.

        Reading the sender takes time, so `sender` is called only if the wait is long.
        """
        key, began_s = object(), time.monotonic()
        self._waiting[key] = began_s, team, sender
        try:
            yield
        finally:
            if is_overdue(began_s) and (origin := sender()):
                self.defer(team, origin.stream)
            del self._waiting[key]

    def was_interrupted(self) -> bool:
        """Whether the server takes no batches now, or took none for a time since the last call."""
        if self._interrupted:
            self._interrupted = False
            return True
        return self._beat_s is not None and is_overdue(self._beat_s)

    def is_behind(self) -> bool:
        """Whether the server keeps any host waiting now. Asking changes nothing."""
        waits_s = [since_s for since_s, _, _ in self._waiting.copy().values()]
        waits_s += [] if self._beat_s is None else [self._beat_s]
        return not is_overdue(self._deferred_s) or is_overdue(min(waits_s, default=math.inf))

    def take_delayed_streams(self) -> dict[str, set[str]]:
        """By team, the streams that the server keeps waiting now, or has since the last call."""
        senders: dict[object, Origin | None] = {}
        for key, (since_s, team, sender) in self._waiting.copy().items():
            if is_overdue(since_s):
                senders[key] = self._senders[key] if key in self._senders else sender()
                if origin := senders[key]:
                    self.defer(team, origin.stream)
        self._senders = senders
        with self._lock:
            delayed, self._delayed = self._delayed, {}
        return delayed


def is_overdue(since_s: float) -> bool:
    return bool(time.monotonic() - since_s > _OVERDUE_S)
