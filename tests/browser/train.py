"""DDP training, in which rank 2 waits for its data for as long as a file `stall` exists."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn


def load_batch(step):
    time.sleep(0.15)
    while step > 2 and dist.get_rank() == 2 and os.path.exists("stall"):
        time.sleep(1)
    return torch.randn(64, 512)


def main():
    dist.init_process_group("gloo")
    layers = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10_000):
        batch = load_batch(step)
        loss = (model(batch) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_gather([torch.empty(()) for _ in range(dist.get_world_size())], loss.detach())
        if dist.get_rank() == 0:
            print(f"step {step} done")


if __name__ == "__main__":
    main()
