"""Open spans and a job's own threshold, from real ranks to a real server's verdict."""

import sys

import pytest

from tests.client.programs import scenario, wait_for_status
from tests.support.jobs import Job, run_to_end, unique_name, watched
from tests.support.server import ServerProcess


@pytest.fixture(scope="module")
def patient_server(tmp_path_factory):
    """Its own threshold is never reached, so any finding comes from the job's."""
    with ServerProcess(tmp_path_factory.mktemp("server"), "--hang-after", "3000") as running:
        yield running


def open_finding(server, name, span):
    def is_in_span(health):
        return any(span in each["summary"] for each in health["findings"] if each["open"])

    return server.wait_for_health(name, is_in_span)["findings"][0]


@pytest.mark.either_hook
@pytest.mark.usefixtures("hook")
def test_a_span_is_named_and_its_expectation_holds_in_this_attempt_and_the_next(
    patient_server, tmp_path
):
    server, name = patient_server, unique_name("spans")
    for attempt, upload_kind in ((1, "stall"), (2, "busy")):
        folder = tmp_path / str(attempt)
        folder.mkdir()
        with Job(folder, watched(server.url, name, scenario("saves_in_spans"))) as job:
            saving = open_finding(server, name, 'span "checkpoint"')
            assert (saving["kind"], saving["evidence"]["expected"]) == ("busy", True)
            assert saving["evidence"]["pause"]["expect_s"] == 300
            assert [each["op"] for each in server.events(name, rank=1)][-1] == "all_reduce"
            (folder / "saved").touch()
            assert open_finding(server, name, 'span "upload"')["kind"] == upload_kind
            if attempt == 1:  # long enough that the next attempt's is well within three times it
                server.wait_for_health(
                    name, lambda now: now["findings"][0]["evidence"]["stuck_s"] >= 3
                )
            (folder / "uploaded").touch()
            assert job.wait() == 0, job.output
            wait_for_status(server, name)
        assert not any("checkpoint" in message for message in job.messages)


def test_the_flag_of_run_sets_the_threshold_on_a_shared_server(patient_server, tmp_path):
    name = unique_name("own")
    command = watched(patient_server.url, name, scenario("sleepy_rank"), "--hang-after", "1")
    with Job(tmp_path, command) as job:
        health = wait_for_status(patient_server, name, "hung")
        assert health["findings"][0]["culprits"] == [1]
        (tmp_path / "wake").touch()
        assert job.wait() == 0, job.output
    assert not any("ignoring" in message for message in job.messages)


@pytest.mark.parametrize("value", ["-1", "'soon'", "float('nan')", "[3]", "10**400"])
def test_a_bad_threshold_gives_one_warning(tmp_path, value):
    program = f"import rankwatch; rankwatch.init(hang_after={value}); print('went on')"
    warning, last = run_to_end(tmp_path, [sys.executable, "-c", program]).output.splitlines()
    assert "hang_after is no number of seconds" in warning
    assert last == "went on"
