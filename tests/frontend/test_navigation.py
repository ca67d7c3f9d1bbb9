"""Finding one's way: links, searches, stepping, Back, and what an empty view says."""

import re

from playwright.sync_api import expect

from tests.frontend import chart
from tests.frontend.planted import DROPPED_SEQ, LAST_SEQ, plant, record
from tests.support.batches import Host, heartbeat


def test_a_copied_link_shows_its_finding_however_old_and_after_a_restart(page, provoked, server):
    provoked.append("404")
    closed = [record(number, "stall", 1, closed=True) for number in range(1, 120)]
    job = plant(server, record(120, "stall", 2), record(121, "leak", 3), *closed, status="hung")
    page.goto(job.url)
    page.locator("[data-kind=leak]").get_by_role("button", name="Copy report").click()
    link = page.evaluate("navigator.clipboard.readText()").splitlines()[-1]
    plant(server, record(121, "mismatch", 0), name=job.name)

    headings = page.locator(".verdict > h2")
    page.goto(link)
    expect(headings).to_have_text(["Finding 121 blames rank 3.", "Finding 120 blames rank 2."])
    page.goto(link.replace("finding=121", "finding=1"))
    expect(headings.first).to_have_text("Finding 1 blames rank 1.")
    expect(page.get_by_text("This link's finding was over at")).to_be_visible()
    page.goto(link.replace("finding=121", "finding=1&view=findings"))
    expect(headings).to_have_text(["Finding 1 blames rank 1."])
    page.goto(link.replace("finding=121", "finding=500"))
    expect(page.get_by_text("names finding 500, which this attempt does not have")).to_be_visible()


def test_ranks_are_found_by_whatever_their_row_shows(page, server):
    job = Host().job
    for first, name in ((0, "node-0087"), (50, "Node-0001"), (90, "10.0.0.7")):
        Host(job, range(first, first + 2), 92, name=name).send(server)
    Host(job, [87], 92, name="node-2048").send(server)
    page.goto(f"{server.url}/jobs/{job}?view=ranks")
    searches = {
        "0087": [0, 1],
        "87": [87],
        "2048": [87],
        "Rank 1": [1],
        "ranks 50\N{EN DASH}51, 1": [1, 50, 51],
        "rank 51 on node-0001": [51],
        "node-2048,node-0087": [0, 1, 87],
        "10.0.0.7": [90, 91],
        "asleep 0001": [50, 51],
        "rank 2048": [],
    }
    links = page.get_by_role("table", name="Ranks").get_by_role("link", name="rank")
    for text, ranks in searches.items():
        page.get_by_role("searchbox").fill(text)
        expect(links).to_have_text([f"rank {rank}" for rank in ranks])
    page.go_back()  # all the typing is one step
    expect(page.get_by_role("searchbox")).to_have_value("")
    assert chart.query_of(page) == {"view": "ranks"}


def test_stepping_takes_the_chart_along_and_stops_at_both_ends(page, provoked, server):
    provoked.append("404")
    page.goto(f"{plant(server).url}?view=timeline&group=0")
    title = page.locator(".collective h2")
    chart.trace(page, "all_reduce")
    page.keyboard.press(".")
    expect(title).to_have_text("all_reduce #1 of group 0")
    page.keyboard.press(",")
    expect(page.get_by_text("No earlier one is stored.")).to_be_visible()
    page.keyboard.type("wwww")
    zoomed = chart.query_of(page)
    page.keyboard.type("." * (DROPPED_SEQ - 1))
    expect(title).to_have_text(f"all_reduce #{DROPPED_SEQ + 1} of group 0")
    assert chart.rows_of(page, "selected") == {0, 1, 2, 3}
    panned = chart.query_of(page)
    assert int(panned["from"]) > int(zoomed["to"])
    assert int(panned["to"]) - int(panned["from"]) == int(zoomed["to"]) - int(zoomed["from"])

    page.get_by_label("Operation").select_option("all_gather")
    for seq in (10, 15, LAST_SEQ, LAST_SEQ):
        page.get_by_role("button", name="Next collective").click()
        expect(title).to_have_text(f"all_gather #{seq} of group 0")
    expect(page.get_by_text("No later one is stored.")).to_be_visible()
    assert chart.rows_of(page, "selected") == {0, 1, 2, 3}


def test_back_undoes_a_zoom_and_typed_ranks_outlive_zooms_and_groups(page, server):
    page.goto(plant(server).url)
    page.get_by_role("link", name="Timeline").click()
    ranks = page.get_by_role("textbox", name="Ranks")
    ranks.fill("rank 2 - 3")
    ranks.press("Enter")
    ranks.press("Escape")
    expect(ranks).not_to_be_focused()
    typed = {"view": "timeline", "ranks": "2,3"}
    for undo in (page.go_back, lambda: page.keyboard.press("0")):
        chart.wait_for_plot(page, "plot.layout.yaxis.ticktext.length === 2")
        page.keyboard.type("wwa")
        expect(page.get_by_text("Zoomed to")).to_be_visible()
        undo()
        expect(page.get_by_text("Zoomed to")).to_have_count(0)
        assert chart.query_of(page) == typed

    page.get_by_label("Group", exact=True).select_option("1")
    expect(page.get_by_text("No rank of 2,3 is in group 1.")).to_be_visible()
    expect(ranks).to_have_value("2,3")
    page.get_by_role("button", name="Clear the filters").click()
    assert chart.rows_of(page, "all_reduce") == {0, 1, 2, 3}


def test_a_job_that_stands_still_is_not_told_to_mark_its_steps(page, server):
    host = Host()
    host.send(server, heartbeats=[heartbeat(rank, step=85) for rank in host.ranks])
    server.wait_for_health(host.job, lambda health: health["step"])
    page.goto(f"{server.url}/jobs/{host.job}?view=performance&last=60")
    expect(page.get_by_role("region", name="Step time")).to_contain_text(
        "No whole step lies in this window. The job has reached step 85."
    )


def test_an_empty_view_gives_its_true_reason(page, provoked, server):
    provoked.append("net::ERR_")
    job = plant(server)
    legend = page.locator(".legend").last
    page.goto(f"{job.url}?view=timeline&op=barrier")
    expect(legend).to_contain_text("No operation in this window matches the filters.")
    page.goto(f"{job.url}?view=timeline&from=1&to=2")
    expect(legend).to_contain_text("This window lies before this attempt began")

    page.goto(f"{job.url}?view=timeline")
    chart.trace(page, "all_reduce")
    page.context.set_offline(True)
    page.keyboard.type("a" * 12)
    expect(page.get_by_text("Waiting for the server to give the timeline.")).to_be_visible()
    expect(legend).not_to_contain_text(re.compile("No operation|This window"))
    page.keyboard.press("4")
    expect(page.get_by_text("Waiting for the server to give the connections.")).to_be_visible()
    expect(page.locator(".empty, .skeleton")).to_have_count(0)
    page.context.set_offline(False)
    expect(page.locator(".waterfall [data-rank]")).to_have_count(4)
