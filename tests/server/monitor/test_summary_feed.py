"""A job that is analysed from summaries gets the figures and findings that its events give."""

import os
import random
from collections import defaultdict

import numpy as np
import pytest

from rankwatch.client.agent.export.summaries import StreamSummaries
from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.metadata import Group, Site
from rankwatch.protocol.vocabulary import Dtype, Flag, Op
from rankwatch.server.analysis import Limits
from rankwatch.server.analysis.matching import differences, summary_matcher
from rankwatch.server.ingest.handover import Handover
from rankwatch.server.ingest.validate import check_together, unpack
from rankwatch.server.monitor import matching_threads
from rankwatch.server.monitor.event_reader import EventCache
from rankwatch.server.monitor.loop import Monitor
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.rollups.cells import Cells
from rankwatch.server.rollups.parts import Transfers
from rankwatch.server.rollups.query import RollupQuery
from tests.support.batches import WORLD, event, heartbeat
from tests.support.history import SECOND_US, Run, collective

HOSTS, PER_HOST = 6, 3
RANKS = HOSTS * PER_HOST
STEP_US, REPORT_US = 200_000, 500_000
NONE = Transfers(*np.zeros((2, 0), np.int64))
MESSAGES = Site(22, "pipeline.py:9 in forward")


def training(steps, straggler=None):
    """Each step: a collective within each host, a message to the next host, and one of all."""
    rng, rows = random.Random(7), []
    for step in range(1, steps + 1):
        at_us = step * STEP_US
        rows += [event(rank, 0, at_us, op=Op.STEP, group=0, step=step) for rank in range(RANKS)]
        for host in range(HOSTS):
            ranks = range(host * PER_HOST, (host + 1) * PER_HOST)
            arrivals_us = {rank: at_us + 1000 + rng.randrange(3000) for rank in ranks}
            rows += collective(step, arrivals_us, 2000, group=100 + host, step=step)
        for sender in range(0, RANKS, 2 * PER_HOST):
            receiver, fields = sender + PER_HOST, {"site": MESSAGES.id, "step": step}
            ends_us = {end: at_us + 10_000 + rng.randrange(4000) for end in (sender, receiver)}
            send, receive = collective(step, ends_us, 1000, reduction=0, **fields)
            rows += [send | {"op": Op.SEND, "peer": receiver}]
            rows += [receive | {"op": Op.RECV, "peer": sender}]
        arrivals_us = [at_us + 60_000 + rng.randrange(3000) for _ in range(RANKS)]
        if straggler is not None:
            arrivals_us[straggler] += 80_000
        rows += collective(step, arrivals_us, 9000 + rng.randrange(2000), step=step)
    return rows


class SummarizedRun(Run):
    """`way` is how summaries reach the monitor. With "events", the job is not summarized."""

    def __init__(self, api, way):
        super().__init__(api, HOSTS, PER_HOST, skew_us=40_000)
        self.way, self.now_us = way, 0
        self.late_hosts, self._backlog = set(), []
        self._agents = defaultdict(lambda: StreamSummaries(is_wanted=way in ("memory", "store")))
        self.metadata = [MESSAGES]
        for host in range(HOSTS):
            members = f"{host * PER_HOST}-{(host + 1) * PER_HOST - 1}"
            self.metadata.append(Group(100 + host, f"tp{host}", members, "nccl"))
        self.restart()

    def restart(self):
        self.api.monitor.leases.close()
        limits = Limits(summarize_above_ranks=RANKS if self.way == "events" else 1)
        self._cache, api = EventCache(), self.api
        api.monitor = Monitor(api.store, limits, api.counters, OutageDetector(), self._cache)

    def run_until(self, until_us, rows):
        """Half of the hosts report a little earlier, so that a match's calls come apart."""
        while self.now_us < until_us:
            self.now_us += REPORT_US
            due = [row for row in rows if 0 < self.now_us - self._due_us(row) <= REPORT_US]
            beats = [heartbeat(rank, progress_us=1) for rank in range(RANKS)]
            batches = list(self._batches(self.now_us, due, {"heartbeats": beats}))
            self._backlog += list(enumerate(batches))
            self._ingest([each for host, each in self._backlog if host not in self.late_hosts])
            self._backlog = [each for each in self._backlog if each[0] in self.late_hosts]
            self.api.monitor.tick(self.origin_us + self.now_us)

    def finish(self):
        for later_s in (2, 4000, 4100):
            self.api.monitor.tick(self.origin_us + self.now_us + later_s * SECOND_US)
        assert self.job.settled
        assert self.api.counters.monitor_failures == 0

    def named(self, kind):
        findings = self.get("health")["findings"]
        return sorted(each["culprits"] for each in findings if each["kind"] == kind)

    def _due_us(self, row):
        return row["finished_us"] + 230_000 * (row["rank"] // PER_HOST % 2)

    def _ingest(self, batches):
        sent = [self._agents[each.origin.stream].add_to(each) for each in batches]
        unpacked = [unpack(encode_batch(each)) for each in sent]
        valid, decoded = check_together(unpacked, uses_summaries=self.way != "events")
        handover = Handover(self._cache if self.way != "store" else EventCache())
        handover.add(range(len(valid)), decoded)
        received = [(each, each.clock.sent_epoch_us) for each in valid]
        self.api.store.ingest(received, handover.take_results)
        handover.fill_cache()


def use_threads(monkeypatch):
    """As for a huge job on a machine with three cores: six shards, on three threads."""
    monkeypatch.setattr(summary_matcher, "_RANKS_A_SHARD", PER_HOST)
    monkeypatch.setattr(matching_threads, "_RANKS_A_THREAD", PER_HOST)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)


