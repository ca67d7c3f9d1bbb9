"""Prints the verdicts that the agent relays from the server, for a token that can only report."""

import re
from collections.abc import Callable

from rankwatch.client.agent.status_pipe import AgentStatus
from rankwatch.client.settings import Settings
from rankwatch.protocol.endpoint import job_page_url

_DURATION_OR_NUMBER = re.compile(r"\d[\d.,]*( (ms|s|min)\b)?")


class RelayedVerdicts:
    """Says each verdict once while the trouble lasts, however its numbers change."""

    def __init__(self, settings: Settings, say: Callable[..., None]) -> None:
        self._settings = settings
        self._say = say
        self._said: set[tuple[int, str]] = set()

    def read(self, report: AgentStatus | None) -> None:
        if report is None or not report.verdict:
            self._said.clear()
        elif (
            key := (report.attempt, _DURATION_OR_NUMBER.sub("", report.verdict))
        ) not in self._said:
            self._said.add(key)
            self._say(report.verdict, self._url(report))

    def close(self, report: AgentStatus | None, has_failed: bool) -> None:
        """The last answer came before the job's end was judged, so it is not called the verdict."""
        if report is not None and report.attempt and (has_failed or report.verdict):
            self.read(report)
            self._say(f"for the verdict: {self._url(report)}")

    def _url(self, report: AgentStatus) -> str:
        settings = self._settings
        return job_page_url(settings.server, settings.job, report.attempt, settings.team)
