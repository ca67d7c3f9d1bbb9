"""`rankwatch demo`, as a person runs it."""

import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from rankwatch.demo.catalog import SCENARIOS
from rankwatch.demo.processes import run_server
from tests.support.server import ServerProcess

DEMO = [sys.executable, "-m", "rankwatch", "demo"]


def run(*arguments, **options):
    return subprocess.run(
        [*DEMO, *arguments], capture_output=True, text=True, timeout=240, **options
    )


def leftovers(folder: Path) -> list[object]:
    """The files in a demo's TMPDIR, and the processes that inherited it."""
    processes = [
        process.info["cmdline"]
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("TMPDIR", "").startswith(str(folder))
    ]
    return [*folder.iterdir(), *processes]


def test_the_default_demo_trains_stalls_and_is_diagnosed(tmp_path):
    # Settings that are meant for a real server must not reach the demo's own.
    environment = {**os.environ, "TMPDIR": str(tmp_path), "RANKWATCH_TOKEN": "secret"}
    result = run("--exit", "--any-port", env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    progress, _, verdict = result.stdout.partition("fault: rank 2")
    assert re.search(r"http://127\.0\.0\.1:\d+/jobs/stuck-loader", progress)
    assert "step 60: loss" in progress
    assert "stall" in verdict
    assert re.search(r"train\.py:\d+ in prefetched_batches", verdict)
    assert leftovers(tmp_path) == []


def test_the_dashboard_stays_until_ctrl_c_and_then_nothing_is_left(tmp_path):
    with subprocess.Popen(
        [*DEMO, "both-send", "--any-port"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    ) as demo:
        try:
            last = next(line for line in demo.stdout if "Ctrl-C" in line)
            with urllib.request.urlopen(re.search(r"http://\S+", last)[0], timeout=60) as page:
                assert page.headers.get_content_type() == "text/html"
        finally:
            demo.send_signal(signal.SIGINT)
        _, errors = demo.communicate(timeout=60)
    assert (demo.returncode, errors) == (0, "")
    assert leftovers(tmp_path) == []


def test_with_a_server_the_job_appears_there_and_is_not_left_hung(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with ServerProcess(tmp_path, "--token", "secret") as server:  # a hang takes it a minute
        refused = run("--server", server.url)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert "needs a token" in refused.stderr

        environment = {**os.environ, "TMPDIR": str(scratch), "RANKWATCH_TOKEN": "secret"}
        result = run("awaited-future", "--exit", "--server", server.url, env=environment)
        assert (result.returncode, result.stderr) == (0, "")
        (job,) = server.get("/api/v1/jobs")["jobs"]
        assert (job["job"][:-4], job["kind"]) == ("demo-awaited-future-", "stall")
        assert f"link: {server.url}/jobs/{job['job']}?attempt=1&finding=1" in result.stdout
        ended = server.wait_for_health(job["job"], lambda health: health["status"] == "failed", 20)
        assert ended["findings"][0]["evidence"]["stuck_s"] < 50  # by the demo's own threshold
    assert leftovers(scratch) == []


def test_a_port_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with run_server(port) as server:
            assert not server.url.endswith(f":{port}")
            with urllib.request.urlopen(f"{server.url}/healthz", timeout=60) as answer:
                assert answer.status == 200


def test_the_list_has_a_line_for_each_scenario():
    result = run("--list")
    assert result.returncode == 0
    assert [line.split()[0] for line in result.stdout.splitlines()] == list(SCENARIOS)


def test_an_unknown_scenario_is_one_clear_line():
    result = run("nonsense")
    assert result.returncode == 2
    assert result.stderr.splitlines() == [
        "rankwatch: there is no scenario 'nonsense'; see `rankwatch demo --list`"
    ]


def test_a_missing_torch_is_one_clear_line(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    result = run(env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "pip install torch" in line
