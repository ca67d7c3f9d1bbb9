"""The ranks of test_nccl_groups.py, on the backend that behaves as NCCL does."""

import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from rankwatch.client.cuda import trace
from tests.standin.gpu import stand_in_for_torch
from tests.support.plays import perform, sleep_for_ever, wait_for_cue

torch.set_num_threads(1)
KEPT = []  # the stand-in's kernels run later, and it has no allocator that knows of streams


def ones(count=1):
    KEPT.append(torch.ones(count))
    return KEPT[-1]


def connected():
    gpu = stand_in_for_torch()
    dist.all_reduce(ones())
    gpu.synchronize()
    return gpu


def settle():
    while trace.shared().events_in_use:
        time.sleep(0.01)


def batch(*messages):
    return dist.batch_isend_irecv([dist.P2POp(call, ones(), peer) for call, peer in messages])


def healthy(rank):
    gpu = connected()
    gpu.work(300 + 300 * rank)
    total = ones(2)
    assert dist.all_reduce(total) is None
    dist.all_reduce(ones(3), async_op=True).wait()
    gpu.synchronize()
    unwaited = dist.all_reduce(ones(4), async_op=True)
    settle()
    unwaited.wait()
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(torch.ones(4)[::2])
    (dist.send if rank == 0 else dist.recv)(ones(5), 1 - rank)
    for work in batch((dist.isend, 1 - rank), (dist.irecv, 1 - rank)):
        work.wait()
    dist.barrier()
    settle()
    return total.tolist()


def ddp(rank):
    stand_in_for_torch()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    model(torch.full((1, 4), float(rank))).sum().backward()
    settle()
    KEPT.append(model)
    return model.module.weight.grad.tolist()


def frees_tensors(rank):
    gpu = connected()
    gpu.hold()
    work = dist.all_reduce(ones(), async_op=True)
    work.wait()
    reference = weakref.ref(work)
    del work
    is_freed = reference() is None
    gpu.let_go()
    settle()
    return is_freed


def captured(rank):
    gpu = connected()
    stream, total = gpu.new_stream(), ones()
    gpu.hold()
    dist.all_reduce(ones())  # which the poller asks about all through the capture
    with gpu.capture(stream):
        dist.all_reduce(total)
        time.sleep(0.2)
    gpu.let_go()
    gpu.synchronize()
    gpu.replay(stream)
    gpu.synchronize(stream)
    settle()
    return total.item()


def withheld(rank):
    gpu = connected()
    if rank == 1:
        wait_for_cue("go on")
    for _ in range(40):  # the host runs far ahead
        dist.all_reduce(ones())
    gpu.synchronize()
    settle()


def frozen_device(rank):
    gpu = connected()
    if rank == 1:
        gpu.hold()
    dist.all_reduce(ones(), async_op=True).wait()
    sleep_for_ever()


def stalled_pipeline(rank):
    gpu = connected()
    if rank == 0:
        dist.recv(ones(), 1)
        dist.recv(ones(), 1)
    elif rank == 1:
        KEPT.append(batch((dist.isend, 0), (dist.irecv, 2)))
    gpu.synchronize()
    sleep_for_ever()


def aborted(rank):
    gpu = connected()
    if rank == 0:
        dist.all_reduce(ones())
        time.sleep(0.2)
        assert gpu.aborts() == 0
        dist.group.WORLD.abort()
        gpu.synchronize()
        settle()
    else:
        sleep_for_ever()


def asynchronous_error(rank):
    gpu = connected()
    if rank == 0:
        dist.all_reduce(ones())
        gpu.report_async_error(6)
        settle()
        return gpu.aborts()
    return sleep_for_ever()


def turned_off(rank):
    os.environ["RANKWATCH_GPU_TRACE"] = "off"
    connected()


if __name__ == "__main__":
    perform(globals())
