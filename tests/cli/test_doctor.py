"""`rankwatch doctor`, on a node that is ready and on nodes that lack one thing."""

import json
import socket
import time

import pytest

from rankwatch.cli.doctor import hook as hook_check
from rankwatch.cli.doctor import network, node
from rankwatch.cli.main import main
from tests.support.server import wait_until


@pytest.fixture
def closed():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


SOURCES = ("nvml", "ports", "kernel", "cgroup")


def results(checks):
    return [check.result for check in checks]


def test_a_ready_node_passes_and_nothing_is_left(server, hook, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANKWATCH_RING_DIR", str(tmp_path))
    monkeypatch.setenv("RANKWATCH_SERVER", server.url)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))  # an undelivered end would go there
    assert main(["doctor", "--json"]) == 0
    checks = {each["name"]: each for each in json.loads(capsys.readouterr().out)["checks"]}
    assert checks.pop("stacks")["result"] in ("ok", "warn")  # the machine may deny ptrace
    for source in SOURCES:  # which of them exist depends on the machine
        assert checks.pop(source)["result"] != "fail"
    assert checks.pop("native")["result"] == {"native": "ok", "python": "skip"}[hook]
    assert {name: each["result"] for name, each in checks.items()} == dict.fromkeys(
        ("server", "clock", "ring", "nccl", "hook"), "ok"
    )
    assert f"the {hook} hook fits torch 2." in checks["hook"]["detail"]
    assert server.request("GET", "/api/v1/jobs/doctor/health").status_code == 404
    wait_until(lambda: not list(tmp_path.iterdir()))


def test_each_failure_says_what_to_do(closed, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("RANKWATCH_RING_DIR", str(tmp_path / "missing"))
    monkeypatch.setenv("RANKWATCH_PY_SPY", "off")
    monkeypatch.setenv("RANKWATCH_HOOK", "python")
    assert main(["doctor", "--server", closed]) == 1
    lines = capsys.readouterr().out.splitlines()
    found = [line.split()[:2] for line in lines if line[0] != " "]
    assert [each for each in found if each[1] not in SOURCES] == [
        ["fail", "server"],
        ["skip", "clock"],
        ["fail", "ring"],
        ["warn", "stacks"],
        ["skip", "native"],
        ["ok", "nccl"],
        ["skip", "hook"],
    ]
    assert "rankwatch serve" in lines[0]
    assert "Set RANKWATCH_RING_DIR" in lines[3]


def test_no_server_is_no_failure_if_none_was_named(closed, monkeypatch):
    monkeypatch.setattr(network, "default_server", lambda: closed)
    assert results(network.check_server("", None)) == ["warn", "skip"]


def test_the_second_folder_for_rings_will_do(tmp_path, monkeypatch):
    monkeypatch.setattr(node.job_folder, "base_folders", lambda: [f"{tmp_path}/no", str(tmp_path)])
    assert node.check_ring().detail.startswith(f"{tmp_path} has room")


def test_a_clock_that_is_off_is_measured(server, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 - 600.5)
    _, clock = network.check_server(server.url, None)
    assert (clock.result, clock.detail[:4]) == ("warn", "600,")
    assert "behind the server's" in clock.detail


def test_a_py_spy_that_is_denied_is_a_warning(tmp_path, monkeypatch):
    denied = tmp_path / "py-spy"
    denied.write_text("#!/bin/sh\necho Permission Denied >&2; exit 1\n")
    denied.chmod(0o755)
    monkeypatch.setattr(node.py_spy, "find_py_spy", lambda: str(denied))
    check = node.check_stacks()
    assert (check.result, "SYS_PTRACE" in check.advice) == ("warn", True)


def test_a_torch_that_the_hook_does_not_fit_fails(hook, monkeypatch):
    misfit = "torch._C._dispatch_get_all_op_names = list\nrankwatch.init("
    monkeypatch.setattr(hook_check, "_JOB", hook_check._JOB.replace("rankwatch.init(", misfit))
    check = hook_check.check_hook()
    assert (check.result, "does not fit torch" in check.advice) == ("fail", True)
