"""A small torchrun that forks its ranks, so that a job pays for `import torch` only once."""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from rankwatch.demo.catalog import FAULT_MARK

_POLL_S = 0.1  # as torchrun's
_PR_SET_PDEATHSIG = 1


def fault(text: str) -> None:
    """Say that the fault happens now. The benchmark measures from this line's time."""
    os.write(1, f"\n{FAULT_MARK} {time.time():.3f} {text}\n".encode())


def launch(script: Mapping[str, Any]) -> None:
    """Run the function of `script` that the command line names, once for each rank."""
    parser = argparse.ArgumentParser()
    parser.add_argument("function")
    parser.add_argument("world_size", type=int)
    parser.add_argument("--lifeline", action="store_true", help="end when standard input closes")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE=str(args.world_size),
        LOCAL_WORLD_SIZE=str(args.world_size),
        GLOO_SOCKET_IFNAME="lo",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    context = multiprocessing.get_context("fork")
    ranks: list[BaseProcess] = []
    try:
        for rank in range(args.world_size):
            process = context.Process(target=_rank, args=(script[args.function], rank, listener))
            process.start()
            ranks.append(process)
        # Made after the forks, because it starts a thread.
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        succeeded = _supervise(ranks, lifeline=args.lifeline)
        del store
    finally:
        _signal(ranks, signal.SIGKILL)
    sys.exit(0 if succeeded else 1)


def _rank(function: Callable[[int], None], rank: int, listener: socket.socket) -> None:
    listener.close()
    os.setpgid(0, 0)  # so that its DataLoader workers end with it
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    function(rank)


def _supervise(ranks: Sequence[BaseProcess], *, lifeline: bool) -> bool:
    """Wait for the ranks. When one fails, ask the others to end."""
    while not select.select([0] if lifeline else [], [], [], _POLL_S)[0]:
        codes = [process.exitcode for process in ranks]
        if None not in codes:
            return not any(codes)
        if any(codes):
            _signal(ranks, signal.SIGTERM)
    return False


def _signal(ranks: Sequence[BaseProcess], number: int) -> None:
    for process in ranks:
        if process.pid is not None and process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            os.kill(process.pid, number)  # it may not have made its group yet
