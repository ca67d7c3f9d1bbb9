"""The dashboard without a mouse: all can be reached, and the focus is never dropped."""

from playwright.sync_api import expect

from tests.frontend import chart
from tests.frontend.planted import plant
from tests.support.batches import Host, open_event

FOCUS_IS_IN_MAIN = "() => document.querySelector('main').contains(document.activeElement)"


def test_arrows_select_along_a_rank_and_between_ranks(page, server):
    page.goto(f"{plant(server).url}?view=timeline")
    chart.trace(page, "all_reduce")
    page.get_by_role("button", name="Zoom in").press("Tab")
    expect(page.locator(".chart")).to_be_focused()
    selections = [
        ("Enter", "all_reduce #1 of group 0"),
        ("ArrowRight", "all_reduce #1 of group 1"),
        ("ArrowDown ArrowDown ArrowRight", "all_reduce #2 of group 0"),  # rank 2 is not in group 1
        ("ArrowUp ArrowLeft", "all_reduce #1 of group 1"),
    ]
    for keys, title in selections:
        for key in keys.split():
            page.keyboard.press(key)
        expect(page.locator(".collective h2")).to_have_text(title)
    expect(page.locator(".chart")).to_be_focused()


def test_a_control_that_goes_away_hands_the_focus_on(page, server):
    job = plant(server)
    plant(server, name=job.name)
    page.goto(f"{job.url}?view=timeline&op=all_reduce")
    chart.trace(page, "all_reduce")
    page.keyboard.type("w.")
    for name in ("Clear the selection", "Reset zoom", "Clear the filters"):
        button = page.get_by_role("button", name=name)
        button.press("Enter")
        expect(button).to_have_count(0)
        assert page.evaluate(FOCUS_IS_IN_MAIN), name

    for opener, closer in (("Delete", "Cancel"), ("Export", "CSV"), ("Help", "Close")):
        page.get_by_role("button", name=opener).press("Enter")
        page.get_by_role("button", name=closer).press("Enter")
        expect(page.get_by_role("button", name=opener)).to_be_focused()

    attempt = page.get_by_label("Attempt")
    expect(attempt.locator("option")).to_have_count(2)
    attempt.press("ArrowUp" if attempt.input_value() == "1" else "ArrowDown")
    expect(page.get_by_text("This is an earlier attempt")).to_be_visible()
    expect(attempt).to_be_focused()

    page.keyboard.press("Escape")
    page.get_by_role("link", name="Ranks", exact=True).press("Enter")
    page.get_by_role("table", name="Ranks").get_by_role("link", name="rank 0").press("Enter")
    expect(page.get_by_role("heading", name="Rank 0")).to_be_visible()
    assert page.evaluate(FOCUS_IS_IN_MAIN)
    page.get_by_role("link", name="Next rank").focus()
    for rank in (1, 2):
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=f"Rank {rank}")).to_be_visible()


def test_the_focus_and_typed_text_survive_live_updates(page, server):
    first = Host()
    first.send(server)
    page.goto(f"{server.url}/?search={first.job}")
    page.get_by_role("searchbox").press("Escape")
    expect(page.get_by_role("searchbox")).to_have_value(first.job)
    link = page.get_by_role("link", name=first.job, exact=True)
    link.focus()
    Host(f"{first.job}-newer").send(server)
    expect(page.locator("tbody tr").first).to_contain_text("-newer")
    expect(link).to_be_focused()

    page.keyboard.press("Enter")
    ranks = page.get_by_role("textbox", name="Ranks")
    ranks.press_sequentially("0-")
    Host(first.job, range(3), launch="restart").send(server)
    expect(page.locator(".particulars")).to_contain_text("3 ranks")
    expect(ranks).to_be_focused()
    expect(ranks).to_have_value("0-")


def test_a_link_whose_times_run_on_keeps_the_focus(page, server):
    host, waiting = Host(), [open_event(0, 1)]
    host.send(server, open=waiting)
    page.goto(f"{server.url}/jobs/{host.job}?view=ranks&rank=0")
    link = page.get_by_role("link", name="all_reduce #1")
    link.focus()
    before = link.get_attribute("href")
    host.send(server, open=waiting)
    expect(link).not_to_have_attribute("href", before)
    expect(link).to_be_focused()
