"""Tells when a rank may have come, so that the job's folder need not be listed at every tick."""

import contextlib
import os
import time

_IN_MOVED_TO = 0x80  # a ring is renamed into place
_LONGEST_TRUST_S = 2.0  # a sandbox may accept a watch, and then say nothing


class Doorbell:
    def __init__(self, folder: str) -> None:
        self.descriptor = _watch_renames(folder)  # readable after a rename; None without inotify
        self._look_at_s = 0.0

    def answer(self) -> None:
        """Call it when the descriptor is readable."""
        if self.descriptor is not None:
            with contextlib.suppress(BlockingIOError):
                os.read(self.descriptor, 65536)
        self._look_at_s = 0.0

    def take_news(self) -> bool:
        """Whether to list the folder now."""
        now_s = time.monotonic()
        if self.descriptor is not None and now_s < self._look_at_s:
            return False
        self._look_at_s = now_s + _LONGEST_TRUST_S
        return True


def _watch_renames(folder: str) -> int | None:
    try:
        import ctypes  # some builds of Python lack it

        libc = ctypes.CDLL(None)
        descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    except (ImportError, AttributeError, OSError):
        return None
    if descriptor < 0:  # a user has only so many
        return None
    if libc.inotify_add_watch(descriptor, os.fsencode(folder), _IN_MOVED_TO) < 0:
        os.close(descriptor)
        return None
    return descriptor
