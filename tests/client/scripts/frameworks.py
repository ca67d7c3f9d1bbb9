"""Two ranks train under each of PyTorch's parallelisms, each in a group of its own."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import rankwatch

STEPS = 4
dist.init_process_group("gloo")
rank = dist.get_rank()
result = {}


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def train(model, step_optimizer=lambda optimizer: optimizer.step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    update = step_optimizer(optimizer)
    losses = []
    for _ in range(STEPS):
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    return {"losses": losses}


def ddp(group):
    return train(nn.parallel.DistributedDataParallel(network(), process_group=group))


def fsdp(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model)


def dtensor(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    partial = DTensor.from_local(torch.randn(4, 2), mesh, [Partial()])
    summed = partial.redistribute(mesh, [Replicate()]).to_local()
    whole = partial.redistribute(mesh, [Shard(0)]).full_tensor()
    return {"losses": [summed.sum().item().hex(), whole.sum().item().hex()]}


def compiled_optimizer(group):
    counter = CompileCounterWithBackend("eager")
    model = nn.parallel.DistributedDataParallel(network(), process_group=group)
    outcome = train(model, lambda optimizer: torch.compile(optimizer.step, backend=counter))
    return outcome | {"compilations": counter.frame_count}


def compiled(group):
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True)
    def function(x):
        rankwatch.step()
        with rankwatch.span("inside"):
            x = functional.all_reduce(x.sin(), "sum", group).cos()
        dist.all_reduce(x, group=group)
        return x.sum()

    losses = [function(torch.randn(5)).item().hex() for _ in range(STEPS)]
    return {"losses": losses, "compilations": counter.frame_count}


def graph_break(group):
    counter = CompileCounterWithBackend("eager")

    @torch.compile(backend=counter)
    def function(x):
        x = x.sin()
        work = dist.all_reduce(x, group=group, async_op=True)
        work.wait()
        return x.cos().sum()

    losses = [function(torch.randn(5)).item().hex() for _ in range(STEPS)]
    return {"losses": losses, "compilations": counter.frame_count}


def pipeline(group):
    stage = PipelineStage(network(), rank, 2, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    losses = []
    for _ in range(2):
        if rank == 0:
            schedule.step(torch.randn(12, 8))
        else:
            schedule.step(target=torch.randn(12, 8), losses=losses)
    return {"losses": [loss.item().hex() for loss in losses]}


def marked(group):
    for _ in range(STEPS):
        rankwatch.step()
        with rankwatch.span("<b>sum</b>"):
            dist.all_reduce(torch.ones(1), group=group)
    return {"losses": []}


for part in (ddp, fsdp, dtensor, compiled_optimizer, compiled, graph_break, pipeline, marked):
    torch.manual_seed(rank)
    group = dist.new_group()
    result[part.__name__] = part(group) | {"group": group.group_name}
    # Gloo's own count of all that it was asked to do, sends and receives included.
    result[part.__name__]["issued"] = group._get_sequence_number_for_group()
dist.barrier()
Path(f"result-{rank}.json").write_text(json.dumps(result))
