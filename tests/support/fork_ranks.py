"""A cheap launcher: `python fork_ranks.py RANKS SCRIPT [ARG...]` imports torch once, then forks.

Each rank gets plain RANK and WORLD_SIZE, and ends as a script does. A rank that fails takes no
other with it. The exit status is that of the first to fail.
"""

import gc
import os
import runpy
import sys

import torch
import torch.distributed
from ports import free_port  # beside this script


def main() -> None:
    world_size = int(sys.argv[1])
    sys.argv = sys.argv[2:]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    torch.set_num_threads(1)
    for module in os.environ.get("PRELOAD", "").split():
        __import__(module)
    os.environ.setdefault("MASTER_PORT", str(free_port()))
    os.environ.update(MASTER_ADDR="127.0.0.1", WORLD_SIZE=str(world_size))
    gc.freeze()  # or each rank's exit walks, and so copies, all of torch
    for rank in range(world_size):
        if os.fork() == 0:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            runpy.run_path(sys.argv[0], run_name="__main__")
            return
    codes = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(world_size)]
    os._exit(next((code if code > 0 else 128 - code for code in codes if code), 0))


if __name__ == "__main__":
    main()
