"""Labels that must stay readable and unambiguous."""

from playwright.sync_api import Page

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
