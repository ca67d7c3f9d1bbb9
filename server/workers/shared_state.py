"""Shares the counters and the database's availability between a server's processes.

Each process writes only its own row of the shared memory, so there is no lock that one could hold
when it dies. Its replacement goes on with that row.
"""

import mmap
import time
from dataclasses import fields
from typing import Any, get_args

import numpy as np

from rankwatch.server.incidents import IncidentLog, Reason, Subject
from rankwatch.server.metrics import Counters
from rankwatch.server.store.availability import Availability, DatabaseOutage

BACKGROUND = 0  # the row of the process that takes no requests; the workers' rows follow
_DOWN_AFTER_S = 10.0
_NUMBERS = [each for each in fields(Counters) if isinstance(each.default, int | float)]
_NUMBER_INDEX = {each.name: index for index, each in enumerate(_NUMBERS)}
_NUMBER_TYPES: list[type] = [type(each.default) for each in _NUMBERS]
_REASONS: tuple[Reason, ...] = get_args(Reason)
_CAUSE_BYTES = 512
# Times in seconds are monotonic, which is one clock for all processes of a machine.
_ROW = np.dtype(
    [
        ("pid", "i8"),
        ("beat_s", "f8"),
        ("interrupted_s", "f8"),
        ("behind_s", "f8"),
        ("connections", "i8"),
        ("replacements", "i8"),  # the supervisor writes this, and the next
        ("ended_cpu_s", "f8"),
        ("numbers", "f8", len(_NUMBERS)),
        ("incidents", "i8", len(_REASONS)),
        ("outage_began_us", "i8"),
        ("first_failure_s", "f8"),
        ("last_failure_s", "f8"),
        ("recovered_s", "f8"),
        ("outage_cause", f"S{_CAUSE_BYTES}"),
    ]
)


def create_rows(processes: int) -> np.ndarray:
    """Rows of zeros that this process shares with those that it forks later."""
    return np.frombuffer(mmap.mmap(-1, processes * _ROW.itemsize), _ROW)


class SharedCounters(Counters):
    """One process's counters. Each change also goes to its row, where `total` finds it."""

    def __init__(self, rows: np.ndarray, index: int) -> None:
        self._rows, self._own = rows, rows["numbers"][index]
        counts = {
            each.name: kind(value)
            for each, kind, value in zip(_NUMBERS, _NUMBER_TYPES, self._own, strict=True)
            if each.metadata  # the gauges start again
        }
        super().__init__(**counts, incidents=_SharedIncidentLog(rows["incidents"][index]))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _NUMBER_INDEX:
            self._own[_NUMBER_INDEX[name]] = value

    def total(self) -> Counters:
        rows, total = self._rows, Counters()
        sums = rows["numbers"].sum(axis=0).tolist()
        for each, kind, value in zip(_NUMBERS, _NUMBER_TYPES, sums, strict=True):
            setattr(total, each.name, kind(value))
        for reason, count in zip(_REASONS, rows["incidents"].sum(axis=0).tolist(), strict=True):
            total.incidents.add(None, reason, count)
        total.processes_down = int((rows["beat_s"] < time.monotonic() - _DOWN_AFTER_S).sum())
        total.replaced_processes = int(rows["replacements"].sum())
        total.ended_cpu_s = float(rows["ended_cpu_s"].sum())
        total.pids = rows["pid"].tolist()
        return total


class _SharedIncidentLog(IncidentLog):
    def __init__(self, counts: np.ndarray) -> None:
        super().__init__()
        self._counts = counts

    def add(
        self, subject: Subject | None, reason: Reason, count: int = 1, detail: str = ""
    ) -> None:
        super().add(subject, reason, count, detail)
        with self._lock:
            self._counts[_REASONS.index(reason)] += count


class SharedAvailability(Availability):
    """An outage that any process meets holds for all, until any of them ends it."""

    def __init__(self, rows: np.ndarray, index: int) -> None:
        super().__init__()
        self._rows, self._own = rows, rows[index]

    @property
    def outage(self) -> DatabaseOutage | None:
        rows = self._rows
        failing = rows[rows["last_failure_s"] > rows["recovered_s"].max()]
        if not len(failing):
            return None
        latest = failing[failing["last_failure_s"].argmax()]
        return DatabaseOutage(
            latest["outage_cause"].decode(errors="ignore"),
            int(latest["outage_began_us"]),
            float(latest["first_failure_s"]),
            float(latest["last_failure_s"]),
        )

    def _set_outage(self, outage: DatabaseOutage | None) -> None:
        own = self._own
        if outage is None:
            own["recovered_s"] = time.monotonic()
            return
        own["outage_cause"] = outage.cause.encode(errors="replace")[:_CAUSE_BYTES]
        own["outage_began_us"], own["first_failure_s"] = outage.began_us, outage.first_failure_s
        own["last_failure_s"] = outage.last_failure_s  # last, since it makes the others count
