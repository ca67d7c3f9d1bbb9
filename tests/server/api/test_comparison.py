"""Two runs with a planted difference. Their hosts' clocks differ."""

from dataclasses import dataclass, field

import pytest

from rankwatch.cli.remote import job_path
from rankwatch.protocol.metadata import Site
from rankwatch.protocol.names import content_id
from rankwatch.protocol.vocabulary import Flag, Op
from rankwatch.server.analysis import Verdict
from rankwatch.server.api.queries import window_sums
from tests.server.test_retention import DAY_US, settle, sweep
from tests.support.batches import event
from tests.support.history import SECOND_US, Run, collective

MS = 1000


@dataclass
class Call:
    line: int
    work_ms: int  # before it, on every rank
    transfer_ms: int = 10
    bytes: int = 1000
    more_ms: dict = field(default_factory=dict)  # of work, by rank
    flags: int = 0
    file: str = "train.py"

    @property
    def site(self):
        return f"{self.file}:{self.line} in main"


def script(first=(), second=(), shift=0, **of_all):
    """A step of 400 ms."""
    return [
        Call(**{"line": 10 + shift, "work_ms": 200, **of_all, **dict(first)}),
        Call(**{"line": 11 + shift, "work_ms": 100, "bytes": 2000, **of_all, **dict(second)}),
        Call(**{"line": 12 + shift, "work_ms": 70, "bytes": 3000, **of_all}),
    ]


def events_of(calls, ranks, steps, marks=True, warm_up_s=()):
    rows, at_us, seq = [], 1, 0
    for step in range(steps):
        rows += [
            event(r, 0, at_us, op=Op.STEP, group=0, step=step + 1) for r in range(ranks)
        ] * marks
        at_us += SECOND_US * dict(warm_up_s).get(step, 0)
        for call in calls:
            arrivals = [at_us + (call.work_ms + call.more_ms.get(r, 0)) * MS for r in range(ranks)]
            fields = {"site": content_id(call.site), "bytes": call.bytes, "flags": call.flags}
            rows += collective(seq := seq + 1, arrivals, call.transfer_ms * MS, **fields)
            at_us = rows[-1]["finished_us"]
    return rows


def ran(api, calls, ranks=4, steps=60, imported=False, skew_us=20 * MS, **how):
    run = Run(api, 2, ranks // 2, skew_us=skew_us)
    run.metadata = [Site(content_id(call.site), call.site) for call in calls]
    events = events_of(calls, ranks, steps, **how)
    if imported:
        until_us = max(row["finished_us"] for row in events) + SECOND_US
        run.import_whole(until_us, events, Verdict(status="finished", records=[]))
        api.monitor.tick()
    else:
        run.play(events, 10 * SECOND_US)
    return run


def compared(base, run):
    return run.get("comparison", base=base.name)


def changes(answer):
    return [
        (
            each["base"] and each["base"]["site"],
            each["run"] and each["run"]["site"],
            round(each["change_ms"]),
        )
        for each in answer["sites"]
    ]


def test_one_ranks_own_work_is_told_from_the_others_waiting(api):
    base, run = ran(api, script()), ran(api, script(second={"more_ms": {2: 100}}), steps=40)
    answer = compared(base, run)
    assert answer["summary"] == (
        "A step takes 500 ms, up from 400 ms (+25%). Rank 2 computes 100 ms more, and the others "
        "wait more, mostly in the all_reduce at train.py:11 in main."
    )
    parts = {"compute": 395, "waiting": 75, "transfer": 30, "untimed": 0}
    assert answer["run"]["parts_ms"] == pytest.approx(parts, abs=0.3)
    assert (answer["ranks_apart"], answer["run"]["median_step_ms"]) == ("2", 500)
    ranks = [
        (each["rank"], each["compute_ms"] - each["base_compute_ms"], each["waiting_ms"])
        for each in answer["ranks"]
    ]
    assert ranks[0] == pytest.approx((2, 100, 0), abs=0.5)
    assert [each[1:] for each in ranks[1:]] == [pytest.approx((0, 100), abs=0.5)] * 3
    assert [change for *_, change in changes(answer)] == [100, 0, 0]
    assert compared(run, base)["summary"].startswith(
        "A step takes 400 ms, down from 500 ms (-20%). Rank 2 computes 100 ms less,"
    )


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        (
            script(second={"work_ms": 160}),
            "All ranks compute 60 ms more, mostly before the all_reduce at train.py:11 in main.",
        ),
        (
            script(second={"transfer_ms": 70, "bytes": 16_000}),
            "Transfers take 60 ms more, mostly in the all_reduce at train.py:11 in main, which "
            "moves 8 times the bytes.",
        ),
        (
            script(first={"more_ms": {0: 60, 1: 60, 3: 60}}),
            "Ranks 0, 1 and 3 compute 60 ms more, and the others wait more, mostly in the "
            "all_reduce at train.py:10 in main.",
        ),
        (
            [*script(), Call(20, 0, 60, flags=Flag.LATE_END)],
            "Operations that are not timed take 60 ms more, mostly in the all_reduce at "
            "train.py:20 in main, which is new.",
        ),
    ],
)
def test_the_summary_names_the_planted_cause(api, calls, cause):
    answer = compared(ran(api, script(), skew_us=MS), ran(api, calls, skew_us=MS))
    assert answer["summary"] == f"A step takes 460 ms, up from 400 ms (+15%). {cause}"
    assert changes(answer)[0][2] == 60


