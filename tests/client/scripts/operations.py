"""Three ranks issue every kind of operation, and write down the event that each should give."""

import gc
import json
import sys
import warnings
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import all_reduce as early_alias
from torch.overrides import TorchFunctionMode

warnings.simplefilter("ignore", FutureWarning)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
issued = {}
result = {"issued": issued}
OLD_TORCH = torch.__version__ < "2.10"  # hides reductions, and has no collectives on fake tensors


def section(name, ranks=None):
    """A group of its own, and a function that notes the event of the line before its call."""
    group = dist.new_group(ranks)
    rows = []
    if group is not dist.GroupMember.NON_GROUP_MEMBER:
        issued[name] = {"group": group.group_name, "events": rows}

    def expect(op, count=0, dtype="float32", **fields):
        caller = sys._getframe(1)
        site = f"operations.py:{caller.f_lineno - 1} in {caller.f_code.co_name}"
        row = {"op": op, "count": count, "site": site, "state": "completed", **fields}
        if count:
            row |= {"dtype": dtype, "bytes": count * getattr(torch, dtype).itemsize}
        if OLD_TORCH:
            row["reduction"] = None
        rows.append(row)

    return group, expect


def several(count):
    return [torch.ones(count) for _ in range(world)]


def collectives():
    g, expect = section("collectives")
    dist.all_reduce(torch.ones(2, 3), group=g)
    expect("all_reduce", 6, reduction="sum", shape=[2, 3], peer=None, members="0-2")
    early_alias(torch.ones(5, dtype=torch.int64), dist.ReduceOp.MAX, g)
    expect("all_reduce", 5, "int64", reduction="max")
    dist.all_reduce(torch.ones(1, dtype=torch.bfloat16), dist.ReduceOp.PRODUCT, g)
    expect("all_reduce", 1, "bfloat16", reduction="prod")
    dist.all_reduce_coalesced([torch.ones(2), torch.ones(3)], group=g)
    expect("all_reduce", 5)
    dist.broadcast(torch.ones(7, dtype=torch.uint8), 2, g)
    expect("broadcast", 7, "uint8", peer=2, reduction=None)
    dist.reduce(torch.ones(4), 1, dist.ReduceOp.MIN, g)
    expect("reduce", 4, peer=1, reduction="min")
    dist.all_gather(several(2), torch.ones(2), g)
    expect("all_gather", 2)
    dist.all_gather_into_tensor(torch.ones(4 * world), torch.ones(4), g)
    expect("all_gather", 4)
    dist.reduce_scatter(torch.ones(2), several(2), group=g)
    expect("reduce_scatter", 2 * world, reduction="sum")
    dist.reduce_scatter_tensor(torch.ones(3), torch.ones(3 * world), group=g)
    expect("reduce_scatter", 3 * world)
    dist.all_to_all_single(torch.ones(world), torch.ones(world), group=g)
    expect("all_to_all", world)
    received, sent = [each + 1 for each in range(world)], [rank + 1] * world
    dist.all_to_all_single(torch.ones(sum(received)), torch.ones(sum(sent)), received, sent, g)
    expect("all_to_all", sum(sent))
    dist.gather(torch.ones(2), several(2) if rank == 0 else None, 0, g)
    expect("gather", 2, peer=0)
    dist.scatter(torch.ones(2), several(2) if rank == 1 else None, 1, g)
    expect("scatter", 2, peer=1)
    dist.barrier(g)
    expect("barrier")
    dist.monitored_barrier(g)
    expect("monitored_barrier")
    dist.all_reduce(torch.ones(8), group=g, async_op=True).wait()
    expect("all_reduce", 8)
    dist.all_reduce(torch.ones(9), group=g, async_op=True).get_future().wait()
    expect("all_reduce", 9)
    g.allreduce([torch.ones(10)]).wait()
    expect("all_reduce", 10)


