import numpy as np
import pytest

from rankwatch.matching.arrays import group_by
from rankwatch.matching.lateness import typical_lateness_us
from rankwatch.protocol.metadata import Group, Site
from rankwatch.protocol.vocabulary import Flag, Op
from rankwatch.server.analysis import Verdict
from rankwatch.server.rollups.packing import pack
from rankwatch.server.rollups.totals import Totals
from tests.support.batches import SITE, event
from tests.support.history import SECOND_US, Run, collective, new_monitor, steady

MS = 1000


def test_calls_through_one_wrapper_are_listed_by_their_callers(api):
    wrapper, callers = "utils.py:3 in reduce", ["mlp.py:5 in forward", "attention.py:9 in forward"]
    sites = [
        Site(100 + number, wrapper, "", f"{wrapper}\n{callers[number > 0]}", f"Thread-{number}")
        for number in range(3)
    ]
    events = steady(2, 30, 500 * MS, 100 * MS, 50 * MS)
    for each in events:
        each["site"] = 100 + each["seq"] % 3
    run = Run(api, 2)
    run.metadata = sites
    run.play(events, 10 * SECOND_US)
    rows = [
        (each["stack"], each["site"], each["calls"]) for each in run.get("performance")["sites"]
    ]
    assert rows == [
        ([callers[1], wrapper], callers[1], 40),
        ([callers[0], wrapper], callers[0], 20),
    ]


def training(steps):
    """Of each 500 ms, ranks 0-2 wait 100 ms for rank 3, and all transfer for 50 ms."""
    marks = [
        event(rank, 0, 1 + step * 500 * MS, op=Op.STEP, group=0, step=step + 1)
        for step in range(steps + 1)
        for rank in range(4)
    ]
    return steady(4, steps, 500 * MS, 100 * MS, 50 * MS) + marks


@pytest.mark.parametrize("source", ["rollups", "blocks", "import"])
def test_the_figures_are_the_planted_ones_although_the_clocks_are_apart(api, source):
    run = Run(api, 4, skew_us=(3600 * SECOND_US if source == "import" else 70 * MS))
    if source == "import":
        run.import_whole(201 * SECOND_US, training(400), Verdict(status="finished", records=[]))
        api.monitor.tick()
    else:
        run.play(training(400), 10 * SECOND_US, watch=source == "rollups")
    answer = run.get("performance")
    assert (answer["operations"], answer["step_ms"]) == (1600, 500)
    assert sum(answer["steps"]["count"]) in (399, 400)
    assert set(answer["steps"]["mean_ms"]) == set(answer["steps"]["max_ms"]) == {500}
    shares = {"compute": 0.75, "waiting": 0.15, "transfer": 0.1, "untimed": 0}
    assert answer["shares"] == pytest.approx(shares, abs=0.001)
    ranks = answer["ranks"]
    assert (ranks["late_ms"], ranks["collectives"]) == ([0, 0, 0, 100], [400] * 4)
    assert ranks["waiting"] == pytest.approx([0.2, 0.2, 0.2, 0], abs=0.001)
    assert ranks["late_share"] == pytest.approx([0, 0, 0, 0.2], abs=0.001)
    (site,) = answer["sites"]
    assert (site["site"], site["calls"], site["bytes"]) == (SITE.text, 1600, 1600 * 32)
    assert (site["waiting_s"], site["transfer_s"], answer["bubbles"]) == (120, 80, None)
    if source != "blocks":
        (listed,) = api.get("/api/v1/jobs")["jobs"]
        assert (listed["steps_per_s"], listed["step"] > 350) == (2, True)


@pytest.mark.parametrize(
    ("op", "size_mb", "factor"),
    [
        (Op.ALL_REDUCE, 8, 1.5),
        (Op.ALL_GATHER, 32, 0.75),
        (Op.REDUCE_SCATTER, 8, 0.75),
        (Op.ALL_TO_ALL, 8, 0.75),
        (Op.GATHER, 32, 0.75),
        (Op.SCATTER, 32, 0.75),
        (Op.BROADCAST, 8, 1),
        (Op.REDUCE, 8, 1),
    ],
)
def test_bandwidth_follows_nccl_tests_and_leaves_waiting_out(api, op, size_mb, factor):
    run = Run(api, 1, 4)
    run.report(SECOND_US, collective(1, [1, 2, 3, 90 * MS], 2 * MS, op=op, bytes=8_000_000))
    (point,) = run.get("performance")["bandwidth"]
    assert (point["op"], point["ranks"], point["bytes"]) == (op.word, 4, size_mb * 1_000_000)
    for answer in (point, run.get("collective", group="0", seq=1)):
        assert answer["algorithm_gb_per_s"] == pytest.approx(size_mb / 2)
        assert answer["bus_gb_per_s"] == pytest.approx(size_mb / 2 * factor)


