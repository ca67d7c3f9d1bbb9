"""Each figure against a planted value, with several collectives a step and clocks that differ."""

import pytest

from rankwatch.protocol.vocabulary import Flag, Op, State
from rankwatch.server import clock
from tests.support.batches import event, heartbeat, lane, open_event
from tests.support.history import SECOND_US, Run, collective

MS = 1000
STEP_US = 200 * MS


def steps(count, late_ms, jitter_ms=0, **fields):
    """Steps of 200 ms with four collectives. Each rank comes to the first as late as given, and
    rank 2 comes to the other three after the jitter."""
    rows = []
    for step in range(count):
        at_us = 1 + step * STEP_US
        arrivals_us = [at_us + (10 + ms) * MS for ms in late_ms]
        rows += [event(rank, 0, at_us, op=Op.STEP, group=0, step=step + 1) for rank in range(4)]
        for call in range(4):
            rows += collective(4 * step + call + 1, arrivals_us, MS, step=step + 1, **fields)
            free_us = max(arrivals_us) + 2 * MS
            arrivals_us = [free_us + jitter_ms * MS * (rank == 2) for rank in range(4)]
    return rows


def play(run, events):
    """As `Run.play`, with heartbeats that say when each rank last moved."""
    for second in range(1, max(row["finished_us"] for row in events) // SECOND_US + 2):
        at_us = second * SECOND_US
        beats = [
            heartbeat(rank, progress_us=run.local_us(number, at_us))
            for number, host in enumerate(run.hosts)
            for rank in host.ranks
        ]
        due = [row for row in events if at_us - SECOND_US <= row["finished_us"] < at_us]
        run.report(at_us, due, heartbeats=beats)
        run.api.monitor.tick(run.origin_us + at_us)


@pytest.mark.parametrize(("jitter_ms", "least_ms", "share"), [(0, 100, 0.5), (6, 95, 0.59)])
def test_the_finding_and_performance_give_one_lateness(api, jitter_ms, least_ms, share):
    run = Run(api, 2, 2, skew_us=70 * MS)
    play(run, steps(50, [0, 0, 100, 0], jitter_ms))
    (found,) = run.get("health")["findings"][0]["evidence"]["lateness"]
    assert least_ms <= found["late_ms"] <= 100
    assert found["share"] == pytest.approx(share, abs=0.015)
    for window in ({}, {"start_us": 2 * SECOND_US, "end_us": 4 * SECOND_US}):
        ranks = run.get("performance", **window)["ranks"]
        assert ranks["late_ms"] == pytest.approx([0, 0, found["late_ms"], 0], abs=0.5)
        assert ranks["late_share"] == pytest.approx([0, 0, share, 0], abs=0.01)


def test_a_slow_majority_is_as_late_in_performance_as_in_its_finding(api):
    run = Run(api, 2, 2, skew_us=70 * MS)
    play(run, steps(50, [150, 150, 0, 150]))
    (finding,) = run.get("health")["findings"]
    late_ms = finding["evidence"]["lateness"][0]["late_ms"]
    assert (finding["culprits"], late_ms) == ([0, 1, 3], 150)
    ranks = run.get("performance")["ranks"]
    assert ranks["late_ms"] == pytest.approx([late_ms, late_ms, 0, late_ms], abs=1)
    assert ranks["late_share"] == pytest.approx([0.75, 0.75, 0, 0.75], abs=0.03)
    assert ranks["late_calls"] == pytest.approx([50, 50, 0, 50], abs=2)


def test_a_zoom_counts_only_the_time_inside_it(api):
    run = Run(api, 2, 2)
    run.play(steps(50, [0, 0, 100, 0]))
    # From the middle of the wait for rank 2 until 40 ms after the step's last collective.
    answer = run.get("performance", start_us=1 + 2060 * MS, end_us=1 + 2160 * MS)
    assert (answer["exact"], answer["end_us"] - answer["start_us"]) == (True, 100 * MS)
    assert (answer["operations"], answer["ranks"]["waiting"]) == (16, [0.5, 0.5, 0, 0.5])
    shares = {"compute": 0.585, "waiting": 0.375, "transfer": 0.04, "untimed": 0}
    assert answer["shares"] == pytest.approx(shares)
    assert (answer["ranks"]["late_ms"][2], answer["ranks"]["late_share"][2]) == (100, 0.5)
    (site,) = answer["sites"]
    assert (site["share"], site["waiting_s"]) == pytest.approx((0.415, 0.3))
    assert run.get("performance")["exact"] is False


def test_a_zoom_into_a_hang_counts_the_open_waits(api):
    run = Run(api, 2)
    run.report(SECOND_US, collective(1, [1, 1], MS))
    run.report(20 * SECOND_US, open=[open_event(0, 2, 2 * SECOND_US)])
    answer = run.get("performance", start_us=SECOND_US, end_us=11 * SECOND_US)
    assert (answer["operations"], answer["ranks"]["waiting"]) == (0, [0.9, 0])
    assert run.get("performance", start_us=SECOND_US, end_us=2 * SECOND_US)["shares"] is None


@pytest.mark.parametrize("window", [{}, {"start_us": 2 * SECOND_US, "end_us": 6 * SECOND_US}])
def test_operations_whose_end_was_seen_late_are_not_compute(api, window):
    rows = []
    for step in range(100):  # 60 ms until the end is seen, which covers 10 ms of a timed call
        at_us = 1 + step * 100 * MS
        rows += collective(2 * step + 1, [at_us] * 2, 60 * MS, flags=Flag.DEVICE | Flag.LATE_END)
        rows += collective(2 * step + 2, [at_us + 50 * MS] * 2, 20 * MS, op=Op.BROADCAST)
    run = Run(api, 2, skew_us=7 * MS)
    run.play(rows)
    answer = run.get("performance", **window)
    shares = {"compute": 0.3, "waiting": 0, "transfer": 0.2, "untimed": 0.5}
    assert answer["shares"] == pytest.approx(shares, abs=0.005)
    site = answer["sites"][0]
    assert (site["op"], site["untimed_calls"]) == ("all_reduce", site["calls"])
    assert site["untimed_s"] / site["calls"] == pytest.approx(0.06)
    assert [point["op"] for point in answer["bandwidth"]] == ["broadcast"]


@pytest.mark.parametrize(("hosts", "compared_by"), [(1, "shared"), (2, "ends")])
def test_ranks_of_one_host_arrive_in_the_order_of_its_clock(api, hosts, compared_by):
    run = Run(api, hosts, 4 // hosts, skew_us=2 * SECOND_US)
    # Rank 3 comes last, but is woken so late that rank 2's call is the shortest.
    times_us = [(100, 1000), (200, 1400), (500, 1000), (600, 1400)]
    run.report(SECOND_US, [event(r, 1, a, finished_us=b) for r, (a, b) in enumerate(times_us)])
    answer = run.get("collective", group="0", seq=1)
    assert [member["arrival_us"] for member in answer["members"]] == [0, 100, 400, 500]
    assert (answer["last_rank"], answer["spread_us"], answer["clock"]) == (3, 500, compared_by)


def test_a_call_that_its_device_has_not_reached_has_not_arrived_and_does_not_wait(api):
    run = Run(api, 3)
    queued = {"state": State.ENQUEUED, "started_us": 0, "flags": Flag.DEVICE}
    calls = [open_event(rank, 1, (5 + rank) * MS, flags=Flag.DEVICE) for rank in (0, 1)]
    lanes = [lane(rank, 1, 0) for rank in range(3)]
    run.report(SECOND_US, open=[*calls, open_event(2, 1, MS, **queued)], lanes=lanes)
    answer = run.get("collective", group="0", seq=1, order="late")
    members = [(each["rank"], each["arrival_us"], each["waiting_us"]) for each in answer["members"]]
    assert members == [(2, None, None), (1, MS, 994 * MS), (0, 0, 995 * MS)]
    assert (answer["queued"], answer["last_rank"]) == ("2", 1)
    spans = run.get("timeline", start_us=0, end_us=SECOND_US)["spans"]
    assert {each["rank"]: each["waiting_us"] for each in spans} == {
        0: 995 * MS,
        1: 994 * MS,
        2: None,
    }


def test_a_rank_in_an_expected_pause_is_busy_and_no_culprit(api):
    run = Run(api, 2)
    run.origin_us = clock.now_us() - 13 * SECOND_US
    saving = open_event(1, 0, MS, op=Op.SPAN, group=0, count=60_000)
    for second in range(1, 14):
        state = {"open": [open_event(0, 1, MS), saving], "lanes": [lane(0, 1, 0), lane(1, 0, 0)]}
        run.report(second * SECOND_US, **state)
        api.monitor.tick(run.origin_us + second * SECOND_US)
    assert run.get("health")["findings"][0]["evidence"]["expected"]
    assert run.get("hosts")["counts"] == {"busy": 1, "waiting": 1}


def test_ranks_that_waited_are_silent_once_their_hosts_are(api):
    run = Run(api, 3)
    waits = [open_event(rank, 1, MS) for rank in (0, 1)]
    lanes = [lane(rank, int(rank < 2), 0) for rank in range(3)]
    for second in range(1, 14):
        run.report(second * SECOND_US, open=waits, lanes=lanes)
        api.monitor.tick(run.origin_us + second * SECOND_US)
    (finding,) = run.get("health")["findings"]
    assert (finding["waiting"], finding["began_us"] - run.origin_us) == ([0, 1], MS)
    assert run.get("hosts")["counts"] == {"culprit": 1, "silent": 2}
    before_it_was_found = run.get("timeline", start_us=0, end_us=2 * SECOND_US)
    assert [each["id"] for each in before_it_was_found["findings"]] == [finding["id"]]
