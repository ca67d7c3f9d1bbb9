import numpy as np
import pytest

from rankwatch.cli.remote import job_path
from rankwatch.protocol.facts import Site
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.api.heatmap import HeatmapBuilder
from rankwatch.server.api.timeline import MAX_SCANNED_BLOCKS
from tests.support.batches import Host, event, monotonic_us, open_event


def test_a_window_holds_what_overlaps_it_and_all_that_is_open(server):
    host = Host()
    now_us = monotonic_us()
    old_us, recent_us = now_us - 100_000_000, now_us - 1_000_000
    checkpoint = event(0, 0, old_us + 5, op=Op.SPAN, site=7, group=0, finished_us=recent_us)
    host.send(
        server,
        [event(0, 1, old_us), checkpoint, event(0, 2, recent_us)],
        open=[open_event(1, 2, recent_us)],
        facts=[*host.introductions(), Site(7, "checkpoint")],
    )
    path = job_path(host.job, "timeline")
    latest = server.get(path)
    assert (latest["end_us"], latest["end_us"] - latest["start_us"]) == (latest["now_us"], 30e6)
    assert [(s["op"], s["seq"], s["open"]) for s in latest["spans"]] == [
        ("span", None, False),
        ("all_reduce", 2, False),
        ("all_reduce", 2, True),
    ]
    assert latest["spans"][0]["site"] == "checkpoint"
    assert latest["spans"][2]["end_us"] == latest["now_us"]
    assert (latest["heatmap"], latest["truncated"]) == (None, False)
    first = server.get(path, start_us=latest["first_us"], end_us=latest["first_us"] + 2)
    assert [(s["seq"], s["open"]) for s in first["spans"]] == [(1, False), (2, True)]


@pytest.mark.parametrize("count", [2500, 2501, 60_000])
def test_over_5000_events_become_a_heatmap(server, count):
    host = Host()
    first_us = monotonic_us() - count * 400
    # Of every 400 us, rank 0 communicates for 100 and rank 1 for 300.
    starts_us = list(enumerate(range(first_us, first_us + count * 400, 400), 1))
    blocks = [
        [event(rank, seq, at_us, finished_us=at_us + busy_us) for seq, at_us in starts_us]
        for rank, busy_us in ((0, 100), (1, 300))
    ]
    host.send(server, *blocks)
    path = job_path(host.job, "timeline")
    start_us = server.get(path, last_s=0.001)["first_us"]
    timeline = server.get(path, start_us=start_us, end_us=start_us + count * 400)
    if count == 2500:
        assert (len(timeline["spans"]), timeline["heatmap"]) == (5000, None)
    else:
        share = np.array(timeline["heatmap"]["share"])
        assert (timeline["spans"], share.shape) == ([], (2, 300))
        assert share.mean(axis=1) == pytest.approx([0.25, 0.75], abs=0.002)


def test_the_heatmap_equals_a_count_of_busy_microseconds():
    random = np.random.default_rng(0)
    world_size, window_us = 515, 1200  # 3 ranks a row, and 2 in the last; 4 us a bin
    ranks = random.integers(0, world_size, 4000)
    starts_us = random.integers(-100, window_us + 100, len(ranks))
    ends_us = starts_us + random.integers(0, 200, len(ranks))
    busy = np.zeros((world_size, window_us))
    for rank, start_us, end_us in zip(ranks, starts_us, ends_us, strict=True):
        busy[rank, max(start_us, 0) : max(end_us, 0)] = 1
    expected = [busy[r : r + 3].reshape(-1, 300, 4).mean((0, 2)) for r in range(0, world_size, 3)]

    builder = HeatmapBuilder(world_size, 0, window_us)
    builder.add(ranks, starts_us, ends_us)
    builder.add(ranks[:0], starts_us[:0], ends_us[:0])
    heatmap = builder.build()
    assert (heatmap.ranks_per_row, heatmap.bin_us) == (3, 4)
    np.testing.assert_allclose(heatmap.share, expected, atol=0.001)


def test_a_window_past_the_scan_limit_keeps_its_end_and_says_so(server):
    host = Host(ranks=[0])
    first_us = monotonic_us() - 10_000_000
    blocks = [[event(0, n, first_us + 1000 * n)] for n in range(1, MAX_SCANNED_BLOCKS + 2)]
    for start in range(0, len(blocks), 1000):
        host.send(server, *blocks[start : start + 1000])
    timeline = server.get(job_path(host.job, "timeline"), start_us=0)
    assert timeline["truncated"]
    assert {span["seq"] for span in timeline["spans"]} == set(range(2, MAX_SCANNED_BLOCKS + 2))
