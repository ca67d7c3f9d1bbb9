"""Ends ranks' processes, and the workers that they started."""

import contextlib
import os
import signal
from collections.abc import Sequence

from rankwatch.client.agent.collect.pidfd import signal_pidfd
from rankwatch.client.agent.collect.process import WatchedProcess, children_of


def kill_processes(processes: Sequence[WatchedProcess]) -> set[int]:
    """Sends SIGKILL to those that still run, and returns their pids.

    SIGTERM would not do. A stopped rank does not get it, and a handler may block, save a broken
    checkpoint, or exit with status 0, after which no launcher restarts the job.
    """
    living = [each for each in processes if not each.check_exit()]
    workers = [pid for each in living for pid in _workers_of(each.pid)]
    killed = {each.pid for each in living if _kill(each)}
    for pid in set(workers) - killed:
        with contextlib.suppress(OSError):  # those that clean up after a rank ignore SIGTERM
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)
    return killed


def _kill(process: WatchedProcess) -> bool:
    if process.exit_descriptor is not None:
        return signal_pidfd(process.exit_descriptor, signal.SIGKILL)
    with contextlib.suppress(OSError):
        if not process.check_exit():  # it compares the start time, in case the pid is reused
            os.kill(process.pid, signal.SIGKILL)
            return True
    return False


def _workers_of(pid: int) -> list[int]:
    """The descendants in its process group. One that has left the group means to outlive it."""
    found = []
    for child in children_of(pid):
        with contextlib.suppress(OSError):
            if os.getpgid(child) == os.getpgid(pid):
                found += [child, *_workers_of(child)]
    return found
