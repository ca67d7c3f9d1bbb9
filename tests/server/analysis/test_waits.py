"""Wait chains: who is at their end, and when nobody is."""

import pytest

from rankwatch.protocol.metadata import Process, Stack
from rankwatch.protocol.vocabulary import Activity, DeviceFlag, Flag, Op, State
from tests.server.analysis.scene import Scene, us


def test_a_stall_waits_for_hang_after_and_then_names_host_line_and_timeout():
    scene = Scene(4)
    scene.enter([0, 1, 3])
    assert scene.wait(9.5).status == "healthy"
    scene.tell(Stack(2, us(6), "py-spy", ["/x/train.py:41 in load"], "train.py:41 in load"))
    assert scene.wait(0.5).status == "hung"
    finding = scene.finding
    assert finding.summary == (
        "Rank 2 on node2 is asleep at train.py:41 in load, "
        "and ranks 0, 1 and 3 have waited 10 s in all_reduce #1 of group 0."
    )
    assert (finding.culprits, finding.waiting) == ([2], [0, 1, 3])
    assert (finding.group, finding.seq, finding.op) == ("0", 1, "all_reduce")
    assert finding.evidence["timeout_in_s"] == 1790


def test_a_stack_from_before_the_last_progress_is_not_the_line_to_blame():
    scene = Scene(2)
    scene.tell(Stack(1, us(0.5), "py-spy", ["old"], "old.py:1 in old"))
    scene.enter([0])
    scene.wait(11)
    assert scene.finding.evidence["ranks"][0]["site"] is None


def test_a_chain_of_receives_is_followed_to_its_end():
    scene = Scene(40)
    for rank in range(39):
        scene.enter([rank], Op.RECV, peer=rank + 1)
    scene.wait(11)
    assert scene.history == [("stall", [39], True)]
    assert scene.finding.waiting == list(range(39))


def test_a_rank_that_communicates_elsewhere_is_not_stalled():
    scene = Scene(3)
    pair = scene.group("1", [1, 2])
    scene.enter([0], Op.RECV, peer=1)
    for _ in range(30):
        calls = scene.enter([1, 2], group=pair)
        scene.wait(1)
        scene.finish(calls)
    assert scene.history == []


def test_a_handle_that_nobody_waits_on_yet_is_no_wait():
    scene = Scene(2)
    scene.enter([0], Op.RECV, peer=1, flags=Flag.HANDLE, blocked_us=0)
    assert scene.wait(60).records == []


def test_listener_threads_are_no_deadlock_while_all_ranks_load():
    scene = Scene(2)
    scene.enter([0], Op.RECV, peer=1)
    scene.enter([1], Op.RECV, peer=0)
    scene.now += 0.1
    scene.finish(scene.enter([0, 1]))
    assert scene.wait(60).records == []


def test_a_receive_from_anyone_is_no_cycle_while_one_sender_is_free():
    scene = Scene(3)
    scene.enter([0], Op.RECV)
    scene.enter([1], Op.RECV, peer=0)
    scene.wait(11)
    assert scene.history == [("stall", [2], True)]


def test_different_tags_are_a_deadlock_and_not_the_transport():
    scene = Scene(2)
    scene.enter([0], Op.SEND, peer=1, tag=1)
    scene.enter([1], Op.RECV, peer=0, tag=2)
    scene.wait(2)
    assert scene.history == [("deadlock", [0, 1], True)]


@pytest.mark.parametrize(("others_did_their_pair", "culprit"), [(True, 3), (False, 2)])
def test_the_majoritys_order_decides_a_deadlock_not_the_crowd(others_did_their_pair, culprit):
    scene = Scene(4)
    first_pair, second_pair = scene.group("1", [0, 1]), scene.group("2", [2, 3])
    if others_did_their_pair:
        scene.finish(scene.enter([0, 1], group=first_pair))
    scene.enter([0, 1, 3])
    scene.enter([2], group=second_pair)
    scene.wait(2)
    assert scene.history == [("deadlock", [culprit], True)]


def test_everyone_inside_is_the_transport():
    scene = Scene(3)
    scene.enter([0, 1, 2])
    scene.wait(11)
    assert scene.history == [("transport", [], True)]


def test_a_rank_stopped_inside_the_collective_is_blamed_and_not_the_transport():
    scene = Scene(3)
    scene.enter([0, 1, 2])
    scene.heartbeats[1]["activity"] = Activity.STOPPED
    scene.wait(11)
    assert scene.history == [("stall", [1], True)]


