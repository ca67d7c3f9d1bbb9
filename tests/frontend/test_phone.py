"""The dashboard on a screen of 390 px, by touch."""

import pytest
from playwright.sync_api import expect

from tests.frontend import chart
from tests.frontend.planted import LONG_SITE, plant, record
from tests.support.server import ServerProcess

WIDTH_PX = 390
CALL = {"op": "reduce_scatter", "group": "0", "seq": 7, "count": 1024, "site": LONG_SITE.text}
# Whatever is wider than the screen, scrolls or is cut sideways, or breaks inside a word.
FLAWS = """() => {
    const flaws = [];
    const { scrollWidth, clientWidth } = document.documentElement;
    if (scrollWidth > clientWidth) flaws.push(`the page is ${scrollWidth} px wide`);
    for (const element of document.querySelectorAll("#app *:not(svg *, .worded, input, select)")) {
        const isCut = getComputedStyle(element).overflowX !== "visible";
        if (isCut && element.scrollWidth > element.clientWidth + 1) {
            flaws.push(`cut: ${element.textContent.slice(0, 60)}`);
        }
    }
    const texts = document.createTreeWalker(document.getElementById("app"), NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const { 0: word, index } of texts.currentNode.data.matchAll(/[a-z0-9]{2,}/gi)) {
            const range = new Range();
            range.setStart(texts.currentNode, index);
            range.setEnd(texts.currentNode, index + word.length);
            const isWorded = texts.currentNode.parentElement.matches(".worded");
            if (range.getClientRects().length > 1 && !isWorded) flaws.push(`broken: ${word}`);
        }
    }
    for (const axis of document.querySelectorAll(".xaxislayer-above")) {
        const boxes = [...axis.querySelectorAll("text")].map((one) => one.getBoundingClientRect());
        const shown = boxes.filter(({ width }) => width > 0);
        if (shown.some((box, at) => at > 0 && box.left < shown[at - 1].right)) {
            flaws.push(`labels overlap: ${axis.textContent}`);
        }
    }
    return flaws;
}"""
IS_DRAWN = """() => document.querySelector("main h1") && !document.querySelector(".skeleton")
    && [...document.querySelectorAll(".plot")].every((plot) => plot.data)"""


@pytest.fixture
def device():
    return {"viewport": {"width": WIDTH_PX, "height": 700}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    """Not the shared one, whose Hosts and Usage would show other tests' names."""
    with ServerProcess(tmp_path_factory.mktemp("phone")) as running:
        yield running


def slide(page, *fingers):
    """Each finger goes from a point to a point, given in shares of the plotting area."""
    page.locator(".nsewdrag").scroll_into_view_if_needed()
    box = page.locator(".nsewdrag").bounding_box()
    session = page.context.new_cdp_session(page)
    for step in range(7):
        points = [
            {
                "id": number,
                "x": box["x"] + box["width"] * (x0 + (x1 - x0) * step / 6),
                "y": box["y"] + box["height"] * (y0 + (y1 - y0) * step / 6),
            }
            for number, ((x0, y0), (x1, y1)) in enumerate(fingers)
        ]
        kind = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_every_page_and_dialog_fits_the_screen_with_whole_words(page, server):
    calls = [CALL | {"ranks": [0, 2, 3], "dtype": "bfloat16"}, CALL | {"ranks": [1]}]
    chain = [CALL | {"ranks": [rank], "waits_for": [(rank + 1) % 3]} for rank in range(3)]
    frames = [f"/home/someone/experiments/megatron/core/{LONG_SITE.text}"]
    culprit = {"rank": 1, "host": "gpu-node-0087", "site": LONG_SITE.text, "stack": frames}
    job = plant(
        server,
        record(1, "mismatch", 1, calls=calls),
        record(2, "deadlock", 1, chain=chain, ranks=[culprit]),
        status="hung",
        name="llama3_70b_pretraining_with_context_parallelism_and_a_long_name",
    )

    def check(what):
        page.wait_for_function(IS_DRAWN)
        assert page.evaluate(FLAWS) == [], what

    page.goto(f"{server.url}/?search={job.name}")
    expect(page.locator("tbody tr")).to_have_count(1)
    check("the list")
    page.get_by_role("link", name=job.name).tap()
    expect(page.locator("[data-kind=deadlock]")).to_contain_text("waits for rank 1")
    for tab in page.get_by_role("navigation", name="Views").get_by_role("link").all():
        tab.tap()
        expect(tab).to_have_attribute("aria-current", "page")
        check(tab.inner_text())
    for name in ("Export", "Delete", "Import", "Help"):
        page.get_by_role("button", name=name).tap()
        expect(page.get_by_role("dialog")).to_be_in_viewport(ratio=1)
        check(name)
        page.get_by_role("button", name="Close").tap()

    for name in ("Hosts", "Usage"):
        page.get_by_role("navigation", name="Site").get_by_role("link", name=name).tap()
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        check(name)
    page.goto(f"{job.url}?view=compare&base={plant(server).name}")
    page.get_by_label("Difference").wait_for()
    check("a comparison")

    page.goto(f"{job.url}?view=ranks&rank=1")
    page.get_by_role("link", name="all_gather #20").wait_for()
    check("a rank")
    page.get_by_role("link", name="all_gather #20").tap()
    expect(page.get_by_role("table", name="Members")).to_be_visible()
    check("a collective")
    page.get_by_role("link", name="Connections").tap()
    page.locator("[data-rank='3'] [data-phase]").tap()
    expect(page.locator("[data-rank='3']")).to_contain_text("group creation of group 0 · 100 ms")


def test_a_tap_selects_a_pinch_zooms_and_a_swipe_pans_or_scrolls(page, server):
    page.goto(f"{plant(server).url}?view=timeline&group=0")
    chart.trace(page, "all_reduce")
    start_s, end_s = chart.time_range_s(page)

    def has_range(first, last):
        first_s, last_s = (start_s + share * (end_s - start_s) for share in (first, last))
        apart = f"Math.abs(plot.layout.xaxis.range[0] - {first_s})"
        apart += f" + Math.abs(plot.layout.xaxis.range[1] - {last_s})"
        chart.wait_for_plot(page, f"{apart} < {0.01 * (end_s - start_s)}")

    slide(page, ((0.4, 0.5), (0.1, 0.5)), ((0.6, 0.5), (0.9, 0.5)))
    has_range(0.375, 0.625)
    slide(page, ((0.3, 0.3), (0.8, 0.4)))
    has_range(0.25, 0.5)
    zoomed = chart.query_of(page)
    assert zoomed.keys() == {"view", "group", "from", "to"}

    page.touchscreen.tap(*chart.middle_of_span(page, "all_gather"))
    expect(page.locator(".collective h2")).to_contain_text("all_gather #")
    expect(page.locator(".nsewdrag")).to_be_in_viewport(ratio=1)

    # A tap must not also click on what it has brought under the finger.
    page.evaluate("() => { window.clicks = 0; addEventListener('click', () => clicks++); }")
    page.touchscreen.tap(*chart.middle_of_span(page, "all_reduce"))
    expect(page.locator(".collective h2")).to_contain_text("all_reduce #")
    assert page.evaluate("clicks") == 0

    before_px = page.evaluate("scrollY")
    slide(page, ((0.5, 0.2), (0.5, 0.9)))
    page.wait_for_function(f"() => scrollY < {before_px}")
    assert chart.query_of(page).items() >= zoomed.items()
    assert page.evaluate("visualViewport.scale") == 1
