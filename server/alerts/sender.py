"""Sends one webhook's messages from the outbox, and retries those that fail."""

import json
import logging
import threading
from collections.abc import Callable

from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server import clock
from rankwatch.server.alerts.webhook import PostError, Webhook
from rankwatch.server.metrics import Counters
from rankwatch.server.store import UnavailableError
from rankwatch.server.store.database import Database
from rankwatch.server.store.webhook_outbox import OutboxMessage, claim_message, finish_try

MAX_TRIES = 10  # 1 s apart at first and twice as far each time: 8.5 minutes in all
_LONGEST_PAUSE_S = 300
_CLAIM_US = 60_000_000  # if we die in a try, another replica repeats it after this
_STALE_US = 86_400_000_000  # left from a time when no server had the webhook

_log = logging.getLogger("rankwatch")
_counting = threading.Lock()  # each webhook has a thread of its own


def try_round(send: Callable[[], None]) -> None:
    """Run one round of sending, whose failure must not end its thread."""
    try:
        send()
    except UnavailableError:
        pass  # the monitor says so, and the messages stay due
    except Exception:
        _log.exception("cannot send a message; this is a bug in rankwatch")


def repeat_rounds(send: Callable[[], None], period_s: float, stopping: threading.Event) -> None:
    while not stopping.wait(period_s):
        try_round(send)
    try_round(send)  # for the monitor's last verdict


class OutboxSender:
    """Sends a team's messages, or with NO_TEAM the server's. One thread at a time may use it."""

    def __init__(
        self, database: Database, counters: Counters, team: str, stopping: threading.Event
    ) -> None:
        self._database = database
        self._counters = counters
        self._team = team
        self._stopping = stopping
        self._name = "the webhook" if team == NO_TEAM else f"the webhook of team {team}"
        self._unsaved_try: tuple[OutboxMessage, int | None] | None = None

    def send_due(
        self,
        current_webhook: Callable[[], Webhook | None],
        now_us: Callable[[], int] = clock.now_us,
    ) -> None:
        pause_s = None
        while True:
            # Kept across an outage of the database, or a sent message would be sent again.
            if self._unsaved_try is not None:
                finish_try(self._database, *self._unsaved_try)
                self._unsaved_try = None
            if pause_s is not None and self._stopping.is_set():
                return  # the receiver is away; the rest can wait
            message = claim_message(self._database, now_us(), now_us() + _CLAIM_US, self._team)
            if message is None:
                return
            webhook = current_webhook()
            pause_s = self.try_once(webhook, message, now_us()) if webhook else None
            due_us = None if pause_s is None else now_us() + round(pause_s * 1e6)
            self._unsaved_try = message, due_us

    def try_once(self, webhook: Webhook, message: OutboxMessage, now_us: int) -> float | None:
        """Post a message. Returns the seconds until its next try, or None if there is none."""
        try:
            if message.tries > MAX_TRIES or now_us - message.created_us > _STALE_US:
                raise PostError("too late", final=True)
            webhook.post(json.loads(message.body))
        except PostError as error:
            with _counting:
                return self._after_failure(message, error)
        with _counting:
            self._counters.webhook_sent += 1
        return None

    def _after_failure(self, message: OutboxMessage, error: PostError) -> float | None:
        counters = self._counters
        if error.final or message.tries >= MAX_TRIES:
            counters.webhook_given_up += 1
            counters.incidents.add(message.job_id, "webhook_given_up", detail=str(error))
            _log.warning("%s failed (%s); a message is given up", self._name, error)
            return None
        counters.webhook_retried += 1
        if message.tries == 1:
            _log.warning("%s failed (%s); retrying", self._name, error)
        return min(max(2.0 ** (message.tries - 1), error.retry_after_s), _LONGEST_PAUSE_S)
