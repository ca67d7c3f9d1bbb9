"""Jobs whose every time is known, and the API over a store, with a monitor that is run by hand."""

import asyncio
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import httpx

from rankwatch.cli.remote import job_path
from rankwatch.protocol.batch import Clock, encode_batch
from rankwatch.protocol.metadata import Metadata
from rankwatch.protocol.tables import EVENT_TIMES
from rankwatch.server import clock
from rankwatch.server.analysis import Limits, Verdict
from rankwatch.server.api.app import Application
from rankwatch.server.api.auth import Authorizer
from rankwatch.server.ingest.route import IngestRoute
from rankwatch.server.ingest.validate import validate_batch
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import EventCache
from rankwatch.server.monitor.loop import Monitor
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.retention import RetentionPolicy
from rankwatch.server.store import Job, Store
from tests.support.batches import Host, Row, deliver, event

SECOND_US = 1_000_000
NO_LIMITS = RetentionPolicy(keep_events_days=None, keep_jobs_days=None, max_bytes=None)


def new_monitor(store: Store, counters: Counters | None = None, **limits: float) -> Monitor:
    return Monitor(store, Limits(**limits), counters or Counters(), OutageDetector(), EventCache())


class Api:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.counters = Counters()
        self.monitor = new_monitor(store, self.counters)
        self._ingest = IngestRoute(store, Limits(), self.counters, OutageDetector(), EventCache())
        authorizer = Authorizer(allow_anonymous=True)  # its requests come through no socket
        self._app = Application(store, self.counters, self._ingest, Limits(), authorizer, NO_LIMITS)

    def close(self) -> None:
        self.monitor.leases.close()
        self._ingest.close()

    def request(
        self, method: str, path: str, body: bytes = b"", token: str = "", **params: Any
    ) -> httpx.Response:
        given = {name: value for name, value in params.items() if value is not None}
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        client = httpx.AsyncClient(transport=httpx.ASGITransport(self._app), trust_env=False)
        return asyncio.run(
            client.request(
                method, f"http://localhost{path}", params=given, content=body, headers=headers
            )
        )

    def get(self, path: str, **params: Any) -> Any:
        response = self.request("GET", path, **params)
        assert response.status_code == 200, response.text
        return response.json()


class Run:
    """Times count from `origin_us`. Each host's monotonic clock has a start of its own, and the
    server's estimate of the clock of host n is wrong by n times `skew_us`."""

    def __init__(
        self, api: Api, hosts: int, per_host: int = 1, *, skew_us: int = 0, age_s: int = 7200
    ) -> None:
        self.api = api
        self.name = f"job-{uuid.uuid4().hex[:12]}"
        self.size = hosts * per_host
        self.origin_us = (clock.now_us() - age_s * SECOND_US) // 512_000_000 * 512_000_000
        self.hosts = [
            Host(self.name, range(n * per_host, (n + 1) * per_host), self.size, name=f"node-{n}")
            for n in range(hosts)
        ]
        self.metadata: list[Metadata] = []
        self._skew_us = skew_us
        self._introduced = False

    def local_us(self, host: int, at_us: int) -> int:
        return at_us + (1 + host) * 1_000_000_007

    def report(self, at_us: int, events: Iterable[Row] = (), **state: Iterable[Row]) -> None:
        """Every host sends its share of the finished events and of the state's tables."""
        for batch in self._batches(at_us, list(events), state):
            deliver(self.api.store, batch)

    def play(self, events: Iterable[Row], period_us: int = SECOND_US, *, watch: bool = True) -> int:
        """Report events soon after they finish, under the monitor. Returns the time reached."""
        due: dict[int, list[Row]] = {}
        for row in events:
            due.setdefault((row["finished_us"] // period_us + 1) * period_us, []).append(row)
        for at_us in sorted(due):
            self.report(at_us, due[at_us])
            if watch:
                self.api.monitor.tick(self.origin_us + at_us)
        return max(due)

    def import_whole(self, at_us: int, events: Iterable[Row], verdict: Verdict) -> None:
        batches = self._batches(at_us, list(events), {})
        self.api.store.import_job([validate_batch(encode_batch(e)) for e in batches], verdict)

    def get(self, resource: str, **params: Any) -> Any:
        """Parameters that are times count from the origin."""
        for name in ("start_us", "end_us", "near_us"):
            if params.get(name) is not None:
                params[name] += self.origin_us
        return self.api.get(job_path(self.name, resource), **params)

    @property
    def job(self) -> Job:
        with self.api.store.reading() as reader:
            return reader.job(self.name)

    def _batches(self, at_us: int, events: list[Row], state: dict[str, Any]) -> Iterable[Any]:
        for number, host in enumerate(self.hosts):
            host.started_us = self.local_us(number, -SECOND_US)
            now_us = self.local_us(number, at_us)
            own = self._own(number, events)
            yield host.batch(
                *([own] if own else []),
                metadata=[*(() if self._introduced else host.introductions()), *self.metadata],
                clock=Clock(now_us, now_us, self.origin_us + at_us + number * self._skew_us),
                **{name: self._own(number, rows) for name, rows in state.items()},
            )
        self._introduced, self.metadata = True, []

    def _own(self, host: int, rows: Iterable[Row]) -> list[Row]:
        return [
            row | {name: self.local_us(host, row[name]) for name in EVENT_TIMES if row.get(name)}
            for row in rows
            if row["rank"] in self.hosts[host].ranks
        ]


def collective(
    seq: int, arrivals_us: Sequence[int] | dict[int, int], transfer_us: int, **fields: int
) -> list[Row]:
    """One collective, which all finish `transfer_us` after the last has arrived."""
    by_rank = arrivals_us if isinstance(arrivals_us, dict) else dict(enumerate(arrivals_us))
    end_us = max(by_rank.values()) + transfer_us
    return [
        event(rank, seq, at_us, finished_us=end_us, **fields) for rank, at_us in by_rank.items()
    ]


def steady(ranks: int, count: int, period_us: int, late_us: int, transfer_us: int) -> list[Row]:
    """Collectives for which the last rank is always late."""
    rows = []
    for index in range(count):
        at_us = 1 + index * period_us
        rows += collective(index + 1, [at_us] * (ranks - 1) + [at_us + late_us], transfer_us)
    return rows
