"""Restarts this host's agent for `rankwatch run`, and waits for its final status."""

import threading
import time
from collections.abc import Callable

from rankwatch.cli.health_poller import say
from rankwatch.client import job_folder
from rankwatch.client.agent.launcher import AgentLauncher
from rankwatch.client.agent.status_pipe import AgentStatus, StatusListener
from rankwatch.client.settings import Settings

_PERIOD_S = 0.5
# A rank may have waited 0.4 s already, and we may add 2 s to an exit in all.
_LIMIT_S = 0.8
_LIMIT_WITHOUT_SERVER_S = 0.3


class AgentSupervisor:
    """Restarts a dead agent. Ranks do too, but not while stopped, holding the GIL, or dead."""

    def __init__(
        self, settings: Settings, listener: StatusListener, server_exists: Callable[[], bool]
    ) -> None:
        self._launchers = [
            AgentLauncher(each, settings) for each in job_folder.folders_of(settings)
        ]
        self._records = bool(settings.record)
        self._listener = listener
        self._server_exists = server_exists
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self, ended_s: float) -> AgentStatus | None:
        """Wait a moment for the agent to finish. None if no rank ran on this host."""
        self._closing.set()
        self._check_agents(AgentLauncher.check)
        while True:
            folders = [launcher.folder for launcher in self._in_use()]
            for folder in folders:
                for warning in job_folder.claim_notices(folder):  # no rank is left to say it
                    say(warning)
            report = self._listener.latest()
            self._say_kills()
            if (report.is_final if report else not folders) or self._is_late(report, ended_s):
                return report
            time.sleep(0.01)

    def _is_late(self, report: AgentStatus | None, ended_s: float) -> bool:
        is_futile = report and report.is_over and not (self._records or self._server_exists())
        return time.monotonic() - ended_s > (_LIMIT_WITHOUT_SERVER_S if is_futile else _LIMIT_S)

    def _run(self) -> None:
        while not self._closing.wait(_PERIOD_S):
            self._say_kills()  # it also reads the pipe, which would fill
            self._check_agents(AgentLauncher.check_if_due)

    def _say_kills(self) -> None:
        for message in self._listener.take_kills():
            say(message)

    def _check_agents(self, check: Callable[[AgentLauncher], object]) -> None:
        for launcher in self._in_use():
            if self._server_exists():
                job_folder.confirm_server(launcher.folder)
            check(launcher)

    def _in_use(self) -> list[AgentLauncher]:
        return [launcher for launcher in self._launchers if job_folder.is_ours(launcher.folder)]
