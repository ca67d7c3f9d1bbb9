"""The frame that tells calls apart, calls in swapped order, and threads that share a group."""

import random
from dataclasses import replace

import pytest

from rankwatch.protocol.metadata import Site
from rankwatch.protocol.names import site_id
from rankwatch.protocol.vocabulary import Dtype, LeakKind, Op
from rankwatch.server.analysis.state.call_stacks import CallStacks
from tests.server.analysis.scene import Scene, us

WRAPPER = "utils.py:3 in reduce"
LOSS, ACCURACY, NORM = "a.py:5 in log_loss", "a.py:9 in log_accuracy", "a.py:13 in log_norm"
LOOP, OTHER_LOOP = "train.py:20 in main", "train.py:22 in main"
TRAIN = "run.py:40 in main"
BRANCHES = ("train.py:7 in main", "train.py:9 in main")


def stack(*frames, line=None, thread="MainThread"):
    line = line or frames[0]
    return Site(site_id(line, thread, frames), line, "", "\n".join(frames), thread)


def telling(*sites):
    stacks = CallStacks(sites)
    return [stacks[site.id] for site in sites]


def test_behind_a_wrapper_the_caller_tells():
    assert telling(stack(WRAPPER, LOSS, LOOP), stack(WRAPPER, NORM, OTHER_LOOP)) == [LOSS, NORM]


def test_wrappers_within_wrappers_are_passed():
    inner = (WRAPPER, "mappings.py:8 in forward", "layers.py:30 in forward")
    attention, mlp = "attention.py:50 in forward", "mlp.py:12 in forward"
    sites = [stack(*inner, layer, "block.py:4 in forward") for layer in (attention, mlp)]
    assert telling(*sites) == [attention, mlp]


def test_a_line_in_which_the_framework_communicates_is_no_wrapper():
    sites = [replace(stack(LOSS, caller), is_implicit=True) for caller in (LOOP, OTHER_LOOP)]
    assert telling(*sites) == [LOSS, LOSS]


def test_a_line_with_one_caller_tells_by_itself():
    assert telling(stack(LOSS, LOOP), stack(NORM, LOOP)) == [LOSS, NORM]


def test_callers_that_lump_as_many_lines_as_they_split_tell_nothing():
    sites = [stack(line, caller) for line in (LOSS, NORM) for caller in (LOOP, OTHER_LOOP)]
    assert telling(*sites) == [LOSS, LOSS, NORM, NORM]


def test_under_a_trainer_the_librarys_frame_tells():
    gather, backward = "operations.py:7 in gather", "accelerator.py:9 in backward"
    log, evaluate = "trainer.py:30 in _maybe_log", "trainer.py:60 in evaluation_loop"
    inner = [(backward, "trainer.py:10 in training_step"), (gather, log), (gather, evaluate)]
    sites = [stack(*frames, TRAIN, line=TRAIN) for frames in inner]
    assert telling(*sites) == [backward, log, evaluate]
    assert CallStacks(sites).phrase(sites[1].id) == f"{log} (under {TRAIN})"


def test_a_users_line_that_makes_one_library_call_tells_by_itself():
    sites = [stack("operations.py:7 in gather", line, LOOP, line=line) for line in (LOSS, NORM)]
    assert telling(*sites, stack("accelerator.py:9 in backward", TRAIN, line=TRAIN))[1:] == [
        NORM,
        TRAIN,
    ]


def call(scene, ranks, site, **fields):
    scene.tell(site)
    calls = scene.enter(ranks, **fields)
    for each in calls:
        each["site"] = site.id
    return calls


def play(scene, orders, **fields):
    """Each rank makes the calls of its own list."""
    for sites in zip(*orders, strict=True):
        scene.finish([call(scene, [rank], site, **fields)[0] for rank, site in enumerate(sites)])


def metrics(*lines, caller=LOOP):
    return [stack(WRAPPER, line, caller) for line in lines]


def test_a_mismatch_behind_a_wrapper_names_both_callers():
    scene, (loss, norm) = Scene(3), metrics(LOSS, NORM)
    scene.finish(call(scene, [0, 1], loss) + call(scene, [2], norm, dtype=Dtype.INT32))
    scene.wait(4)
    assert f"in int32 at {NORM} (through {WRAPPER})" in scene.finding.summary
    assert [side["site"] for side in scene.finding.evidence["calls"]] == [LOSS, NORM]
    assert scene.finding.evidence["calls"][1]["stack"] == [LOOP, NORM, WRAPPER]


def test_a_leak_stays_one_finding_when_its_line_turns_out_to_be_a_wrapper():
    scene, (loss, norm) = Scene(1), metrics(LOSS, NORM)
    scene.tell(loss)
    row = {"rank": 0, "site": loss.id, "kind": LeakKind.DROPPED_WORK, "count": 50, "rounds": 50}
    scene.leaks = [row | {"first_us": us(1), "last_us": us(5)}]
    scene.wait(5)
    scene.tell(norm)
    scene.wait(1)
    assert f"made at {LOSS} (through {WRAPPER})" in scene.finding.summary


@pytest.mark.parametrize("caller", [LOOP, OTHER_LOOP])
@pytest.mark.parametrize("odd", [(ACCURACY, LOSS, NORM), (ACCURACY, NORM, LOSS)])
def test_the_same_calls_in_another_order_are_a_mismatch_of_that_rank(odd, caller):
    scene, usual = Scene(4), metrics(LOSS, ACCURACY, NORM)
    play(scene, [usual, metrics(*odd, caller=caller), usual, usual])
    assert scene.wait(4).status == "degraded"
    assert scene.history == [("mismatch", [1], True)]
    assert f"rank 1 called all_reduce at {ACCURACY} and then at {odd[1]}" in scene.finding.summary
    assert f"ranks 0, 2 and 3 at {LOSS} and then at {ACCURACY}" in scene.finding.summary