def point_to_point():
    g, expect = section("point_to_point", [1, 2])  # so that global and group ranks differ
    if rank == 1:
        dist.send(torch.ones(3), 2, g)
        expect("send", 3, peer=2, members="1,2")
        dist.isend(torch.ones(4), 2, g).wait()
        expect("send", 4, peer=2)
        dist.send(torch.ones(5), 2, g, tag=7)
        expect("send", 5, peer=2)
    if rank == 2:
        dist.recv(torch.ones(3), 1, g)
        expect("recv", 3, peer=1)
        dist.irecv(torch.ones(4), 1, g).wait()
        expect("recv", 4, peer=1)
        result["any_source"] = dist.recv(torch.ones(5), group=g, tag=7)
        expect("recv", 5, peer=None)
    if rank != 0:
        pair = [dist.P2POp(op, torch.ones(6), 3 - rank, g) for op in (dist.isend, dist.irecv)]
        works = dist.batch_isend_irecv(pair)
        expect("send", 6, peer=3 - rank), expect("recv", 6, peer=3 - rank)
        for work in works:
            work.wait()
        dist.broadcast(torch.ones(1), 2, g)
        expect("broadcast", 1, peer=2, seq=1)


class Spy(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(getattr(function, "__name__", function)))
        return function(*args, **(kwargs or {}))

    SITE = f"operations.py:{sys._getframe().f_lineno - 2} in __torch_function__"


def modes():
    g, expect = section("modes")
    values = result["values"] = {}
    with torch.inference_mode():
        dist.all_reduce(tensor := torch.ones(2), group=g)
        expect("all_reduce", 2)
        values["inference"] = tensor.tolist()
    dist.all_reduce(tensor := torch.eye(2).to_sparse(), group=g)
    expect("all_reduce", 4)
    values["sparse"] = tensor.to_dense().tolist()
    tensor = torch.ones(3)
    torch.set_default_device("meta")
    dist.all_reduce(tensor, group=g)
    expect("all_reduce", 3)
    torch.set_default_device(None)
    values["default_device"] = tensor.tolist()
    with Spy() as spy:
        dist.all_reduce(tensor, group=g)
        expect("all_reduce", 3, site=Spy.SITE)
        g.allreduce([tensor]).wait()
        expect("all_reduce", 3)
    values["function_mode"] = spy.seen
    if not OLD_TORCH:
        with FakeTensorMode():  # moves nothing, so there is no event
            dist.all_reduce(torch.ones(3), group=g)


def errors():
    g, _ = section("errors")
    failures = result["errors"] = []
    for bad_call in (
        lambda: dist.all_gather([torch.ones(1)], torch.ones(1), g),
        lambda: dist.all_gather_into_tensor(torch.ones(1), torch.ones(4), g),
        lambda: dist.broadcast(torch.ones(1), group_src=17, group=g),
        lambda: dist.all_reduce(torch.ones(1, dtype=torch.int16), group=g),
        lambda: dist.all_reduce("text", group=g),
    ):
        try:
            bad_call()
        except Exception as error:
            failures.append([type(error).__name__, str(error).splitlines()[0]])
    dist.all_reduce(torch.ones(11), group=g)


def lifetimes():
    g, _ = section("lifetimes")
    references = []
    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        tensor = torch.ones(4)
        references.append(weakref.ref(tensor))
        wait(dist.all_reduce(tensor, group=g, async_op=True))
    tensor = torch.ones(4)
    references.append(weakref.ref(tensor))
    dist.all_reduce(tensor, group=g, async_op=True)  # dropped
    tensor = torch.ones(4)
    references.append(weakref.ref(tensor))
    dist.all_reduce(tensor, group=g)
    del tensor
    for _ in range(300):  # Gloo's own threads let go a moment later
        gc.collect()
        result["tensors_alive"] = sum(each() is not None for each in references)
        dist.all_reduce(alive := torch.tensor(result["tensors_alive"]))
        if not alive:
            break


for part in (collectives, point_to_point, modes, errors, lifetimes):
    part()
dist.destroy_process_group()
Path(f"result-{rank}.json").write_text(json.dumps(result))
