"""Sets up what each of a server's processes shares with the others, and runs them."""

import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial

from starlette.types import ASGIApp

from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.store import Store
from rankwatch.server.workers.balancer import Balancer
from rankwatch.server.workers.outages import CombinedOutages, WorkerOutages, create_channel
from rankwatch.server.workers.shared_state import (
    BACKGROUND,
    SharedAvailability,
    SharedCounters,
    create_rows,
)
from rankwatch.server.workers.supervisor import Supervisor

_BEAT_S = 0.1

TakeRequests = Callable[
    [socket.socket, Counters, OutageDetector, Callable[[ASGIApp], Balancer]], None
]
RunBackground = Callable[[Counters, OutageDetector], AbstractContextManager[object]]


def run_processes(
    listeners: Sequence[socket.socket],
    store: Store,
    take_requests: TakeRequests,
    run_background: RunBackground,
) -> None:
    """Run a worker for each listener, and one background process, until a signal.

    The listeners stay open here, so the connections of a dead worker wait for its replacement.
    """
    rows = create_rows(1 + len(listeners))
    workers_end, judging_end = create_channel()

    def close_listeners(kept: socket.socket | None = None) -> None:
        for listener in listeners:
            if listener is not kept:
                listener.close()

    def work(index: int) -> None:
        store.database.availability = SharedAvailability(rows, index)
        store.objects = store.objects and store.objects.reopened()
        counters = SharedCounters(rows, index)
        listener = None if index == BACKGROUND else listeners[index - 1]
        close_listeners(kept=listener)
        with closing(store):
            if listener is not None:
                outages = WorkerOutages(rows, index, workers_end)
                take_requests(
                    listener, counters, outages, partial(Balancer, rows=rows, index=index)
                )
                return
            signals: list[int] = []
            signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
            with run_background(counters, CombinedOutages(rows, judging_end)):
                while not signals:
                    rows["beat_s"][index] = time.monotonic()
                    time.sleep(_BEAT_S)

    if store.objects is not None:
        store.objects.close()  # each process opens its own
    store.database.prepare_to_fork()
    with workers_end, judging_end:
        Supervisor(rows, work).run(before_stopping=close_listeners)
