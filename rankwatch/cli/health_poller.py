"""Prints a job's findings and blind spots into its own output, where people look first."""

import contextlib
import os
import threading
import time
from typing import Any

from rankwatch.cli.blind_spots import BlindSpotReporter
from rankwatch.cli.local_server import LocalServer
from rankwatch.cli.relayed_verdicts import RelayedVerdicts
from rankwatch.cli.remote import RemoteError, get_json, job_path
from rankwatch.client.agent.status_pipe import StatusListener
from rankwatch.client.settings import Settings
from rankwatch.protocol.endpoint import finding_page_url
from rankwatch.protocol.teams import NO_TEAM

_PERIOD_S = 0.5
_RANKS_PER_SECOND_OF_PERIOD = 64
_REQUEST_LIMIT_S = 5.0
_LAST_POLL_S = 0.4  # for the server to judge the agent's last report
_ENDED = ("finished", "failed")

Health = dict[str, Any]


def say(message: str, *details: str) -> None:
    """Prints to standard error in one write, so that the job's output cannot split the line."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in (message, *details))
    text = "\n  ".join(filter(None, lines))
    with contextlib.suppress(OSError):
        os.write(2, f"rankwatch: {text}\n".encode(errors="replace"))


class HealthPoller:
    """Polls the job's health. It is silent about a server that is away: the agent says that."""

    def __init__(
        self, settings: Settings, started: LocalServer | None, listener: StatusListener
    ) -> None:
        self._settings = settings
        self._started = started
        self._listener = listener
        self._has_answered = False
        self._began_us = time.time_ns() // 1000
        self._earlier_run: tuple[int, int] | None = None
        self._announced: set[tuple[int, int, str]] = set()
        self._blind_spots = BlindSpotReporter(say)
        self._latest: Health | None = None
        self._relayed: RelayedVerdicts | None = None  # once the token turns out unable to read
        self._closing = threading.Event()
        self._last_poll_until_s = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def saw_job(self) -> bool:
        return self._latest is not None

    def server_exists(self) -> bool:
        return self._has_answered or self._started is not None

    def start(self) -> None:
        if self._settings.server:
            self._thread.start()

    def close(self, deadline_s: float, *, has_failed: bool = False) -> None:
        """Poll a last time, and print the verdict if there is one."""
        self._last_poll_until_s = min(deadline_s, time.monotonic() + _LAST_POLL_S)
        self._closing.set()
        report = self._listener.latest()
        if self._has_answered or (report and report.attempt):  # else it is loading, or not there
            self._thread.join(max(0.0, deadline_s - time.monotonic()))
        self._check_server()
        self._blind_spots.close()
        if self._relayed is not None:
            self._relayed.close(self._listener.latest(), has_failed)
        if (health := self._latest) is None:
            return
        if summaries := [each["summary"] for each in health["findings"] if each["open"]]:
            say(f"verdict: {health['status']}. {summaries[0]}")

    def _run(self) -> None:
        while not self._closing.is_set():
            self._poll()
            self._closing.wait(self._period_s())
        while self._poll() not in (None, *_ENDED) and time.monotonic() < self._last_poll_until_s:
            time.sleep(0.05)

    def _period_s(self) -> float:
        """The time between polls. Every host of a large job polls, so only rank 0's does often."""
        report = self._listener.latest()
        if self._latest is None or report is None or report.has_rank_0:
            return _PERIOD_S
        world_size: int = self._latest["world_size"]
        return max(_PERIOD_S, world_size / _RANKS_PER_SECOND_OF_PERIOD)

    def _poll(self) -> str | None:
        """Print what is new. Returns the job's status, if the server knows this run."""
        self._check_server()
        settings = self._settings
        report = self._listener.latest()
        if self._relayed is not None:
            self._relayed.read(report)
            return None
        if report and not report.attempt and self._has_answered:
            return None  # until our ranks report, the name may mean another run
        # Without an agent on this host, the latest attempt is all that we can ask for.
        attempt = report.attempt or None if report else None
        # A team's token implies its team. The administrator's must not find a team's namesake.
        team = None if settings.team else NO_TEAM
        path = job_path(settings.job, "health", attempt=attempt, team=team)
        try:
            health: Health = get_json(settings.server, path, settings.token, _REQUEST_LIMIT_S)
            self._has_answered = True
            if not attempt and (report or self._is_of_earlier_run(health)):
                return None
            for finding in health["findings"]:
                key = (health["attempt"], finding["id"], finding["kind"])
                is_news = finding["open"] and not finding["evidence"].get("expected")
                if is_news and key not in self._announced:
                    self._announced.add(key)
                    url = finding_page_url(
                        settings.server, settings.job, *key[:2], health.get("team")
                    )
                    say(f"{finding['kind']}: {finding['summary']}", finding["advice"], url)
            self._blind_spots.read_health(health, time.monotonic())
            status = str(health["status"])
        except RemoteError as error:
            self._has_answered |= error.status == 404  # it does not know the job yet
            if error.status == 403 and settings.team:
                self._has_answered, self._relayed = True, RelayedVerdicts(settings, say)
            if error.status == 503:
                self._blind_spots.read_outage(str(error), time.monotonic())
            return None
        except (LookupError, TypeError):
            return None
        self._latest = health
        return status

    def _is_of_earlier_run(self, health: Health) -> bool:
        """Whether this is the name's previous attempt, which is served until our ranks report."""
        version = (health["attempt"], health["updated_us"])
        if not (self._earlier_run or self.saw_job) and health["updated_us"] < self._began_us:
            self._earlier_run = version
        return version == self._earlier_run

    def _check_server(self) -> None:
        started = self._started
        if started is not None and (reason := started.failure()):
            self._started = None
            say(f"the server stopped: {reason}")
