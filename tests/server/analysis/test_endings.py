"""Who failed first, and how findings open, change and close."""

import signal

import pytest

from rankwatch.protocol.metadata import Ending, Error, Handling
from rankwatch.protocol.vocabulary import Activity, Flag, Op, State
from rankwatch.server.analysis import JobState, Limits
from tests.server.analysis.scene import Scene, us

CLOSED = Error("RuntimeError", "[gloo/transport/tcp/pair.cc:537] Connection closed by peer")
TIMED_OUT = Error("RuntimeError", "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting")
OWN = Error("ValueError", "bad batch", "train.py:20 in load")


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"signal": signal.SIGKILL}, "was killed by SIGKILL"),
        ({"signal": signal.SIGTERM}, "was killed by SIGTERM"),
        ({"signal": signal.SIGSEGV}, "was killed by SIGSEGV"),
        ({"error": OWN, "code": 1}, "raised ValueError (bad batch) at train.py:20 in load"),
        ({"code": 3}, "exited with status 3"),
        ({"code": 0, "exit_site": "train.py:8 in main"}, "ended early at train.py:8 in main"),
        ({"script_ended": False}, "ended without a word"),
    ],
)
def test_the_first_to_fail_is_blamed_and_not_those_that_follow(how, said):
    scene = Scene(4)
    calls = scene.enter([0, 1, 3])
    scene.end([2], **how)
    scene.now += 0.01
    scene.finish(calls[:2], State.FAILED)
    scene.now += 0.1
    scene.end([0], error=CLOSED, code=1)
    scene.end([1, 3], signal=signal.SIGTERM)
    assert scene.wait(30).status == "failed"
    assert scene.history == [("dead_rank", [2], True)]
    assert f"Rank 2 on node2 {said}" in scene.finding.summary


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "points at the hardware"),
        ("CUDA error: device-side assert triggered", "points at the program"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error", "/dev/shm"),
        ("bad batch", "Fix that exception"),
    ],
)
def test_a_known_error_gets_its_own_advice(message, advice):
    scene = Scene(2)
    scene.enter([0])
    scene.end([1], error=Error("RuntimeError", message), code=1)
    scene.wait(2)
    assert advice in scene.finding.advice


@pytest.mark.parametrize(("code", "history"), [(1, []), (3, [("dead_rank", [0, 1], True)])])
def test_status_1_in_a_worker_is_rays_way_to_stop_it(code, history):
    scene = Scene(2)
    scene.end([0, 1], script_ended=False, code=code, in_worker=True)
    assert scene.wait(30).status == "failed"
    assert scene.history == history


def test_workers_that_left_in_good_order_while_they_trained_have_not_finished():
    scene = Scene(2)
    scene.end([0, 1], code=0, in_worker=True, interrupted=True)
    assert (scene.wait(30).status, scene.history) == ("failed", [])


def test_a_rank_whose_clean_up_killed_its_peers_first_is_still_the_cause():
    scene = Scene(2)
    calls = scene.enter([0])
    scene.tell(Handling(1, us(scene.now), OWN))
    scene.finish(scene.enter([1], Op.DESTROY_GROUP))
    scene.now += 0.01
    scene.finish(calls, State.FAILED)
    scene.end([0], error=CLOSED, code=1)
    scene.wait(0.1)
    scene.end([1], signal=signal.SIGTERM)
    scene.wait(2)
    assert scene.history == [("dead_rank", [1], True)]
    assert "ValueError" in scene.finding.summary


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_cancelled_has_no_culprit(number):
    scene = Scene(3)
    scene.enter([0, 1])
    scene.wait(1)
    scene.end(range(3), signal=number)
    verdict = scene.wait(30)
    assert (verdict.status, verdict.records, verdict.ended) == ("failed", [], True)
    assert "stopped from outside" in verdict.note


@pytest.mark.parametrize("comes_late", [False, True])
def test_a_timeout_shorter_than_hang_after_blames_the_absent_rank(comes_late):
    scene = Scene(3, timeout_s=4)
    calls = scene.enter([0, 1])
    scene.wait(4)
    scene.finish(calls, State.FAILED, Flag.TIMED_OUT)
    scene.end([0, 1], error=TIMED_OUT, code=1)
    scene.now += 0.3
    if comes_late:
        scene.finish(scene.enter([2]), State.FAILED)
    scene.end([2], **({"error": CLOSED, "code": 1} if comes_late else {"signal": signal.SIGTERM}))
    assert scene.wait(3).status == "failed"
    assert scene.history == [("stall", [2], True)]


def test_a_stall_closes_on_recovery_and_the_next_is_a_new_finding():
    scene = Scene(2)
    calls = scene.enter([0])
    scene.wait(15)
    scene.finish(calls + scene.enter([1]))
    assert scene.wait(1).status == "healthy"
    scene.enter([0])
    verdict = scene.wait(15)
    assert [(record.id, record.open) for record in verdict.records] == [(2, True), (1, False)]
    assert (verdict.records[1].opened_us, verdict.records[1].closed_us) == (us(11), us(17))


def test_a_busy_rank_that_falls_asleep_and_is_killed_is_one_finding():
    scene = Scene(2)
    scene.enter([0])
    scene.heartbeats[1]["activity"] = Activity.DOING_IO
    assert scene.wait(100).status == "degraded"
    assert scene.history == [("busy", [1], True)]
    scene.heartbeats[1]["activity"] = Activity.ASLEEP
    scene.wait(6)
    assert scene.history == [("stall", [1], True)]
    scene.end([1], signal=signal.SIGKILL)
    scene.wait(2)
    assert scene.history == [("stall", [1], True)]


