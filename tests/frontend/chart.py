"""Reads and handles the page's Plotly charts."""

from urllib.parse import parse_qsl, urlsplit

PLOT = "document.querySelector('.plot[aria-label=Timeline]')"


def wait_for_plot(page, condition):
    """`condition` is JavaScript on `plot`, the timeline's element."""
    page.wait_for_function(f"() => {{ const plot = {PLOT}; return plot?.data && ({condition}); }}")


def trace(page, name, label="Timeline"):
    find = """([label, name]) => document.querySelector(`.plot[aria-label="${label}"]`)?.data
        ?.find(trace => (name === null || trace.name === name) && trace.y.length)"""
    return page.wait_for_function(find, arg=[label, name]).json_value()


def rows_of(page, name):
    y = trace(page, name)["y"]
    return {round((top + bottom) / 2) for top, bottom in zip(y[::6], y[2::6], strict=True)}


def time_range_s(page):
    return page.evaluate(f"{PLOT}.layout.xaxis.range")


def query_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


def place_of(page, across, down):
    """The point on the screen of a place given in shares of the plotting area."""
    area = page.locator(".nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def point_at(page, across, down):
    page.mouse.move(*place_of(page, across, down), steps=2)


def point_at_span(page, name):
    page.mouse.move(*middle_of_span(page, name), steps=2)


def middle_of_span(page, name):
    """The point on the screen in the middle of the widest rectangle of that name."""
    drawn = trace(page, name)
    x, y = drawn["x"], drawn["y"]
    at = max(range(0, len(x), 6), key=lambda corner: x[corner + 1] - x[corner])
    (left, right), (bottom, top) = time_range_s(page), page.evaluate(f"{PLOT}.layout.yaxis.range")
    middle = (max(x[at], left) + min(x[at + 1], right)) / 2
    return place_of(
        page, (middle - left) / (right - left), ((y[at] + y[at + 2]) / 2 - top) / (bottom - top)
    )


def click(page):
    page.mouse.down()
    page.mouse.up()


def drag(page, start, end):
    point_at(page, *start)
    page.mouse.down()
    point_at(page, *end)
    page.mouse.up()
