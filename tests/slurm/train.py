"""`train.py [FAULT]`: a few steps on Gloo under any launcher. The last rank has the fault, once."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

NAMES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]
rank, size = next((int(os.environ[r]), int(os.environ[s])) for r, s in NAMES if r in os.environ)
# As many scripts do where no torchrun has.
os.environ.setdefault("MASTER_ADDR", "localhost")
os.environ.setdefault("MASTER_PORT", "29511")


def strike(fault):
    if sys.argv[1:] == [fault] and rank == size - 1 and not Path("struck").exists():
        Path("struck").touch()
        if fault == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(3600)


strike("absent")
dist.init_process_group("gloo", rank=rank, world_size=size)
for step in range(6):
    if step == 3:
        strike("asleep")
        strike("stopped")
    dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
print(f"rank {rank} has trained")
