"""Starts and stops the processes of the demo: a job of the zoo, its agents, and a server."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwatch.cli.local_server import LocalServer, listen
from rankwatch.demo.catalog import FAULT_MARK, HANG_AFTER_S, STARTUP_AFTER_S, Scenario
from rankwatch.protocol.own_server import LOOPBACK

FAULT_LINE = re.compile(rf"^{FAULT_MARK} ([0-9.]+) (.*)$", re.MULTILINE)
_AGENT_LIMIT_S = 5.0
_STOP_LIMIT_S = 10.0


def agents_under(folder: Path) -> list[int]:
    """The pids of the agents whose ring folder is `folder`, or lies inside it.

    Agents detach, so they cannot be found among a job's children.
    """
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = os.fsdecode((entry / "cmdline").read_bytes()).rstrip("\0").split("\0")
            if words[-2:-1] == ["rankwatch-agent"] and Path(words[-1]).is_relative_to(folder):
                pids.append(int(entry.name))
    return pids


@dataclass(frozen=True)
class RunningJob:
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def exited(self) -> bool:
        return self.process.poll() is not None

    def output(self) -> str:
        return self.log.read_text(errors="replace")


@contextlib.contextmanager
def run_job(
    scenario: Scenario,
    server: str | None,
    job: str = "",
    environment: Mapping[str, str] | None = None,
    *,
    reports_end: bool = False,
) -> Iterator[RunningJob]:
    """Start the job under `rankwatch run`, or unwatched if there is no server.

    With `reports_end`, its agents get time to report that it was ended. A server that outlives
    the demo would otherwise list it as hung.
    """
    command = [sys.executable, str(scenario.script), scenario.function, str(scenario.world_size)]
    if server is not None:
        watcher = ["-m", "rankwatch", "run", "--server", server, "--job", job or scenario.name]
        command = [sys.executable, *watcher, "--", *command]
    with tempfile.TemporaryDirectory(prefix="rankwatch-zoo-") as name:
        folder = Path(name)
        log = folder / "output"
        ours = {"RANKWATCH_RING_DIR": name, "TMPDIR": name, "OMP_NUM_THREADS": "1"}
        with log.open("ab") as output:
            # The launcher ends with its standard input, so not even our SIGKILL orphans a rank.
            process = subprocess.Popen(
                [*command, "--lifeline"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**(os.environ if environment is None else environment), **ours},
                start_new_session=True,
            )
        try:
            yield RunningJob(process, log)
        finally:
            _wait_or_kill(process)
            if reports_end:
                _await_agents(folder, None)
            _await_agents(folder, signal.SIGKILL)  # they would linger to report this end


def _await_agents(folder: Path, number: int | None) -> None:
    """Wait a while for the agents to end, sending them a signal if one is given."""
    deadline_s = time.monotonic() + _AGENT_LIMIT_S
    while agents_under(folder) and time.monotonic() < deadline_s:
        if number is not None:
            signal_agents(folder, number)
        time.sleep(0.02)


def _wait_or_kill(process: subprocess.Popen[bytes]) -> None:
    try:
        process.communicate(timeout=_STOP_LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def signal_agents(folder: Path, number: int) -> None:
    for pid in agents_under(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def plain_environment() -> dict[str, str]:
    """Our environment, without the settings that are meant for the user's real server and jobs."""
    return {
        name: text
        for name, text in os.environ.items()
        if not name.startswith("RANKWATCH_") or name in ("RANKWATCH_CACHE_DIR", "RANKWATCH_HOOK")
    }


@contextlib.contextmanager
def run_server(preferred_port: int = 0) -> Iterator[LocalServer]:
    """Serve on the port, or on a free one, with a database that is thrown away."""
    listener = listen(preferred_port) or socket.create_server((LOOPBACK, 0))
    with tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as folder:
        limits = {"hang_after": str(HANG_AFTER_S), "startup_after": str(STARTUP_AFTER_S)}
        settings = limits | {"db": f"{folder}/demo.db"}
        with listener:
            server = LocalServer(listener, settings, False, plain_environment())
        try:
            yield server
        finally:
            server.process.terminate()
            _wait_or_kill(server.process)
