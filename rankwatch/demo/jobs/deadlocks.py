"""Ranks whose waits form a cycle."""

import torch
import torch.distributed as dist

from rankwatch.demo.jobs.launcher import fault, launch
from rankwatch.demo.jobs.steps import train


def both_send(rank: int) -> None:
    dist.init_process_group("gloo")
    train(5)
    fault("both ranks send before they receive")
    dist.send(torch.ones(1024), dst=1 - rank)
    dist.recv(torch.empty(1024), src=1 - rank)


def receive_ring(rank: int) -> None:
    dist.init_process_group("gloo")
    train(5)
    fault("ranks 1 to 3 each receive from a neighbour before they send")
    if rank > 0:
        dist.recv(torch.empty(64), src=(rank - 2) % 3 + 1)
        dist.send(torch.ones(64), dst=rank % 3 + 1)
    dist.barrier()


def swapped_groups(rank: int) -> None:
    dist.init_process_group("gloo")
    weights, statistics = dist.new_group(), dist.new_group()
    train(5, weights, statistics)
    if rank == 2:
        fault("rank 2 uses two groups in the other order")
        dist.all_reduce(torch.ones(8), group=statistics)
        dist.all_reduce(torch.ones(512), group=weights)
    else:
        dist.all_reduce(torch.ones(512), group=weights)
        dist.all_reduce(torch.ones(8), group=statistics)


def early_end_of_sequence(rank: int) -> None:
    dist.init_process_group("gloo")
    shards = dist.new_group()
    for token in range(64):
        if (rank, token) == (3, 41):
            fault("rank 3 meets end-of-sequence first, and leaves the decode loop")
            break
        dist.all_reduce(torch.ones(128), group=shards)
    dist.barrier()


def skipped_new_group(rank: int) -> None:
    dist.init_process_group("gloo")
    train(5)
    if rank == 1:
        fault("rank 1 does not call new_group")
    else:
        dist.new_group([0, 1, 2])
    train(5)


if __name__ == "__main__":
    launch(globals())
