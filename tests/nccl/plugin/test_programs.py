"""Programs that call the real libnccl directly get their timeline and their verdicts."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankwatch.cli.remote import job_path
from tests.nccl.case import JOBS
from tests.nccl.plugin.cases import CASES
from tests.nccl.plugin.jobs import (
    HERE,
    c_program,
    command_of,
    only_finding,
    python_ranks,
    watched_job,
)
from tests.support.jobs import forked


def finished_events(server, job, name):
    assert job.wait(90) == 0, job.output
    health = server.wait_for_health(name, lambda health: health["status"] in ("finished", "failed"))
    assert (health["status"], health["findings"], health["note"]) == ("finished", [], "")
    assert not [line for line in job.messages if "NCCL" in line or "goes on" in line]
    return sorted(server.events(name), key=lambda event: (event["enqueued_us"], event["seq"] or 0))


def test_a_job_on_several_hosts_keeps_nccls_settings_and_goes_untraced(harness, tmp_path):
    command, variables = [c_program(), "every_call", 3], {"SLURM_NNODES": 2}
    with watched_job(harness.server, tmp_path, command, variables) as (job, name):
        events = finished_events(harness.server, job, name)
    assert job.output.count("has 6\n") == 3
    assert {event["state"] for event in events} == {"unknown"}


def test_every_call_of_a_c_program_is_recorded(harness, tmp_path):
    with watched_job(harness.server, tmp_path, [c_program(), "every_call", 3]) as (job, name):
        events = finished_events(harness.server, job, name)
    assert job.output.count("has 6\n") == 3
    groups = harness.server.get(job_path(name, "groups"))["groups"]
    assert [(each["members"], each["backend"]) for each in groups] == [
        ("0-2", "nccl"),
        ("0,2", "nccl"),
    ]
    own = [event for event in events if event["rank"] == 0]
    calls = [(e["op"], e["dtype"], e["count"], e["peer"], e["members"], e["seq"]) for e in own]
    assert Counter(calls) == Counter(
        [
            ("all_reduce", "float32", 1024, None, "0-2", 1),
            ("broadcast", "float32", 10, 1, "0-2", 2),
            ("reduce", "float32", 11, 0, "0-2", 3),
            ("all_gather", "int32", 12, None, "0-2", 4),
            ("reduce_scatter", "float32", 39, None, "0-2", 5),
            ("send", "float32", 8, 1, "0-2", 1),
            ("recv", "float32", 8, 2, "0-2", 1),
            ("send", "float32", 8, 2, "0,2", 1),
            ("recv", "float32", 8, 2, "0,2", 1),
            *[("broadcast", "float32", 4, 0, "0-2", seq) for seq in (6, 8)],
            *[("all_reduce", "float32", 16, None, "0-2", seq) for seq in (7, 9)],
        ]
    )
    for event in events:
        assert event["state"] == "completed", event
        assert event["enqueued_us"] <= event["started_us"] <= event["finished_us"], event


def test_each_device_of_a_lone_c_program_is_a_rank(harness, tmp_path):
    with watched_job(harness.server, tmp_path, [c_program(), "one_process", 2]) as (job, name):
        events = finished_events(harness.server, job, name)
    calls = sorted((each["rank"], each["op"], each["state"]) for each in events)
    assert calls == [(0, "all_reduce", "completed"), (1, "all_reduce", "completed")]


@pytest.fixture(scope="module")
def findings(harness, tmp_path_factory):
    """The cases run two at a time, since they mostly wait."""

    def find(case, folder):
        with watched_job(harness.server, folder, command_of(case)) as (job, name):
            return only_finding(harness.server, job, name)

    c_program()
    with ThreadPoolExecutor(2) as pool:
        yield {
            name: pool.submit(find, case, tmp_path_factory.mktemp(name))
            for name, case in CASES.items()
        }


@pytest.mark.parametrize("name", CASES)
def test_a_c_program_gets_its_verdict(findings, name):
    finding, case = findings[name].result(), CASES[name]
    assert (finding["kind"], finding["culprits"]) == (case.kind, case.culprits), finding


def test_a_host_that_spins_on_its_hung_kernel_is_named_with_that_as_a_cause(harness, tmp_path):
    command = [c_program(), "hung_kernel", 2]
    with watched_job(harness.server, tmp_path, command, {"RIG_SPIN": 1}) as (job, name):
        finding = only_finding(harness.server, job, name, lambda each: each["kind"] == "busy")
    assert finding["culprits"] == [1]
    assert "is computing or waiting for its GPU" in finding["summary"]


@pytest.mark.parametrize("binding", [pytest.param("ctypes", marks=pytest.mark.thorough), "cupy"])
def test_a_python_program_gets_the_line_of_its_stall(harness, tmp_path, binding):
    lines = (HERE / "direct.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "culprit's line" in text)
    with watched_job(harness.server, tmp_path, python_ranks(2, binding, "stall")) as (job, name):
        finding = only_finding(harness.server, job, name, lambda each: ".py:" in json.dumps(each))
    assert (finding["kind"], finding["culprits"], finding["seq"]) == ("stall", [1], 3)
    assert f"direct.py:{line}" in finding["summary"]


def test_torch_and_direct_calls_make_one_wait_graph(harness, tmp_path):
    server, command = harness.server, forked(2, HERE / "direct.py", "ctypes", "mixed_deadlock")
    with watched_job(server, tmp_path, command) as (job, name):
        finding = only_finding(server, job, name)
        events = [each for each in server.events(name) if each["op"] == "all_reduce"]
    assert finding["kind"] == "deadlock", finding
    # Each call is there once, and PyTorch's have their line.
    calls = Counter((each["rank"], each["count"], bool(each["site"])) for each in events)
    assert calls == {(0, 8, False): 4, (0, 16, True): 3, (1, 8, False): 3, (1, 16, True): 4}
    direct = [each["state"] for each in events if each["count"] == 8 and each["seq"] == 2]
    assert direct == ["unknown"] * 2  # so that PyTorch's calls cost no kernel events


def test_a_communicator_that_is_older_than_pytorchs_stays_recorded(harness, tmp_path):
    server, command = harness.server, forked(2, HERE / "direct.py", "ctypes", "mixed_stall")
    with watched_job(server, tmp_path, command) as (job, name):
        finding = only_finding(server, job, name)
        events = [each for each in server.events(name) if each["op"] == "all_reduce"]
    assert (finding["kind"], finding["culprits"], finding["seq"]) == ("stall", [1], 4), finding
    calls = Counter((each["rank"], each["count"], each["state"]) for each in events)
    completed = {(rank, count, "completed"): 3 for rank in (0, 1) for count in (8, 16)}
    assert calls == completed | {(0, 8, "started"): 1}


def test_a_pytorch_job_is_left_to_its_hook(harness, tmp_path):
    variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV"}
    command = forked(2, JOBS / "one_collective.py")
    with watched_job(harness.server, tmp_path, command, variables) as (job, name):
        events = finished_events(harness.server, job, name)
    assert "Loaded rankwatch" in job.output
    assert "KernelCh" not in job.output
    assert {event["group"] for event in events} == {"0"}
    assert all(event["site"] for event in events)
