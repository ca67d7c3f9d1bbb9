"""When a job that has asked for it is ordered to die, and what its finding says afterwards."""

import signal

import pytest

from rankwatch.protocol.metadata import Ending, Error, HostKill, Process
from rankwatch.protocol.vocabulary import Activity, Dtype, Op, State
from rankwatch.server.analysis import JobState, Limits
from tests.server.analysis.scene import Scene, us

KILL_AFTER_S = 20
BUSY_UNTIL_S = 100  # half of the timeout


def asking(size=3, ranks=None, **options):
    scene = Scene(size, timeout_s=2 * BUSY_UNTIL_S, **options)
    for rank in scene.ranks if ranks is None else ranks:
        scene.tell(Process(rank, f"node{rank}", 100 + rank, 1, kill_after_s=KILL_AFTER_S))
    return scene


def stalled(**options):
    """Ranks 0 and 1 wait for rank 2. Returns the scene and their calls, as the finding opens."""
    scene = asking(**options)
    scene.finish(scene.enter(scene.ranks))
    calls = scene.enter([0, 1])
    while scene.wait(1).status != "hung":
        pass
    return scene, calls


def seconds_until_order(scene, limit_s):
    """None if no order comes in that time."""
    return next((s for s in range(1, limit_s + 1) if scene.wait(1).kill_order), None)


def prepare(scene, ranks):
    order = scene.verdict.kill_order
    scene.tell(*(HostKill(rank, order.id, stacks=1, dumps=1) for rank in ranks))
    return scene.wait(0.5).kill_order


def ordered_to_kill():
    scene, calls = stalled()
    assert seconds_until_order(scene, 60) == KILL_AFTER_S
    order = prepare(scene, scene.ranks)
    assert order.step == "kill"
    return scene, calls, order


def kill(scene, order, ranks):
    scene.tell(*(HostKill(rank, order.id, 1, 1, us(scene.now), [rank]) for rank in ranks))
    scene.end(ranks, signal=signal.SIGKILL)


def test_no_host_kills_before_every_host_has_sent_its_evidence():
    scene, _ = stalled()
    assert seconds_until_order(scene, 60) == KILL_AFTER_S
    assert scene.verdict.kill_order.reason.startswith("stall: Rank 2 on node2 is asleep")
    assert prepare(scene, [0, 1]).step == "prepare"
    assert prepare(scene, [2]).step == "kill"


def test_the_wait_for_a_hosts_evidence_is_bounded():
    scene, _ = stalled()
    seconds_until_order(scene, 60)
    prepare(scene, [0, 1])
    assert scene.wait(29).kill_order.step == "prepare"
    assert scene.wait(1).kill_order.step == "kill"


@pytest.mark.parametrize("ranks", [[], [0, 1]])
def test_every_rank_must_have_asked(ranks):
    scene, _ = stalled(ranks=ranks)
    assert seconds_until_order(scene, 60) is None


@pytest.mark.parametrize("column", ["step", "began_us", "progress_us"])
def test_any_move_of_any_rank_starts_the_wait_again(column):
    scene = asking(4)
    group = scene.group("1", [0, 1, 2])
    scene.enter([0, 1], group=group)
    assert (scene.wait(25).status, scene.verdict.kill_order) == ("hung", None)
    scene.heartbeats[3][column] = us(scene.now)
    assert seconds_until_order(scene, 60) == KILL_AFTER_S + 1


def test_a_recovery_withdraws_the_order_and_the_next_hang_waits_in_full():
    scene, calls, order = ordered_to_kill()
    scene.finish(calls + scene.enter([2]))
    assert (scene.wait(0.5).status, scene.verdict.kill_order) == ("healthy", None)
    scene.enter([0, 1])
    assert seconds_until_order(scene, 60) >= 10 + KILL_AFTER_S
    again = scene.verdict.kill_order
    assert (again.step, again.id != order.id) == ("prepare", True)


def test_a_culprit_that_begins_to_work_is_spared_for_as_long_as_it_is_busy():
    scene, _, _ = ordered_to_kill()
    scene.heartbeats[2]["activity"] = Activity.COMPUTING
    assert seconds_until_order(scene, BUSY_UNTIL_S - 40) is None
    assert scene.finding.kind == "busy"
    assert seconds_until_order(scene, 60)
    assert scene.finding.kind == "stall"


