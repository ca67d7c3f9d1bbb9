"""Real multi-process jobs for tests.

    with Job(tmp_path, watched(server.url, "name", forked(2, script))) as job:
        assert job.wait() == 0, job.output

Leaving the block kills whatever is left of the job.
"""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from tests.support.ports import free_port

Word = str | int | Path
RANKWATCH = (sys.executable, "-m", "rankwatch")
_MARK = "TEST_JOB_MARK"
_FORK_RANKS = Path(__file__).with_name("fork_ranks.py")


def unique_name(stem: str) -> str:
    return f"{stem}-{uuid.uuid4().hex[:8]}"


def torchrun(ranks: int, script: Word, *args: Word, flags: Sequence[Word] = ()) -> list[Word]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [*launcher, *address, *flags, script, *args]


def forked(ranks: int, script: Word, *args: Word) -> list[Word]:
    """Ranks forked from one `import torch`. The variable PRELOAD names more modules to share."""
    return [sys.executable, _FORK_RANKS, ranks, script, *args]


def watched(server_url: str, job: str, command: Sequence[Word], *flags: Word) -> list[Word]:
    return [*RANKWATCH, "run", "--server", server_url, "--job", job, *flags, "--", *command]


def with_word(processes: Iterable[psutil.Process], word: str) -> list[psutil.Process]:
    """Those that still run, and have this word in their command line."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in process.cmdline():
                found.append(process)
    return found


def job_environment(folder: Path) -> dict[str, str]:
    """Loopback only, nothing of an outer launcher, and every file of ours inside `folder`."""
    foreign = ("RANKWATCH_", "SLURM_", "TORCHELASTIC_", "MASTER_")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    (folder / "rings").mkdir(parents=True, exist_ok=True)
    return environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "RANKWATCH_CACHE_DIR": os.environ["RANKWATCH_CACHE_DIR"],
        "RANKWATCH_HOOK": os.environ["RANKWATCH_HOOK"],
        "RANKWATCH_RING_DIR": str(folder / "rings"),
        "RANKWATCH_SPOOL_DIR": str(folder / "rings"),
        "RANKWATCH_STRICT": "1",
        "XDG_DATA_HOME": str(folder / "data"),
    }


class Job:
    """A command that runs in `folder`, with stdout and stderr together in `output`."""

    def __init__(
        self, folder: Path, command: Sequence[Word], env: Mapping[str, Word] | None = None
    ) -> None:
        self.folder = folder
        self.rings = folder / "rings"
        self._mark = uuid.uuid4().hex
        self._log = folder / f"output-{self._mark[:8]}.txt"
        extra = {name: str(value) for name, value in (env or {}).items()}
        environ = job_environment(folder) | extra | {_MARK: self._mark}
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=environ,
                start_new_session=True,
            )

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        if os.environ["RANKWATCH_HOOK"] == "native":
            assert "cannot use the native hook" not in self.output

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def messages(self) -> list[str]:
        """What rankwatch itself said."""
        lines = self.output.splitlines()
        return [line.partition("rankwatch: ")[2] for line in lines if "rankwatch: " in line]

    def wait(self, timeout_s: float = 180) -> int:
        try:
            return self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the job did not end:\n{self.output}") from None

    def wait_for_output(self, text: str, count: int = 1, timeout_s: float = 180) -> str:
        deadline_s = time.monotonic() + timeout_s
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline_s
            if (output := self.output).count(text) >= count:
                return output
            assert not over, f"the job never printed {text!r}:\n{output}"
            time.sleep(0.05)

    def processes(self) -> list[psutil.Process]:
        """All that this job started and that still run, detached agents and servers too."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    found.append(process)
        return found

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        while left := self.processes():  # again, since one may have been starting another
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)


def run_to_end(folder: Path, command: Sequence[Word], env: Mapping[str, Word] | None = None) -> Job:
    """Run a job that must succeed."""
    with Job(folder, command, env) as job:
        assert job.wait() == 0, job.output
    return job
