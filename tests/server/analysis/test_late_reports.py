"""No number of other operations hides a mismatch, and what cannot be compared is counted."""

import numpy as np
import pytest

from rankwatch.protocol import tables
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import Loss
from rankwatch.protocol.vocabulary import Dtype, Op, State
from rankwatch.server.analysis import Limits
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.matching import differences
from tests.server.analysis.scene import Scene, us


def finished(scene, ranks, seqs, op=Op.ALL_REDUCE):
    calls = np.zeros(len(ranks) * len(seqs), tables.EVENT)
    calls["rank"], calls["seq"] = np.tile(ranks, len(seqs)), np.repeat(seqs, len(ranks))
    calls["peer"] = calls["rank"] ^ 1 if op != Op.ALL_REDUCE else -1
    times = dict.fromkeys(("enqueued_us", "started_us", "finished_us"), us(scene.now))
    same = {"group": scene.world, "op": op, "dtype": Dtype.FLOAT32, "state": State.COMPLETED}
    for name, value in (same | times).items():
        calls[name] = value
    return calls


def report(scene, calls):
    scene.job_state.observe_events(Events.of(calls))
    scene.job_state.digest()


def test_one_wrong_message_is_found_among_many():
    scene, seqs = Scene(256), range(1, 201)
    report(scene, finished(scene, range(0, 256, 2), seqs, Op.SEND))
    receives = finished(scene, range(1, 256, 2), seqs, Op.RECV)
    receives["dtype"][5] = Dtype.INT32
    report(scene, receives)
    assert scene.wait(2).note == ""
    assert scene.history == [("mismatch", [10, 11], True)]


@pytest.fixture
def far_ahead(monkeypatch):
    """Ranks 0-55 report ten times the calls that can wait, and ranks 56-63 none."""
    monkeypatch.setattr(differences, "_MAX_PENDING_CALLS", 2800)

    def scene():
        made = Scene(64)
        for first in range(1, 501, 10):
            report(made, finished(made, range(56), range(first, first + 10)))
        return made

    return scene


@pytest.mark.parametrize("odd_seq", [None, 3, 499])
def test_a_host_that_reports_late_is_still_compared(far_ahead, odd_seq):
    scene = far_ahead()
    late = finished(scene, range(56, 64), range(1, 501))
    late["dtype"][(late["rank"] == 60) & (late["seq"] == odd_seq)] = Dtype.INT32
    report(scene, late)
    assert scene.wait(2).note == ""
    assert scene.history == ([("mismatch", [60], True)] if odd_seq else [])
    if odd_seq:
        assert scene.finding.seq == odd_seq
        assert "ranks 0-59 and 61-63 called" in scene.finding.summary


def test_collectives_that_are_given_up_on_are_counted(far_ahead, monkeypatch):
    monkeypatch.setattr(differences, "_MAX_SAMPLES", 100)
    count, rest = far_ahead().wait(1).note.split(" ", 1)
    assert 350 <= int(count) <= 400
    assert rest.startswith("operations were not compared")


@pytest.mark.parametrize(("tag", "note"), [(0, "90 operations were not"), (7, "")])
def test_so_are_messages_unless_their_numbers_never_pair_up(monkeypatch, tag, note):
    monkeypatch.setattr(differences, "_MAX_PENDING_CALLS", 10)
    scene = Scene(2)
    for seqs in (range(1, 91), range(91, 101)):
        sends = finished(scene, [0], seqs, Op.SEND)
        sends["tag"] = tag
        report(scene, sends)
    assert scene.wait(1).note[:22] == note


def test_a_hosts_losses_are_summed_by_cause():
    scene = Scene(3)
    scene.tell(*(Loss(rank, "disk", 600, "the disk is full") for rank in (0, 2)))
    assert scene.wait(1).note == "The disk is full (1,200 on ranks 0 and 2)."


def test_a_job_is_not_healthy_while_a_rank_with_gaps_stands_still():
    scene = Scene(3)
    scene.enter([0])
    scene.heartbeats[0]["incomplete"] = 1
    assert scene.wait(5).status == "healthy"
    assert scene.wait(6).status == "unknown"


def test_the_waits_of_hosts_that_report_at_different_moments_do_not_fill_the_graph():
    """Each host last reported just after it entered another collective."""
    scene = Scene(32)
    for rank in scene.ranks:
        calls = scene.enter(scene.ranks)
        scene.unheard = set(scene.ranks) - {rank}
        scene.report()
        scene.now += 0.01
        scene.finish(calls)
    context = Context(scene.job_state.snapshot(), us(scene.now), Limits())
    assert context.waits.seq.tolist() == [32]


def test_a_wait_that_its_peers_have_left_counts_once_it_lasts():
    scene = Scene(4)
    calls = scene.enter(scene.ranks)
    scene.finish(calls[:3])
    scene.enter(range(3))
    scene.wait(0.1)
    scene.wait(12)
    assert [culprits for _, culprits, _ in scene.history] == [[3]]