@pytest.mark.parametrize("rank", [0, 2])
def test_a_span_of_any_rank_is_granted_its_time(rank):
    scene = asking()
    scene.enter([0, 1])
    span = {"rank": rank, "op": Op.SPAN, "count": 100_000, "site": scene.site("save")}
    scene.open.append(span | {"enqueued_us": us(scene.now), "peer": -1})
    assert 100 + KILL_AFTER_S <= seconds_until_order(scene, 200) <= 102 + KILL_AFTER_S


@pytest.mark.parametrize("host", [0, 2])
def test_a_job_with_a_silent_host_is_never_killed(host):
    scene, _ = stalled()
    scene.unheard.add(host)
    assert seconds_until_order(scene, BUSY_UNTIL_S + 60) is None
    assert scene.verdict.status == "hung"


def test_a_job_with_a_host_that_never_reached_the_server_is_never_killed():
    scene = asking(4)
    scene.unheard.add(3)
    scene.finish(scene.enter([0, 1, 2]))
    scene.enter([0, 1], group=scene.group("1", [0, 1, 2]))
    assert seconds_until_order(scene, BUSY_UNTIL_S + 60) is None
    assert scene.history == [("stall", [2], True)]


@pytest.mark.parametrize(
    ("activity", "kills"), [(Activity.ASLEEP, True), (Activity.STOPPED, False)]
)
def test_a_stall_of_the_whole_job_is_killed_unless_it_is_suspended(activity, kills):
    scene = asking()
    scene.finish(scene.enter(scene.ranks))
    for rank in scene.ranks:
        scene.heartbeats[rank] |= {"activity": activity, "step": 5}
    assert bool(seconds_until_order(scene, 100)) == kills
    assert scene.history == [("stall", [0, 1, 2], True)]


def test_a_rank_that_is_not_fully_recorded_may_be_training():
    scene, _ = stalled()
    scene.heartbeats[0]["incomplete"] = 1
    assert seconds_until_order(scene, 60) is None


def test_old_reports_do_not_make_a_hang_last():
    scene, _ = stalled()
    for second in range(1, 100):
        scene.job_state.resume(us(scene.now + second))  # the server takes no batches
        verdict = scene.job_state.judge(us(scene.now + second))
        assert (verdict.status, verdict.kill_order) == ("hung", None)


def test_an_order_expires_with_the_reports_behind_it():
    scene, _, order = ordered_to_kill()
    assert order.expires_us == us(scene.now + 10)
    scene.job_state.resume(order.expires_us)
    assert scene.job_state.judge(order.expires_us).kill_order is None


def restart_server(scene):
    before = scene.job_state
    scene.job_state = JobState(len(scene.ranks), Limits(), scene.verdict.records, us(scene.now))
    snapshot = before.snapshot()
    scene.tell(*snapshot.groups.metadata, *snapshot.processes.values(), *snapshot.endings.values())


def test_a_restarted_server_waits_in_full_again():
    scene, _, _ = ordered_to_kill()
    restart_server(scene)
    assert seconds_until_order(scene, 60) == KILL_AFTER_S + 1


@pytest.mark.parametrize("blocks_at_first", [False, True])
def test_a_mismatch_that_the_job_has_passed_kills_nothing(blocks_at_first):
    scene = asking()
    calls = scene.enter([0, 1]) + scene.enter([2], dtype=Dtype.INT32)
    scene.wait(5 if blocks_at_first else 0.1)
    scene.finish(calls)
    assert seconds_until_order(scene, 60) is None
    assert scene.history == [("mismatch", [2], True)]


def test_a_mismatch_that_blocks_is_killed():
    scene = asking()
    scene.enter([0, 1])
    scene.enter([2], Op.BROADCAST)
    assert seconds_until_order(scene, 60) <= KILL_AFTER_S + 3


