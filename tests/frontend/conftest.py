"""The system's Chromium, and pages that fail their test by any error or request to another host."""

import shutil
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, Request, expect, sync_playwright

from tests.support.programs import skip_or_fail_in_ci

TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def browser(pytestconfig: pytest.Config) -> Iterator[Browser]:
    if pytestconfig.getoption("fast"):  # a skip from inside Playwright leaves its loop running
        pytest.skip("it starts a browser")
    # For a module only: while Playwright runs, its event loop makes asyncio.run() fail.
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        skip_or_fail_in_ci("Chromium is not on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        launched = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def provoked() -> list[str]:
    """A test adds the failed requests that it causes, such as "404". Chromium logs each one."""
    return []


@pytest.fixture
def device() -> dict[str, Any]:
    """A laptop. A test module may define another."""
    return {"viewport": {"width": 1366, "height": 700}}


@pytest.fixture
def page(browser: Browser, device: dict[str, Any], provoked: list[str]) -> Iterator[Page]:
    problems: list[str] = []

    def on_console(message: ConsoleMessage) -> None:
        failed_request = message.text.startswith("Failed to load resource")
        excused = failed_request and any(part in message.text for part in provoked)
        if message.type == "error" and not excused:
            problems.append(f"{message.text} at {message.location['url']}")

    def on_request(request: Request) -> None:
        if urlsplit(request.url.removeprefix("blob:")).hostname not in ("127.0.0.1", None):
            problems.append(f"a request to {request.url}")

    with browser.new_context(**device, permissions=["clipboard-read"]) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("request", on_request)
        opened = context.new_page()
        opened.on("console", on_console)
        opened.on("pageerror", lambda error: problems.append(error.stack or error.message))
        yield opened
        assert problems == []
