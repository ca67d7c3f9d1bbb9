"""A progress bar on standard error, with the standard library alone."""

import sys
import time
from types import TracebackType

_QUIET_S = 0.5
_REDRAW_S = 0.1
_LOGGED_S = 10.0
_WIDTH = 30


class ProgressBar:
    """Short work shows nothing. Away from a terminal it prints a line now and then."""

    def __init__(self, doing: str, finishing: str) -> None:
        self._doing, self._finishing = doing, finishing
        self._is_live = sys.stderr is not None and sys.stderr.isatty()
        self._next_s = time.monotonic() + (_QUIET_S if self._is_live else _LOGGED_S)
        self._is_drawn = False

    def __enter__(self) -> "ProgressBar":
        return self

    def __call__(self, done_bytes: int, total_bytes: int) -> None:
        is_last = done_bytes >= total_bytes and self._is_drawn
        if (now_s := time.monotonic()) < self._next_s and not is_last:
            return
        self._next_s = now_s + (_REDRAW_S if self._is_live else _LOGGED_S)
        share = min(done_bytes / max(total_bytes, 1), 1)
        text = (
            f"{self._doing if share < 1 else self._finishing} "
            f"[{'#' * int(share * _WIDTH):.<{_WIDTH}}] {share:4.0%} of {total_bytes / 1e6:,.0f} MB"
        )
        self._is_drawn = self._is_live
        print(
            f"\r{text}\x1b[K" if self._is_live else f"{text}\n", end="", file=sys.stderr, flush=True
        )

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if self._is_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
