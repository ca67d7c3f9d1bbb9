"""`rankwatch run` and `rankwatch.init()` under each launcher, and who counts as a rank."""

import re
import sys

import pytest

from tests.client.programs import (
    EXAMPLE,
    SCRIPTS,
    assert_nothing_left,
    run_watched,
    wait_for_status,
    warnings_of,
)
from tests.support.jobs import RANKWATCH, Job, forked, torchrun, unique_name, watched
from tests.support.ports import free_port

pytestmark = [pytest.mark.usefixtures("hook"), pytest.mark.either_hook]

JOINING = SCRIPTS / "joining.py"


def sums(server, name, **filters):
    events = server.events(name, op="all_reduce", **filters)
    return sorted((event["rank"], event["seq"]) for event in events)


def assert_saw_both_ranks(server, name, first_seq=1):
    health = wait_for_status(server, name)
    assert (health["world_size"], health["attempts"]) == (2, 1)
    assert [each for each in health["findings"] if each["open"]] == []
    assert sums(server, name) == [(rank, first_seq + n) for rank in (0, 1) for n in range(3)]


def test_run_watches_the_example_under_torchrun_and_names_it_after_its_script(server, tmp_path):
    name = unique_name("train")
    script = tmp_path / f"{name}.py"
    script.write_text(EXAMPLE.read_text())
    command = [*RANKWATCH, "run", "--server", server.url, "--", *torchrun(2, script, "--steps", 5)]
    job = run_watched(server, name, tmp_path, command)
    assert job.messages[0] == f"watching {name} at {server.url}/jobs/{name}"
    assert "step 0: loss" in job.output
    assert len(sums(server, name)) == 2 * (5 + 1)
    assert warnings_of(job) == []


def test_run_under_mp_spawn(server, tmp_path):
    name = unique_name("spawn")
    command = watched(server.url, name, [sys.executable, JOINING, "spawn"])
    run_watched(server, name, tmp_path, command)
    assert_saw_both_ranks(server, name)


def test_one_run_for_each_plain_rank_makes_one_job(server, tmp_path):
    name = unique_name("plain")
    command = watched(server.url, name, [sys.executable, JOINING, "plain"])
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with (
        Job(tmp_path, command, env | {"RANK": 0}) as first,
        Job(tmp_path, command, env | {"RANK": 1}) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
        assert_saw_both_ranks(server, name)


def test_init_before_and_after_the_group_under_torchrun(server, tmp_path):
    name = unique_name("init")
    command = torchrun(2, JOINING, "init_before_and_after", server.url, name)
    assert run_watched(server, name, tmp_path, command).messages == []
    assert_saw_both_ranks(server, name, first_seq=3)


def test_init_before_and_after_the_group_with_plain_ranks(server, tmp_path):
    name = unique_name("init")
    command = forked(2, JOINING, "init_before_and_after", server.url, name)
    run_watched(server, name, tmp_path, command)
    assert_saw_both_ranks(server, name, first_seq=3)


def test_init_in_the_parent_of_mp_spawn(server, tmp_path):
    name = unique_name("init-spawn")
    command = [sys.executable, JOINING, "init_then_spawn", server.url, name]
    run_watched(server, name, tmp_path, command)
    assert_saw_both_ranks(server, name)


def test_data_loader_workers_are_no_ranks(server, tmp_path):
    name = unique_name("loaders")
    command = watched(server.url, name, forked(2, JOINING, "loaders"))
    job = run_watched(server, name, tmp_path, command)
    assert_saw_both_ranks(server, name)
    ranks = server.get(f"/api/v1/jobs/{name}/ranks")["ranks"]
    printed = sorted(re.findall(r"rank (\d) is pid (\d+)\.", job.output))
    assert [(str(each["rank"]), str(each["pid"])) for each in ranks] == printed


def test_a_restart_is_the_second_attempt_of_the_same_job(server, tmp_path):
    name = unique_name("restart")
    command = torchrun(2, JOINING, "restart", flags=["--max-restarts", 1])
    with Job(tmp_path, watched(server.url, name, command)) as job:
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
    latest = wait_for_status(server, name)
    assert (latest["attempt"], latest["attempts"]) == (2, 2)
    assert len(sums(server, name)) == 6
    first = server.get(f"/api/v1/jobs/{name}/health", attempt=1)
    finding = first["findings"][0]
    assert (first["status"], finding["kind"], finding["culprits"]) == ("failed", "dead_rank", [1])
    assert "the first attempt fails" in str(finding["evidence"])


def test_a_second_world_in_one_process_has_groups_of_its_own(server, tmp_path):
    name = unique_name("again")
    run_watched(server, name, tmp_path, watched(server.url, name, forked(2, JOINING, "again")))
    for group in ("0", "0@2"):
        assert sums(server, name, group=group) == [(r, n) for r in (0, 1) for n in (1, 2, 3)]
    assert server.health(name)["findings"] == []
