"""Decides how often a job is read and judged. Large jobs and idle ones are, less often."""

from rankwatch.server.analysis import JobState

_REST_US_A_RANK = 60  # between two reads of a job that reports
_LONG_REST_US = 900_000  # from here on, it grows only as much as a verdict's cost demands
_LEAST_REST_US_A_RANK = 14
_LONGEST_IDLE_REST_US = 10_000_000
_IDLE_RESTS = 20  # a job without news rests for this fraction of the time that it has had none
_CALM_US_A_RANK = 80  # between two verdicts while nothing hints at trouble
_ALERT_US = 2_000_000  # so that what a first verdict left undecided is decided at once


def rest_us(world_size: int, *, is_alert: bool) -> int:
    long_us = _LONG_REST_US // (2 if is_alert else 1)
    return max(min(world_size * _REST_US_A_RANK, long_us), world_size * _LEAST_REST_US_A_RANK)


class Cadence:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._verdict_us = self._alert_us = 0

    def note_verdict(self, now_us: int) -> None:
        self._verdict_us = now_us
        if not self._state.was_calm:
            self._alert_us = now_us

    def may_rest(self, now_us: int, read_us: int, idle_us: int) -> bool:
        """Whether the next read can wait. `idle_us` is how long the job has had no news."""
        busy_us = rest_us(self._state.world_size, is_alert=self._is_alert(now_us))
        return (
            0 < now_us - read_us < max(busy_us, min(idle_us // _IDLE_RESTS, _LONGEST_IDLE_REST_US))
        )

    def may_skip_verdict(self, now_us: int) -> bool:
        state = self._state
        if self._is_alert(now_us) or not state.is_summarized:
            return False
        longest_us = min(state.world_size * _CALM_US_A_RANK, state.limits.hang_after_us // 4)
        return 0 <= now_us - self._verdict_us < longest_us

    def _is_alert(self, now_us: int) -> bool:
        state = self._state
        return state.has_news or not state.was_calm or now_us - self._alert_us < _ALERT_US
