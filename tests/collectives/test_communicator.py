"""Real ranks and a real server. NCCL here is CuPy's real binding on the stand-in library."""

import importlib.util
import re

import pytest

from rankwatch import collectives
from tests.collectives.contract import PROMISES
from tests.standin import building
from tests.support.ports import free_port
from tests.support.stage import Stage

MODULE = "tests.collectives.plays"
ON_BOTH = [
    "contract:2", "each_operation:2", "watched_late:2", "withheld:3", "withheld_from_the_first:2",
    "crash:3", "exit_with_a_hung_handle:2",
]  # fmt: skip
PLAYS = {
    "gloo": [
        *ON_BOTH,
        "beside_torch:2",
        "absent_from_barrier:2",
        "other_reduction:3",
        "dropped_handles:1",
    ],
    "nccl": [*ON_BOTH, "asynchronous_error:2", "broken_device:2", "captured:2", "no_gpu:1"],
}


def environment(backend):
    if backend == "gloo":
        return {"BACKEND": backend}
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("the stand-in for NCCL needs CuPy's binding")
    return {"BACKEND": backend, "STANDIN": building.library()}


def staged(backend, server, folders):
    with Stage(
        folders.mktemp(backend), server, MODULE, PLAYS[backend], environment(backend)
    ) as stage:
        yield stage


@pytest.fixture(scope="module")
def gloo(server, tmp_path_factory):
    yield from staged("gloo", server, tmp_path_factory)


@pytest.fixture(scope="module")
def nccl(server, tmp_path_factory):
    yield from staged("nccl", server, tmp_path_factory)


@pytest.fixture(scope="module", params=PLAYS)
def stage(request):
    return request.getfixturevalue(request.param)


def columns(events, rank, *names):
    return [tuple(event[name] for name in names) for event in events if event["rank"] == rank]


@pytest.mark.parametrize("backend", PLAYS)
def test_three_ranks_keep_every_promise_with_no_server(backend, tmp_path):
    with Stage(tmp_path, None, MODULE, ["contract:3"], environment(backend)) as stage:
        assert stage.results("contract:3") == [backend == "gloo"] * 3  # whether torch was loaded
        assert stage.output.count(" kept ") == 3 * len(PROMISES)
        assert stage.messages == []
        assert list(stage.rings.iterdir()) == []


def test_two_watched_ranks_keep_every_promise(stage):
    stage.results("contract:2")
    health = stage.health("contract:2", lambda health: health["status"] in ("finished", "failed"))
    assert health["status"] == "finished", health


def test_each_operation_is_reported_once_with_its_size_and_site(stage):
    events = stage.finished("each_operation:2")
    assert columns(events, 1, "group", "seq", "op", "dtype", "count", "bytes") == [
        ("world", 1, "all_reduce", "bool", 5, 5),
        ("world", 2, "broadcast", "float16", 6, 12),
        ("world", 3, "reduce", "float16", 6, 12),
        ("world", 4, "all_gather", "float16", 6, 12),
        ("world", 5, "reduce_scatter", "float16", 6, 12),
        ("world", 6, "all_to_all", "float16", 6, 12),
        ("world", 7, "gather", "float16", 6, 12),
        ("world", 8, "scatter", "float16", 3, 6),
        ("world", 9, "barrier", None, 0, 0),
        ("world", 1, "send", "float16", 6, 12),
        ("world", 1, "recv", "float16", 6, 12),
        ("world[1]", 1, "all_reduce", "float16", 6, 12),
    ]
    for event in events:
        assert event["state"] == "completed"
        assert event["enqueued_us"] <= event["started_us"] <= event["finished_us"]
        assert re.fullmatch(r"plays\.py:\d+ in each_operation", event["site"])


def test_connecting_is_timed_by_phase(stage):
    stage.finished("each_operation:2")
    rows = stage.server.get(f"/api/v1/jobs/{stage.job('each_operation:2')}/connections")
    rows = [row for row in rows["connections"] if (row["rank"], row["group"]) == (0, "world")]
    assert [row["phase"] for row in rows] == [
        "rendezvous", "id_exchange", "create_group", "first_collective", "destroy_group",
    ]  # fmt: skip
    assert all(row["state"] == "completed" and row["duration_ms"] > 0 for row in rows)