def test_an_inferred_wait_that_the_poller_cannot_check_is_no_hang():
    scene = Scene(3)
    calls = scene.enter([0, 1, 2], flags=0)
    scene.finish(calls[:2])
    scene.heartbeats[2]["activity"] = Activity.HOLDING_GIL
    assert scene.wait(60).records == []


def test_a_stale_state_does_not_blame_the_rank_that_only_waited():
    scene = Scene(3)
    calls = scene.enter([0, 1])
    scene.heartbeats[2]["activity"] = Activity.COMPUTING
    scene.wait(30)
    scene.unheard = {0}
    scene.now += 0.1
    scene.finish(calls + scene.enter([2]))
    scene.wait(3)
    assert scene.history == [("busy", [2], False)]


def test_a_device_that_starts_nothing_is_the_end_of_the_chain_though_its_host_is_ahead():
    scene = Scene(3)
    scene.enter([0, 1], flags=Flag.DEVICE)
    for _ in range(5):
        scene.enter([2], flags=Flag.DEVICE, state=State.ENQUEUED, started_us=0)
    scene.heartbeats[2]["activity"] = Activity.COMPUTING
    scene.wait(11)
    assert scene.history == [("stall", [2], True)]
    assert "device has not started" in scene.finding.summary


def test_a_device_that_holds_what_its_peers_finished_is_stalled():
    scene = Scene(4)
    calls = scene.enter(range(4), flags=Flag.DEVICE)
    scene.finish(calls[:3])
    scene.wait(11)
    assert scene.history == [("stall", [3], True)]


def test_a_devices_state_is_not_trusted_while_no_thread_can_read_it():
    scene = Scene(2)
    scene.enter(range(2), flags=Flag.DEVICE, device_flags=DeviceFlag.STALE)
    verdict = scene.wait(11)
    assert (verdict.status, scene.history) == ("unknown", [])
    assert "is not being read" in verdict.note


def test_a_batch_that_all_have_entered_and_nobody_finishes_is_the_transport():
    scene = Scene(2)
    for rank in range(2):
        for op in (Op.SEND, Op.RECV):
            scene.enter([rank], op, peer=1 - rank, flags=Flag.DEVICE | Flag.OPAQUE)
    scene.wait(11)
    assert scene.history == [("transport", [], True)]


def test_a_rank_with_gaps_in_its_record_is_not_blamed():
    scene = Scene(2)
    scene.enter([0])
    scene.heartbeats[1]["incomplete"] = 1
    verdict = scene.wait(11)
    assert (verdict.status, verdict.records) == ("unknown", [])
    assert "cannot be told" in verdict.note


def test_a_rank_that_never_reports_is_silent_and_not_stalled():
    scene = Scene(2)
    scene.unheard = {1}
    scene.enter([0])
    scene.wait(11)
    assert scene.history == [("silent", [1], True)]


def hung_before_the_server_listened(op):
    """Rank 0 has waited for 100 s, and only its host has reported."""
    scene = Scene(3, connected=op != Op.RENDEZVOUS)
    scene.unheard = {1, 2}
    scene.enter([0, 1], op)
    scene.now += 100
    return scene


@pytest.mark.parametrize(("op", "kind"), [(Op.ALL_REDUCE, "stall"), (Op.RENDEZVOUS, "startup")])
def test_hosts_that_reach_the_server_a_moment_later_are_not_blamed(op, kind):
    scene = hung_before_the_server_listened(op)
    assert (scene.wait(3).status, scene.history) == ("unknown", [])
    scene.unheard = set()
    scene.wait(2)
    assert scene.history == [(kind, [2], True)]


@pytest.mark.parametrize(("op", "kind"), [(Op.ALL_REDUCE, "silent"), (Op.RENDEZVOUS, "startup")])
def test_hosts_that_never_reach_the_server_are_blamed_and_stay_so_after_its_outage(op, kind):
    scene = hung_before_the_server_listened(op)
    scene.wait(12)
    assert scene.history == [(kind, [1, 2], True)]
    scene.now += 600
    for _ in range(12):
        scene.wait(1)
        assert scene.history == [(kind, [1, 2], True)]


def test_a_quiet_host_that_nobody_waits_for_is_no_hang():
    scene = Scene(2)
    scene.wait(1)
    scene.unheard = {1}
    assert scene.wait(20).status == "unknown"
    assert scene.history == [("silent", [], True)]


def test_the_servers_own_absence_is_no_silence():
    scene = Scene(2)
    scene.wait(1)
    assert scene.job_state.judge(us(600)).records == []


def test_startup_waits_for_its_own_limit():
    scene = Scene(3, connected=False)
    scene.unheard = {2}
    scene.enter([0, 1], Op.RENDEZVOUS)
    assert scene.wait(59).status == "starting"
    scene.wait(1)
    assert scene.history == [("startup", [2], True)]