def test_a_long_shutdown_is_not_killed():
    scene = asking()
    scene.enter([1, 2], Op.DESTROY_GROUP)  # while rank 0 uploads the model
    assert seconds_until_order(scene, BUSY_UNTIL_S + 60) is None
    assert (scene.finding.kind, scene.finding.halts) == ("shutdown", True)


def test_a_finished_rank_gets_time_for_its_exit_handlers():
    scene = asking()
    scene.tell(Ending(2, script_ended_us=us(scene.now)))
    scene.enter([0, 1])
    assert seconds_until_order(scene, BUSY_UNTIL_S + 60) >= BUSY_UNTIL_S


@pytest.mark.parametrize(
    ("activity", "least_s"), [(Activity.ASLEEP, 0), (Activity.DOING_IO, BUSY_UNTIL_S)]
)
def test_a_dead_ranks_peers_are_killed_unless_one_is_saving(activity, least_s):
    scene = asking()
    scene.enter([0])
    scene.end([2], signal=signal.SIGSEGV)
    scene.heartbeats[1]["activity"] = activity
    assert 0 <= seconds_until_order(scene, 200) - least_s - KILL_AFTER_S <= 3
    assert scene.history[0] == ("dead_rank", [2], True)


def test_survivors_that_wait_for_nobody_are_left_alone():
    scene = asking()
    scene.end([2], signal=signal.SIGSEGV)
    assert seconds_until_order(scene, 60) is None
    assert scene.history == [("dead_rank", [2], True)]


@pytest.mark.parametrize(
    ("how", "least_s"), [("asleep", 60), ("loading", BUSY_UNTIL_S), ("unheard", BUSY_UNTIL_S)]
)
def test_a_rank_that_has_not_joined_gets_longer_if_it_may_be_working(how, least_s):
    scene = asking(ranks=[0, 1], connected=False)
    scene.enter([0, 1], Op.RENDEZVOUS)
    activity = Activity.DOING_IO if how == "loading" else Activity.ASLEEP
    scene.heartbeats[2] |= {"joined": 0, "activity": activity}
    scene.unheard |= {2} if how == "unheard" else set()
    assert 0 <= seconds_until_order(scene, 200) - least_s - KILL_AFTER_S <= 3
    assert scene.history == [("startup", [2], True)]


def test_the_finding_keeps_its_cause_and_records_the_kill():
    scene, calls, order = ordered_to_kill()
    before, killed_us = scene.finding, us(scene.now)
    kill(scene, order, [0])
    scene.finish(calls[1:], State.FAILED)
    assert scene.wait(1).kill_order.step == "finish"
    scene.end([1], error=Error("RuntimeError", "a handler's own failure"), code=1)
    kill(scene, order, [2])
    verdict = scene.wait(5)
    assert (verdict.status, verdict.ended, verdict.kill_order) == ("failed", True, None)
    assert scene.history == [("stall", [2], True)]
    assert scene.finding.summary == f"{before.summary} Then rankwatch killed the job."
    kill_evidence = {"at_us": killed_us, "after_s": 20, "ranks": [0, 2], "stacks": 3, "dumps": 3}
    assert scene.finding.evidence == before.evidence | {"kill": kill_evidence}

    restart_server(scene)
    scene.tell(*(HostKill(rank, order.id, 1, 1, killed_us, [rank]) for rank in (0, 2)))
    assert scene.wait(5).records[0].finding.summary == verdict.records[0].finding.summary
    assert scene.history == [("stall", [2], True)]


def test_peers_whose_errors_arrive_before_the_kill_does_are_not_blamed():
    scene, calls, order = ordered_to_kill()
    scene.unheard.add(0)
    scene.end([1], error=Error("ValueError", "raised by a handler"), code=1)
    scene.finish(calls[1:], State.FAILED)
    assert scene.wait(4).kill_order is None
    scene.unheard.clear()
    kill(scene, order, [0])
    scene.wait(1)
    assert scene.history == [("stall", [2], True)]


def test_the_order_to_finish_does_not_stand_for_ever():
    scene, _, order = ordered_to_kill()
    kill(scene, order, [0])
    assert scene.wait(59).kill_order.step == "finish"
    assert scene.wait(2).kill_order is None