def test_a_swap_is_found_where_each_ranks_thread_has_a_name_of_its_own():
    scene, orders = Scene(3), [(LOSS, NORM), (NORM, LOSS), (LOSS, NORM)]
    play(scene, [[stack(at, thread=f"rank-{n}") for at in each] for n, each in enumerate(orders)])
    scene.wait(4)
    assert scene.history == [("mismatch", [1], True)]
    assert "thread" not in scene.finding.advice


def test_a_swap_is_found_across_reports_and_other_collectives():
    scene, (loss, accuracy, norm) = Scene(3), metrics(LOSS, ACCURACY, NORM)
    for sites in zip(*[(loss, norm, accuracy)] * 2, (accuracy, norm, loss), strict=True):
        play(scene, [[site] for site in sites], step=7)
        scene.wait(4)
    assert scene.history == [("mismatch", [2], True)]


def test_two_ranks_in_opposite_orders_are_both_blamed_once_it_repeats():
    scene, orders = Scene(2), [metrics(LOSS, NORM), metrics(NORM, LOSS)]
    play(scene, orders)
    assert scene.wait(4).records == []
    play(scene, [order * 5 for order in orders])
    scene.wait(4)
    assert (scene.history, scene.finding.seq) == ([("mismatch", [0, 1], True)], 1)


@pytest.mark.parametrize("lines", [BRANCHES, (LOSS, NORM)])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_branch_on_their_data_are_healthy(lines, size, seed):
    scene, choose = Scene(size), random.Random(seed).choice
    for _ in range(6):
        play(scene, [[stack(choose(lines)) for _ in range(5)] for _ in range(size)])
        scene.wait(0.5)
    assert scene.wait(4).records == []


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_take_turns_in_a_branch_are_healthy(size):
    scene = Scene(size)
    play(scene, [[stack(BRANCHES[i % size == rank]) for i in range(40)] for rank in range(size)])
    assert scene.wait(4).records == []


DIRECT_BRANCHES = [stack(line) for line in BRANCHES]
BRANCHES_THAT_CALL = [stack(WRAPPER, LOSS, BRANCHES[0]), stack(WRAPPER, NORM, BRANCHES[1])]


@pytest.mark.parametrize("sites", [DIRECT_BRANCHES, BRANCHES_THAT_CALL])
@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("between", [[], [stack(ACCURACY)]])
def test_ranks_that_alternate_between_branches_without_steps_are_healthy(sites, size, between):
    scene = Scene(size)
    for _ in range(8):
        for turn in range(4):
            play(scene, [[sites[(turn + rank) % 2], *between] for rank in range(size)])
        play(scene, [[stack(TRAIN)]] * size)
        scene.wait(3)
    scene.wait(4)
    assert scene.history == []


@pytest.mark.parametrize("sites", [DIRECT_BRANCHES, BRANCHES_THAT_CALL])
@pytest.mark.parametrize("has_steps", [False, True])
def test_branches_in_another_order_in_every_round_are_a_mismatch(sites, has_steps):
    scene, end = Scene(3), [] if has_steps else [stack(ACCURACY)]
    for step in range(1, 8):
        play(scene, [sites + end, sites + end, sites[::-1] + end], step=step * has_steps)
    scene.wait(4)
    assert scene.history == [("mismatch", [2], True)]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (metrics(LOSS, NORM), metrics(NORM, LOSS)),
        (BRANCHES_THAT_CALL, [stack(WRAPPER, NORM, LOOP), stack(WRAPPER, LOSS, OTHER_LOOP)]),
    ],
)
def test_a_loop_of_only_the_swapped_calls_is_a_mismatch_without_steps(usual, odd):
    scene = Scene(3)
    play(scene, [usual * 10, usual * 10, odd * 10])
    scene.wait(4)
    assert scene.history == [("mismatch", [2], True)]


def test_calls_that_alternate_from_step_to_step_are_healthy():
    scene, sites = Scene(3), metrics(LOSS, NORM)
    for step in range(1, 20):
        play(scene, [[sites[(step + rank) % 2]] for rank in range(3)], step=step)
    assert scene.wait(4).records == []


def test_barriers_in_another_order_are_healthy():
    scene, usual = Scene(3), metrics(LOSS, NORM)
    play(scene, [usual, usual, usual[::-1]], op=Op.BARRIER, count=0)
    assert scene.wait(4).records == []


def test_two_threads_on_one_group_are_named():
    scene = Scene(3)
    call(scene, [0, 1], stack(LOSS))
    call(scene, [2], stack(NORM, thread="uploader"), op=Op.ALL_GATHER)
    scene.wait(4)
    assert 'Two threads, "MainThread" and "uploader", ' in scene.finding.advice


def test_two_threads_of_a_pool_are_named():
    scene, (first, second) = Scene(3), (stack(LOSS, thread=f"pool_{each}") for each in range(2))
    call(scene, [0, 1], first)
    call(scene, range(3), second, count=9)
    call(scene, [2], first)
    scene.wait(4)
    assert 'Two threads, "pool_0" and "pool_1", ' in scene.finding.advice


@pytest.mark.parametrize("threads", [("MainThread", ""), ("Thread-1 (run)", "Thread-2 (run)")])
def test_autograd_and_a_thread_with_another_number_are_no_second_thread(threads):
    scene = Scene(3)
    call(scene, [0, 1], stack(LOSS, thread=threads[0]))
    call(scene, [2], stack(NORM, thread=threads[1]), op=Op.ALL_GATHER)
    scene.wait(4)
    assert "thread" not in scene.finding.advice