def figures(run):
    """What Performance and the heatmap say, from the rollups alone."""
    assert run.job.settled
    performance = run.get("performance")
    found = {f"ranks' {name}": column for name, column in performance["ranks"].items()}
    for site in performance["sites"]:
        names = ("calls", "bytes", "waiting_s", "transfer_s", "untimed_s")
        found[f"{site['op']} at {site['site']}"] = [site[name] for name in names]
    found["steps"] = [performance["step_ms"], len(performance["steps"]["step"])]
    with run.api.store.reading() as reader:
        parts = list(RollupQuery(reader, run.job).stored_parts(0, 0, 1 << 52, "cells", "transfers"))
    cells = Cells.merge([each for part in parts for each in part.cells])
    found["cells"] = cells.shares.sum(axis=(0, 2)).tolist()
    transfers = Transfers.merge([each for part in parts for each in part.transfers] or [NONE])
    return found, dict(zip(transfers.keys.tolist(), transfers.transfer_us.tolist(), strict=True))


def check_alike(summarized, expected):
    assert summarized[1] == expected[1]
    assert summarized[0].keys() == expected[0].keys()
    for name, values in expected[0].items():
        assert summarized[0][name] == pytest.approx(values, rel=0.02, abs=2e-4), name


@pytest.mark.parametrize("way", ["memory", "store", "blocks"])
def test_the_totals_and_the_straggler_are_those_of_the_events(each_api, way):
    rows, results = training(60, straggler=7), {}
    for each in ("events", way):
        run = SummarizedRun(each_api, each)
        run.run_until(13 * SECOND_US, rows)
        assert run.named("straggler") == [[7]]
        assert run.named("mismatch") == []
        run.finish()
        results[each] = figures(run)
    check_alike(results[way], results["events"])
    assert len(results[way][1]) == 60
    assert each_api.counters.rollup_events == 2 * len(rows)


def test_shards_on_threads_give_the_same_figures(api, monkeypatch):
    rows, results = training(60, straggler=7), []
    for is_sharded in (False, True):
        if is_sharded:
            use_threads(monkeypatch)
        run = SummarizedRun(api, "memory")
        run.run_until(13 * SECOND_US, rows)
        assert run.named("straggler") == [[7]]
        run.finish()
        results.append(figures(run))
        assert (api.counters.shards_cpu_s > 0) == is_sharded
    assert results[0] == results[1]


@pytest.mark.parametrize("way", ["memory", "store"])
def test_after_a_restart_each_operation_is_counted_once(api, way):
    rows, run = training(40), SummarizedRun(api, way)
    for until_s in (3, 5, 9):
        run.run_until(until_s * SECOND_US, rows)
        run.restart()
    run.finish()
    counted = sum(site["calls"] for site in run.get("performance")["sites"])
    assert counted == sum(row["op"] != Op.STEP for row in rows)


@pytest.mark.parametrize(("is_late", "is_sharded"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("wrong", "culprits"),
    [
        ({"rank": 4, "group": 101}, [4]),
        ({"rank": 4, "group": WORLD, "op": Op.ALL_REDUCE}, [4]),
        ({"rank": 3, "op": Op.RECV}, [0, 3]),
    ],
)
def test_one_wrong_call_is_named(api, monkeypatch, wrong, culprits, is_late, is_sharded):
    """The late host's peers make more calls than may wait for it."""
    monkeypatch.setattr(differences, "_MAX_PENDING_CALLS", 4000)
    if is_sharded:
        use_threads(monkeypatch)
    rows, run = training(120), SummarizedRun(api, "memory")
    (row,) = (row for row in rows if row.items() >= (wrong | {"seq": 12}).items())
    row["dtype"] = Dtype.INT32
    run.run_until(SECOND_US, rows)
    run.late_hosts = {1} if is_late else set()
    run.run_until((22 if is_late else 2) * SECOND_US, rows)
    assert run.named("mismatch") == []
    run.late_hosts = set()
    run.run_until(run.now_us + (REPORT_US if is_late else 2 * SECOND_US), rows)
    assert run.named("mismatch") == [culprits]
    assert "not compared" not in run.get("health")["note"]


def test_operations_whose_end_was_seen_late_are_not_taken_for_compute(api):
    rows = [
        row | {"flags": Flag.LATE_END}
        if (row["group"], row["op"]) == (WORLD, Op.ALL_REDUCE)
        else row
        for row in training(20)
    ]
    results = []
    for way in ("events", "memory"):
        run = SummarizedRun(api, way)
        run.run_until(5 * SECOND_US, rows)
        run.finish()
        results.append(figures(run))
    assert all(results[0][0]["ranks' untimed"])
    check_alike(*results[::-1])
