"""The rules for ranks on GPUs, whose hosts run ahead and spin."""

import pytest

from rankwatch.protocol.metadata import DeviceError, Error, Process
from rankwatch.protocol.vocabulary import Activity, DeviceFlag, Flag, LaneFlag, LaneKind, Op, State
from tests.server.analysis.scene import Scene, us

RUNNING = {"flags": Flag.DEVICE}
QUEUED = {"flags": Flag.DEVICE, "state": State.ENQUEUED, "started_us": 0}
UNAWAITED = {"flags": Flag.DEVICE | Flag.HANDLE}
CONNECTING = DeviceFlag.CONNECTING
BUILDING = DeviceFlag.CONNECTING | DeviceFlag.BUILDING


def stick(scene, ranks):
    """Their devices get work now, and do not finish it."""
    for rank in ranks:
        waiting = Activity.WAITING_FOR_DEVICE
        scene.heartbeats[rank] |= {"activity": waiting, "work": waiting, "worked_us": us(scene.now)}


def test_a_stuck_device_is_a_stall_although_its_host_spins():
    scene = Scene(3)
    scene.enter([0, 1], **RUNNING)
    stick(scene, [2])
    assert scene.wait(9).records == []
    assert scene.wait(2).status == "hung"
    assert scene.history == [("stall", [2], True)]


@pytest.mark.parametrize(
    ("versions", "call", "may_spin"),
    [
        ({}, RUNNING, True),
        ({"cupy": "14", "torch": "2"}, RUNNING, True),
        ({"torch": "2"}, RUNNING, False),
        ({}, {}, False),
    ],
)
def test_a_host_whose_device_is_not_probed_is_not_said_to_compute(versions, call, may_spin):
    scene = Scene(2)
    scene.tell(Process(1, "node", 7, us(1), versions=versions))
    scene.enter([0], **call)
    scene.heartbeats[1]["activity"] = Activity.COMPUTING
    scene.wait(11)
    assert scene.history == [("busy", [1], True)]
    assert ("is computing or waiting for its GPU" in scene.finding.summary) == may_spin
    assert ("hung kernel" in scene.finding.advice) == may_spin


def test_the_summary_has_the_first_queued_line_and_puts_no_rank_in_a_foreign_group():
    scene = Scene(4)
    pair = scene.group("1", [2, 3])
    scene.enter([3], group=pair, **RUNNING)
    scene.enter([2], group=pair, site="train.py:11 in main", **QUEUED)
    scene.wait(1)
    scene.enter([0, 1], **RUNNING)
    scene.enter([2, 3], **QUEUED)
    scene.wait(11)
    assert scene.history == [("stall", [2], True)]
    assert "has not started, the first at train.py:11 in main, and" in scene.finding.summary
    assert scene.finding.summary.endswith(" s, rank 3 in all_reduce #1 of group 1.")


def test_a_device_that_got_its_work_late_is_stuck_only_since_then():
    scene = Scene(2)
    scene.enter([0], **RUNNING)
    scene.wait(6)
    stick(scene, [1])
    assert scene.wait(9).records == []
    scene.wait(2)
    assert scene.history == [("stall", [1], True)]
    assert "waited 17 s" in scene.finding.summary


def test_a_device_that_keeps_finishing_work_is_busy():
    scene = Scene(2)
    scene.enter([0], **RUNNING)
    stick(scene, [1])
    for _ in range(4):
        scene.heartbeats[1] |= {"work": Activity.COMPUTING, "worked_us": us(scene.now)}
        scene.wait(7)
    assert scene.history == [("busy", [1], True)]


@pytest.mark.parametrize(
    ("stuck", "culprits", "words"),
    [
        ([0, 1, 2, 3], [0, 1, 2, 3], "Every rank's device has not finished"),
        ([2], [2], "The device of rank 2 on node2"),
        ([0, 1, 3], [2], "Rank 2 on node2 is asleep"),
    ],
)
def test_devices_that_are_stuck_outside_any_operation(stuck, culprits, words):
    scene = Scene(4)
    stick(scene, stuck)
    assert scene.wait(11).status == "hung"
    assert scene.history == [("stall", culprits, True)]
    assert words in scene.finding.summary


def test_a_waiter_that_comes_later_does_not_make_a_second_finding():
    scene = Scene(2)
    stick(scene, [1])
    scene.wait(11)
    scene.enter([0], **RUNNING)
    scene.wait(15)
    assert scene.history == [("stall", [1], True)]
    assert scene.finding.waiting == [0]


def test_a_rank_that_waits_inside_a_graph_passes_the_blame_on():
    scene = Scene(4)
    first, second, third = (scene.group(str(low + 1), [low, low + 1]) for low in range(3))
    replayed = RUNNING | {"device_flags": DeviceFlag.REPLAYED}
    scene.enter([0], group=first, **RUNNING)
    scene.enter([1, 2], group=second, **replayed)
    scene.enter([1], group=first, **QUEUED)
    scene.enter([2], group=third, **replayed)
    scene.wait(25)
    assert scene.history == [("stall", [3], True)]
    assert scene.finding.waiting == [0, 1, 2]


def test_a_cuda_error_is_the_death_of_its_rank_while_the_process_lives():
    scene = Scene(2)
    scene.enter([0], **RUNNING)
    scene.finish(calls := scene.enter([1], **RUNNING), State.UNKNOWN)
    scene.open.remove(calls[0])
    scene.tell(DeviceError(1, us(scene.now), "an illegal memory access was encountered"))
    assert scene.wait(25).status == "failed"
    assert scene.history == [("dead_rank", [1], True)]
    assert scene.finding.waiting == [0]
    assert "illegal memory access" in scene.finding.summary


