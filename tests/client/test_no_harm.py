"""Whatever goes wrong on our side, training goes on after one warning, and losses are counted."""

import re
import socket

import pytest

from tests.client.programs import (
    assert_nothing_left,
    run_watched,
    scenario,
    wait_for_status,
    warnings_of,
)
from tests.support.jobs import Job, unique_name, watched, with_word
from tests.support.server import ServerProcess, wait_until

pytestmark = pytest.mark.usefixtures("hook")

# Of each rank: 20 collectives, the rendezvous, and the group's creation and teardown.
SHORT_JOB_EVENTS = 2 * 23


@pytest.fixture
def port_of_ours():
    """Bound, so that nothing else can answer there, and refusing until it is told to listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def url_of(bound):
    return f"http://127.0.0.1:{bound.getsockname()[1]}"


def only_warning(job):
    [warning] = warnings_of(job)
    assert "Traceback" not in job.output
    return warning


def undelivered(job):
    [count] = re.findall(r"rankwatch: (\d+) events did not reach", job.output)
    return int(count)


@pytest.mark.either_hook
def test_with_no_server_run_warns_once_and_counts(tmp_path, port_of_ours):
    with Job(tmp_path, watched(url_of(port_of_ours), "job", scenario("short_then_wait"))) as job:
        job.wait_for_output("cannot report to the server")
        (tmp_path / "end").touch()
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
    assert job.output.count("trained") == 2
    assert "Connection refused" in only_warning(job)
    assert undelivered(job) >= SHORT_JOB_EVENTS


@pytest.mark.either_hook
def test_with_no_server_init_warns_once_counts_and_leaves_no_thread(tmp_path, port_of_ours):
    env = {"RANKWATCH_SERVER": url_of(port_of_ours)}
    with Job(tmp_path, scenario("threads_at_exit"), env) as job:
        job.wait_for_output("cannot report to the server")
        (tmp_path / "end").touch()
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
    assert url_of(port_of_ours) in only_warning(job)
    assert undelivered(job) >= SHORT_JOB_EVENTS
    assert job.output.count("['MainThread']") == 2


@pytest.mark.either_hook
def test_a_server_that_never_answers_holds_nothing_up(tmp_path, port_of_ours):
    port_of_ours.listen()
    with Job(tmp_path, watched(url_of(port_of_ours), "job", scenario("short_then_wait"))) as job:
        job.wait_for_output("cannot report to the server")
        (tmp_path / "end").touch()
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
    assert "no answer" in only_warning(job)
    assert undelivered(job) >= SHORT_JOB_EVENTS


@pytest.mark.either_hook
def test_nothing_is_lost_while_the_server_is_away_or_the_agent_is_killed(tmp_path):
    with (
        ServerProcess(tmp_path) as server,
        Job(tmp_path, watched(server.url, "job", scenario("three_stages"))) as job,
    ):
        server.wait_for_health("job", lambda health: len(server.events("job")) == 2 * 20)
        server.stop()
        (tmp_path / "second").touch()
        job.wait_for_output("awaits third", count=2)
        job.wait_for_output("cannot report to the server")
        server.start()
        wait_until(lambda: len(server.events("job")) == 2 * 40)

        [agent] = with_word(job.processes(), "rankwatch-agent")
        agent.kill()
        (tmp_path / "third").touch()
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
        health = wait_for_status(server, "job")
        numbers = sorted((event["rank"], event["seq"]) for event in server.events("job"))
    assert numbers == [(rank, seq) for rank in (0, 1) for seq in range(1, 61)]
    assert (health["attempts"], health["dropped_events"]) == (1, 0)
    assert [each for each in health["findings"] if each["open"]] == []
    assert server.url in only_warning(job)


def test_a_full_ring_loses_events_and_counts_each(server, tmp_path):
    name = unique_name("full")
    command = watched(server.url, name, scenario("burst", ranks=1))
    with Job(tmp_path, command, {"RANKWATCH_RING_EVENTS": 16}) as job:
        job.wait_for_output("the event ring is full")
        (tmp_path / "end").touch()
        assert job.wait() == 0, job.output
        health = wait_for_status(server, name)
    assert "RANKWATCH_RING_EVENTS" in only_warning(job)
    lost = health["dropped_by_reason"]["ring_full"]
    assert health["dropped_events"] == lost > 0
    # The surplus is the few records that are no collectives: connections and garbage collections.
    assert 3000 <= len(server.events(name)) + lost <= 3050
    assert [each for each in health["findings"] if each["kind"] != "busy"] == []  # at its gate


@pytest.mark.parametrize(
    ("fault", "words"), [("unfit_torch", "does not fit torch"), ("faulty_hook", "internal error")]
)
def test_a_hook_that_does_not_work_warns_once_and_counts(server, tmp_path, fault, words):
    name = unique_name(fault)
    command = watched(server.url, name, scenario(fault))
    job = run_watched(server, name, tmp_path, command, {"RANKWATCH_STRICT": 0})
    assert job.output.count("trained") == 2
    assert words in only_warning(job)
    health = server.health(name)
    assert (health["dropped_events"], health["findings"]) == (2 * 20, [])


def test_in_tests_our_errors_are_raised(server, tmp_path):
    command = watched(server.url, unique_name("strict"), scenario("faulty_hook", ranks=1))
    with Job(tmp_path, command) as job:
        assert job.wait() == 1
    assert "Traceback" in job.output
    assert "trained" not in job.output


@pytest.mark.either_hook
def test_with_nowhere_to_put_the_ring_training_goes_on(server, tmp_path):
    command = watched(server.url, unique_name("no-ring"), scenario("short", ranks=1))
    with Job(tmp_path, command, {"RANKWATCH_RING_DIR": tmp_path / "missing"}) as job:
        assert job.wait() == 0, job.output
    assert "trained" in job.output
    assert "RANKWATCH_RING_DIR" in only_warning(job)
