"""The Hosts and Usage pages, against planted attempts."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from rankwatch.server.store import Store
from tests.server.history.planted import HOUR_US, ago_us, death, finding, hardware_death, plant
from tests.support.server import ServerProcess

ODD_HOST = "<b>rack/7</b>"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """`train` has 32 ranks. It runs 10 h, of which it hangs 0.5 h and restarts 0.25 h."""
    with ServerProcess(tmp_path_factory.mktemp("hosts")) as server:
        with closing(Store.open(str(server.db))) as store:
            origin_us = ago_us(20)

            def attempt(start_h, end_h, *findings, **more):
                start_us, end_us = (origin_us + round(h * HOUR_US) for h in (start_h, end_h))
                plant(store, "train", *findings, start_us=start_us, end_us=end_us, **more)

            attempt(0, 4, hardware_death("node-1"))
            attempt(4.125, 6, death(9, began_us=origin_us + 11 * HOUR_US // 2))
            attempt(6.125, 10, status="finished")
            old = finding("stall", [1], hardware=hardware_death(ODD_HOST).evidence["hardware"])
            plant(store, "old", old, hosts=[ODD_HOST], end_us=ago_us(72))
        yield server


def test_a_suspect_says_why_leads_to_its_finding_and_can_be_cleared(page, cluster):
    page.goto(f"{cluster.url}/hosts")
    expect(page.get_by_text("9 hosts, 2 suspect")).to_be_visible()
    card = page.get_by_role("article", name=ODD_HOST)
    expect(card).to_contain_text("GPU 3 fell off the bus (Xid 79).")
    card.get_by_role("button", name="Clear after repair").click()
    page.get_by_role("button", name="Clear the host").click()
    expect(page.get_by_text("9 hosts, 1 suspect")).to_be_visible()
    page.get_by_role("searchbox").fill("node-1")
    expect(page.get_by_text("1 host, 1 suspect")).to_be_visible()
    assert page.url == f"{cluster.url}/hosts?search=node-1"
    page.get_by_role("article", name="node-1").get_by_role("link", name="train").click()
    expect(page.get_by_role("table", name="History")).to_contain_text("dead rank")


def test_usage_shows_the_planted_hours_also_on_a_phone(page, cluster):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(cluster.url)
    expect(page.get_by_text("crashed twice on the way")).to_be_visible()
    page.get_by_role("link", name="Hosts", exact=True).click()
    expect(page.get_by_role("table", name="Hosts")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="Usage", exact=True).click()
    tiles = page.locator(".tiles dd")
    expect(tiles).to_have_text(["324", "24 7.4%", "16", "8", "0"])
    page.get_by_role("button", name="24 h").click()
    expect(tiles).to_have_text(["320", "24 7.5%", "16", "8", "0"])
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="train").click()
    attempts = page.get_by_role("table", name="Attempts' usage").locator("td:nth-child(3)")
    expect(attempts).to_have_text(["4", "20", "0"])
