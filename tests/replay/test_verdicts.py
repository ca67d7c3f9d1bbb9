"""Every recorded job gets its right verdict, at each moment of its course."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from rankwatch.client.agent.export.summaries import StreamSummaries
from rankwatch.protocol.batch import encode_batch
from rankwatch.protocol.blocks import decode_blocks, encode_block
from rankwatch.protocol.metadata import Process
from rankwatch.protocol.tables import LOSS_REASONS
from rankwatch.server.analysis import JobState
from rankwatch.server.analysis.matching.summary_matcher import Arrived
from rankwatch.server.ingest.validate import check_together, unpack
from tests.demo import observing
from tests.nccl.observation import NcclObservation, check_verdict
from tests.replay.suites import SUITES, read_batches, recording_path

_PERIOD_US = 500_000  # as often as hosts report
_AFTER_LAST_BATCH_US = 1_500_000  # a proof must settle; far less than makes a host silent


class AsEvents:
    def observe(self, state, batch, offset_us, now_us):
        for _, block in batch.blocks:
            state.observe_events(decode_blocks([block]).shift_times(offset_us))

    def settle(self, state, now_us):
        pass


class AsSummaries:
    """As a large job's events arrive. Ranks 0 and 1 share an agent, and each other has its own."""

    def __init__(self):
        self._agents = defaultdict(lambda: StreamSummaries(is_wanted=True))
        self._is_waiting = False

    def observe(self, state, batch, offset_us, now_us):
        events = decode_blocks([block for _, block in batch.blocks]).table()
        for host in range(1, max(batch.origin.world_size, 2)):
            own = events[events["rank"].clip(1) == host]
            blocks = [(batch.clock.taken_us, encode_block(own))] if len(own) else []
            sent = self._agents[host].add_to(replace(batch, blocks=blocks))
            if blocks:
                unpacked = unpack(encode_batch(sent))
                joined = check_together([unpacked], uses_summaries=True)[1]
                summary = joined.shift_times(np.array([offset_us]))
                state.observe_summaries([Arrived([summary], 0)], now_us)
                self._is_waiting = True

    def settle(self, state, now_us):
        if self._is_waiting:
            self._is_waiting = state.settle_summaries(now_us - _PERIOD_US).is_waiting


each_form = pytest.mark.parametrize("form", [AsEvents, AsSummaries])


def verdicts(batches, limits, form):
    """Feeds the batches to the analysis as a server would, and yields a verdict each period."""
    now_us = batches[0].clock.sent_epoch_us
    end_us = batches[-1].clock.sent_epoch_us + _AFTER_LAST_BATCH_US
    state = JobState(batches[0].origin.world_size, limits, (), now_us)
    queue = batches[::-1]
    while now_us <= end_us:
        while queue and queue[-1].clock.sent_epoch_us <= now_us:
            batch = queue.pop()
            origin, clock = batch.origin, batch.clock
            offset_us = clock.sent_epoch_us - clock.sent_us
            state.observe_host(
                origin.stream, origin.host, batch.state, clock.taken_us, offset_us, batch.behind
            )
            state.observe_metadata(batch.metadata, offset_us)
            form.observe(state, batch, offset_us, now_us)
        form.settle(state, now_us)
        yield (verdict := state.judge(now_us))
        if verdict.ended and not queue:
            return
        now_us += _PERIOD_US


def replayed(suite, name, form=AsEvents):
    """All that the analysis said of the job, in the form in which the live tests collect it."""
    path = recording_path(suite, name)
    python = ".venv-nccl/bin/python" if suite != "zoo" else ".venv/bin/python"
    assert path.exists(), f"record it with: {python} -m tests.replay.record {suite} {name}"
    batches = read_batches(path)
    processes = [each for batch in batches for each in batch.metadata if isinstance(each, Process)]
    heartbeats = {batch.origin: batch.state.heartbeats for batch in batches}.values()
    constant = {
        "attempts": len({batch.origin.launch for batch in batches}),
        "dropped_events": sum(rows[loss].sum() for rows in heartbeats for loss in LOSS_REASONS),
    }
    seen = NcclObservation(hook=next(each.hook for each in processes if each.joined))
    for verdict in verdicts(batches, SUITES[suite].limits, form()):
        findings = [{**vars(each.finding), "open": each.open} for each in verdict.records]
        health = {"status": verdict.status, "note": verdict.note, "findings": findings}
        seen.note(json.loads(json.dumps(health)) | constant)
    return seen


@each_form
@pytest.mark.parametrize("name", SUITES["zoo"].jobs)
def test_zoo(name, form):
    observing.check(SUITES["zoo"].jobs[name], replayed("zoo", name, form))


@each_form
@pytest.mark.parametrize("name", SUITES["nccl"].jobs)
def test_nccl(name, form):
    check_verdict(SUITES["nccl"].jobs[name], replayed("nccl", name, form))


@each_form
@pytest.mark.parametrize("name", SUITES["plugin"].jobs)
def test_plugin(name, form):
    case = SUITES["plugin"].jobs[name]
    assert replayed("plugin", name, form).said == {(case.kind, tuple(case.culprits))}


@pytest.mark.parametrize("suite", SUITES)
def test_no_recording_outlives_its_job(suite):
    expected = {recording_path(suite, name) for name in SUITES[suite].jobs}
    assert set(recording_path(suite, "any").parent.iterdir()) <= expected
