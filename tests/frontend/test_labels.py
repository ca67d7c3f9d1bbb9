"""Labels that must stay readable and unambiguous."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
from playwright.sync_api import Page, expect

from rankwatch.server import clock
from tests.frontend.planted import plant, record
from tests.support.server import ServerProcess


def test_steps_that_crowd_around_a_pause_get_one_label(page: Page, server: ServerProcess) -> None:
    page.goto(server.url)
    pixels = [*range(10), *range(900, 910)]
    labels = page.evaluate(
        """async pixels => {
            const { lane } = await import("/static/timeline/labels.js");
            const steps = pixels.map((at_us, index) => ({ step: index + 1, at_us }));
            const scene = {
                timeline: { steps, marks: [], findings: [] },
                stretch: { startUs: 0, endUs: 1000 },
                rowPx: 44,
                rowCount: 2,
            };
            return lane(scene, us => us, 1).traces.find(trace => trace.mode === "text").text;
        }""",
        pixels,
    )
    assert labels == ["step 2", "step 12"]


@pytest.mark.parametrize("ago_us", [2_000_000, 0], ids=["middle", "end"])
def test_findings_that_begin_together_keep_their_labels_apart(page, server, ago_us):
    at_us, kinds = clock.now_us() - ago_us, ("straggler", "leak", "slowdown")
    records = [replace(record(n, kind, n), opened_us=at_us + n) for n, kind in enumerate(kinds, 1)]
    page.goto(plant(server, *records).url)
    flags = page.locator(".annotation", has_text=re.compile("STRAGGLER|LEAK|SLOWDOWN"))
    expect(flags).to_have_count(3)
    boxes = flags.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    for left, right in pairwise(sorted(boxes, key=lambda box: box["left"])):
        assert left["right"] <= right["left"] + 1


@pytest.mark.parametrize(("kind", "is_red"), [("busy", False), ("stall", True)])
def test_only_a_fault_frames_its_rank_in_red(page, server, kind, is_red):
    page.goto(plant(server, record(1, kind, 2)).url)
    colour_of = "async name => (await import('/static/theme.js')).colourOf(name)"
    label = page.locator(".ytick tspan", has_text="rank 2").first
    colour = page.evaluate(colour_of, "--bad" if is_red else "--warn")
    expect(label).to_have_attribute("style", re.compile(re.escape(colour)))
    frames = page.locator(".js-plotly-plot").first.evaluate(
        "plot => plot.layout.shapes.filter(each => each.type === 'rect')"
    )
    assert [each["line"]["color"] for each in frames] == [colour]


def test_a_moment_of_another_year_says_which(page: Page, server: ServerProcess) -> None:
    page.goto(server.url)
    text = page.evaluate(
        """async () => {
            const { formatMoment } = await import("/static/format.js");
            return formatMoment(new Date(2023, 3, 28, 23, 51, 39) * 1000);
        }"""
    )
    assert text == "Apr 28, 2023, 23:51:39"


def test_a_gpu_rank_is_labelled_with_the_call_that_its_device_is_in(
    page: Page, server: ServerProcess
) -> None:
    page.goto(server.url)
    call = {"op": "all_reduce", "group": "0", "end_us": 9_000_000}
    started = call | {"seq": 7, "state": "started", "start_us": 2_000_000, "waiting_us": 7_000_000}
    queued = [
        call | {"seq": seq, "state": "enqueued", "start_us": seq, "waiting_us": None}
        for seq in (9, 8)
    ]
    labels = page.evaluate(
        """async ranks => {
            const { describeWait } = await import("/static/timeline/labels.js");
            return ranks.map(spans => describeWait(spans));
        }""",
        [[*queued, started], queued],
    )
    assert labels == [
        "in all_reduce #7 of group 0 for 7 s",
        "all_reduce #8 of group 0 queued for 9 s, not started",
    ]
    looks = page.evaluate(
        """async spans => {
            const { piecesOf } = await import("/static/timeline/spans.js");
            return spans.map(span => piecesOf({ ...span, open: true })[0][0].label);
        }""",
        [started, queued[0]],
    )
    assert looks == ["waiting for peers", "queued on its device"]
