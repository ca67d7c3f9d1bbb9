"""Trains until the file `fail` appears. Then rank 1's GPU fails, as one that is lost does."""

import os
import time

import torch
import torch.distributed as dist

from tests.rig import controls

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
tensor = torch.ones(8).cuda()
while True:
    if rank == 1 and os.path.exists("fail"):
        controls.break_device(719)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    time.sleep(0.05)
