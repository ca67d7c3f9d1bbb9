"""Times how soon the parts of a job's page are on screen, in a Chromium with an empty cache."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

PARTS = {"verdict": "[data-answer=Culprit]", "grid": ".pin", "timeline": ".plot .trace"}
# A task that is queued from an animation frame runs once that frame has been painted.
STOPWATCH = """parts => {
    window.shownMs = {};
    (function look() {
        for (const [name, selector] of Object.entries(parts)) {
            if (!document.querySelector(selector)) continue;
            setTimeout(() => (shownMs[name] ??= performance.now()));
        }
        requestAnimationFrame(look);
    })();
}"""


def load_page(browser: Browser, url: str, token: str = "") -> dict[str, float]:
    """Milliseconds from the start of the navigation to each part's first paint."""
    with browser.new_context(viewport={"width": 1440, "height": 820}) as context:
        context.add_init_script(f"({STOPWATCH})({PARTS})")
        context.add_init_script(f"localStorage.setItem('rankwatch.token /', {token!r})")
        page = context.new_page()
        page.goto(url, wait_until="commit")
        page.wait_for_function(f"() => Object.keys(shownMs).length === {len(PARTS)}")
        return page.evaluate("shownMs")


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