@pytest.mark.parametrize("marks", [True, False])
def test_warm_up_length_and_shifted_lines_make_no_difference(api, marks):
    base = ran(api, script(), marks=marks)
    run = ran(api, script(shift=1), steps=90, marks=marks, warm_up_s={0: 50, 1: 2, 5: 9})
    answer = compared(base, run)
    assert answer["summary"].endswith("about as long: 400 ms, against 400 ms.")
    assert answer["unit"].startswith("step" if marks else "all_reduce at train.py:")
    assert sorted(changes(answer)) == [
        (f"train.py:{line} in main", f"train.py:{line + 1} in main", 0) for line in (10, 11, 12)
    ]


def test_a_new_call_is_told_from_those_that_it_pushed_down_in_a_renamed_script(api):
    calls = [Call(10, 0, 50, bytes=77, file="v2.py"), *script(shift=1, file="v2.py")]
    answer = compared(ran(api, script()), ran(api, calls))
    assert answer["summary"].endswith("all_reduce at v2.py:10 in main, which is new.")
    assert set(changes(answer)) == {
        (None, "v2.py:10 in main", 50),
        *((f"train.py:{line} in main", f"v2.py:{line + 1} in main", 0) for line in (10, 11, 12)),
    }


def test_runs_of_different_size_are_compared_for_one_rank(api):
    answer = compared(ran(api, script(), ranks=2), ran(api, script({"more_ms": {5: 80}}), ranks=8))
    assert (answer["ranks_apart"], answer["run"]["step_ms"]) == ("5", pytest.approx(480))
    assert [each["run"]["calls"] for each in answer["sites"]] == pytest.approx([1] * 3, abs=0.02)
    assert answer["ranks"][0]["base_compute_ms"] == pytest.approx(370, abs=0.3)


def test_without_steps_a_call_that_runs_more_often_is_not_the_measure(api):
    calls = script()
    base, run = ran(api, calls, marks=False), ran(api, [*calls, calls[2]], marks=False)
    answer = compared(base, run)
    assert (answer["base"]["step_ms"], answer["run"]["step_ms"]) == pytest.approx((400, 480))
    assert changes(answer)[0] == ("train.py:12 in main", "train.py:12 in main", 80)


