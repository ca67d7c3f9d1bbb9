"""The dashboard on a server that is empty, away or locked, and on jobs sent as batches."""

from pathlib import Path

import pytest
from playwright.sync_api import Page, expect

from rankwatch.protocol.facts import Connection
from tests.browser import chart
from tests.support.batches import WORLD, Host, event, monotonic_us
from tests.support.server import ServerProcess


def test_an_empty_server_shows_how_to_connect_and_says_when_it_is_lost(
    page: Page, provoked: list[str], tmp_path: Path
) -> None:
    provoked.append("net::ERR_")
    with ServerProcess(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("pre")).to_contain_text(f"rankwatch run --server {server.url} -- ")
        Host("first").send(server)
        page.get_by_role("link", name="first").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("first")

        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("connection to the server is lost")
        expect(page.get_by_role("heading", level=1)).to_have_text("first")
        server.start()
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.locator(".js-plotly-plot")).to_be_visible()


def test_the_token_is_asked_for_once(page: Page, provoked: list[str], tmp_path: Path) -> None:
    provoked.append("401")
    with ServerProcess(tmp_path, "--token", "right") as server:
        Host("locked").send(server)
        page.goto(server.url)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        page.get_by_label("Token").fill("right")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="locked").click()
        expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
        page.reload()
        expect(page.get_by_role("heading", name="Timeline")).to_be_visible()


def test_a_page_waits_for_its_job_and_follows_a_restart(
    page: Page, provoked: list[str], server: ServerProcess
) -> None:
    provoked.append("404")
    first = Host(launch="first")
    page.goto(f"{server.url}/jobs/{first.job}")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Waiting for {first.job}")
    first.send(server)
    expect(page.locator(".title")).to_contain_text("2 ranks")

    Host(first.job, ranks=range(3), launch="second").send(server)
    expect(page.locator(".title")).to_contain_text("3 ranks")
    page.get_by_label("Attempt").select_option("1")
    expect(page.locator(".title")).to_contain_text("2 ranks")
    page.get_by_role("link", name="Go to the latest").click()
    expect(page.locator(".title")).to_contain_text("3 ranks")


def test_failed_and_unfinished_connections_come_first_among_many(
    page: Page, server: ServerProcess
) -> None:
    host = Host(ranks=range(20), world_size=21, name="<i>node</i>")
    at_us = monotonic_us() - 500_000
    connections = [
        *(
            Connection(n, WORLD, "create_group", "completed", at_us, n * 10**8)
            for n in range(2, 20)
        ),
        Connection(0, WORLD, "create_group", "failed", at_us, 1000, "<b>refused</b>"),
        Connection(1, WORLD, "create_group", "started", at_us),
    ]
    host.send(server, facts=host.introductions() + connections)
    page.goto(f"{server.url}/jobs/{host.job}")

    panel = page.locator("[data-phase=create_group]")
    expect(panel.locator("li")).to_have_count(8)
    expect(panel.locator("[data-state=failed]")).to_contain_text("rank 0failed")
    expect(panel.locator("[data-state=started]")).to_contain_text("rank 1unfinished")
    expect(panel).to_contain_text("Rank 0: <b>refused</b>")
    expect(panel).to_contain_text("on <i>node</i>")
    expect(panel).to_contain_text("Not arrived: rank 20.")
    panel.get_by_role("button", name="12 other ranks").click()
    expect(panel.locator("li")).to_have_count(20)


def test_a_crowded_window_is_a_heatmap_until_zoomed(page: Page, server: ServerProcess) -> None:
    host = Host(ranks=range(512))
    first_us = monotonic_us() - 5_000_000
    starts_us = enumerate(range(first_us, first_us + 5_000_000, 100_000), 1)
    rows = [
        event(rank, seq, at_us, finished_us=at_us + 40_000)
        for seq, at_us in starts_us
        for rank in host.ranks
    ]
    host.send(server, rows)
    page.goto(f"{server.url}/jobs/{host.job}")

    chart.wait_for_plot(page, "plot.data[0].type === 'heatmap'")
    chart.point_at(page, 0.5, 0.5)
    expect(page.get_by_role("tooltip")).to_contain_text("Communicating")
    chart.drag(page, (0.5, 0.25), (0.6, 0.5))
    assert chart.ranks_of(page, "all_reduce") == set(host.ranks)
    rows_in_sight = page.evaluate(f"{chart.PLOT}.layout.yaxis.range")
    assert rows_in_sight == pytest.approx([256, 128], abs=3)

    page.locator(".nsewdrag").dblclick()
    chart.wait_for_plot(page, "plot.data[0].type === 'heatmap'")
