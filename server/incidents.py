"""Counts what the server refuses, skips or removes of a job's data, and words it for users."""

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rankwatch.protocol.batch import Origin

Reason = Literal[
    "batch_refused",
    "batch_deferred",
    "unknown_data",
    "comparison_skipped",
    "analysis_failed",
    "rollups_failed",
    "rollups_skipped",
    "rollups_unmatched",
    "over_max_size",
    "history_over_max_size",
    "webhook_given_up",
]
LOST_EVENTS: tuple[Reason, ...] = ("over_max_size",)  # these count events, which are gone

# A deferred batch comes again, and a failed analysis is repeated, so they leave no lasting note.
NOTES: dict[Reason, str] = {
    "batch_refused": "The server refused batches of this job, the latest from {}.",
    "unknown_data": "An agent sent codes that the server does not know, so reports are missing; "
    "upgrade the server.",
    "comparison_skipped": "The server fell behind, so not every finished collective was compared "
    "across ranks.",
    "rollups_failed": "rankwatch failed to sum up this job's events, so its heatmap and totals "
    "can end early; the server's log has the error.",
    "rollups_skipped": "The heatmap and totals have a gap there.",
    "rollups_unmatched": "Too many events waited for their peers', so the heatmap and totals "
    "count some waiting as transfer.",
    "over_max_size": "Recent events were removed to keep the database within --max-size.",
    "history_over_max_size": "Older findings or samples of held objects were removed to keep the "
    "database within --max-size.",
    "webhook_given_up": "The webhook was not told of a finding ({}).",
}
_MAX_PENDING = 10_000

Subject = int | tuple[str, Origin]  # an attempt's id, or an unstored batch's team and sender


@dataclass(frozen=True)
class Incident:
    count: int
    detail: str


class IncidentLog:
    """Counts incidents from any thread, and keeps them until the database takes them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[Reason] = Counter()
        self._pending: dict[tuple[Subject, Reason], Incident] = {}

    @property
    def totals(self) -> Counter[Reason]:
        """The counts since this server started, with incidents that have no known attempt."""
        with self._lock:
            return self._totals.copy()

    def add(
        self, subject: Subject | None, reason: Reason, count: int = 1, detail: str = ""
    ) -> None:
        with self._lock:
            self._totals[reason] += count
            if subject is None:
                return
            earlier = self._pending.get((subject, reason))
            if earlier or len(self._pending) < _MAX_PENDING:
                total = count + (earlier.count if earlier else 0)
                self._pending[subject, reason] = Incident(total, detail)

    def pending(self) -> dict[tuple[Subject, Reason], Incident]:
        with self._lock:
            return dict(self._pending)

    def mark_saved(self, saved: dict[tuple[Subject, Reason], Incident]) -> None:
        with self._lock:
            for key, incident in saved.items():
                latest = self._pending.pop(key)
                if latest.count > incident.count:
                    self._pending[key] = Incident(latest.count - incident.count, latest.detail)
