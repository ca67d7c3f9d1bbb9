"""The dashboard on a server that is empty, away, locked or behind a proxy."""

import re

from playwright.sync_api import expect

from rankwatch.protocol.metadata import Ending
from tests.frontend import chart
from tests.frontend.proxy import proxied
from tests.server.importers.files import one_of_each
from tests.server.importers.log_lines import torchrun
from tests.support.batches import Host, event, heartbeat, monotonic_us
from tests.support.server import ServerProcess, wait_until

NCCL_LOG = """\
node3:41:41 [0] NCCL INFO ncclCommInitRank comm 0x1 rank 0 nranks 2 cudaDev 0 busId 1000 commId 0xab - Init START
node3:42:42 [1] NCCL INFO ncclCommInitRank comm 0x2 rank 1 nranks 2 cudaDev 1 busId 2000 commId 0xab - Init START
"""  # noqa: E501


def drop(page, name, text):
    page.evaluate(
        """([name, text]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([text], name));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        [name, text],
    )


def test_an_empty_server_shows_how_to_connect_and_says_when_it_is_lost(page, provoked, tmp_path):
    provoked.append("net::ERR_")
    with ServerProcess(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("pre").first).to_contain_text(
            f"rankwatch run --server {server.url} -- "
        )
        Host("first").send(
            server, [event(0, 1)], heartbeats=[heartbeat(0, lost_ring=1500), heartbeat(1)]
        )
        expect(
            page.get_by_text(server.get("/api/v1/server")["retention"]["summary"])
        ).to_be_visible()
        page.get_by_role("link", name="first").click()
        expect(page.get_by_text("1,500 events dropped (ring full: 1,500)")).to_be_visible()

        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("connection to the server is lost")
        expect(page.get_by_role("heading", level=1)).to_have_text("first")
        server.start()
        expect(page.get_by_role("alert")).to_have_count(0)
        assert chart.rows_of(page, "all_reduce") == {0}


def test_the_token_is_asked_for_once_and_a_read_only_one_cannot_write(page, provoked, tmp_path):
    provoked += ["401", "403", "404"]
    with ServerProcess(tmp_path, "--token", "right", "--read-token", "reader") as server:
        now_us = monotonic_us()
        host = Host("locked")
        endings = [Ending(rank, now_us, exited_us=now_us, code=0) for rank in host.ranks]
        host.send(server, [event(0, 1)], metadata=host.introductions() + endings)
        server.wait_for_health("locked", lambda health: health["status"] == "finished")
        page.goto(f"{server.url}/jobs/locked?view=findings")
        for token in ("wrong", "reader"):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text("refused that token")).to_have_count(int(token == "wrong"))
        page.reload()

        page.get_by_role("button", name="Export").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").click()
        assert "all_reduce" in download.value.path().read_text()

        drop(page, "job.log", NCCL_LOG)
        alert = page.get_by_role("alert")
        expect(alert).to_have_text("Nothing was imported: this token is read-only.")
        page.get_by_label("Token").fill("rihgt")
        page.keyboard.press("Enter")
        expect(alert).to_have_text("Nothing was imported: the token is wrong.")
        page.keyboard.press("Escape")

        page.get_by_role("button", name="Help").click()
        expect(page.get_by_text("It can read all jobs.")).to_be_visible()
        expect(page.get_by_role("button", name="Delete")).to_have_count(0)
        page.get_by_label("Token").fill("rihgt")
        page.keyboard.press("Enter")
        expect(alert).to_have_text("The server refused that token.")
        assert page.evaluate("Object.values(localStorage)") == ["reader"]
        page.get_by_label("Token").fill("right")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Delete").click()
        page.get_by_role("button", name="Delete the job").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("No jobs yet")
        assert server.get("/api/v1/jobs")["jobs"] == []
        expect(page.locator("pre").last).to_contain_text(f"demo --server {server.url} --token")


def test_dropped_files_become_a_job(page, provoked, server):
    provoked.append("400")
    page.goto(server.url)
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    drop(page, "<b>notes.txt", "nothing of a job")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Nothing was imported.*<b>notes"))
    drop(page, "dropped.log", NCCL_LOG)
    expect(page.locator(".particulars")).to_contain_text("2 ranks on 1 hostimported from files")
    name = page.get_by_role("heading", level=1).inner_text()
    expect(page.get_by_text(server.health(name)["note"])).to_be_visible()
    for view in "23456":
        page.keyboard.press(view)
        expect(page.locator("[aria-current=page]")).to_have_attribute("aria-keyshortcuts", view)
        expect(page.locator(".skeleton")).to_have_count(0)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_pasted_log_becomes_a_job_that_shows_its_lines(page, provoked, server):
    provoked.append("400")
    page.goto(server.url)
    page.get_by_role("button", name="Import").click()
    page.get_by_label("Paste its output").fill("<b>step 1")
    page.get_by_role("button", name="Diagnose").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was imported")
    page.get_by_role("button", name="Close").click()
    expect(page.get_by_label("Paste its output")).to_have_value("<b>step 1")
    page.get_by_label("Paste its output").fill("\n<b>".join(["step 1", *torchrun({2: -9})]))
    page.get_by_role("button", name="Diagnose").click()
    expect(page.locator(".verdict h2")).to_contain_text("was killed by SIGKILL")
    expect(page.get_by_label("The lines that show it")).to_contain_text("pasted.log:2<b>E0312")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_healthy_files_claim_no_more_than_they_show(page, server):
    files = [("files", (name, text)) for name, text in one_of_each()["trace"].items()]
    answer = server.request("POST", "/api/v1/imports", params={"job": "traced"}, files=files)
    assert answer.json()["status"] == "healthy"
    page.goto(f"{server.url}/jobs/traced")
    expect(page.locator(".verdict h2")).to_have_text("These files show no fault.")
    page.keyboard.press("3")
    expect(page.get_by_role("cell", name="unknown", exact=True).first).to_be_visible()
    expect(page.get_by_text("not heard from")).to_have_count(0)


def test_below_a_sub_path_a_page_waits_for_its_job_and_follows_a_restart(page, provoked, server):
    provoked.append("404")
    first = Host(f"team/{Host().job}", launch="first")
    with proxied(server, "/tools/watch") as root:
        page.goto(f"{root}/jobs/{first.job.replace('/', '%2F')}")
        expect(page.get_by_role("heading", level=1)).to_have_text(f"Waiting for {first.job}")
        first.send(server, [event(0, 1)])
        assert chart.rows_of(page, "all_reduce") == {0}

        Host(first.job, ranks=range(3), launch="second").send(server)
        expect(page.locator(".particulars")).to_contain_text("3 ranks")
        page.get_by_label("Attempt").select_option("1")
        expect(page.locator(".particulars")).to_contain_text("2 ranks")
        page.go_back()
        expect(page.locator(".particulars")).to_contain_text("3 ranks")

        page.keyboard.press("g")
        expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
        page.keyboard.press("/")
        page.keyboard.type(first.job[-12:])
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody tr")).to_contain_text("attempt 2")
        wait_until(lambda: page.evaluate("location.href") == f"{root}/?search={first.job[-12:]}")


def test_the_theme_follows_the_system_until_one_is_chosen(page, server):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.goto(server.url)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Light theme").click()
    page.reload()
    assert not is_dark()


def test_two_live_jobs_of_one_name_each_have_a_row_and_a_page(page, server):
    first = Host(launch="a")
    for host in (first, Host(first.job, range(4), launch="b"), first):
        host.send(server)
    page.goto(f"{server.url}/?search={first.job}")
    expect(page.get_by_role("link", name=first.job)).to_have_count(2)
    page.get_by_role("row").filter(has_text="attempt 1").get_by_role("link").click()
    expect(page.locator(".particulars")).to_contain_text("2 ranks")
    page.get_by_role("link", name="attempt 2").click()
    expect(page.locator(".particulars")).to_contain_text("4 ranks")
