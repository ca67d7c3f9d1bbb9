"""Sends teams' messages, each team's in a thread, so that a slow receiver delays no other."""

import logging
import threading
from functools import partial

from rankwatch.server import clock
from rankwatch.server.alerts.messages import describe
from rankwatch.server.alerts.sender import OutboxSender
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.metrics import Counters
from rankwatch.server.store import Store, UnavailableError
from rankwatch.server.store.team_webhooks import read_webhooks
from rankwatch.server.store.webhook_outbox import teams_with_due_messages
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 0.5

_log = logging.getLogger("rankwatch")


class TeamNotifier(BackgroundService):
    def __init__(self, store: Store, counters: Counters, dashboard_url: str) -> None:
        super().__init__("team-webhooks")
        self._database = store.database
        self._counters = counters
        self._senders: dict[str, OutboxSender] = {}
        self._threads: dict[str, threading.Thread] = {}
        store.outbox_body = partial(describe, dashboard_url)

    def _run(self) -> None:
        stopping = False
        while not stopping:  # the last round sends the monitor's last verdict
            stopping = self._stopping.wait(_PERIOD_S)
            try:
                self._start_senders()
            except UnavailableError:
                continue  # the monitor says so
            except Exception:
                _log.exception("cannot find teams' messages; this is a bug in rankwatch")
        for thread in self._threads.values():
            thread.join()

    def _start_senders(self) -> None:
        for team in teams_with_due_messages(self._database, clock.now_us()):
            if team not in self._senders:
                sender = OutboxSender(self._database, self._counters, team, self._stopping)
                self._senders[team] = sender
            elif self._threads[team].is_alive():
                continue
            self._threads[team] = threading.Thread(target=self._send, args=(team,), daemon=True)
            self._threads[team].start()

    def _send(self, team: str) -> None:
        try:
            self._senders[team].send_due(partial(self._webhook_of, team))
        except UnavailableError:
            pass  # the messages stay due
        except Exception:
            _log.exception("cannot send a message; this is a bug in rankwatch")

    def _webhook_of(self, team: str) -> Webhook | None:
        """Read for each message, so that none goes to an address that has been replaced."""
        stored = read_webhooks(self._database).get(team)
        return Webhook(stored.url, stored.format) if stored else None
