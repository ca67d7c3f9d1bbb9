"""Jobs that train a real model, under DDP or FSDP2, with a fault or without."""

import queue
import time
from collections.abc import Iterator

import torch
import torch._dynamo  # optimizers import it; here that happens once, not in every rank
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from rankwatch.demo.jobs.launcher import fault, launch


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1))


def batches(count: int) -> Iterator[torch.Tensor]:
    for _ in range(count):
        time.sleep(0.04)
        yield torch.randn(16, 32)


def fit(model: nn.Module, loader: Iterator[torch.Tensor]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, inputs in enumerate(loader, 1):
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def prefetched_batches(rank: int) -> Iterator[torch.Tensor]:
    yield from batches(85)
    if rank == 2:
        fault("rank 2 waits for a batch from a prefetcher that has died")
        yield queue.Queue[torch.Tensor]().get()
    yield from batches(85)


def stuck_loader(rank: int) -> None:
    dist.init_process_group("gloo")
    fit(DistributedDataParallel(network()), prefetched_batches(rank))
    dist.destroy_process_group()


def uneven_batches(rank: int) -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(network())
    fit(model, batches(18 if rank == 0 else 19))
    if rank == 0:
        fault("rank 0 has 18 batches, the others 19")
    dist.barrier()


class VisionLanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vision = nn.Linear(32, 32)
        self.language = network()
        self.batches_seen = 0

    def forward(self, inputs: torch.Tensor) -> object:
        self.batches_seen += 1
        if (dist.get_rank(), self.batches_seen) == (1, 6):
            fault("rank 1 has a text-only batch, and skips the vision encoder")
            return self.language(inputs)
        return self.language(self.vision(inputs))


def shard(model: nn.Module) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.children(), model]:
        fully_shard(module, mesh=mesh)
    return model


def text_only_batch(rank: int) -> None:
    dist.init_process_group("gloo")
    fit(shard(VisionLanguageModel()), batches(10))


def joined_inputs(rank: int) -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(network())
    with model.join():
        fit(model, batches(10 + 40 * rank))
    del model  # PyTorch can deadlock on the GIL when a DDP model outlives its Gloo group
    dist.destroy_process_group()


def compression_hook(rank: int) -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, fp16_compress_hook)
    fit(model, batches(80))
    del model
    dist.barrier()
    dist.destroy_process_group()


def sharded(rank: int) -> None:
    dist.init_process_group("gloo")
    fit(shard(network()), batches(60))
    dist.destroy_process_group()


if __name__ == "__main__":
    launch(globals())
