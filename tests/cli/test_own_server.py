"""With no address named, every command uses its own user's server and no other."""

import os
import select
import signal
import socket
import sys
from urllib.parse import urlsplit

import pytest

from rankwatch.cli import local_server, remote
from rankwatch.cli.main import main
from rankwatch.cli.remote import RemoteError, get_json
from rankwatch.protocol.own_server import candidate_ports
from tests.cli.test_run_server import UNTIL_END, run_on, server_of, servers_of
from tests.cli.users import AS_OTHER, OTHER_UID, as_user, needs_root
from tests.support.jobs import Job, run_to_end
from tests.support.ports import free_port
from tests.support.server import ServerProcess, wait_until


def listen(port=0):
    return socket.create_server(("127.0.0.1", port))


def was_contacted(listener):
    return bool(select.select([listener], [], [], 0)[0])


@pytest.fixture
def theirs():
    with as_user(OTHER_UID):
        listener = listen()
    with listener:
        yield listener


@needs_root
def test_a_second_user_with_a_read_only_home_gets_a_server_and_finds_it_again(server, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    os.chown(scratch, OTHER_UID, OTHER_UID)
    env = {"TMPDIR": scratch}  # its home is in the test's folder, which only root can write
    with Job(tmp_path, AS_OTHER + run_on(server.port, ["sleep", 600]), env) as first:
        url = server_of(first)
        assert url != server.url
        assert first.messages[0].endswith(f"add --server {server.url}")
        with Job(tmp_path, AS_OTHER + run_on(server.port, ["true"]), env) as second:
            assert (second.wait(), server_of(second), servers_of(second)) == (0, url, [])
        with pytest.raises(RemoteError, match="only the user who started it"):
            get_json(url, "/api/v1/jobs", None, 60)  # not even root
        with as_user(OTHER_UID):
            assert get_json(url, "/api/v1/jobs")["jobs"] == []
    [folder] = scratch.glob("rankwatch-data-*")
    assert {each.stat().st_mode & 0o077 for each in [folder, *folder.iterdir()]} == {0}
    assert list(folder.glob("*.db-wal"))


@needs_root
def test_serve_and_status_meet_on_another_port_and_send_the_other_user_nothing(
    theirs, tmp_path, monkeypatch, capsys
):
    port = theirs.getsockname()[1]
    monkeypatch.setattr("rankwatch.client.rest.http.DEFAULT_PORT", port)
    assert main(["status", "--token", "s3cret"]) == 2
    program = (
        f"from rankwatch.cli import main, serve; serve.DEFAULT_PORT = {port}; main.main(['serve'])"
    )
    with Job(tmp_path, [sys.executable, "-c", program]) as serving:
        serving.wait_for_output("dashboard at")
        assert main(["status", "--token", "s3cret"]) == 0
    assert "No jobs yet" in capsys.readouterr().out
    assert not was_contacted(theirs)


@needs_root
def test_a_port_that_another_user_takes_later_gets_no_request(monkeypatch):
    monkeypatch.setattr("rankwatch.client.rest.http.DEFAULT_PORT", port := free_port())
    url = remote.default_server()
    assert urlsplit(url).port == port
    with as_user(OTHER_UID):
        theirs = listen(port)
    with theirs:
        with pytest.raises(RemoteError, match="the port is another user's"):
            get_json(url, "/api/v1/jobs", "s3cret", 1)
        assert not was_contacted(theirs)


@needs_root
def test_run_sends_another_user_nothing_even_on_its_spare_port(theirs, monkeypatch):
    monkeypatch.setattr(local_server, "LocalServer", lambda *arguments: "ours")
    port, spare, next_spare = candidate_ports(theirs.getsockname()[1], 0)[:3]
    with as_user(OTHER_UID):
        also_theirs = listen(spare)
    with also_theirs:
        url, started = local_server.find_or_start(port, {"token": "s3cret"}, print)
        assert (urlsplit(url).port, started) == (next_spare, "ours")
        assert not was_contacted(theirs)
        assert not was_contacted(also_theirs)


JOIN_WITH_DEFAULTS = """
import sys, time, numpy, rankwatch
from rankwatch import collectives
from rankwatch.client import settings
settings.DEFAULT_SERVER = sys.argv[1]
rankwatch.init(job="mine", token="s3cret")
communicator = collectives.init()
communicator.all_reduce(numpy.ones(1))
time.sleep(600)
"""


@needs_root
def test_init_reports_to_its_own_users_server_and_sends_the_other_nothing(theirs, tmp_path):
    port = theirs.getsockname()[1]
    command = [sys.executable, "-c", JOIN_WITH_DEFAULTS, f"http://127.0.0.1:{port}"]
    env = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with Job(tmp_path, command, env) as job:
        job.wait_for_output("the port is another user's")
        with ServerProcess(tmp_path, "--port", candidate_ports(port, 0)[1]) as ours:
            ours.wait_for_health("mine", bool)
    assert not was_contacted(theirs)


def test_a_port_that_never_answers_is_not_waited_for(tmp_path):
    with listen() as silent, Job(tmp_path, run_on(silent.getsockname()[1], UNTIL_END)) as job:
        url = server_of(job)
        assert urlsplit(url).port != silent.getsockname()[1]
        # The new server is still loading, so it too is silent. It is known by its process.
        assert server_of(run_to_end(tmp_path, run_on(silent.getsockname()[1], ["true"]))) == url


def test_a_suspended_server_is_left_alone_with_its_database(tmp_path):
    command = run_on(free_port(), UNTIL_END)
    with Job(tmp_path, command) as first:
        server_of(first)
        [suspended] = servers_of(first)
        suspended.send_signal(signal.SIGSTOP)
        wait_until(lambda: suspended.status() == "stopped")
        with Job(tmp_path, command) as second:
            assert server_of(second) != server_of(first)
            assert "is suspended" in second.messages[0]
            assert "--per-host" in servers_of(second)[0].cmdline()
