"""What each hook does on its way, and beside the ring's other writer."""

from collections import Counter

import pytest

from rankwatch.protocol.vocabulary import State
from tests.support.program_runner import ProgramRunner

PLAYS = [
    "second_time:2", "gil_held:2", "frameless_thread:1", "signal_inside_the_hook:1",
    "methods_as_unwatched:1", "beside_the_library:2", "many_groups:1", "another_job:2",
    "stacks_of_threads:1", "slow_to_return:2",
]  # fmt: skip


@pytest.fixture(scope="module")
def stage(server, hook, tmp_path_factory):
    with ProgramRunner(
        tmp_path_factory.mktemp("plays"),
        server,
        "tests.client.integrations.pytorch.native.plays",
        PLAYS,
    ) as running:
        yield running


def test_the_native_hook_calls_python_only_for_what_is_new(stage, hook):
    for first, *_, last in stage.results("second_time:2"):
        assert first
        assert (last == []) == (hook == "native")
    events = stage.finished("second_time:2")
    assert {each["site"].split()[-1] for each in events} == {"second_time", "step"}
    assert {each["state"] for each in events} == {"completed"}


def test_a_call_that_is_slow_to_return_has_not_dropped_its_handle(stage):
    assert [each["state"] for each in stage.finished("slow_to_return:2")] == ["completed"] * 6


def test_the_native_hook_records_an_end_while_the_gil_is_held(stage, hook):
    before_waking_s = stage.result("gil_held:2", 0)
    assert (before_waking_s > 0.2) == (hook == "native")


def test_a_thread_without_frames_gets_the_main_threads_site(stage):
    [site] = stage.results("frameless_thread:1")
    assert site.endswith(" in frameless_thread")


def test_both_hooks_walk_stacks_alike_and_autograd_works_for_the_thread_in_backward(stage):
    [(pairs, borrowed)] = stage.results("stacks_of_threads:1")
    assert all(recorded == found for recorded, found in pairs)
    assert len({recorded for recorded, _ in pairs}) == 4
    assert borrowed.endswith(" in wait_as_in_backward")


def test_a_signal_handlers_exception_reaches_the_user(stage):
    assert stage.results("signal_inside_the_hook:1") == ["the user's own"]


def test_a_works_methods_behave_as_unwatched(stage):
    [[complaint, *rest]] = stage.results("methods_as_unwatched:1")
    assert complaint.startswith("wait(): incompatible function arguments")
    assert rest == [True, True, "mine", True]


def test_pytorch_and_the_library_share_one_ring(stage):
    events = [each for each in stage.finished("beside_the_library:2") if each["rank"] == 0]
    sums = [each for each in events if each["op"] == "all_reduce"]
    assert Counter((each["count"], each["state"]) for each in sums) == {
        (2, "completed"): 200,
        (3, "completed"): 201,
    }
    assert sorted(each["seq"] for each in sums if each["count"] == 2) == list(range(1, 201))


def test_destroyed_groups_give_their_lanes_back(stage):
    assert stage.results("many_groups:1") == [0]
    assert len(stage.finished("many_groups:1")) == 100


def test_a_process_that_joins_another_job_gets_a_ring_of_its_own(stage):
    assert stage.results("another_job:2") == [[[1, 2, State.COMPLETED]], [[1, 1, State.COMPLETED]]]
