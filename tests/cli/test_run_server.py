"""`rankwatch run` with no server named, and what it says of a job in the job's own output."""

import http.server
import re
import signal
import threading
from urllib.parse import urlsplit

from rankwatch.cli.remote import get_json
from tests.client.programs import EXAMPLE, assert_nothing_left, scenario, wait_for_status
from tests.support.jobs import RANKWATCH, Job, run_to_end, torchrun, unique_name, watched, with_word
from tests.support.ports import free_port
from tests.support.server import ServerProcess

UNTIL_END = ["sh", "-c", "while [ ! -e end ]; do sleep 0.05; done"]


def run_on(port, command, *flags):
    return [*RANKWATCH, "run", "--port", port, *flags, "--", *command]


def server_of(job):
    return re.search(r"at (http://\S+)/jobs/", job.wait_for_output("/jobs/"))[1]


def servers_of(*jobs):
    return [each for job in jobs for each in with_word(job.processes(), "serve")]


def test_the_main_job_names_a_stalled_rank_and_leaves_only_its_database(tmp_path):
    command = torchrun(2, EXAMPLE, "--stall-rank", 1, "--stall-step", 3)
    flags = ["--hang-after", 2, "--db", "jobs.db", "--token", "s3cret"]
    with Job(tmp_path, run_on(0, command, *flags)) as job:
        job.wait_for_output("rankwatch: stall: ")
        health = get_json(server_of(job), "/api/v1/jobs/train/health", "s3cret", 30)
        assert (health["status"], health["findings"][0]["culprits"]) == ("hung", [1])
        assert not any("s3cret" in each.cmdline() for each in servers_of(job))
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() != 0
        assert_nothing_left(job)
    [announced] = [each for each in job.messages if each.startswith("stall: ")]
    assert re.search(r"[Rr]ank 1\b", announced)
    assert job.messages[-2].startswith("verdict: ")
    assert job.messages[-1] == f"to see this job again: rankwatch serve --db {tmp_path}/jobs.db"
    with ServerProcess(tmp_path, "--db", str(tmp_path / "jobs.db")) as reopened:
        assert "stall" in [each["kind"] for each in reopened.health("train")["findings"]]


def test_concurrent_runs_share_one_server(tmp_path):
    command = run_on(free_port(), UNTIL_END)
    with Job(tmp_path, command) as first, Job(tmp_path, command) as second:
        assert server_of(first) == server_of(second)
        assert len(servers_of(first, second)) == 1
        (tmp_path / "end").touch()
        assert (first.wait(), second.wait()) == (0, 0)
        assert_nothing_left(first)
        assert_nothing_left(second)
    assert (tmp_path / "data" / "rankwatch" / "rankwatch.db").exists()


def test_a_running_server_is_used(server, tmp_path):
    with Job(tmp_path, run_on(urlsplit(server.url).port, ["true"])) as job:
        assert job.wait() == 0
        assert (server_of(job), servers_of(job)) == (server.url, [])


def test_a_port_that_another_program_has_is_left_to_it(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        with Job(tmp_path, run_on(other.server_port, UNTIL_END)) as job:
            assert urlsplit(server_of(job)).port != other.server_port
            assert get_json(server_of(job), "/healthz", "", 60)["service"] == "rankwatch"


def test_a_server_that_cannot_start_is_reported_and_the_command_goes_on(tmp_path):
    with Job(tmp_path, run_on(0, UNTIL_END, "--db", "nonsense://x")) as job:
        job.wait_for_output("rankwatch: the server stopped: ")
        (tmp_path / "end").touch()
        assert job.wait() == 0
    assert len(job.output.splitlines()) == 2


def test_an_earlier_attempts_verdict_is_not_repeated(server, tmp_path):
    name = unique_name("twice")
    with Job(tmp_path, watched(server.url, name, scenario("crash", ranks=1))) as job:
        assert job.wait() == 1
        assert_nothing_left(job)
    assert wait_for_status(server, name, "failed")["findings"]
    again = run_to_end(tmp_path, watched(server.url, name, ["true"]))
    assert len(again.messages) == 1
