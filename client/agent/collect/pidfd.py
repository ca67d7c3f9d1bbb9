"""Opens pidfds, which become readable when a process exits and can give its status."""

import ctypes

_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None)
early_descriptors: dict[int, int] = {}  # by pid, opened while the agent was loading


def open_pidfd(pid: int) -> int | None:
    """None if the process is gone or the kernel too old. Conda's Python lacks `os.pidfd_open`."""
    descriptor: int = _libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return descriptor if descriptor >= 0 else None


def signal_pidfd(descriptor: int, number: int) -> bool:
    """Signals the process, and never another that has its pid. False if it is gone."""
    arguments = (_SYS_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0)
    return bool(_libc.syscall(*map(ctypes.c_long, arguments)) == 0)
