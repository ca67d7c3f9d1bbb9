"""Joins a job in the way that its argument names, and does three all_reduces of 7 elements."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader


def communicate():
    for _ in range(3):
        dist.all_reduce(torch.ones(7))


def plain():
    dist.init_process_group("gloo")
    communicate()
    dist.destroy_process_group()


def spawned_rank(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    communicate()
    dist.destroy_process_group()


def spawn():
    mp.spawn(spawned_rank, args=(os.path.abspath("store"),), nprocs=2)


def init_then_spawn():
    import rankwatch

    before = dict(os.environ)
    rankwatch.init(server=sys.argv[2], job=sys.argv[3])
    assert dict(os.environ) == before
    spawn()


def init_before_and_after():
    import rankwatch

    early = os.environ["RANK"] == "0"
    if early:
        rankwatch.init(sys.argv[2], sys.argv[3])
    dist.init_process_group("gloo")
    dist.barrier()
    # Gloo's own counter counts these, so it would put the late rank out of step.
    dist.send(torch.ones(1), 1) if early else dist.recv(torch.ones(1), 0)
    dist.barrier()
    rankwatch.init(sys.argv[2], sys.argv[3])
    communicate()
    dist.destroy_process_group()


def restart():
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    rank = int(os.environ["RANK"])
    store = dist.FileStore(f"store-{attempt}", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    communicate()
    if attempt == "0" and rank == 1:
        raise ValueError("the first attempt fails")
    dist.barrier()
    dist.destroy_process_group()


def again():
    for world in range(2):
        path = os.path.abspath(f"store-{world}")
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
        communicate()
        dist.destroy_process_group()


def loaders():
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()} is pid {os.getpid()}.")
    for method in ("fork", "spawn")[: 2 - dist.get_rank()]:
        loader = DataLoader(range(4), num_workers=1, multiprocessing_context=method)
        assert len(list(loader)) == 4
    communicate()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
