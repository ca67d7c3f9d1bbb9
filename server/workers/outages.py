"""Passes the workers' delays to the process that judges, so that they make no host silent."""

import contextlib
import socket
import time

import msgspec
import numpy as np

from rankwatch.server.monitor.outage import OutageDetector, is_overdue
from rankwatch.server.workers.shared_state import BACKGROUND

_FORWARD_S = 0.25
_STREAMS_A_MESSAGE = 64
_MAX_MESSAGE_BYTES = 1 << 17  # holds as many of the longest names
_MESSAGE = msgspec.msgpack.Decoder(tuple[str, list[str]])  # a team, and some of its streams


def create_channel() -> tuple[socket.socket, socket.socket]:
    """The workers' end and the judging end. Neither ever waits."""
    return socket.socketpair(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


class WorkerOutages(OutageDetector):
    """A worker's detector, which hands on what it records."""

    def __init__(self, rows: np.ndarray, index: int, channel: socket.socket) -> None:
        super().__init__()
        self._own, self._channel = rows[index], channel
        self._forwarded_s = 0.0
        self.interrupt()  # it may replace a worker, whose hosts must first connect again

    def interrupt(self) -> None:
        self._own["interrupted_s"] = time.monotonic()

    def beat(self) -> None:
        super().beat()
        now_s = self._own["beat_s"] = time.monotonic()
        if now_s - self._forwarded_s >= _FORWARD_S:
            self._forwarded_s = now_s
            self._forward()

    def _forward(self) -> None:
        for team, delayed in self.take_delayed_streams().items():
            self._own["behind_s"], streams = time.monotonic(), list(delayed)
            try:
                for start in range(0, len(streams), _STREAMS_A_MESSAGE):
                    some = streams[start : start + _STREAMS_A_MESSAGE]
                    self._channel.send(msgspec.msgpack.encode((team, some)))
            except OSError:  # the channel is full: so many hosts wait that all are excused
                self.interrupt()


class CombinedOutages(OutageDetector):
    """The detector of the process that judges, which speaks for all workers."""

    def __init__(self, rows: np.ndarray, channel: socket.socket) -> None:
        super().__init__()
        self._workers, self._channel = rows[BACKGROUND + 1 :], channel
        self._seen_s = 0.0

    def was_interrupted(self) -> bool:
        seen_s, self._seen_s = self._seen_s, self._workers["interrupted_s"].sum()
        return super().was_interrupted() or self._seen_s != seen_s or self._has_stalled_worker()

    def is_behind(self) -> bool:
        return self._has_stalled_worker() or not is_overdue(self._workers["behind_s"].max())

    def take_delayed_streams(self) -> dict[str, set[str]]:
        delayed: dict[str, set[str]] = {}
        with contextlib.suppress(BlockingIOError):
            while True:
                team, streams = _MESSAGE.decode(self._channel.recv(_MAX_MESSAGE_BYTES))
                delayed.setdefault(team, set()).update(streams)
        return delayed

    def _has_stalled_worker(self) -> bool:
        return is_overdue(self._workers["beat_s"].min())
