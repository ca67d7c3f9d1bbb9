import numpy as np
import pytest

from rankwatch.protocol.metadata import Group, Site
from rankwatch.protocol.vocabulary import Flag, Op, State
from rankwatch.server.analysis import Finding, Record, Verdict
from rankwatch.server.api.queries import timeline, transfer_times, window_sums
from rankwatch.server.rollups import levels
from tests.support.batches import SITE, event, open_event
from tests.support.history import SECOND_US, Run, collective, steady

MS = 1000


def found(run, kind, culprits, opened_us, **fields):
    finding = Finding(kind=kind, culprits=culprits, summary=kind, advice="", **fields)
    record = Record(id=1, finding=finding, opened_us=run.origin_us + opened_us)
    run.api.store.save_verdict(run.job.id, Verdict(status="hung", records=[record]), 0)


def mean_shares(heatmap, name="share"):
    return np.mean(heatmap[name], axis=1).tolist()


def test_a_window_holds_what_overlaps_it_however_long(each_api):
    run = Run(each_api, 2)
    run.metadata = [Site(7, "checkpoint")]
    checkpoint = event(0, 0, 5 * MS, op=Op.SPAN, site=7, group=0, finished_us=3000 * SECOND_US)
    run.report(SECOND_US, collective(1, [MS, MS], 100))
    last = event(0, 2, 2999 * SECOND_US)
    run.report(3001 * SECOND_US, [checkpoint, last], open=[open_event(1, 2, 2999 * SECOND_US)])

    latest = run.get("timeline")
    assert (latest["end_us"], latest["end_us"] - latest["start_us"]) == (latest["now_us"], 30e6)
    assert [(s["op"], s["seq"], s["site"], s["open"]) for s in latest["spans"]] == [
        ("span", None, "checkpoint", False),
        ("all_reduce", 2, SITE.text, False),
        ("all_reduce", 2, SITE.text, True),
    ]
    assert latest["spans"][2]["end_us"] == latest["now_us"]
    assert (latest["heatmap"], latest["truncated"]) == (None, False)
    assert [s["seq"] for s in run.get("timeline", start_us=0, end_us=2 * MS)["spans"]] == [1, 1]
    middle = run.get("timeline", start_us=1000 * SECOND_US, end_us=1001 * SECOND_US)
    assert [s["site"] for s in middle["spans"]] == ["checkpoint"]


def test_waiting_is_told_from_transfer_although_the_clocks_are_apart(api):
    run = Run(api, 3, skew_us=100 * MS)
    messages = [
        event(0, 1, 300 * MS, op=Op.SEND, peer=2, finished_us=345 * MS),
        event(2, 1, 340 * MS, op=Op.RECV, peer=0, finished_us=345 * MS),
        event(1, 1, 300 * MS, op=Op.RECV, peer=0, finished_us=390 * MS),  # its send was lost
    ]
    failed = event(1, 2, 400 * MS, state=State.FAILED, finished_us=900 * MS)
    run.report(SECOND_US, [*collective(1, [MS, 31 * MS, 11 * MS], 4 * MS), *messages, failed])

    def waiting(**filters):
        spans = run.get("timeline", **filters)["spans"]
        return {(s["op"], s["rank"], s["seq"]): s["waiting_us"] for s in spans}

    assert waiting() == {
        ("all_reduce", 0, 1): 30 * MS,
        ("all_reduce", 1, 1): 0,
        ("all_reduce", 2, 1): 20 * MS,
        ("send", 0, 1): 40 * MS,
        ("recv", 2, 1): 0,
        ("recv", 1, 1): None,
        ("all_reduce", 1, 2): 500 * MS,
    }
    # The peers are then in blocks that the window itself does not need.
    assert waiting(ranks="0") == {("all_reduce", 0, 1): 30 * MS, ("send", 0, 1): 40 * MS}
    assert waiting(start_us=0, end_us=2 * MS) == {("all_reduce", 0, 1): 30 * MS}
    assert waiting(op="send") == {("send", 0, 1): 40 * MS}


def test_a_few_ranks_of_a_large_group_are_drawn_without_reading_the_rest(api, monkeypatch):
    run = Run(api, 3, 8)
    at_us = run.play(steady(24, 10, 100 * MS, 30 * MS, 5 * MS))
    monkeypatch.setattr(transfer_times, "_MAX_WEIGHT", 0)
    spans = run.get("timeline", ranks="9,0", end_us=at_us)["spans"]
    assert [(s["rank"], s["waiting_us"]) for s in spans] == [(0, 30 * MS), (9, 30 * MS)] * 10


