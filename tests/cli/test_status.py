"""`rankwatch status`, against a real server whose verdicts were saved beforehand."""

import json
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from rankwatch.cli.main import main
from rankwatch.cli.status import Watchdog
from rankwatch.protocol.metadata import Ending
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis.findings import Finding, Record, Verdict
from rankwatch.server.store import Store
from tests.support.batches import Host, deliver, heartbeat, lane, monotonic_us, open_event
from tests.support.server import ServerProcess, clean_environment, wait_until

EXIT_STATUS = {
    "healthy": 0,
    "starting": 0,
    "finished": 0,
    "degraded": 1,
    "hung": 3,
    "failed": 3,
    "unknown": 4,
}
CULPRIT = {
    "rank": 3,
    "host": "node-a",
    "pid": 1003,
    "state": "holding_gil",
    "site": "train.py:9 in load",
    "stack": ["train.py:20 in main", "train.py:9 in load"],
    "error": {"type": "OSError", "message": "\x1b[2Jdisk\nmore"},
}
STALL = Finding(
    kind="stall",
    culprits=[3],
    waiting=[0, 1, 2],
    summary="Rank 3 is stuck.",
    advice="Look at load.",
    evidence={"ranks": [CULPRIT]},
)
BUSY = Finding(kind="busy", culprits=[0], summary="Rank 0 was busy.", advice="")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("status"))
    records = [
        Record(id=2, finding=STALL, opened_us=3),
        Record(id=1, finding=BUSY, opened_us=1, closed_us=2),
    ]
    with closing(Store.open(str(server.db))) as store:
        for job_id, status in enumerate(EXIT_STATUS, 1):
            deliver(
                store, Host(f"a/{status}", range(4)).batch(heartbeats=[heartbeat(0, lost_ring=2)])
            )
            verdict = Verdict(status=status, records=records * (status == "hung"))
            store.save_verdict(job_id, verdict, 1, settle=True)
    with server:
        yield server.url


@pytest.mark.parametrize(("status", "code"), EXIT_STATUS.items())
def test_the_exit_status_tells_the_health(url, capsys, status, code):
    assert main(["status", f"a/{status}", "--server", url, "--json"]) == code
    assert json.loads(capsys.readouterr().out)["status"] == status


def test_the_report_names_the_culprit_and_cannot_drive_the_terminal(url, capsys):
    main(["status", "a/hung", "--server", url])
    assert capsys.readouterr().out.splitlines() == [
        "a/hung: hung (4 ranks)",
        "  dropped events: 2 (ring_full 2)",
        "",
        "stall: Rank 3 is stuck.",
        "  culprits: 3",
        "  waiting: 0-2",
        "  rank 3 on node-a, pid 1003: holding gil at train.py:9 in load",
        r"      OSError: \x1b[2Jdisk",
        "      train.py:20 in main",
        "      train.py:9 in load",
        "  advice: Look at load.",
        f"  link: {url}/jobs/a%2Fhung?attempt=1&finding=2",
        "",
        "Earlier findings (1):",
        "  busy: Rank 0 was busy.",
    ]


def test_without_a_job_it_lists_them_with_no_package_installed(url):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'numpy', 'sqlalchemy']));"
        "from rankwatch.cli.main import main; sys.exit(main(['status']))"
    )
    environment = clean_environment(RANKWATCH_SERVER=url)
    lines = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "a/hung      hung          4  Rank 3 is stuck." in lines.splitlines()
    assert len(lines.splitlines()) == 1 + len(EXIT_STATUS)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("nobody --server {url}", "no job is named 'nobody'"),
        ("a/hung --attempt 2 --server {url}", "has no attempt 2"),
        (".. --server {url}", "cannot be named"),
        ("--attempt 2 --server {url}", "needs a JOB"),
        ("--server {url}/jobs", "not a rankwatch server"),
        ("--server ftp://127.0.0.1", "--server: the server's address must look like"),
        ("--server 127.0.0.1:{closed}", "no server answers at"),
    ],
)
def test_an_error_is_one_line_and_status_2(url, capsys, arguments, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        given = arguments.format(url=url, closed=closed.getsockname()[1])
        assert main(["status", *given.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_all_pages_of_the_list_are_read_and_trouble_comes_first(url, capsys, monkeypatch):
    monkeypatch.setattr("rankwatch.client.rest.api._PAGE_ITEMS", 2)
    assert main(["status", "--server", url, "--json"]) == 0
    statuses = [job["status"] for job in json.loads(capsys.readouterr().out)["jobs"]]
    assert (sorted(statuses), statuses[0]) == (sorted(EXIT_STATUS), "hung")


def test_watch_waits_for_a_job_and_prints_each_change_until_it_ends(server):
    host, since_us = Host(), monotonic_us()
    words = [sys.executable, "-m", "rankwatch", "status", host.job, "--server", server.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*words, "--watch", "--json"], **pipes) as watch,
        subprocess.Popen([*words, "--watch", "--hung-for", "1"], **pipes) as watchdog,
    ):
        try:
            assert "waiting: no job is named" in watch.stderr.readline()

            def report_hang():
                lanes = [lane(0, 1, 0), lane(1, 0, 0)]
                host.send(server, lanes=lanes, open=[open_event(0, 1, since_us)])
                return watchdog.poll()

            assert wait_until(report_hang) == 3
            assert "stall: Rank 1" in watchdog.stdout.read()
            assert watch.poll() is None
            now_us = monotonic_us()
            host.send(
                server,
                metadata=[Ending(rank, now_us, exited_us=now_us, code=0) for rank in (0, 1)],
                heartbeats=[heartbeat(rank, activity=Activity.ENDED) for rank in (0, 1)],
                lanes=[lane(0, 1, 1), lane(1, 1, 1)],
            )
            lines, complaints = watch.communicate(timeout=60)
        finally:
            watch.kill()
            watchdog.kill()
    statuses = [json.loads(line)["status"] for line in lines.splitlines()]
    assert (statuses.count("hung"), statuses[-1]) == (1, "finished")
    assert (watch.returncode, complaints) == (0, "")


@pytest.mark.parametrize(
    ("reports", "ends"),
    [
        ("1 hung 0, 1 hung 9, 1 hung 10", True),
        ("1 hung 0, 1 failed 10", True),  # a rank has died, and the others still wait
        ("1 hung 0, 1 healthy 8, 1 hung 9, 1 hung 18", False),
        ("1 failed 0, 1 failed 0, 2 starting 90, 2 healthy 99", False),  # requeued
        ("1 failed 0, 2 hung 90, 2 hung 99", False),
        ("1 finished 0, 1 finished 0, 2 healthy 90", False),  # an earlier job of that name
        ("1 healthy 0, 1 degraded 50, 1 unknown 99", False),
        ("1 healthy 0, 1 finished 1", True),
    ],
)
def test_the_watchdog_ends_only_for_the_job_that_is_running(reports, ends):
    watchdog, answers = Watchdog(10), []
    for attempt, status, second in map(str.split, reports.split(",")):
        health = {"attempt": attempt, "status": status, "updated_us": int(second) * 10**6}
        answers.append(watchdog.is_done(health | {"findings": [{"id": 1}]}))
    assert answers == [False] * (len(answers) - 1) + [ends]
