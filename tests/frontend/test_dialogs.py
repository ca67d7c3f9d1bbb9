"""Import and Export, when they are cancelled or fail."""

import psutil
from playwright.sync_api import expect

from rankwatch.server.importers import upload
from tests.frontend.planted import plant
from tests.frontend.test_server_states import NCCL_LOG
from tests.support.batches import Host
from tests.support.jobs import with_word
from tests.support.server import wait_until


def test_an_import_takes_its_name_and_cancelling_ends_it_on_the_server(page, provoked, server):
    provoked.append("422")
    live = Host()
    live.send(server)

    def readers():
        return with_word(psutil.Process(server.process.pid).children(), upload.COMMAND[-1])

    page.goto(server.url)
    page.get_by_role("button", name="Import").click()
    page.get_by_label("Name").fill(f"{live.job}-cancelled")
    page.get_by_label("Paste its output").fill(NCCL_LOG)
    page.get_by_role("button", name="Diagnose").click()
    (reader,) = wait_until(readers)
    reader.suspend()  # like one with a large file, it does not end by itself
    page.get_by_role("button", name="Cancel").click()
    wait_until(lambda: not reader.is_running(), 20)

    page.get_by_label("Name").fill("..")
    page.get_by_role("button", name="Diagnose").click()
    expect(page.get_by_role("alert")).to_contain_text("a job cannot be named '..'")
    page.get_by_label("Name").fill(live.job)
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{live.job}-imported")
    expect(page.get_by_text(f"The name {live.job} is in use")).to_be_visible()
    listed = server.get("/api/v1/jobs", search=live.job)["jobs"]
    assert [job["job"] for job in listed] == [f"{live.job}-imported", live.job]


def test_a_chosen_folder_names_its_job(page, server, tmp_path):
    (folder := tmp_path / Host().job).mkdir()
    (folder / "only.log").write_text(NCCL_LOG)
    page.goto(server.url)
    page.get_by_role("button", name="Import").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(folder)
    expect(page.get_by_role("heading", level=1)).to_have_text(folder.name)


def test_an_export_that_fails_says_so_and_can_be_tried_again(page, provoked, server):
    provoked.append("net::ERR_")
    page.goto(f"{plant(server).url}?view=findings")
    page.get_by_role("button", name="Export").click()
    page.context.set_offline(True)
    page.get_by_role("button", name="CSV").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Nothing was exported: no answer came.")
    page.context.set_offline(False)
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert "all_gather" in download.value.path().read_text()
