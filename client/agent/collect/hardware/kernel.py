"""Reads the kernel's log from now on, for Xid errors and out-of-memory kills, and the cgroups."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from rankwatch.client.agent.collect.hardware.cgroup import Cgroups
from rankwatch.client.agent.collect.hardware.gpus import Gpus
from rankwatch.client.agent.collect.hardware.source import (
    Observation,
    RankView,
    Source,
    has_host_pids,
)
from rankwatch.protocol.kernel_log import parse_kernel_line

_RECORD_BYTES = 8192  # a read gives one record, and fails if that does not fit
_MAX_RECORDS = 4096  # in one reading


def open_kernel_log(root: str) -> int:
    """Opens it at its end, because older lines are not the job's. Raises OSError."""
    descriptor = os.open(os.path.join(root, "dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
    with contextlib.suppress(OSError):  # a container may have put something else there
        os.lseek(descriptor, 0, os.SEEK_END)
    return descriptor


class KernelSource(Source):
    """Both are one source, because the log tells whom a cgroup's kill has hit."""

    def __init__(self, gpus: Gpus, root: str) -> None:
        self._gpus = gpus
        self._cgroups = Cgroups(root)
        self._has_host_pids = has_host_pids(root)
        self._log: int | None = None
        with contextlib.suppress(OSError):
            self._log = open_kernel_log(root)

    def read(self, ranks: Sequence[RankView]) -> Iterator[Observation]:
        victims = set()
        for text in self._new_lines():
            if (line := parse_kernel_line(text)) is None:
                continue
            if line.xid is not None:
                yield self._gpus.xid(ranks, line.bus, line.instance, line.xid, text)
            elif self._has_host_pids:
                victims.add(line.pid)
                killed = [each.rank for each in ranks if each.pid == line.pid]
                yield Observation("kernel", f"pid {line.pid}", "oom_kill", text, killed)
        # These were killed too, but by someone else.
        others = {e.rank for e in ranks if victims and e.was_killed and e.pid not in victims}
        for each in self._cgroups.read(ranks):
            yield each._replace(ranks=[rank for rank in each.ranks if rank not in others])

    def close(self) -> None:
        if self._log is not None:
            os.close(self._log)

    def _new_lines(self) -> Iterator[str]:
        for _ in range(0 if self._log is None else _MAX_RECORDS):
            assert self._log is not None
            try:
                data = os.read(self._log, _RECORD_BYTES)
            except BrokenPipeError:  # records were overwritten; the next read goes on after them
                continue
            except OSError:
                return
            if not data:
                return
            for record in data.decode(errors="replace").splitlines():
                header, _, text = record.partition(";")
                priority = header.partition(",")[0]
                if priority.isdecimal() and int(priority) < 8:  # else a program wrote it
                    yield text
