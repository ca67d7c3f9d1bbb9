"""The CPU barrier and the carrier on real ranks, watched by a real server."""

import json
import sys
from pathlib import Path

import pytest

from tests.client.programs import run_watched, wait_for_status
from tests.support.jobs import Job, forked, unique_name, watched
from tests.support.paths import ROOT
from tests.support.server import wait_until

SCENARIOS = Path(__file__).with_name("scenarios.py")
EXAMPLE = ROOT / "examples" / "pipeline_1f1b.py"
SIZES = {
    "both_forms": 4,
    "retried": 3,
    "given_up": 3,
    "pipeline": 3,
    "stalled_stage": 3,
    "failing_stage": 3,
    "killed_stage": 3,
    "timeouts": 2,
    "newcomer": 2,
}


def site(mark):
    lines = enumerate(SCENARIOS.read_text().splitlines(), 1)
    return next(f"scenarios.py:{n} in " for n, line in lines if line.endswith(f"# site: {mark}"))


class CarrierJob:
    def __init__(self, server, job, prefix, name):
        self.server, self.folder, self.name = server, job.folder, name
        self.job = f"{prefix}-{name}"

    def results(self, ranks=None):
        ranks = ranks or range(SIZES[self.name])
        files = [self.folder / f"{self.name}-{rank}.json" for rank in ranks]
        wait_until(lambda: all(file.exists() for file in files))
        return [json.loads(file.read_text()) for file in files]

    def verdict(self, status, text=""):
        findings = self.server.wait_for_health(
            self.job,
            lambda health: (
                health["status"] == status and health["findings"] and text in str(health)
            ),
        )["findings"]
        return [(each["kind"], each["culprits"], each["waiting"]) for each in findings]

    def go_on(self):
        (self.folder / f"go-on-{self.name}").touch()


@pytest.fixture(scope="module")
def scenario(server, tmp_path_factory):
    prefix = unique_name("carrier")
    command = [sys.executable, SCENARIOS, *(f"{name}:{size}" for name, size in SIZES.items())]
    env = {"RANKWATCH_SERVER": server.url, "RANKWATCH_JOB": prefix, "PYTHONPATH": ROOT}
    with Job(tmp_path_factory.mktemp("carrier"), command, env) as job:
        yield lambda name: CarrierJob(server, job, prefix, name)


def test_nobody_passes_either_form_before_the_last_has_come(scenario):
    results = scenario("both_forms").results()
    for form in range(2):
        arrivals_s, departures_s = zip(*(each["waited_s"][form] for each in results), strict=True)
        assert min(departures_s) > max(arrivals_s)
    assert not any(each["torch"] for each in results)
    assert max(each["ticked"] for each in results) > 3  # another thread ran during the wait


def test_release_frees_everything_and_init_works_again(scenario):
    for result in scenario("both_forms").results():
        assert result["held"] == [[0, 2]] * 3  # the main thread, and the recorder's


def test_a_fresh_process_meets_one_that_sets_up_again(scenario):
    assert scenario("newcomer").results() == [{"out": [0, 1]}] * 2


def test_barriers_and_their_set_up_are_recorded(scenario, server):
    job = scenario("both_forms").job
    assert wait_for_status(server, job)["findings"] == []
    events = server.events(job, rank=3, op="barrier")
    assert events[0]["site"].startswith(site("barrier"))
    assert [(each["group"], each["seq"]) for each in events] == [
        ("cpu_barrier", 1),
        *(("carrier", seq) for seq in (1, 2, 3, 4)),  # two to connect, the node, the step's end
        ("cpu_barrier", 2),
        ("cpu_barrier@2", 1),
        ("cpu_barrier@3", 1),
    ]
    rows = server.get(f"/api/v1/jobs/{job}/connections")["connections"]
    assert [row["state"] for row in rows if row["phase"] == "rendezvous"] == ["completed"] * 16


def test_a_rank_that_keeps_a_retried_barrier_waiting_is_named(scenario, server):
    retried = scenario("retried")
    assert retried.verdict("hung", site("stall")) == [("stall", [2], [0, 1])]
    retried.go_on()
    assert all(2 in absent for absent in retried.results([0, 1]))
    findings = wait_for_status(server, retried.job)["findings"]
    assert [(each["kind"], each["open"]) for each in findings] == [("stall", False)]


def test_a_job_that_dies_of_a_barriers_timeout_names_the_absent_rank(scenario):
    given_up = scenario("given_up")
    for message in given_up.results([0, 2]):
        assert message.startswith("BarrierTimeout")
        assert message.endswith("rank 1 is absent")
    # The job has failed with the first timeout, and the second may come in a later report.
    wait_until(lambda: given_up.verdict("failed") == [("stall", [1], [0, 2])], 15)
    given_up.go_on()
    given_up.results()
    assert given_up.verdict("failed") == [("stall", [1], [0, 2])]


def test_a_step_ends_when_the_sinks_of_all_ranks_have(scenario):
    first, second, third = scenario("pipeline").results()
    for step in range(2):
        assert first[step]["sums"] == [[3 * index + 6] * 3 for index in range(4)]
        last_sink_s = max(third[step]["slow_s"])
        assert min(first[step]["ended_s"], second[step]["ended_s"]) > last_sink_s


def test_nodes_stop_once_each_and_upstream_first(scenario):
    pipeline = scenario("pipeline")
    pipeline.results()
    stops = (pipeline.folder / "pipeline.log").read_text().split()
    assert stops == ["down0", "down1", "down2", "up2", "up1", "up0"]


def test_items_are_recorded_on_their_edge(scenario, server):
    job = scenario("pipeline").job
    assert wait_for_status(server, job)["findings"] == []
    received = server.events(job, rank=1, group="down0 -> down1", op="recv")
    assert [(each["dtype"], each["bytes"]) for each in received[:-1]] == [("float32", 12)] * 8


def test_a_stalled_stage_is_no_deadlock_of_those_that_wait(scenario, server):
    stalled = scenario("stalled_stage")
    assert stalled.verdict("hung", site("stall")) == [("stall", [2], [0, 1])]
    stalled.go_on()
    assert stalled.results() == [None] * 3


def test_a_nodes_error_reaches_its_caller_and_ends_the_other_ranks(scenario):
    failing = scenario("failing_stage")
    first, second, third = failing.results()
    assert second == "KeyError: 'key'"
    assert all("is cut: rank 1 has failed or left" in each for each in (first, third))
    assert failing.verdict("failed") == [("dead_rank", [1], [0, 2])]


def test_a_killed_stage_is_named(scenario):
    assert [each[:2] for each in scenario("killed_stage").verdict("failed")] == [("dead_rank", [2])]


def test_an_error_names_the_edge_or_the_disagreement(scenario):
    first, _ = scenario("timeouts").results()
    assert first["made"] == 3
    assert first["messages"] == [
        "timed out after 0.2 s: edge 'a -> b' is full, waiting for 'b' on rank 1",
        "timed out after 0.2 s: edge 'a -> b' is starved, waiting for 'a' on rank 1",
        "rank 1 stopped, and this rank did not (edge 'a -> b'); "
        "call run() equally often on all ranks",
        "the carrier of rank 1 failed with ValueError: rank 1 has built another graph than rank 0",
    ]


def test_the_example_has_one_processs_gradients(server, tmp_path):
    name = unique_name("1f1b")
    command = watched(server.url, name, forked(2, EXAMPLE, "--steps", 3))
    job = run_watched(server, name, tmp_path, command)
    assert job.output.count("the gradients equal one process's in 3 steps") == 2
    assert wait_for_status(server, name)["findings"] == []
