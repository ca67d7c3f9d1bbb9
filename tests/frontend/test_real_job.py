"""One real DDP job in every view, while it trains, stalls, recovers, goes wrong and dies."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rankwatch.cli.remote import job_path
from tests.frontend import chart
from tests.support.jobs import Job, forked, unique_name, watched
from tests.support.server import ServerProcess

# Plotly would make this bold, and a browser would too.
SCRIPT = "<b>train&amp;.py"
# On a crowded machine, one rank may really straggle.
MOVING = re.compile("healthy|degraded")


def line_of(text):
    lines = Path(__file__).with_name("train.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{SCRIPT}:{number}"


@dataclass
class Training:
    server: ServerProcess
    name: str
    folder: Path

    def open(self, page, query=""):
        """Open the job's page while it trains."""
        (self.folder / "stall").unlink(missing_ok=True)
        self.server.wait_for_health(self.name, lambda health: MOVING.match(health["status"]))
        path = job_path(self.name, "health").removeprefix("/api/v1").removesuffix("/health")
        page.goto(f"{self.server.url}{path}?{query}")

    def get(self, part, **query):
        return self.server.get(job_path(self.name, part), **query)


@pytest.fixture(scope="module")
def training(browser, tmp_path_factory):  # the browser first, so that no job starts for a skip
    folder = tmp_path_factory.mktemp("training")
    shutil.copy(Path(__file__).with_name("train.py"), folder / SCRIPT)
    name = unique_name("team/<img src=x onerror=alert(1)> 100% #1?")
    environment = {"PRELOAD": "torch._dynamo", "NCCL_DEBUG": "WARN", "NCCL_AUTH_KEY": "hunter2"}
    with (
        ServerProcess(folder, "--hang-after", "2") as server,
        Job(folder, watched(server.url, name, forked(4, SCRIPT)), environment) as job,
    ):
        job.wait_for_output("step 3 done")
        yield Training(server, name, folder)


def test_the_timeline_is_live_and_keeps_zoom_filters_and_selection(page, training):
    page.goto(training.server.url)
    expect(page.get_by_role("row").last).to_contain_text(re.compile("steps/s|s/step"))
    page.get_by_role("link", name=training.name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(training.name)
    expect(page.locator(".particulars")).to_contain_text("hook: Python")
    expect(page.locator(".tile")).to_have_count(4)
    expect(page.locator("main img")).to_have_count(0)

    page.keyboard.press("2")
    expect(page.locator(".tile")).to_have_count(0)
    assert chart.rows_of(page, "all_reduce") == chart.rows_of(page, "span") == {0, 1, 2, 3}
    assert chart.trace(page, "step")["x"]
    transfer, waiting = (chart.trace(page, name) for name in ("all_reduce", "waiting for peers"))
    assert transfer["fillcolor"] != waiting["fillcolor"]
    chart.wait_for_plot(page, f"plot.layout.xaxis.range[1] > {chart.time_range_s(page)[1]}")
    assert page.evaluate(f"{chart.PLOT}._context.showSendToCloud") is False

    page.get_by_label("Operation").select_option("all_gather")
    page.get_by_role("textbox", name="Ranks").fill("1-3")
    page.keyboard.press("Enter")
    chart.drag(page, (0.1, 0.5), (0.9, 0.5))
    expect(page.get_by_text("Zoomed to")).to_be_visible()
    chart.wait_for_plot(page, "plot.layout.yaxis.ticktext.join() === 'rank 1,rank 2,rank 3'")
    chart.wait_for_plot(page, "!plot.data.some(trace => trace.name === 'all_reduce')")
    chart.point_at_span(page, "all_gather")
    expect(page.get_by_role("tooltip")).to_contain_text(line_of("dist.all_gather"))
    chart.click(page)
    members = page.get_by_role("table", name="Members").locator("tbody tr")
    expect(members).to_have_count(4)
    expect(members.last).to_contain_text(f"float32{line_of('dist.all_gather')}")

    def what_is_shown():
        expect(members).to_have_count(4)
        assert chart.rows_of(page, "selected") == {0, 1, 2}
        return chart.time_range_s(page), page.locator(".collective h2").inner_text()

    shown, query = what_is_shown(), chart.query_of(page)
    assert query.keys() == {"view", "op", "ranks", "from", "to", "call"}
    assert shown[0][1] - shown[0][0] == pytest.approx((int(query["to"]) - int(query["from"])) / 1e6)
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: "/timeline?" in request.url)
    assert what_is_shown() == shown
    page.reload()
    assert what_is_shown() == shown

    page.keyboard.press("Escape")
    page.get_by_role("button", name="Back to live").click()
    assert chart.query_of(page) == {"view": "timeline", "op": "all_gather", "ranks": "1-3"}
    chart.wait_for_plot(page, f"plot.layout.xaxis.range[1] > {shown[0][1]}")


