"""Follows a running job's step and step rate in its heartbeats, which never lag as events may."""

from rankwatch.server.analysis.findings import Status
from rankwatch.server.step_rate import StepRate
from rankwatch.server.store.rows import Steps


class StepProgress:
    def __init__(self) -> None:
        self._rate = StepRate()
        self._step: int | None = None
        self._reported_us = 0

    def observe(self, step: int, reported_us: int) -> None:
        """Takes the step of the furthest rank, and the time of the latest report."""
        self._reported_us = reported_us
        if step and self._step not in (None, step):  # the first report does not show when it began
            self._rate.add(self._reported_us, step)
        self._step = step

    def steps(self, status: Status) -> Steps:
        if not self._step:
            return Steps(None, None)
        is_halted = status in ("hung", "failed")
        return Steps(self._step, 0.0 if is_halted else self._rate.per_s(self._reported_us))