@pytest.mark.parametrize("count", [2500, 2501])
def test_over_5000_spans_become_a_heatmap(api, count):
    run = Run(api, 2, skew_us=20)
    run.report(2 * SECOND_US, steady(2, count, 400, 200, 100))
    answer = run.get("timeline", start_us=0, end_us=count * 400)
    if count == 2500:
        assert (len(answer["spans"]), answer["heatmap"]) == (5000, None)
    else:
        heatmap = answer["heatmap"]
        assert (answer["spans"], heatmap["rows"], len(heatmap["share"][0])) == ([], ["0", "1"], 300)
        assert mean_shares(heatmap) == pytest.approx([0.75, 0.25], abs=0.002)
        assert mean_shares(heatmap, "waiting") == pytest.approx([0.5, 0], abs=0.002)


def test_the_heatmap_equals_a_count_of_busy_milliseconds_at_every_scale(each_api, monkeypatch):
    if as_if_large := not each_api.store.database.is_sqlite:
        monkeypatch.setattr(levels, "_MOST_RANKS", (2,))
    random = np.random.default_rng(0)
    ranks, length_ms = 4, 600_000
    busy = np.zeros((2, ranks, 2 * length_ms))  # in communication, and waiting
    events, now_ms = [], 1
    while now_ms < length_ms:
        arrivals_ms = now_ms + random.integers(0, 700, ranks)
        arrivals_ms[3] += 150_000 * (len(events) == 200 * ranks)  # a hang, which passes
        met_ms, transfer_ms = int(arrivals_ms.max()), int(random.integers(1, 300))
        for rank, at_ms in enumerate(arrivals_ms):
            busy[0, rank, at_ms : met_ms + transfer_ms] = busy[1, rank, at_ms:met_ms] = 1
        events += collective(
            len(events) // ranks + 1, (arrivals_ms * MS).tolist(), transfer_ms * MS
        )
        now_ms = met_ms + transfer_ms + int(random.integers(0, 200))
    run = Run(each_api, 2, 2)
    run.play(events, 15 * SECOND_US)
    monkeypatch.setattr(window_sums, "MAX_WEIGHT", 0)

    widths = set()
    for start_s, end_s in [(3, 40), (230, 250), (150, 400), (0, 600), (570, 600)]:
        heatmap = run.get("timeline", start_us=start_s * SECOND_US, end_us=end_s * SECOND_US)
        heatmap = heatmap["heatmap"]
        first_ms, bin_ms = (heatmap["start_us"] - run.origin_us) // MS, heatmap["bin_us"] // MS
        bins = len(heatmap["share"][0])
        expected = busy[:, :, first_ms : first_ms + bins * bin_ms].reshape(2, ranks, bins, -1)
        actual = [heatmap["share"], heatmap["waiting"]]
        np.testing.assert_allclose(actual, expected.mean(axis=3), atol=0.015)
        widths.add(bin_ms)
    assert widths == {1000 if as_if_large else 250, 1000, 4000}


def test_filters_narrow_the_heatmap_and_overlaps_count_once(api, monkeypatch):
    run = Run(api, 3, 100)
    run.metadata = [Group(5, "pair", "0,299")]
    events = []
    for n in range(8):
        at_us = 1 + n * 250 * MS
        events += collective(n + 1, [at_us] * 300, 50 * MS)
        overlapping = dict.fromkeys((0, 299), at_us + 25 * MS)
        events += collective(n + 1, overlapping, 125 * MS, group=5, op=Op.ALL_GATHER)
    end_us = run.play(events)
    monkeypatch.setattr(window_sums, "MAX_WEIGHT", 0)

    def shares(**filters):
        heatmap = run.get("timeline", start_us=0, end_us=end_us, **filters)["heatmap"]
        return dict(zip(heatmap["rows"], mean_shares(heatmap), strict=True))

    everything = shares()
    assert (len(everything), everything["0,1"], everything["2,3"]) == (
        150,
        pytest.approx(0.4, abs=0.005),
        pytest.approx(0.2, abs=0.005),
    )
    assert shares(ranks="0,7") == pytest.approx({"0": 0.6, "7": 0.2}, abs=0.005)
    assert shares(group="pair") == pytest.approx({"0": 0.4, "299": 0.4}, abs=0.005)
    assert shares(op="all_reduce", ranks="299") == pytest.approx({"299": 0.2}, abs=0.005)
    assert set(shares(group="nobody").values()) == {0}


