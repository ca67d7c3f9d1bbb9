"""Jobs too large to run here, sent as their agents' batches."""

import time

import pytest
from playwright.sync_api import expect

from rankwatch.protocol.batch import Clock
from rankwatch.protocol.metadata import Connection, Site
from rankwatch.protocol.vocabulary import Dtype, Op
from tests.frontend import chart
from tests.support.batches import WORLD, Host, event, lane, monotonic_us, open_event


def test_a_crowded_window_is_a_heatmap_until_zoomed(page, server):
    host = Host(ranks=range(512))
    first_us = monotonic_us() - 5_000_000
    starts_us = enumerate(range(first_us, first_us + 5_000_000, 100_000), 1)
    rows = [
        event(rank, seq, at_us, finished_us=at_us + 40_000)
        for seq, at_us in starts_us
        for rank in host.ranks
    ]
    # The chart ends where the events do, however long they took to make.
    host.send(
        server, rows, clock=Clock(first_us + 5_000_000, monotonic_us(), time.time_ns() // 1000)
    )
    page.goto(f"{server.url}/jobs/{host.job}?view=timeline")

    chart.wait_for_plot(page, "plot.data[0].type === 'heatmap'")
    chart.point_at(page, 0.5, 0.5)
    expect(page.get_by_role("tooltip")).to_contain_text("Waiting for peers")
    chart.drag(page, (0.5, 0.3), (0.7, 0.5))
    first, last = map(int, chart.query_of(page)["ranks"].split("-"))
    assert (first, last) == pytest.approx((135, 243), abs=12)
    assert chart.rows_of(page, "all_reduce") == set(range(last + 1 - first))

    page.locator(".nsewdrag").dblclick()
    chart.wait_for_plot(page, "plot.data[0].type === 'heatmap'")
    assert chart.query_of(page) == {"view": "timeline"}


def test_one_culprit_stands_out_among_a_thousand_ranks(page, server):
    culprit, since_us = 777, monotonic_us() - 30_000_000
    job = Host().job
    hosts = [
        Host(job, range(n, n + 64), 1024, name=f"<i>node-{n // 64}") for n in range(0, 1024, 64)
    ]

    def report(_health=None):
        for host in hosts:
            waiting = [open_event(rank, 1, since_us) for rank in host.ranks if rank != culprit]
            host.send(
                server, open=waiting, lanes=[lane(r, int(r != culprit), 0) for r in host.ranks]
            )

    report()
    server.wait_for_health(job, lambda health: health["status"] == "hung" or report())
    page.goto(f"{server.url}/jobs/{job}")
    expect(page.locator("[data-kind=stall] .box strong")).to_have_text(["1,023 ranks", "rank 777"])
    pin = page.locator(".pin")
    expect(pin).to_have_text("rank 777 on <i>node-12")
    pin.scroll_into_view_if_needed()
    box = pin.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.get_by_role("tooltip")).to_contain_text("rank 777Host<i>node-12")
    page.get_by_role("button", name="Zoom to rank 777").click()
    chart.wait_for_plot(page, "plot.layout.yaxis.ticktext.at(-1) === 'rank 783'")
    assert chart.rows_of(page, "hung") == set(range(16)) - {9}


@pytest.mark.parametrize("mismatched", [[770], list(range(100))], ids=["beside-it", "many"])
def test_a_huge_job_opens_at_its_hang_and_names_the_root_cause_first(page, server, mismatched):
    culprit, since_us = 777, monotonic_us() - 30_000_000
    job = Host().job
    hosts = [Host(job, range(n, n + 1024), 3072, name=f"node-{n}") for n in range(0, 3072, 1024)]

    def report(host, *blocks, **fields):
        waiting = [open_event(rank, 2, since_us) for rank in host.ranks if rank != culprit]
        lanes = [lane(rank, 1 + (rank != culprit), 1) for rank in host.ranks]
        host.send(server, *blocks, open=waiting, lanes=lanes, **fields)

    def has_both_findings(health):
        for host in hosts:
            report(host, metadata=[])
        return [each["culprits"] for each in health["findings"]] == [[culprit], mismatched]

    for host in hosts:
        rows = [event(rank, 1, since_us - 500_000) for rank in host.ranks]
        other = {"dtype": Dtype.INT32}
        report(host, [row | other if row["rank"] in mismatched else row for row in rows])
    server.wait_for_health(job, has_both_findings)
    asked = []
    page.on("request", lambda request: "/timeline?" in request.url and asked.append(request.url))
    page.goto(f"{server.url}/jobs/{job}")
    expect(page.get_by_role("button", name="Zoom to rank 777")).to_be_visible()
    expect(page.get_by_text("Around where the job stopped")).to_be_visible()
    assert "start_us" in asked[0]
    expect(page.locator(".pin").first).to_have_text("rank 777 on node-0")
    chart.wait_for_plot(page, "plot.layout.yaxis.ticktext.join().includes('<b>rank 777</b>')")


def test_troubled_connections_come_first_among_many(page, server):
    host = Host(ranks=range(40), world_size=41, name="<i>node</i>")
    at_us = monotonic_us() - 500_000
    connections = [
        *(Connection(n, WORLD, "create_group", "completed", at_us, n * 10**6) for n in range(38)),
        Connection(38, WORLD, "create_group", "started", at_us),
        Connection(39, WORLD, "create_group", "failed", at_us, 1000, "<b>refused</b>"),
    ]
    host.send(server, metadata=host.introductions() + connections)
    page.goto(f"{server.url}/jobs/{host.job}?view=connections")

    rows = page.locator(".waterfall [data-rank]")
    expect(rows).to_have_count(24)
    for at, pattern in enumerate(["rank 40", "rank 39", "rank 38"]):
        expect(rows.nth(at)).to_contain_text(pattern)
    expect(rows.locator(".tag.bad")).to_have_text(["not arrived", "failed", "unfinished"])
    expect(page.get_by_text("rank 39: <b>refused</b>")).to_be_visible()
    expect(page.get_by_role("table", name="Phases")).to_contain_text("rank 38 on <i>node</i>")
    page.get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(41)


def test_a_pipelines_bubbles_are_drawn(page, server):
    host = Host()
    at_us = monotonic_us() - 900_000
    name = Site(99, "forward")

    def mark(rank, op, start_ms, end_ms):
        times = {"finished_us": at_us + end_ms * 1000}
        return event(rank, 0, at_us + start_ms * 1000, op=op, group=0, site=name.id, **times)

    marks = [mark(rank, Op.PIPELINE, 0, 400) for rank in host.ranks]
    marks += [mark(0, Op.MICRO_STEP, 0, 300), mark(1, Op.MICRO_STEP, 200, 400)]
    host.send(server, marks, metadata=[*host.introductions(), name])
    page.goto(f"{server.url}/jobs/{host.job}?view=performance")
    assert chart.trace(page, None, "Idle share by rank")["y"] == pytest.approx([0.25, 0.5])
