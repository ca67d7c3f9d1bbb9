"""Serves /metrics. No label holds a rank, host or call site, and only so many jobs get series."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, get_args

from fastapi import APIRouter, Request
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response

from rankwatch import __version__
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Status
from rankwatch.server.api.errors import documented
from rankwatch.server.api.process_metrics import ProcessesCollector
from rankwatch.server.api.queries.live_figures import LiveFigureCache, LiveFigures
from rankwatch.server.api.scope import TeamScope
from rankwatch.server.incidents import Reason
from rankwatch.server.metrics import Counters
from rankwatch.server.store import Store, UnavailableError
from rankwatch.server.store.metrics import DatabaseMetrics, JobMetrics, read_metrics

MAX_JOBS = 200
_RECENT_US = 3_600_000_000
_RUNNING = ("healthy", "degraded")
_JOB = "job_name"  # Prometheus gives every series a `job` label of its own

_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}

router = APIRouter()


@router.get("/metrics", tags=["server"], responses=_TEXT | documented(404, 422))
def metrics(request: Request, team: TeamScope) -> Response:
    """The server's own figures and each recent job's health, for Prometheus.

    A team gets only its jobs, since the server's figures count every team's.
    """
    registry = CollectorRegistry()
    state = request.app.state
    counters = state.counters.total()
    if not team:
        registry.register(ProcessesCollector(counters))
    registry.register(StoreCollector(state.store, counters, team, state.live_figures))
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(registry), headers={"Content-Type": content_type})


class StoreCollector(Collector):
    def __init__(
        self,
        store: Store,
        counters: Counters,
        team: str | None = None,
        live_figures: LiveFigureCache | None = None,
    ) -> None:
        self._live_figures = live_figures or LiveFigureCache()
        self._team = team
        self._counters = counters
        self._store = store

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("rankwatch_build", "The server's version.", {"version": __version__})
        if not self._team:
            yield from _of_this_server(self._counters)
            if (objects := self._store.objects) is not None:
                yield _gauge("object_store_up", "1 if it answers.", int(objects.outage is None))
                meaning = "1 if large jobs' events go there without passing through the database."
                yield _gauge("object_store_takes_uploads", meaning, int(objects.takes_uploads))
        try:
            stored = read_metrics(self._store, clock.now_us() - _RECENT_US, MAX_JOBS, self._team)
            running = [each.job for each in stored.jobs if each.status in _RUNNING]
            figures = self._live_figures.refresh(self._store, running)
        except UnavailableError:
            stored = None
        is_up = stored is not None and self._store.database.availability.outage is None
        yield _gauge("database_up", "1 if the database can be read and written.", int(is_up))
        if stored is not None:
            yield from _of_the_database(stored)
            yield from _of_each_job(stored.jobs)
            yield from _of_running_jobs(stored.jobs, figures)


def _of_this_server(counters: Counters) -> Iterator[Metric]:
    for each in fields(counters):
        if each.metadata:
            yield CounterMetricFamily(**each.metadata, value=getattr(counters, each.name))
    yield _gauge("ingest_queued_bytes", "Waiting for the database.", counters.queued_bytes)
    yield _gauge("monitor_jobs", "Jobs that this server judges.", counters.monitored_jobs)
    yield _gauge("monitor_round_seconds", "Of the last round of judging.", counters.monitor_round_s)
    if counters.monitor_round_ended_s:
        age_s = time.monotonic() - counters.monitor_round_ended_s
        yield _gauge("monitor_lag_seconds", "Since a round of judging last ended.", age_s)
    incidents = CounterMetricFamily(
        "rankwatch_incidents", "What the server refused, skipped or removed.", labels=["reason"]
    )
    totals = counters.incidents.totals
    for reason in get_args(Reason):
        incidents.add_metric([reason], totals[reason])
    yield incidents


def _of_the_database(stored: DatabaseMetrics) -> Iterator[Metric]:
    jobs = _gauge("jobs", "Jobs that reported in the last hour.")
    for status in get_args(Status):
        _add(jobs, {}, stored.by_status.get(status, 0), status=status)
    yield jobs
    omitted = sum(stored.by_status.values()) - len(stored.jobs)
    yield _gauge("jobs_omitted", f"Jobs beyond the {MAX_JOBS} that get series.", omitted)
    yield _gauge("webhook_waiting", "Messages still to be sent.", stored.waiting_messages)


def _of_each_job(jobs: list[JobMetrics]) -> list[GaugeMetricFamily]:
    status = _gauge("job_status", "1, with the job's status as a label.")
    ranks = _gauge("job_ranks", "The world size.")
    attempt = _gauge("job_attempt", "The attempt's number.")
    reported = _gauge("job_last_report_timestamp_seconds", "Of any host.")
    dropped = _gauge("job_dropped_events", "Events that the attempt has lost.")
    step = _gauge("job_step", "The furthest rank's step.")
    rate = _gauge("job_steps_per_second", "Over the last minute; 0 in a hang.")
    findings = _gauge("job_open_findings", "Open findings.")
    culprit = _gauge("job_culprit_rank", "The root cause's lowest culprit.")
    for each in jobs:
        job = each.job
        labels = _labels(each)
        _add(status, labels, 1, status=each.status)
        _add(ranks, labels, job.world_size)
        _add(attempt, labels, job.attempt)
        _add(reported, labels, job.updated_us / 1e6)
        _add(dropped, labels, each.dropped_events)
        if job.step is not None:
            _add(step, labels, job.step)
        if job.steps_per_s is not None and each.status == job.status != "finished":
            _add(rate, labels, job.steps_per_s)
        for kind, count in Counter(finding.kind for finding in each.findings).items():
            _add(findings, labels, count, kind=kind)
        if each.findings and (cause := each.findings[0]).culprits:
            _add(culprit, labels, cause.culprits[0], kind=cause.kind)
    return [status, ranks, attempt, reported, dropped, step, rate, findings, culprit]


def _of_running_jobs(jobs: list[JobMetrics], figures: dict[int, LiveFigures]) -> list[Metric]:
    share = _gauge("job_time_share", "Of the ranks' time in the last minute.")
    bandwidth = _gauge(
        "job_bus_bandwidth_bytes_per_second", "In the last minute, at the size that moved most."
    )
    for each in jobs:
        if own := figures.get(each.job.id):
            for part, value in own.shares.items():
                _add(share, _labels(each), value, part=part)
            for op, value in own.bus_bytes_per_s.items():
                _add(bandwidth, _labels(each), value, op=op)
    return [share, bandwidth]


def _labels(each: JobMetrics) -> dict[str, str]:
    job = each.job
    # Only an earlier attempt that runs beside the latest needs the label to tell them apart.
    labels = {_JOB: job.name} | ({} if each.is_latest else {"attempt": str(job.attempt)})
    return labels | ({"team": job.team} if job.team else {})


def _add(family: Metric, labels: dict[str, str], value: float, **more: str) -> None:
    family.add_sample(family.name, labels | more, value)


def _gauge(name: str, meaning: str, value: float | None = None) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"rankwatch_{name}", meaning, value)
