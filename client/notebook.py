"""Shows the job's link and findings below the notebook cell that called `init()`.

A thread asks the server and updates the output, so no cell ever waits for it.
"""

import html
import os
import sys
import threading
import time
from typing import Any

from rankwatch.client.rest.api import Api, Document
from rankwatch.client.rest.http import OwnServer, RemoteError, default_server
from rankwatch.client.safety import guarded
from rankwatch.client.settings import Settings
from rankwatch.protocol.endpoint import finding_page_url, job_page_url

_PERIOD_S = 1.0
_IDLE_PERIOD_S = 3.0  # long enough for a server that `rankwatch run` started to exit
_REQUEST_LIMIT_S = 5.0
_SHOWN_FINDINGS = 5
_ENDED = ("finished", "failed")
_WAITING = "waiting for a rank to join"
_REPORT_ONLY = "this token can only report, so its findings are at that link"

_stopping = threading.Event()  # of the latest panel

Line = tuple[str, str, str]  # a label, its link, and the text after it


def show(settings: Settings) -> None:
    """Display a panel, and stop updating the one before."""
    global _stopping
    _stopping.set()
    _stopping = threading.Event()
    panel = _Panel(settings)
    threading.Thread(
        target=guarded(panel.follow), args=(_stopping,), name="rankwatch-notebook", daemon=True
    ).start()


class _Panel:
    def __init__(self, settings: Settings) -> None:
        self._job = settings.job
        self._is_own = settings.server_uid is not None
        self._server = OwnServer(settings.server) if self._is_own else settings.server
        self._api = Api(self._server, settings.token, timeout_s=_REQUEST_LIMIT_S)
        self._team = settings.team
        self._began_us = time.time_ns() // 1000
        self._has_answered = False
        self._earlier_run: tuple[int, int] | None = None
        self._shown = [self._heading(_WAITING)]
        self._display_id = f"rankwatch-{os.urandom(8).hex()}"
        self._publish(update=False)

    def follow(self, stopping: threading.Event) -> None:
        period_s = 0.0
        while not stopping.wait(period_s):
            period_s = _IDLE_PERIOD_S
            if self._is_own:
                self._server = default_server()  # it may start later, on another port
            try:
                health = self._read_health()
            except RemoteError as error:
                if error.status == 403 and self._team:
                    self._update([self._heading(_REPORT_ONLY)])
                    return
                self._has_answered |= error.status == 404
                lines = [self._heading(_WAITING if error.status == 404 else str(error))]
            else:
                lines = self._describe(health) if health else [self._heading(_WAITING)]
                if health and health["status"] not in _ENDED:
                    period_s = _PERIOD_S
            self._update(lines)

    def _read_health(self) -> Document | None:
        """None while the name still means a run from before `init()`."""
        health = self._api.health(self._job, team=self._team)
        version = health["attempt"], health["updated_us"]
        if not self._has_answered and health["updated_us"] < self._began_us:
            self._earlier_run = version
        self._has_answered = True
        return None if version == self._earlier_run else health

    def _heading(self, text: str) -> Line:
        return self._job, job_page_url(self._server, self._job, team=self._team), text

    def _describe(self, health: Document) -> list[Line]:
        attempt, size = health["attempt"], health["world_size"]
        status = f"{health['status']} ({size} rank{'s' * (size != 1)}, attempt {attempt})"
        lines = [self._heading(f"{status}. {health['note']}" if health["note"] else status)]
        for finding in health["findings"][:_SHOWN_FINDINGS]:
            url = finding_page_url(self._server, self._job, attempt, finding["id"], self._team)
            kind, summary = finding["kind"].replace("_", " "), finding["summary"]
            if finding["open"]:
                lines.append((kind, url, f"{summary} {finding['advice']}".strip()))
            else:
                lines.append((f"{kind}, now over", url, summary))
        return lines

    def _update(self, lines: list[Line]) -> None:
        if lines != self._shown:
            self._shown = lines
            self._publish(update=True)

    def _publish(self, *, update: bool) -> None:
        display: Any = sys.modules["IPython.display"]
        display.display(_bundle(self._shown), raw=True, display_id=self._display_id, update=update)


def _bundle(lines: list[Line]) -> dict[str, str]:
    """The lines as plain text and as HTML. The classes keep MathJax from reading $ as a formula."""
    plain = "\n".join(f"{label}: {text}\n  {url}" for label, url, text in lines)
    rows = (
        f'<a href="{html.escape(url)}" target="_blank"><b>{html.escape(label)}</b></a>: '
        + html.escape(text)
        for label, url, text in lines
    )
    markup = "<br>".join(rows)
    return {
        "text/plain": "".join(c for c in f"rankwatch: {plain}" if c.isprintable() or c == "\n"),
        "text/html": f'<div class="tex2jax_ignore mathjax_ignore">rankwatch: {markup}</div>',
    }
