"""Sends the messages of the server's own webhook, which also hears of the database's outages."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server import clock
from rankwatch.server.alerts.messages import describe, describe_outage
from rankwatch.server.alerts.sender import OutboxSender, repeat_rounds
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.metrics import Counters
from rankwatch.server.store import Store
from rankwatch.server.store.availability import DatabaseOutage
from rankwatch.server.store.webhook_outbox import OutboxMessage
from rankwatch.server.worker import BackgroundService

_PERIOD_S = 0.25
_LASTING_OUTAGE_S = 3.0  # a shorter one loses nothing, and pages nobody
_MAX_OUTAGE_MESSAGES = 100


class Notifier(BackgroundService):
    def __init__(
        self, store: Store, counters: Counters, webhook: Webhook, dashboard_url: str
    ) -> None:
        self.counters = counters
        self._store = store
        self._webhook = webhook
        self._dashboard_url = dashboard_url
        self._announced: DatabaseOutage | None = None
        self._outage_queue: deque[OutboxMessage] = deque(maxlen=_MAX_OUTAGE_MESSAGES)
        self._outage_due_us = 0
        super().__init__("webhook")
        self._sender = OutboxSender(store.database, counters, NO_TEAM, self._stopping)
        store.has_own_webhook = True
        store.outbox_body = partial(describe, dashboard_url)

    def _run(self) -> None:
        repeat_rounds(self.send_due, _PERIOD_S, self._stopping)

    def send_due(self, now_us: Callable[[], int] = clock.now_us) -> None:
        self._report_outage(now_us())
        self._sender.send_due(lambda: self._webhook, now_us)

    def _report_outage(self, now_us: int) -> None:
        """Announce an outage's start and end. The queue is in memory, as the database is away."""
        outage, announced = self._store.database.availability.outage, self._announced
        if announced and (outage is None or outage.began_us != announced.began_us):
            self._announced = None
            self._queue_outage(announced, now_us, closed_us=now_us)
        elif not announced and outage and outage.lasted_s >= _LASTING_OUTAGE_S:
            self._announced = outage
            self._queue_outage(outage, now_us, closed_us=None)
        while self._outage_queue and now_us >= self._outage_due_us:
            message = self._outage_queue.popleft()
            if (pause_s := self._sender.try_once(self._webhook, message, now_us)) is not None:
                self._outage_queue.appendleft(replace(message, tries=message.tries + 1))
                self._outage_due_us = now_us + round(pause_s * 1e6)

    def _queue_outage(self, outage: DatabaseOutage, now_us: int, closed_us: int | None) -> None:
        body = describe_outage(self._dashboard_url, outage, closed_us)
        self._outage_queue.append(OutboxMessage(0, 0, 0, created_us=now_us, tries=1, body=body))
