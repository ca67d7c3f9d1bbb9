"""Runs one job of the zoo as a child process, and leaves nothing of it behind."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rankwatch.demo.catalog import FAULT_MARK, Scenario
from rankwatch.demo.processes import agents_under

FAULT_LINE = re.compile(rf"^{FAULT_MARK} ([0-9.]+) (.*)$", re.MULTILINE)
_STOP_LIMIT_S = 10.0
_AGENT_LIMIT_S = 5.0


@dataclass(frozen=True)
class RunningJob:
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def exited(self) -> bool:
        return self.process.poll() is not None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def fault_epoch_s(self) -> float | None:
        """When the job first said that its fault happens."""
        match = FAULT_LINE.search(self.output())
        return float(match[1]) if match else None


@contextlib.contextmanager
def run_job(
    scenario: Scenario,
    server: str | None,
    job: str = "",
    environment: Mapping[str, str] | None = None,
) -> Iterator[RunningJob]:
    """Start the job under `rankwatch run`, or unwatched if there is no server."""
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
            _stop(process, folder)


def _stop(process: subprocess.Popen[bytes], folder: Path) -> None:
    try:
        process.communicate(timeout=_STOP_LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    deadline_s = time.monotonic() + _AGENT_LIMIT_S
    while agents_under(folder) and time.monotonic() < deadline_s:
        _signal_agents(folder, signal.SIGKILL)  # it would linger to report an end that we caused
        time.sleep(0.02)


def _signal_agents(folder: Path, number: int) -> None:
    for pid in agents_under(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
