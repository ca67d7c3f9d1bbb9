"""The PyTorch hook on a backend that behaves as NCCL does, with the double for its GPU."""

import pytest

from tests.standin import building
from tests.support.server import wait_until
from tests.support.stage import Stage

PLAYS = [
    "healthy:2", "ddp:2", "frees_tensors:1", "captured:2", "withheld:2", "frozen_device:2",
    "stalled_pipeline:3", "aborted:2", "asynchronous_error:2", "turned_off:1",
]  # fmt: skip


@pytest.fixture(scope="module")
def stage(server, hook, tmp_path_factory):
    env = {"STANDIN": building.library(), "STANDIN_BACKEND": building.torch_backend()}
    folder = tmp_path_factory.mktemp("nccl")
    with Stage(folder, server, "tests.client.scripts.nccl_plays", PLAYS, env) as running:
        yield running


def states(stage, play, rank):
    return [event["state"] for event in stage.events(play, rank=rank)]


def test_every_kind_of_call_is_followed_to_its_end(stage):
    events = [event for event in stage.finished("healthy:2") if event["rank"] == 0]
    assert stage.results("healthy:2") == [[2, 2], [2, 2]]
    assert [(event["op"], event["seq"], event["count"], event["state"]) for event in events] == [
        ("all_reduce", 1, 1, "completed"),
        ("all_reduce", 2, 2, "completed"),  # no Work
        ("all_reduce", 3, 3, "completed"),
        ("all_reduce", 4, 4, "completed"),  # not yet waited on
        ("all_reduce", None, 2, "failed"),
        ("send", 1, 5, "completed"),
        ("send", 2, 1, "completed"),
        ("recv", 1, 1, "completed"),
        ("barrier", 5, 0, "completed"),
    ]


def test_an_operation_starts_when_the_device_reaches_it(stage):
    first, second = (
        event for event in stage.finished("healthy:2") if event["count"] == 2 and event["seq"]
    )
    assert second["started_us"] - second["enqueued_us"] > 300_000  # behind 600 ms of work
    assert first["finished_us"] > second["enqueued_us"] + 300_000


def test_ddps_buckets_complete(stage):
    events = stage.finished("ddp:2")
    assert stage.results("ddp:2") == [[[0.5] * 4]] * 2
    assert [event["state"] for event in events if event["op"] == "all_reduce"] == ["completed"] * 2


def test_we_keep_no_work_and_so_no_tensor_alive_after_its_wait(stage):
    assert stage.results("frees_tensors:1") == [True]


def test_a_capture_survives_the_poller_and_its_collective_is_unknown(stage):
    stage.finished("captured:2")
    assert stage.results("captured:2") == [2, 2]
    assert states(stage, "captured:2", 0) == ["completed", "completed", "unknown"]


def test_a_returned_call_is_only_enqueued_and_the_withheld_rank_is_named(stage):
    finding = stage.finding("withheld:2")
    assert (finding["kind"], finding["culprits"], finding["seq"]) == ("stall", [1], 2)
    assert states(stage, "withheld:2", 0) == ["completed", "started"] + ["enqueued"] * 39
    stage.cue("withheld:2", "go on")
    stage.health("withheld:2", lambda health: health["status"] == "finished")
    assert states(stage, "withheld:2", 0) == ["completed"] * 41


def test_a_device_that_never_starts_is_named_although_its_host_made_the_call(stage):
    finding = stage.finding("frozen_device:2")
    assert (finding["kind"], finding["culprits"]) == ("stall", [1])
    assert "never starts" in finding["summary"]


def test_the_half_of_a_batch_that_is_over_blames_nobody(stage):
    finding = stage.finding("stalled_pipeline:3")
    assert (finding["kind"], finding["culprits"], finding["waiting"]) == ("stall", [2], [0, 1])


@pytest.mark.parametrize("play", ["aborted:2", "asynchronous_error:2"])
def test_an_aborted_or_failed_collective_is_not_taken_for_completed(stage, play):
    assert stage.exit_status(play, 0) == 0, stage.output
    assert not stage.result(play, 0)  # we aborted nothing
    stage.health(play, lambda health: True)
    wait_until(lambda: states(stage, play, 0) == ["completed", "failed"])


def test_without_the_trace_the_state_is_unknown(stage):
    assert [event["state"] for event in stage.finished("turned_off:1")] == ["unknown"]
