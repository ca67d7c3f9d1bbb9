"""Planted values, as the pages show them."""

import re
import signal

import pytest
from playwright.sync_api import expect

from rankwatch.protocol.metadata import Site
from rankwatch.protocol.names import content_id
from rankwatch.protocol.tables import EVENT_TIMES
from tests.server.api.test_comparison import events_of, script
from tests.support.batches import Host, monotonic_us
from tests.support.server import ServerProcess

MARKUP = "<img src=x onerror=alert(1)>.py"


def send(server, name, calls, launch=""):
    """A run of four ranks that has just made 20 steps. Returns when it began, by the wall clock."""
    events = events_of(calls, 4, 20)
    origin_us = monotonic_us() - events[-1]["finished_us"]
    events = [row | {time: origin_us + row[time] for time in EVENT_TIMES} for row in events]
    host = Host(name, range(4), launch=launch)
    host.started_us = origin_us
    sites = [Site(content_id(call.site), call.site) for call in calls]
    host.send(server, events, metadata=host.introductions() + sites)
    return min(each["enqueued_us"] for each in server.events(name)) - 200_000


@pytest.fixture(scope="module")
def runs(browser, tmp_path_factory):  # the browser first, so that no server starts for a skip
    slow = script(second={"more_ms": {2: 100}}, shift=3, file=MARKUP)
    with ServerProcess(tmp_path_factory.mktemp("runs")) as server:
        send(server, "other", script(file=MARKUP))
        send(server, "train", script(second={"work_ms": 150}, file=MARKUP), "first")
        yield server, send(server, "train", slow, "second")


def tile(page, name):
    return page.locator(".tiles div", has=page.get_by_text(name, exact=True)).locator("dd")


def test_a_run_is_compared_with_its_previous_attempt_or_with_a_chosen_job(page, runs):
    page.goto(f"{runs[0].url}/jobs/train")
    page.get_by_role("link", name="Compare").click()
    expect(tile(page, "Mean step")).to_have_text("+50 ms 450 ms → 500 ms")
    page.get_by_label("Job to compare with").select_option("other")
    expect(page.get_by_label("Difference")).to_contain_text(
        "A step takes 500 ms, up from 400 ms (+25%). Rank 2 computes 100 ms more"
    )
    expect(tile(page, "Waiting for peers")).to_have_text("+75 ms 0 → 75 ms")
    site = page.get_by_label("Changes by call site").locator("tbody tr").first
    expect(site).to_contain_text(f"{MARKUP}:14 in main was {MARKUP}:11 in main")
    rank = page.get_by_label("Changes by rank").locator("tbody tr").first
    expect(rank.locator("td")).to_have_text(["rank 2", "+100 ms", "370 ms → 470 ms", "0", "0"])
    page.get_by_role("link", name="Swap the two").click()
    expect(page.get_by_label("Difference")).to_contain_text("400 ms, down from 500 ms (-20%)")


def test_performance_shows_the_lateness_and_counts_only_the_zoom(page, runs):
    server, began_us = runs
    page.goto(f"{server.url}/jobs/train?view=performance")
    expect(tile(page, "Latest to arrive")).to_have_text("rank 2 by 100 ms")
    expect(tile(page, "Median step")).to_have_text("500 ms")
    # In the third step, three ranks wait from 310 ms to 410 ms, and all then transfer for 10 ms.
    zoom = f"from={began_us + 1_250_000}&to={began_us + 1_450_000}"
    page.goto(f"{server.url}/jobs/train?view=performance&{zoom}")
    expect(page.get_by_text(re.compile("4 operations in 200 ms .* is zoomed"))).to_be_visible()
    expect(tile(page, "Transfer")).to_have_text("5%")
    expect(tile(page, "Waiting for peers")).to_have_text(re.compile("3[78]%"))


def test_a_frozen_server_does_not_read_live(page, runs):
    server = runs[0]
    page.goto(f"{server.url}/jobs/train?view=connections")
    expect(page.get_by_role("heading", level=1)).to_have_text("train")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator(".liveness")).to_have_text("No answer")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator(".liveness")).to_have_text("Live")