def test_bandwidth_equals_that_of_nvidias_published_sample(api):
    run = Run(api, 1, 8)
    run.report(SECOND_US, collective(1, [1] * 8, 61_974, bytes=17_179_869_184))
    (point,) = run.get("performance")["bandwidth"]
    assert point["algorithm_gb_per_s"] == pytest.approx(277.210914)
    assert point["bus_gb_per_s"] == pytest.approx(485.119099)


def test_queued_buckets_count_one_delay_once_and_an_unwaited_handle_costs_nothing(api):
    run = Run(api, 2)
    run.metadata = [Site(8, "prefetch"), Group(5, "side", "0,1")]
    buckets = [
        event(rank, n + 1, 1 + n + rank * 100 * MS, finished_us=1 + (110 + 10 * n) * MS)
        for n in range(5)
        for rank in (0, 1)
    ]
    handle = {"flags": Flag.HANDLE, "blocked_us": 0, "site": 8, "group": 5}
    run.report(125 * MS, buckets[:4])
    api.monitor.tick(run.origin_us + 125 * MS)
    run.report(SECOND_US, buckets[4:] + collective(1, [200 * MS, 300 * MS], MS, **handle))
    for at_s in (1, 30):
        api.monitor.tick(run.origin_us + at_s * SECOND_US)
    answer = run.get("performance")
    assert answer["ranks"]["late_ms"] == [0, 100]
    assert answer["ranks"]["late_calls"] == [0, 1]
    costs = [(s["site"], s["waiting_s"], s["transfer_s"]) for s in answer["sites"]]
    assert costs == [(SITE.text, 0.1, 0.1), ("prefetch", 0, 0)]


def test_a_window_counts_only_its_own_time(api):
    run = Run(api, 2)
    slow = [collective(n, [n * SECOND_US, n * SECOND_US + 500 * MS], MS) for n in range(301, 400)]
    run.play(steady(2, 300, SECOND_US, 0, MS) + [row for rows in slow for row in rows], 30_000_000)
    assert run.get("performance", last_s=60)["ranks"]["late_ms"] == [0, 500]
    early = run.get("performance", start_us=10 * SECOND_US, end_us=100 * SECOND_US)
    assert (early["ranks"]["late_ms"], early["operations"]) == ([0, 0], 2 * 90)
    assert run.get("performance", start_us=10**12)["shares"] is None


def test_bubbles_are_the_idle_part_of_a_pipelines_runs(api):
    run = Run(api, 2)
    marks = []
    for rank, busy_ms in ((0, 60), (1, 80)):
        marks.append(event(rank, 0, 1, op=Op.PIPELINE, finished_us=1 + 400 * MS))
        for n in range(4):
            at_us = 1 + n * 100 * MS
            marks.append(event(rank, n, at_us, op=Op.MICRO_STEP, finished_us=at_us + busy_ms * MS))
    run.play(marks)
    bubbles = run.get("performance")["bubbles"]
    assert (bubbles["micro_steps"], bubbles["idle"]) == ([4, 4], [0.4, 0.2])
    assert bubbles["share"] == pytest.approx(0.3)


def test_each_event_counts_once_through_late_hosts_and_new_monitors(each_api):
    run = Run(each_api, 2)
    events = steady(2, 300, SECOND_US, 200 * MS, 100 * MS)
    for at_s in range(10, 330, 10):
        # Rank 1's host reports a second later, and a new monitor takes over now and then.
        for rank in (0, 1):
            own = [e for e in events if e["rank"] == rank and at_s - 10 < e["seq"] <= at_s]
            run.report((at_s + rank) * SECOND_US, own)
            each_api.monitor.tick(run.origin_us + (at_s + rank) * SECOND_US)
        if at_s % 70 == 0:
            each_api.monitor.leases.close()
            each_api.monitor = new_monitor(each_api.store)
    with each_api.store.reading() as reader:
        assert reader.rollups.progress(run.job.id).promoted
    answer = run.get("performance")
    (site,) = answer["sites"]
    assert (answer["operations"], site["waiting_s"], site["transfer_s"]) == (600, 60, 60)


def test_totals_stored_without_late_calls_keep_their_mean_lateness():
    # Rank 3, whose 10 collectives were 500 ms late in all.
    old = np.array([[3], [1], [9], [0], [0], [10], [10], [500 * MS], [0], [0], [0]])
    (row,) = Totals.unpack(pack(old, np.zeros(0, np.int64))).ranks
    late_us = typical_lateness_us(row["log_late"], row["late_weight"])
    assert (row["rank"], row["late_us"], late_us) == (3, 500 * MS, pytest.approx(50 * MS))


def test_rows_are_grouped_as_by_sorting():
    keys = np.random.default_rng(0).integers(-(2**62), 2**62, 3000).repeat(2)[::-1][:5001]
    firsts, index = group_by(keys)
    assert sorted(keys[firsts]) == np.unique(keys).tolist()
    assert (keys[firsts][index] == keys).all()
