"""Sends teams' messages, each team's in a thread, so that a slow receiver delays no other."""

import threading
from functools import partial

from rankwatch.server import clock
from rankwatch.server.alerts.messages import describe
from rankwatch.server.alerts.sender import OutboxSender, repeat_rounds, try_round
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.metrics import Counters
from rankwatch.server.store import Store
from rankwatch.server.store.team_webhooks import read_webhooks
from rankwatch.server.store.webhook_outbox import teams_with_due_messages
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 0.5


class TeamNotifier(BackgroundService):
    def __init__(self, store: Store, counters: Counters, dashboard_url: str) -> None:
        super().__init__("team-webhooks")
        self._database = store.database
        self._counters = counters
        self._senders: dict[str, OutboxSender] = {}
        self._threads: dict[str, threading.Thread] = {}
        store.outbox_body = partial(describe, dashboard_url)

    def _run(self) -> None:
        repeat_rounds(self._start_senders, _PERIOD_S, self._stopping)
        for thread in self._threads.values():
            thread.join()

    def _start_senders(self) -> None:
        for team in teams_with_due_messages(self._database, clock.now_us()):
            if team not in self._senders:
                sender = OutboxSender(self._database, self._counters, team, self._stopping)
                self._senders[team] = sender
            elif self._threads[team].is_alive():
                continue
            send = partial(self._senders[team].send_due, partial(self._webhook_of, team))
            self._threads[team] = threading.Thread(target=try_round, args=(send,), daemon=True)
            self._threads[team].start()

    def _webhook_of(self, team: str) -> Webhook | None:
        """Read for each message, so that none goes to an address that has been replaced."""
        stored = read_webhooks(self._database).get(team)
        return Webhook(stored.url, stored.format) if stored else None
