"""Keeps the workers' numbers of connections even.

The kernel spreads new connections, but a host keeps its own for days. So a worker that was replaced
would stay nearly idle, if the others did not ask some of their hosts to connect again.
"""

import time

import numpy as np
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwatch.server.monitor.outage import is_overdue
from rankwatch.server.workers.shared_state import BACKGROUND

_PERIOD_S = 1.0
_SPARE_SHARE = 0.1  # a worker may have this much more than the mean, and some connections more
_SPARE_CONNECTIONS = 8


class Balancer:
    """Wraps a worker's application. It closes surplus connections after their next answer."""

    def __init__(self, app: ASGIApp, rows: np.ndarray, index: int) -> None:
        self._app = app
        self._own, self._workers = rows[index], rows[BACKGROUND + 1 :]
        self._excess = 0
        self._compared_s = 0.0

    def count(self, connections: int) -> None:
        """Record how many connections this worker has now."""
        self._own["connections"] = connections
        if time.monotonic() - self._compared_s < _PERIOD_S:
            return
        self._compared_s, mean = time.monotonic(), self._workers["connections"].mean()
        has_too_many = connections > mean * (1 + _SPARE_SHARE) + _SPARE_CONNECTIONS
        others_can_take_them = not is_overdue(self._workers["beat_s"].min())
        self._excess = int(connections - mean) if has_too_many and others_can_take_them else 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._excess:
            return await self._app(scope, receive, send)
        self._excess -= 1

        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        return await self._app(scope, receive, send_and_close)
