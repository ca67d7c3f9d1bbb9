"""One real DDP job, seen through its page while it trains, stalls and recovers."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import Page, expect

from tests.browser import chart
from tests.support.jobs import Job, forked, unique_name, watched
from tests.support.server import ServerProcess

# Plotly would make this bold, and a browser would too.
SCRIPT = "<b>train&amp;.py"
LONG_WAIT = re.compile(r"for (1[2-9] s|[2-5][0-9] s|[0-9]+ min)")
# On a crowded machine, one rank may really straggle.
MOVING = re.compile("healthy|degraded")


@dataclass
class Training:
    server: ServerProcess
    name: str
    folder: Path

    def open(self, page: Page) -> None:
        """Open the job's page while it trains."""
        self.set_stalled(False)
        self.server.wait_for_health(self.name, lambda health: MOVING.match(health["status"]))
        page.goto(f"{self.server.url}/jobs/{quote(self.name, safe='')}")
        expect(page.locator(".badge")).to_contain_text(MOVING)

    def set_stalled(self, stalled: bool) -> None:
        if stalled:
            (self.folder / "stall").touch()
        else:
            (self.folder / "stall").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def training(
    browser: object, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Training]:  # the browser first, so that no job starts for tests that are skipped
    folder = tmp_path_factory.mktemp("training")
    shutil.copy(Path(__file__).with_name("train.py"), folder / SCRIPT)
    name = unique_name("team/<img src=x onerror=alert(1)> 100% #1?")
    with (
        ServerProcess(folder, "--hang-after", "2") as server,
        Job(
            folder, watched(server.url, name, forked(4, SCRIPT)), {"PRELOAD": "torch._dynamo"}
        ) as job,
    ):
        job.wait_for_output("step 3 done")
        yield Training(server, name, folder)


def test_the_list_leads_to_a_live_timeline(page: Page, training: Training) -> None:
    training.open(page)
    page.get_by_role("link", name="All jobs").click()
    page.get_by_role("link", name=training.name).click()

    expect(page.get_by_role("heading", level=1)).to_have_text(training.name)
    expect(page.locator("main img")).to_have_count(0)
    assert chart.ranks_of(page, "all_reduce") == {0, 1, 2, 3}
    assert (
        chart.trace(page, "all_reduce")["fillcolor"] != chart.trace(page, "all_gather")["fillcolor"]
    )
    chart.wait_for_plot(page, f"plot.layout.xaxis.range[1] > {chart.time_range_s(page)[1] + 1}")
    assert page.evaluate(f"{chart.PLOT}._context.showSendToCloud") is False


def test_each_rank_has_its_connection_timings(page: Page, training: Training) -> None:
    training.open(page)
    path = f"/api/v1/jobs/{quote(training.name, safe='')}/connections"
    connections = training.server.get(path)["connections"]
    for phase in ("rendezvous", "create_group", "first_collective"):
        panel = page.locator(f"[data-phase={phase}]")
        expect(panel.locator("li[data-state=completed]")).to_have_count(4)
        timed = [connection for connection in connections if connection["phase"] == phase]
        slowest = max(timed, key=lambda connection: connection["duration_ms"])
        expect(panel).to_contain_text(f"Slowest: rank {slowest['rank']} on {slowest['host']}")


def test_a_zoom_is_fetched_and_kept_until_going_back(page: Page, training: Training) -> None:
    training.open(page)
    chart.trace(page, "all_reduce")
    with page.expect_request("**/timeline?*start_us=*end_us=*") as asked:
        chart.drag(page, (0.5, 0.5), (0.7, 0.5))
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: request.url == asked.value.url)
    zoomed_s = chart.time_range_s(page)
    page.wait_for_event("requestfinished", lambda request: request.url == asked.value.url)
    assert chart.time_range_s(page) == zoomed_s
    start_us, end_us = (int(pair.split("=")[1]) for pair in asked.value.url.split("&")[-2:])
    assert zoomed_s[1] - zoomed_s[0] == pytest.approx((end_us - start_us) / 1e6)

    page.get_by_role("button", name="Back to live").click()
    chart.wait_for_plot(page, f"plot.layout.xaxis.range[1] > {zoomed_s[1] + 1}")
    page.get_by_role("button", name="1 s").click()
    chart.wait_for_plot(page, "plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0] < 1.01")


def test_a_stall_appears_with_its_evidence_and_closes(page: Page, training: Training) -> None:
    training.open(page)
    training.set_stalled(True)

    verdict = page.locator("article[data-kind=stall]")
    expect(verdict).to_be_visible()
    expect(page).to_have_title(f"hung · {training.name} · rankwatch")
    health = training.server.wait_for_health(
        training.name, lambda health: health["findings"][0]["evidence"]["ranks"][0]["stack"]
    )
    finding = health["findings"][0]
    culprit = finding["evidence"]["ranks"][0]
    expect(verdict).to_contain_text(finding["advice"])
    for fact in (culprit["host"], str(culprit["pid"]), "asleep"):
        expect(verdict.get_by_label("Rank 2")).to_contain_text(fact)
    expect(verdict.get_by_label("Rank 2").locator(".own")).to_contain_text("in load_batch")
    expect(verdict.get_by_label("Who waits for whom")).to_contain_text(
        "ranks 0, 1, 3 wait for rank 2"
    )

    assert chart.ranks_of(page, "stuck") == {0, 1, 3}
    expect(page.locator(".annotation", has_text=f"asleep at {SCRIPT}:")).to_be_visible()
    chart.point_at(page, 0.99, 0.14)
    for detail in ("on rank 0", "still open", "float32", f"{SCRIPT}:"):
        expect(page.get_by_role("tooltip")).to_contain_text(detail)

    # Long after the last step has left the live window, it is still on the page.
    expect(page.get_by_text("Around where the job stopped")).to_be_visible()
    expect(page.locator(".annotation").filter(has_text=LONG_WAIT)).to_have_count(3)
    assert chart.ranks_of(page, "all_reduce") == {0, 1, 2, 3}

    training.set_stalled(False)
    expect(page.locator(".badge")).to_contain_text(MOVING)
    expect(verdict).to_have_count(0)
    expect(page.get_by_label("Closed findings")).to_contain_text("stall")
    chart.wait_for_plot(page, "!plot.data.some(trace => trace.name === 'stuck')")
