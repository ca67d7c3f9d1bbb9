"""The dashboard with teams' tokens, and with the administrator's."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.batches import Host
from tests.support.teams import ADMINISTRATOR, Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("teams")) as running:
        for size, team in enumerate(("alpha", "bravo"), 2):
            running.finish(Host("train", range(size)), team)
        yield running


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def test_a_reader_sees_its_teams_jobs_and_nothing_that_it_cannot_do(page, provoked, cluster):
    provoked += ["401", "403", "404"]
    page.goto(cluster.server.url)
    sign_in(page, cluster.token("alpha", "report"))
    expect(page.get_by_role("alert")).to_contain_text("can only report")
    sign_in(page, cluster.token("alpha", "read"))
    page.get_by_role("link", name="train").click()
    expect(page.locator(".particulars")).to_contain_text("team alpha2 ranks")
    page.get_by_role("button", name="Help").click()
    expect(page.get_by_text("It can read the jobs of team alpha.")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Export")).to_be_visible()
    expect(page.get_by_role("button", name=re.compile("Import|Delete"))).to_have_count(0)
    page.goto(f"{cluster.server.url}/jobs/train?team=bravo")
    expect(page.get_by_role("heading", level=1)).to_have_text("This link is to a job of team bravo")


def test_the_administrator_reaches_and_deletes_each_namesake(page, provoked, cluster):
    provoked += ["401", "404", "409"]
    page.goto(f"{cluster.server.url}/jobs/train")
    sign_in(page, ADMINISTRATOR)
    page.get_by_role("link", name="Choose one").click()
    page.get_by_role("row").filter(has_text="team bravo").get_by_role("link").click()
    page.get_by_role("link", name="Ranks").click()
    expect(page.locator(".particulars")).to_contain_text("team bravo3 ranks on 1 host")

    cluster.finish(Host("train", range(5)), "")
    page.goto(f"{cluster.server.url}/jobs/train")
    expect(page.locator(".particulars")).to_contain_text("5 ranks on 1 host")
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name="Delete the job").click()
    expect(page.get_by_role("link", name="train")).to_have_count(2)
    assert {job["team"] for job in cluster.server.get("/api/v1/jobs")["jobs"]} == {"alpha", "bravo"}
