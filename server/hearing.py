"""Notices when the server itself could not take batches: that silence is not the hosts'."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_S = 1.0


class Hearing:
    """Ingest tells it how things go, and the monitor's thread asks."""

    def __init__(self) -> None:
        self._interrupted = False
        self._beat_s: float | None = None
        self._waiting_s: dict[object, float] = {}

    def interrupt(self) -> None:
        self._interrupted = True

    def beat(self) -> None:
        """Call this several times a second. A gap means that the process was stopped or starved."""
        if self._beat_s is not None and _is_overdue(self._beat_s):
            self.interrupt()
        self._beat_s = time.monotonic()

    @contextmanager
    def storing(self, since_s: float | None = None) -> Iterator[None]:
        """Covers a batch's wait for the database, during which its agent sends nothing newer."""
        key = object()
        began_s = self._waiting_s[key] = time.monotonic() if since_s is None else since_s
        try:
            yield
        finally:
            if _is_overdue(began_s):
                self.interrupt()
            del self._waiting_s[key]

    def was_interrupted(self) -> bool:
        """Whether it is deaf now, or has been since the last call."""
        pending_s = [self._beat_s, *self._waiting_s.copy().values()]
        if self._interrupted:
            self._interrupted = False
            return True
        return any(each is not None and _is_overdue(each) for each in pending_s)


def _is_overdue(since_s: float) -> bool:
    return time.monotonic() - since_s > _PATIENCE_S