def test_ranks_that_are_watched_from_different_points_number_alike(stage):
    events = stage.finished("watched_late:2")
    expected = [("all_reduce", 2, 2), ("send", 2, 2), ("recv", 2, 2)]
    assert columns(events, 1, "op", "seq", "count") == expected
    assert columns(events, 0, "op", "seq", "count")[3:] == expected


def test_a_withheld_rank_is_named_and_the_job_recovers(stage):
    finding = stage.finding("withheld:3")
    assert (finding["kind"], finding["culprits"], finding["waiting"]) == ("stall", [1], [0, 2])
    assert (finding["group"], finding["seq"], finding["op"]) == ("world", 2, "all_reduce")
    stage.cue("withheld:3", "go on")
    assert stage.results("withheld:3") == [3.0] * 3


def test_a_timeout_holds_while_the_library_connects_and_blames_the_absent(stage):
    play = "withheld_from_the_first:2"
    assert (
        stage.result(play, 0) == "CollectiveTimeout: all_reduce on group world timed out after 4 s"
    )
    assert stage.exit_status(play, 0) == 1
    finding = stage.finding(play, "failed")
    assert (finding["kind"], finding["culprits"]) == ("stall", [1])


def test_the_rank_that_raised_is_blamed_and_not_those_it_cut_off(stage):
    assert stage.result("crash:3", 0).startswith(
        "CollectiveError: all_reduce on group world failed"
    )
    finding = stage.finding("crash:3", "failed")
    assert (finding["kind"], finding["culprits"]) == ("dead_rank", [1])
    assert "KeyError" in finding["summary"]


def test_a_process_exits_with_operations_hung(stage):
    assert stage.exit_status("exit_with_a_hung_handle:2", 0) == 0, stage.output


def test_beside_torchs_own_groups_nothing_is_counted_twice(gloo):
    events = gloo.finished("beside_torch:2")
    assert columns(events, 0, "group", "seq", "count") == [
        ("0", 1, 1),
        ("world", 1, 2),
        ("0", 2, 3),
    ]


def test_a_job_that_dies_of_a_barriers_timeout_blames_the_absent(gloo):
    assert gloo.result("absent_from_barrier:2", 0).endswith("rank 1 is absent")
    finding = gloo.finding("absent_from_barrier:2", "failed")
    assert (finding["kind"], finding["culprits"], finding["op"]) == ("stall", [1], "barrier")


def test_a_rank_with_another_reduction_is_named(gloo):
    health = gloo.health("other_reduction:3", lambda health: health["findings"])
    assert [(each["kind"], each["culprits"]) for each in health["findings"]] == [("mismatch", [2])]


def test_dropped_handles_are_a_leak(gloo):
    finding = gloo.finding("dropped_handles:1", "degraded")
    assert finding["kind"] == "leak"
    assert "in dropped_handles" in finding["summary"]


def test_an_asynchronous_error_is_raised_and_only_closing_aborts(nccl):
    assert nccl.result("asynchronous_error:2", 0) == [1, 0], nccl.output  # aborts, live events


def test_a_rank_whose_device_broke_is_the_culprit(nccl):
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in nccl.result("broken_device:2", 1)
    finding = nccl.finding("broken_device:2", "failed")
    assert (finding["kind"], finding["culprits"]) == ("dead_rank", [1])


def test_a_captured_collective_replays_and_its_state_is_unknown(nccl):
    events = nccl.finished("captured:2")
    assert nccl.results("captured:2") == [16.0, 16.0]
    assert columns(events, 0, "state") == [("completed",), ("unknown",), ("completed",)]


def test_a_machine_without_a_gpu_is_told_so(nccl):
    assert nccl.result("no_gpu:1", 0).startswith(
        "CollectiveError: the nccl backend finds no usable"
    )


def test_init_names_what_is_wrong():
    place = {"rank": 0, "world_size": 3, "master_addr": "127.0.0.1", "master_port": free_port()}
    with pytest.raises(ValueError, match="backend must be 'gloo' or 'nccl', not 'mpi'"):
        collectives.init("mpi", **place)
    with pytest.raises(ValueError, match="device is for the nccl backend"):
        collectives.init("gloo", device=0, **place)
