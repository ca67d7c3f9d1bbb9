"""Runs the API and the monitor until a signal, or until the job they were started for is over."""

import contextlib
import ctypes
import gc
import logging
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from rankwatch.server.alerts.notifier import Notifier
from rankwatch.server.alerts.team_notifier import TeamNotifier
from rankwatch.server.alerts.webhook import Webhook
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api.app import Application
from rankwatch.server.api.auth import Authorizer
from rankwatch.server.ingest.route import IngestRoute
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import EventCache
from rankwatch.server.monitor.loop import Monitor
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.retention import RetentionPolicy, RetentionWorker
from rankwatch.server.store import Store
from rankwatch.server.store.segments.health import HealthCheck
from rankwatch.server.store.segments.worker import ObjectWorker
from rankwatch.server.upkeep import Upkeep
from rankwatch.server.workers.balancer import Balancer
from rankwatch.server.workers.processes import run_processes

_IDLE_S = 2.0
_MAX_OPEN_FILES = 65536
_SWITCH_INTERVAL_S = 0.001  # a request takes the GIL back dozens of times, and waits each time
_YOUNG_OBJECTS = 50_000  # between collections; a transaction alone holds thousands
_MALLOC_OPTIONS = {-1: 64 << 20, -3: 32 << 20, -8: 1}  # trim and mmap thresholds, arenas


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: tuple[str, str] | None, outages: OutageDetector) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=30,
            timeout_graceful_shutdown=3,
            ssl_certfile=tls and tls[0],
            ssl_keyfile=tls and tls[1],
        )
        super().__init__(config)
        self._outages = outages

    async def on_tick(self, counter: int) -> bool:
        self._outages.beat()
        if isinstance(self.config.app, Balancer):
            self.config.app.count(len(self.server_state.connections))
        return await super().on_tick(counter)

    def stop_on_signals(self) -> None:
        # Uvicorn raises a signal again once it has shut down, which would skip our own clean-up.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)


def serve(
    listeners: Sequence[socket.socket],
    store: Store,
    limits: Limits,
    authorizer: Authorizer,
    exit_with_pid: int | None = None,
    *,
    retention: RetentionPolicy,
    webhook: Webhook | None = None,
    dashboard_url: str = "",  # for the links in the webhook's messages
    monitors: bool = True,
    tls: tuple[str, str] | None = None,  # the files of the certificate and its key
) -> None:
    """Serve one listener in this process, or several in a worker process each."""
    logging.basicConfig(format="rankwatch: %(message)s", level=logging.WARNING)
    _allow_many_connections()
    _keep_freed_memory()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(_YOUNG_OBJECTS)
    max_bytes = retention.max_bytes
    if store.database.reserve_file is not None:
        store.database.reserve_file.max_bytes = max_bytes
    cache = EventCache()  # a worker's stays empty, since it judges no job

    @contextlib.contextmanager
    def run_background(counters: Counters, outages: OutageDetector) -> Iterator[Monitor]:
        monitor, objects = Monitor(store, limits, counters, outages, cache), store.objects
        # They stop in the opposite order, so the notifiers send the monitor's last verdict.
        services = (
            Upkeep(store, outages, counters.incidents if len(listeners) > 1 else None),
            Notifier(store, counters, webhook, dashboard_url) if webhook else None,
            TeamNotifier(store, counters, dashboard_url),
            RetentionWorker(store, counters, retention),
            ObjectWorker(store.database, objects, counters, max_bytes) if objects else None,
            HealthCheck(store.database, objects) if objects else None,
            monitor if monitors else None,
        )
        with contextlib.ExitStack() as running:
            for service in filter(None, services):
                service.start()
                running.callback(service.stop)
            yield monitor

    def take_requests(
        listener: socket.socket,
        counters: Counters,
        outages: OutageDetector,
        balance: Callable[[ASGIApp], Balancer] | None = None,  # given to one of several workers
    ) -> None:
        ingest = IngestRoute(store, limits, counters, outages, cache)
        app = Application(store, counters, ingest, limits, authorizer, retention)
        server = _Server(balance(app) if balance else app, tls, outages)
        server.stop_on_signals()
        gc.freeze()  # full collections then skip the libraries' objects
        with contextlib.ExitStack() as running:
            if balance is None:
                monitor = running.enter_context(run_background(counters, outages))
                if exit_with_pid is not None:
                    arguments = (exit_with_pid, server, app, monitor)
                    threading.Thread(target=_exit_when_unused, args=arguments, daemon=True).start()
            elif store.objects is not None:
                health_check = HealthCheck(store.database, store.objects)
                health_check.start()
                running.callback(health_check.stop)
            running.callback(ingest.close)
            server.run([listener])

    if len(listeners) == 1:
        take_requests(listeners[0], Counters(), OutageDetector())
    else:
        gc.freeze()  # a collection would make each process copy the libraries' objects
        run_processes(listeners, store, take_requests, run_background)


def _allow_many_connections() -> None:
    """Raise the limit of open files, usually 1,024: each host keeps a connection open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _keep_freed_memory() -> None:
    """Have glibc keep freed arrays, which the kernel would otherwise clear for each reuse."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


def _exit_when_unused(pid: int, server: uvicorn.Server, app: Application, monitor: Monitor) -> None:
    while _is_running(pid):
        time.sleep(0.1)
    while monitor.has_live_jobs or time.monotonic() - app.last_request_s < _IDLE_S:
        time.sleep(0.1)
    server.should_exit = True


def _is_running(pid: int) -> bool:
    """Whether a process exists and is no zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return False