def test_steps_spans_and_findings_are_marked_far_out(api, monkeypatch):
    run = Run(api, 2)
    run.metadata = [Site(7, "checkpoint")]
    marks = [
        event(rank, 0, step * SECOND_US + rank, op=Op.STEP, group=0, step=step)
        for step in range(1, 400)
        for rank in (0, 1)
    ]
    for rank in (0, 1):
        times = {"at_us": (100 + rank) * SECOND_US, "finished_us": (300 + rank) * SECOND_US}
        marks.append(event(rank, 0, op=Op.SPAN, site=7, group=0, **times))
    run.play(marks, 40 * SECOND_US)
    found(run, "busy", [1], 120 * SECOND_US)
    monkeypatch.setattr(window_sums, "MAX_WEIGHT", 0)

    near = run.get("timeline", start_us=150 * SECOND_US, end_us=153 * SECOND_US)
    assert [step["step"] for step in near["steps"]] == [150, 151, 152, 153]
    (mark,) = near["marks"]
    assert (mark["name"], mark["end_us"] - mark["start_us"]) == ("checkpoint", 201 * SECOND_US)
    assert [(each["kind"], each["culprits"]) for each in near["findings"]] == [("busy", "1")]
    assert 100 <= len(run.get("timeline", start_us=0)["steps"]) <= 200
    before = run.get("timeline", start_us=0, end_us=99 * SECOND_US)
    assert (before["marks"], before["findings"]) == ([], [])


def test_hung_and_leaked_operations_stand_out(api, monkeypatch):
    run = Run(api, 3)
    unwaited = open_event(2, 9, 50 * SECOND_US, flags=Flag.HANDLE, blocked_us=0)
    still_open = [open_event(0, 2, 10 * SECOND_US), open_event(1, 2, 20 * SECOND_US), unwaited]
    run.report(60 * SECOND_US, collective(1, [1, 1, 1], 100), open=still_open)

    def troubles():
        return [(s["rank"], s["trouble"], s["waiting_us"]) for s in run.get("timeline")["spans"]]

    found(run, "stall", [2], 30 * SECOND_US, waiting=[0, 1])
    assert troubles() == [(0, "hung", 50e6), (1, "hung", 40e6), (2, None, 10e6)]
    found(run, "leak", [2], 30 * SECOND_US, evidence={"leaks": [{"site": SITE.text}]})
    assert [trouble for _, trouble, _ in troubles()] == [None, None, "leaked"]

    monkeypatch.setattr(window_sums, "MAX_WEIGHT", 0)
    far = run.get("timeline", start_us=0)
    assert len(far["spans"]) == 3
    assert mean_shares(far["heatmap"], "waiting") == pytest.approx([5 / 6, 4 / 6, 0], abs=0.01)


def test_an_imported_job_without_end_times_is_drawn_as_instants(api):
    run = Run(api, 2, age_s=10**8)
    untimed = [event(rank, 1, 5 * MS, started_us=0, finished_us=0) for rank in (0, 1)]
    run.import_whole(SECOND_US, untimed, Verdict(status="unknown", records=[]))
    api.monitor.tick()
    spans = run.get("timeline")["spans"]
    assert [(s["end_us"] - s["start_us"], s["open"], s["waiting_us"]) for s in spans] == [
        (0, False, None)
    ] * 2
    assert run.get("performance")["shares"] is None
    assert run.get("collective", group="0", seq=1)["transfer_us"] is None


def test_absurd_times_and_windows_break_nothing(api, monkeypatch):
    run = Run(api, 1, 2)
    far_us = 1 << 50
    odd = [
        event(0, 1, -far_us, finished_us=10**10),
        event(1, 1, 500, finished_us=100),
        event(1, 0, 10**10, bytes=1 << 52, op=Op.OTHER),
        event(0, 0, -far_us, op=Op.SPAN, finished_us=10**10),
        event(0, 0, 7, op=Op.STEP, step=2**32 - 1),
    ]
    run.report(SECOND_US, odd)
    for _ in range(2):  # from the blocks, and then from the stored rollups
        for window in ({}, {"last_s": 1e9}, {"last_s": 1e-6}, {"start_us": far_us}):
            run.get("performance", **window)
            heatmap = run.get("timeline", **window)["heatmap"]
            assert heatmap is None or len(heatmap["share"][0]) <= timeline.MAX_BINS
        api.monitor.tick(run.origin_us + SECOND_US)
        api.monitor.tick(run.origin_us + 60 * SECOND_US)
        monkeypatch.setattr(window_sums, "MAX_WEIGHT", 0)
    assert api.counters.monitor_failures == 0
