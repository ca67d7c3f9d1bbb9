"""`rankwatch run` as a wrapper: status, signals and bad input."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.support.jobs import RANKWATCH, Job, job_environment, run_to_end, watched
from tests.support.server import wait_until

# Notes each SIGINT, and ends on SIGUSR1, which is passed on after them.
COUNT_INTERRUPTS = """
import pathlib, signal
awaited = {signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
senders = pathlib.Path("senders")
senders.touch()
while (received := signal.sigwaitinfo(awaited)).si_signo == signal.SIGINT:
    with senders.open("a") as file:
        print(received.si_pid, file=file)
"""


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_the_status_is_the_commands(server, tmp_path, script, status):
    with Job(tmp_path, watched(server.url, "a/b <c>", ["sh", "-c", script])) as job:
        assert job.wait() == status
    assert job.output == f"rankwatch: watching a/b <c> at {server.url}/jobs/a%2Fb%20%3Cc%3E\n"


def test_stdin_stdout_and_arguments_are_the_commands(server, tmp_path):
    command = watched(server.url, "idle", ["sh", "-c", 'cat; echo "$@"', "sh", "--", "--job", "x"])
    done = subprocess.run(
        command, input=b"in\n", capture_output=True, env=job_environment(tmp_path), check=True
    )
    assert done.stdout == b"in\n-- --job x\n"


def test_the_command_starts_with_ordinary_signals(server, tmp_path):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    bare = run_to_end(tmp_path, command).output
    under_run = run_to_end(tmp_path, watched(server.url, "idle", command)).output

    def standard(output):  # the C library keeps the next two signals for itself
        return [int(line.split()[1], 16) & 0x7FFFFFFF for line in output.splitlines()[-2:]]

    assert standard(under_run) == standard(bare)


def test_a_command_that_cannot_run_gets_the_shells_status(server, tmp_path):
    with Job(tmp_path, watched(server.url, "idle", ["no-such-program"])) as job:
        assert job.wait() == 127
    assert job.output == "rankwatch: 'no-such-program': command not found\n"
    (tmp_path / "data").touch()
    with Job(tmp_path, watched(server.url, "idle", ["./data"])) as job:
        assert job.wait() == 126
    assert job.messages[-1] == "cannot run './data': Permission denied"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "name a command"),
        (["--server", "ftp://x", "--", "true"], "the server's address"),
        (["--job", "a\nb", "--", "true"], "control characters"),
        (["--token", "a b", "--", "true"], "a token"),
        (["--hang-after", "-1", "--", "true"], "--hang-after"),
        (["--on-hang", "restart", "--", "true"], "--on-hang: must be report or kill"),
        (["--on-hang", "kill", "--kill-after", "0", "--", "true"], "--kill-after"),
        (["--port", "70000", "--", "true"], "--port"),
    ],
)
def test_bad_input_gets_a_clear_error(server, tmp_path, words, complaint):
    with Job(tmp_path, [*RANKWATCH, "run", *words], {"RANKWATCH_SERVER": server.url}) as job:
        assert job.wait() == 2
    assert complaint in job.output.splitlines()[-1]
    assert "Traceback" not in job.output


def test_a_servers_flag_is_not_ignored_in_silence(server, tmp_path):
    job = run_to_end(tmp_path, watched(server.url, "idle", ["true"], "--startup-after", 3))
    assert job.messages[1].startswith("ignoring --startup-after")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_signals_reach_the_command(server, tmp_path, number):
    program = (
        f"import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [{number}]); print('ready');"
        f"raise SystemExit(signal.sigwait([{number}]))"
    )
    with Job(tmp_path, watched(server.url, "idle", [sys.executable, "-c", program])) as job:
        job.wait_for_output("ready")
        job.process.send_signal(number)
        assert job.wait() == number


def test_a_terminals_ctrl_c_arrives_once(server, tmp_path):
    keyboard, terminal = pty.openpty()
    command = watched(server.url, "idle", [sys.executable, "-c", COUNT_INTERRUPTS])
    senders = tmp_path / "senders"
    with subprocess.Popen(
        ["setsid", "--ctty", *command], stdin=terminal, cwd=tmp_path, env=job_environment(tmp_path)
    ) as run:
        try:
            wait_until(senders.exists)
            run.send_signal(signal.SIGSTOP)  # so that a copy could not merge with the original
            os.write(keyboard, b"\x03")
            wait_until(senders.read_text)
        finally:
            run.send_signal(signal.SIGCONT)
            run.send_signal(signal.SIGUSR1)
        assert run.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)
    assert senders.read_text() == "0\n"  # from the kernel, and from nobody else
