"""Starts cases, on the rig or on a GPU. It needs no package but pytest and NumPy."""

import contextlib
import re
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from tests.nccl.case import Case
from tests.nccl.launching import LaunchedJob, Launcher
from tests.nccl.observation import NcclObservation
from tests.nccl.pool import CrowdedError, Pool
from tests.support.hooks import built_hook
from tests.support.ports import free_port

_LOAD_OF_A_CORE = 12  # a process that mostly waits has a load of 1


class Runner(ABC):
    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        self._launchers: dict[str, Launcher] = {}
        self._lock = threading.Lock()
        self._pool = Pool(capacity)

    @abstractmethod
    def launcher_variables(self, level: str) -> Mapping[str, str]:
        """What must be set before torch is imported."""

    @abstractmethod
    def rank_variables(self, folder: Path, rank: int) -> Mapping[str, str]:
        """What the rank needs besides, such as where it reports."""

    @abstractmethod
    def observe(self, case: Case, job: LaunchedJob, outcome: NcclObservation) -> None:
        """Follow the job, and fill in its outcome."""

    def close(self) -> None:
        self._pool.close()
        for launcher in self._launchers.values():
            launcher.close()

    def submit(self, case: Case, hook: str) -> Future[NcclObservation]:
        """Run it when there is room."""
        if hook == "native":
            built_hook()  # now, since the compiler would disturb the jobs
        cores = case.cores + len(case.spinning) / 2
        load = case.world_size + 1 + cores * _LOAD_OF_A_CORE  # one for its agent
        return self._pool.submit(load, partial(self._run_in_pool, case, hook))

    def _run_in_pool(self, case: Case, hook: str, is_alone: bool) -> NcclObservation:
        """Other jobs on the same cores can really make one rank late, or the whole job slow."""
        outcome = self.run(case, hook)
        kinds = {kind for kind, _ in outcome.said} - {case.kind, case.earlier_kind}
        if kinds & {"straggler", "slowdown"} and not is_alone:
            raise CrowdedError
        return outcome

    def run(self, case: Case, hook: str) -> NcclObservation:
        with self.start(case, hook) as job:
            outcome = NcclObservation(hook=hook, folder=job.folder)
            self.observe(case, job, outcome)
        return outcome

    @contextlib.contextmanager
    def start(
        self, case: Case, hook: str | None, variables: Mapping[str, str] | None = None
    ) -> Iterator[LaunchedJob]:
        """Start it at once, unwatched if there is no hook. Its name is that of its folder."""
        if hook == "native":
            built_hook()
        stem = re.sub(r"\W+", "-", f"{case.name[:60]}-{hook or 'bare'}-")
        folder = Path(tempfile.mkdtemp(prefix=stem, dir=self._folder))
        shared = {
            "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}",
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
            "TORCH_FR_DUMP_TEMP_FILE": str(folder / "nccl_trace_rank_"),
            **({"RANKWATCH_JOB": folder.name, "RANKWATCH_HOOK": hook} if hook else {}),
            **(variables or {}),
        }
        ranks = [
            {**self.rank_variables(folder, rank), **shared, **case.variables_of(rank)}
            for rank in range(case.world_size)
        ]
        launcher = self._launcher(case.level)
        with launcher.start(folder, case.words, ranks, is_watched=hook is not None) as job:
            yield job

    def _launcher(self, level: str) -> Launcher:
        with self._lock:
            if level not in self._launchers:
                log = self._folder / f"launcher-{level}.log"
                self._launchers[level] = Launcher(log, self.launcher_variables(level))
            return self._launchers[level]
