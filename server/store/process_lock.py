"""Lets the processes of one server take turns at writing to SQLite."""

import fcntl
import os
import threading
import time

_POLL_S = 0.001  # SQLite's own sleeps grow to 100 ms, so whoever has waited longest would lose


class ProcessLock:
    """A lock for all threads of this process and of those that it forks. Death releases it."""

    def __init__(self) -> None:
        self._threads = threading.Lock()
        self._file = os.memfd_create("rankwatch-writer")

    def acquire(self, *, timeout: float) -> bool:
        deadline_s = time.monotonic() + timeout
        if not self._threads.acquire(timeout=timeout):
            return False
        while time.monotonic() < deadline_s:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except (BlockingIOError, PermissionError):
                time.sleep(_POLL_S)
        self._threads.release()
        return False

    def release(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        self._threads.release()