def test_a_stuck_connection_says_who_advertises_loopback():
    scene = Scene(2, connected=False)
    scene.tell(Process(0, "node0", 5, 1, address="192.0.2.1"))
    scene.tell(Process(1, "node1", 6, 1, address="127.0.1.1"))
    scene.enter([0, 1], Op.CREATE_GROUP)
    scene.wait(61)
    assert scene.history == [("startup", [], True)]
    assert "loopback on node1" in scene.finding.advice


def test_a_stuck_teardown_names_who_never_called_it():
    scene = Scene(3)
    scene.enter([0, 2], Op.DESTROY_GROUP)
    scene.wait(11)
    assert scene.history == [("shutdown", [1], True)]


def test_a_transfer_that_keeps_every_rank_working_is_no_hang():
    scene = Scene(2)
    scene.enter([0, 1])
    for heartbeat in scene.heartbeats.values():
        heartbeat["activity"] = Activity.COMPUTING
    assert scene.wait(60).records == []


def test_a_silent_host_has_not_recovered_because_the_server_was_away():
    scene = Scene(2)
    scene.wait(1)
    scene.unheard = {1}
    scene.wait(20)
    scene.now += 600
    scene.wait(20)
    assert scene.history == [("silent", [], True)]


def test_the_stores_host_is_not_blamed_for_waiting_for_a_rank_with_the_wrong_address():
    scene = Scene(4, connected=False)
    for rank in range(4):
        address = "192.0.2.9" if rank == 3 else "192.0.2.1"
        scene.tell(Process(rank, f"node{rank}", 5, 1, settings={"MASTER_ADDR": address}))
    scene.enter([0, 3], Op.RENDEZVOUS)
    scene.enter([1, 2], Op.CREATE_GROUP)
    scene.wait(61)
    assert scene.history == [("startup", [3], True)]
    assert "MASTER_ADDR is 192.0.2.9 on rank 3 and 192.0.2.1 on ranks 0-2" in scene.finding.advice


def test_a_last_stage_that_skips_a_receive_is_blamed_and_not_its_sender():
    scene = Scene(4)
    for rank in range(2):
        scene.finish(scene.enter([rank], Op.SEND, peer=rank + 1))
        scene.finish(scene.enter([rank + 1], Op.RECV, peer=rank))
    scene.enter([2], Op.SEND, peer=3)
    scene.enter([0, 1, 3], Op.BARRIER)
    scene.wait(2)
    assert scene.history == [("deadlock", [3], True)]


def test_a_first_stage_that_skips_a_send_is_blamed_and_not_the_whole_pipeline():
    scene = Scene(4)
    for rank in range(1, 4):
        scene.enter([rank], Op.RECV, peer=rank - 1)
    scene.enter([0], Op.BARRIER)
    scene.wait(2)
    assert scene.history == [("deadlock", [0], True)]


@pytest.mark.parametrize(
    ("frame", "said", "unsaid"),
    [
        ("dataloader.py:1 in _try_get_data", "Try num_workers=0", "dataset's own"),
        ("_utils/fetch.py:52 in fetch", "dataset's own code", "num_workers"),
    ],
)
def test_only_a_loader_that_has_workers_is_told_to_try_none(frame, said, unsaid):
    scene = Scene(2)
    scene.enter([0])
    scene.tell(Stack(1, us(6), "py-spy", [f"/lib/torch/utils/data/{frame}"], "train.py:4 in main"))
    scene.wait(11)
    assert said in scene.finding.advice
    assert unsaid not in scene.finding.advice


def test_a_rank_that_goes_past_a_groups_creation_has_skipped_new_group():
    scene = Scene(3)
    group = scene.group("1", [0, 1, 2], created_by=[0, 2])
    scene.enter([0, 2], Op.CREATE_GROUP, group)
    scene.enter([1])
    scene.wait(2)
    assert scene.history == [("deadlock", [1], True)]
    assert scene.finding.advice.startswith("Rank 1 skipped a call of new_group")


def test_a_skipped_group_that_renumbers_the_next_is_called_that():
    scene = Scene(3)
    scene.group("1", [0, 2])
    theirs = scene.group("2", [0, 1, 2], created_by=[0, 2])
    own = scene.group("1@3", [0, 1, 2], created_by=[1])
    scene.enter([0, 2], Op.CREATE_GROUP, theirs)
    scene.enter([1], Op.CREATE_GROUP, own)
    scene.wait(2)
    assert scene.finding.advice.startswith("Rank 1 skipped a call of new_group")