def test_out_of_memory_inside_nccl_is_the_ranks_own_and_says_so():
    scene = Scene(2)
    scene.enter([0], **RUNNING)
    message = (
        "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\n"
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
        "Cuda failure 2 'out of memory'"
    )
    scene.end([1], error=Error("DistBackendError", message), code=1)
    scene.wait(3)
    assert scene.history == [("dead_rank", [1], True)]
    assert "Cuda failure 2 'out of memory'" in scene.finding.summary


def test_a_waiter_whose_events_are_not_read_is_not_blamed():
    scene = Scene(3)
    scene.enter([0], **RUNNING)
    scene.enter([1], device_flags=DeviceFlag.STALE, **QUEUED)
    scene.lane(1, scene.world)["started"] = 1  # as its agent says
    scene.wait(11)
    assert scene.history == [("stall", [2], True)]
    assert scene.finding.waiting == [0, 1]


def test_a_held_gil_does_not_hide_the_transport_where_events_are_read():
    scene = Scene(2)
    scene.enter(range(2), **RUNNING)
    for heartbeat in scene.heartbeats.values():
        heartbeat["activity"] = Activity.HOLDING_GIL
    scene.wait(11)
    assert scene.history == [("transport", [], True)]


def test_a_first_call_is_judged_as_start_up():
    scene = Scene(2)
    scene.enter(range(2), flags=Flag.DEVICE | Flag.WAITING, device_flags=BUILDING)
    verdict = scene.wait(59)
    assert (verdict.status, verdict.records) == ("starting", [])
    scene.wait(2)
    assert scene.history == [("startup", [], True)]


@pytest.mark.parametrize("absent", [[], [2]])
def test_a_first_batch_waits_for_every_member_and_not_for_its_peer(absent):
    scene = Scene(3)
    for rank in set(range(3)) - set(absent):
        scene.enter([rank], Op.SEND, peer=(rank + 1) % 2, device_flags=BUILDING, **RUNNING)
        scene.lane(rank, scene.world)["flags"] |= LaneFlag.JOINED
    scene.wait(20)
    assert scene.history == [("stall", absent, True)] * len(absent)


def test_a_split_waits_for_the_ranks_outside_the_new_group_too():
    scene = Scene(3)
    child = scene.group("1", [0, 1])
    scene.enter([0, 1], Op.CREATE_GROUP, group=child)
    scene.enter([0, 1], Op.CREATE_GROUP, seq=1)
    for rank in (0, 1):
        scene.lane(rank, scene.world, LaneKind.SPLIT)["entered"] = 1
    scene.wait(61)
    assert scene.history == [("startup", [2], True)]
    assert "split #1 of group 0" in scene.finding.summary


@pytest.mark.parametrize(
    "early",
    [
        UNAWAITED,
        RUNNING | {"device_flags": DeviceFlag.CONCURRENT | DeviceFlag.MAIN_STREAM_IDLE},
    ],
    ids=["handle", "side stream"],
)
def test_a_receive_that_its_rank_does_not_need_yet_is_no_deadlock(early):
    scene = Scene(2)
    scene.enter([1], Op.RECV, peer=0, **early)
    scene.enter([0], **RUNNING)
    scene.heartbeats[1]["activity"] = Activity.COMPUTING
    scene.wait(11)
    assert scene.history == [("busy", [1], True)]


@pytest.mark.parametrize(
    "on_host",
    [
        UNAWAITED | {"device_flags": DeviceFlag.PAIR | DeviceFlag.SYNCHRONIZING},
        QUEUED | {"device_flags": DeviceFlag.PAIR | CONNECTING},
    ],
    ids=["synchronize", "connect"],
)
def test_a_hosts_wait_does_not_hold_up_what_it_has_queued(on_host):
    scene = Scene(2)
    scene.enter([0], **RUNNING)
    scene.enter([1], **QUEUED)
    scene.enter([1], Op.RECV, peer=0, **on_host)
    assert scene.wait(9).records == []
    scene.wait(2)
    assert scene.history == [("stall", [1], True)]


def test_a_host_that_has_made_the_call_may_destroy_the_group():
    scene = Scene(2)
    scene.enter([0], **RUNNING)
    scene.enter([1], **QUEUED)
    scene.enter(range(2), Op.DESTROY_GROUP)
    assert scene.wait(9).records == []


def test_a_receive_of_another_size_is_a_mismatch_of_both_ends():
    scene = Scene(2)
    scene.finish(scene.enter([0], Op.SEND, peer=1, count=4, bytes=16, **RUNNING))
    scene.enter([1], Op.RECV, peer=0, count=8, bytes=32, **RUNNING)
    assert scene.wait(15).status == "hung"
    assert scene.history == [("mismatch", [0, 1], True)]


@pytest.mark.parametrize(("host_step_s", "found"), [(0.02, []), (0.06, [("straggler", [2], True)])])
def test_a_host_that_is_behind_costs_only_what_it_keeps_losing(host_step_s, found):
    """No host waits for its device. Rank 2 starts a second late."""
    scene, finished_s = Scene(3), 0.0
    for step in range(200):
        enqueued_s = [1 + 0.02 * step, 1 + 0.02 * step, 2 + host_step_s * step]
        scene.now = enqueued_s[2] + 0.001
        calls = []
        for rank, at_s in enumerate(enqueued_s):
            times = {"enqueued_us": us(at_s), "started_us": us(max(at_s, finished_s))}
            times["blocked_us"] = us(at_s)
            calls += scene.enter([rank], **RUNNING, **times)
        scene.finish(calls)
        finished_s = scene.now
    scene.wait(1)
    assert scene.history == found
