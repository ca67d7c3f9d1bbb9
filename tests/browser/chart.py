"""Reads and handles the timeline's Plotly chart."""

from typing import Any

from playwright.sync_api import Page

PLOT = "document.querySelector('.js-plotly-plot')"


def wait_for_plot(page: Page, condition: str) -> None:
    """`condition` is JavaScript on `plot`, the chart's element."""
    page.wait_for_function(f"() => {{ const plot = {PLOT}; return plot?.data && ({condition}); }}")


def trace(page: Page, name: str) -> dict[str, Any]:
    find = f"name => {PLOT}?.data?.find(trace => trace.name === name)"
    return page.wait_for_function(find, arg=name).json_value()


def ranks_of(page: Page, name: str) -> set[int]:
    return {round(y) for y in trace(page, name)["y"] if y is not None}


def time_range_s(page: Page) -> list[float]:
    return page.evaluate(f"{PLOT}.layout.xaxis.range")


def point_at(page: Page, across: float, down: float) -> None:
    """Move the pointer to a place given in shares of the plotting area."""
    area = page.locator(".nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    assert box
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=4)


def drag(page: Page, start: tuple[float, float], end: tuple[float, float]) -> None:
    point_at(page, *start)
    page.mouse.down()
    point_at(page, *end)
    page.mouse.up()
