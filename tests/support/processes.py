"""The state of processes that a test cannot reap, since they are not its children."""

import psutil


def is_running(pid: int) -> bool:
    """Whether any of its threads is left. Those of a zombie can still hold its sockets."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
