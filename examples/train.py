"""A small DDP job on the CPU. It knows nothing of rankwatch:

rankwatch run -- torchrun --nproc-per-node 4 examples/train.py
rankwatch run -- torchrun --nproc-per-node 4 examples/train.py --stall-rank 2
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def load_batch(stalled: bool) -> tuple[torch.Tensor, torch.Tensor]:
    time.sleep(3600 if stalled else 0.05)  # stands for reading from storage
    inputs = torch.randn(64, 32)
    return inputs, inputs.sum(dim=1, keepdim=True).sin()


def main() -> None:
    parser = argparse.ArgumentParser(description="A small DDP job on the CPU.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--stall-rank", type=int, help="this rank's data stops coming")
    parser.add_argument("--stall-step", type=int, default=50)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

    for step in range(args.steps):
        inputs, targets = load_batch(rank == args.stall_rank and step == args.stall_step)
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            mean_loss = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean_loss)
            if rank == 0:
                print(f"step {step}: loss {mean_loss.item():.4f}", flush=True)

    del model  # PyTorch can deadlock when a DDP model outlives its Gloo group
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