@pytest.mark.slow
def test_busy_becomes_a_stall_only_much_later():
    scene = Scene(2)
    scene.enter([0])
    scene.heartbeats[1]["activity"] = Activity.COMPUTING
    assert scene.wait(599).status == "degraded"
    scene.wait(2)
    assert scene.history == [("stall", [1], True)]


def test_killing_a_hung_job_rank_by_rank_keeps_the_verdict():
    scene = Scene(3)
    calls = scene.enter([0, 1])
    scene.wait(15)
    scene.end([0], signal=signal.SIGKILL)
    scene.finish(calls[1:], State.FAILED)
    scene.wait(3)
    scene.end([1], error=CLOSED, code=1)
    scene.end([2], signal=signal.SIGKILL)
    assert scene.wait(3).status == "failed"
    assert scene.history == [("stall", [2], True)]


def test_a_hang_has_not_recovered_because_its_host_fell_silent():
    scene = Scene(2)
    scene.enter([0])
    scene.wait(15)
    scene.unheard = {0, 1}
    assert scene.wait(30).status == "hung"
    assert scene.history == [("stall", [1], True), ("silent", [], True)]


def end_with_container(scene, ranks, **how):
    """The scripts' ends are reported, and then the agents are killed before any exit."""
    scene.tell(*(Ending(rank, us(scene.now), **how) for rank in ranks))
    scene.report()
    scene.unheard |= set(ranks)


def test_hosts_that_fall_silent_after_their_scripts_ended_have_finished():
    scene = Scene(2)
    scene.finish(scene.enter([0, 1]))
    end_with_container(scene, [0])
    assert scene.wait(30).status == "healthy"
    end_with_container(scene, [1])
    verdict = scene.wait(12)
    assert (verdict.status, verdict.ended, scene.history) == ("finished", True, [])


@pytest.mark.parametrize("how", [{"error": OWN}, {"code": 3}, {"exit_site": "train.py:8 in main"}])
def test_a_rank_that_takes_its_container_down_is_dead_and_not_silent(how):
    scene = Scene(3)
    scene.enter([0, 1])
    end_with_container(scene, [2], **how)
    scene.wait(30)
    assert scene.history == [("dead_rank", [2], True)]


def test_a_host_that_falls_silent_beside_one_that_has_finished_is_still_silent():
    scene = Scene(2)
    scene.finish(scene.enter([0, 1]))
    end_with_container(scene, [0])
    scene.unheard.add(1)
    assert scene.wait(30).status == "unknown"
    assert scene.finding.evidence["hosts"] == ["node1"]


def test_a_restarted_server_goes_on_with_the_stored_finding():
    scene = Scene(2)
    scene.enter([0])
    before = scene.wait(15).records
    scene.job_state = JobState(2, Limits(), before, us(scene.now))
    scene.group("0", range(2))
    (after,) = scene.wait(1).records
    assert (after.id, after.opened_us, after.open) == (1, before[0].opened_us, True)


def test_a_job_that_ends_without_destroying_its_group_has_finished():
    scene = Scene(2)
    scene.finish(scene.enter([0, 1]))
    scene.end([0], code=0)
    assert scene.wait(100).status == "healthy"
    scene.end([1], code=0)
    verdict = scene.wait(1)
    assert (verdict.status, verdict.records, verdict.ended) == ("finished", [], True)


def test_ranks_that_exit_from_a_handler_before_we_see_their_failure_are_victims():
    scene = Scene(4)
    scene.enter([0, 2, 3], flags=0)
    scene.end([1], script_ended=False, code=1)
    scene.now += 0.002
    scene.end([0, 2, 3], script_ended=False, code=1)
    scene.wait(2)
    assert scene.history == [("dead_rank", [1], True)]


def test_a_rank_that_vanishes_inside_a_collective_has_not_finished():
    scene = Scene(2)
    scene.enter([0])
    scene.end([0], script_ended=False)
    assert scene.wait(2).status == "failed"
    assert scene.history == [("dead_rank", [0], True)]


def test_ranks_whose_handler_turns_the_launchers_stop_into_an_exit_are_not_blamed():
    scene = Scene(3)
    scene.end([1], error=OWN, code=1)
    scene.wait(0.1)
    scene.end([0, 2], code=1, exit_site="train.py:5 in on_sigterm")
    scene.wait(2)
    assert scene.history == [("dead_rank", [1], True)]


def test_a_rank_stopped_alone_is_blamed_though_another_finished_earlier():
    scene = Scene(3)
    pair = scene.group("1", [1, 2])
    scene.end([0], code=0)
    scene.wait(20)
    calls = scene.enter([1], group=pair)
    scene.end([2], signal=signal.SIGTERM)
    scene.finish(calls, State.FAILED)
    scene.wait(0.2)
    scene.end([1], error=CLOSED, code=1)
    scene.wait(2)
    assert scene.history == [("dead_rank", [2], True)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGABRT])
def test_killing_a_hung_rank_leaves_its_stall_the_verdict(number):
    scene = Scene(3)
    calls = scene.enter([0, 2])
    scene.wait(11)
    advice = scene.finding.advice
    scene.end([1], signal=number)
    scene.wait(0.1)
    scene.finish(calls, State.FAILED)
    scene.end([0, 2], error=Error("RuntimeError", "gloo/transport: Connection closed"), code=1)
    assert scene.wait(3).status == "failed"
    assert scene.history == [("stall", [1], True)]
    assert scene.finding.summary.endswith(f"Then rank 1 was killed by {number.name}.")
    assert scene.finding.advice == advice


def test_a_hung_ranks_own_exception_is_news():
    scene = Scene(3)
    scene.enter([0, 2])
    scene.wait(11)
    scene.end([1], error=Error("RuntimeError", "DataLoader timed out"), code=1)
    scene.wait(3)
    assert scene.history == [("dead_rank", [1], True)]