@pytest.mark.parametrize("marks", [True, False])
def test_runs_whose_events_have_expired_are_compared_by_their_rollups(api, marks):
    base = ran(api, script(), steps=200, marks=marks)
    slow = script(second={"more_ms": {2: 100}})
    run = ran(api, slow, steps=200, marks=marks, warm_up_s={0: 50})
    settle(base)
    settle(run)
    sweep(api.store, run.origin_us + 2 * DAY_US, keep_events_days=1)
    assert base.get("events")["events"][0]["seq"] > 100  # only those around findings are left
    answer = compared(base, run)
    times_ms = answer["base"]["step_ms"], answer["run"]["step_ms"]
    assert times_ms == pytest.approx((400, 500), rel=0.01)
    assert (answer["ranks_apart"], answer["run"]["includes_warm_up"]) == ("2", False)
    first = answer["sites"][0]["run"]
    assert first["site"] == "train.py:11 in main"
    assert first["waiting_ms"] == pytest.approx(75, rel=0.02)


def test_a_run_too_long_to_read_gives_its_compute_by_site_from_its_latest_steps(api, monkeypatch):
    base = ran(api, script(), steps=300)
    run = ran(api, script(second={"work_ms": 160}), steps=300)
    monkeypatch.setattr(window_sums, "MAX_WEIGHT", 2500)
    answer = compared(base, run)
    assert (answer["run"]["end_us"] - answer["run"]["start_us"]) % (8 * SECOND_US) == 0  # by tiles
    assert answer["summary"].endswith("mostly before the all_reduce at train.py:11 in main.")
    assert answer["sites"][0]["change_ms"] == pytest.approx(60, abs=1)
    monkeypatch.setattr(window_sums, "MAX_WEIGHT", 0)
    answer = compared(base, run)
    assert answer["summary"].endswith("(+15%). All ranks compute 60 ms more.")
    assert {each["run"]["compute_before_ms"] for each in answer["sites"]} == {None}


def test_files_whose_clocks_are_an_hour_apart_are_compared_whole(api):
    base = ran(api, script(), imported=True)
    run = ran(api, script(second={"more_ms": {2: 100}}), imported=True, skew_us=3600 * SECOND_US)
    answer = compared(base, run)
    assert [answer[side]["includes_warm_up"] for side in ("base", "run")] == [False, True]
    assert (answer["ranks_apart"], answer["run"]["step_ms"]) == ("2", pytest.approx(500))


def test_runs_with_nothing_in_common_or_nothing_at_all_say_so(api):
    base, empty = ran(api, script(), steps=3, marks=False), Run(api, 1)
    empty.report(SECOND_US)
    answer = compared(base, ran(api, script(), marks=False))
    assert (answer["unit"], "only their shares" in answer["summary"]) == ("second", True)
    for answer in (compared(base, empty), compared(empty, base)):
        assert answer["summary"].endswith(f"{empty.name} has no finished operation to compare.")
        assert answer["sites"] == answer["ranks"] == []


@pytest.mark.parametrize(
    ("params", "status", "words"),
    [
        ({}, 422, "no earlier attempt"),
        ({"base": "other"}, 404, "no job named 'other'"),
        ({"base_attempt": 5}, 404, "no attempt 5 of a job"),
    ],
)
def test_a_wrong_base_is_named(api, params, status, words):
    run = Run(api, 1)
    run.report(SECOND_US)
    response = api.request("GET", job_path(run.name, "comparison"), **params)
    assert (response.status_code, words in response.json()["detail"]) == (status, True)


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("steps", [1, 2, 4, 9])
def test_short_runs_have_their_compute_by_site(api, steps, marks):
    base, run = (ran(api, script(), steps=steps, marks=marks) for _ in range(2))
    sites = {each["run"]["site"]: each["run"] for each in compared(base, run)["sites"]}
    second, third = (sites[f"train.py:{line} in main"]["compute_before_ms"] for line in (11, 12))
    assert second / third == pytest.approx(100 / 70, rel=0.02)