def test_connections_performance_and_a_ranks_page(page, training):
    training.open(page, "view=connections")
    for phase in ("rendezvous", "create_group", "first_collective"):
        expect(
            page.locator(".waterfall li", has=page.locator(f"[data-phase={phase}]"))
        ).to_have_count(4)
    timed = [
        each for each in training.get("connections")["connections"] if each["phase"] == "rendezvous"
    ]
    slowest = max(timed, key=lambda each: each["duration_ms"])
    cells = page.get_by_role("row").filter(has_text="rendezvous").get_by_role("cell")
    expect(cells.nth(5)).to_have_text(f"rank {slowest['rank']} on {slowest['host']}")
    page.get_by_role("link", name="group 1").first.click()
    expect(page.locator(".waterfall [data-rank='2']")).to_be_visible()
    expect(page.locator("[data-phase=rendezvous]")).to_have_count(0)

    page.get_by_role("link", name="Performance").click()
    assert chart.trace(page, "step time", "Step time")["y"]
    parts = [
        chart.trace(page, name, "Shares of time by rank")["y"]
        for name in ("compute", "waiting", "transfer")
    ]
    assert [sum(shares) for shares in zip(*parts, strict=True)] == pytest.approx([1] * 4, abs=0.1)
    assert chart.trace(page, None, "Lateness by rank")["customdata"] == [0, 1, 2, 3]
    assert max(chart.trace(page, "all_reduce, 4 ranks", "Bandwidth by message size")["y"]) > 0
    expect(page.get_by_role("table", name="Call sites")).to_contain_text(line_of("loss.backward"))

    page.get_by_role("link", name="Ranks", exact=True).click()
    page.get_by_role("searchbox").fill("1")
    expect(page.get_by_role("table", name="Ranks").get_by_role("link")).to_have_text(["rank 1"])
    page.get_by_role("table", name="Ranks").get_by_role("link").click()
    page.keyboard.press("]")
    expect(page.get_by_role("region", name="Rank 2")).to_contain_text(
        str(training.get("ranks/2")["pid"])
    )
    settings = page.get_by_role("region", name="Versions and settings")
    expect(settings).to_contain_text("NCCL_DEBUGWARN")
    expect(settings).to_contain_text("torch")
    expect(settings).not_to_contain_text("hunter2")
    expect(page.get_by_role("table", name="Groups")).to_contain_text("statistics")
    assert chart.trace(page, "live groups", "Unreleased things over time")["y"][-1] == 2


def test_a_stall_is_answered_without_a_click_and_then_closes(page, training):
    training.open(page)
    (training.folder / "stall").touch()

    verdict = page.locator("article[data-kind=stall]")
    line = line_of("time.sleep(1)")
    expect(verdict.locator("[data-answer=Line]")).to_contain_text(line)
    expect(page).to_have_title(f"hung · {training.name} · rankwatch")
    finding = training.get("health")["findings"][0]
    culprit = finding["evidence"]["ranks"][0]
    for answer in ("rank 2", culprit["host"], line, finding["advice"]):
        expect(verdict.locator(".answers dd", has_text=answer).first).to_be_in_viewport(ratio=1)
    expect(verdict.get_by_label("Stack of rank 2").locator(".own")).to_contain_text("in load_batch")
    expect(verdict.locator(".box strong")).to_have_text(["ranks 0, 1, 3", "rank 2"])
    expect(page.locator(".tile[data-state=waiting]")).to_have_count(3)
    expect(page.locator(".tile[data-state=culprit]")).to_contain_text("rank 2")

    verdict.get_by_role("button", name="Copy report").click()
    expect(verdict.get_by_role("button", name="Copied")).to_be_visible()
    report = page.evaluate("navigator.clipboard.readText()")
    for text in (
        f"- Line: {line} in load_batch",
        finding["advice"],
        "ranks 0, 1, 3 wait for rank 2",
        f"?attempt=1&finding={finding['id']}",
    ):
        assert text in report

    assert chart.rows_of(page, "hung") == {0, 1, 3}
    expect(page.locator(".annotation", has_text=f"asleep at {line}")).to_be_visible()
    expect(page.locator(".annotation", has_text="STALL")).to_be_visible()
    expect(page.get_by_text("Around where the job stopped")).to_be_visible()
    waited = page.locator(".annotation", has_text="in all_reduce").first
    expect(waited).not_to_have_text(waited.text_content())
    chart.point_at_span(page, "hung")
    chart.click(page)
    expect(page.locator(".collective")).to_contain_text("Not enteredrank 2")

    page.keyboard.press("g")
    expect(page.get_by_label("Most urgent")).to_contain_text(f"{line} in load_batch")
    page.get_by_role("link", name="See the evidence").click()
    expect(verdict).to_be_visible()

    (training.folder / "stall").unlink()
    expect(verdict).to_have_count(0)
    chart.wait_for_plot(page, "!plot.data.some(trace => trace.name === 'hung')")
    page.get_by_role("link", name="Findings").first.click()
    page.get_by_role("table", name="History").get_by_role("link", name="asleep").first.click()
    expect(verdict).to_contain_text("recovered after")


def test_a_mismatch_and_an_exception_are_shown(page, training):
    """This one ends the job."""
    training.open(page)
    (training.folder / "mismatch").touch()
    mismatch = page.locator("article[data-kind=mismatch]")
    expect(mismatch.locator("mark")).to_have_text(["float32", "int32"])
    expect(mismatch.locator("[data-answer=Culprit] a")).to_have_text("rank 1")
    expect(mismatch.locator("[data-answer=Line]")).to_contain_text(line_of("dist.all_reduce"))

    (training.folder / "exception").touch()
    raised = page.get_by_label("Exception of rank 3")
    expect(raised.locator(".exception")).to_have_text("ValueError: a batch has no <b>tokens</b>")
    expect(raised.locator("pre")).to_contain_text("in count_tokens")
