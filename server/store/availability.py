"""Tracks whether the database can be read and written, from how its transactions end."""

import threading
import time
from dataclasses import dataclass, replace

from rankwatch.server import clock

# On a full disk small writes succeed between the failures. Agents retry sooner than this.
_QUIET_S = 4.0


@dataclass(frozen=True)
class DatabaseOutage:
    cause: str  # of the first failure; one fault can have several messages
    began_us: int
    first_failure_s: float  # monotonic
    last_failure_s: float

    @property
    def lasted_s(self) -> float:
        return self.last_failure_s - self.first_failure_s


class Availability:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outage: DatabaseOutage | None = None

    @property
    def outage(self) -> DatabaseOutage | None:
        return self._outage

    def _set_outage(self, outage: DatabaseOutage | None) -> None:
        self._outage = outage

    def record_failure(self, cause: str) -> None:
        now_s = time.monotonic()
        with self._lock:
            outage = self.outage or DatabaseOutage(cause, clock.now_us(), now_s, now_s)
            self._set_outage(replace(outage, last_failure_s=now_s))

    def record_write(self) -> None:
        with self._lock:
            if self.may_have_recovered:
                self._set_outage(None)

    @property
    def may_have_recovered(self) -> bool:
        """Whether one successful write would end the outage."""
        outage = self.outage
        return outage is not None and time.monotonic() - outage.last_failure_s >= _QUIET_S
