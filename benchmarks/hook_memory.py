"""Whether a watched rank's memory stays flat, and whether it lets every tensor go.

    rankwatch run --hook native -- python benchmarks/hook_memory.py [--collectives 5000000]

One Gloo rank makes a new tensor for each call. Half the calls are synchronous, and the others are
waited on through the handle or its future.
"""

import argparse
import time
import weakref

import psutil
import torch
import torch.distributed as dist

from rankwatch.client import session

_READINGS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--collectives", type=int, default=5_000_000)
    collectives = parser.parse_args().collectives
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if session.current is None:
        raise SystemExit("run it under `rankwatch run`")
    alive: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
    resident_mb = []
    for number in range(1, collectives + 1):
        tensor = alive[number] = torch.zeros(1 + number % 5000)
        if number % 2:
            dist.all_reduce(tensor)
        elif number % 4:
            dist.all_reduce(tensor, async_op=True).wait()
        else:
            dist.all_reduce(tensor, async_op=True).get_future().wait()
        if number % max(collectives // _READINGS, 1) == 0:
            resident_mb.append(psutil.Process().memory_info().rss / 1e6)
    del tensor
    time.sleep(1)  # Gloo's threads let go a moment later, and so does the Python hook's poller
    print(f"{session.current.recorder.communications:,} collectives were recorded")
    print("MB after each tenth:", *(f"{each:.1f}" for each in resident_mb))
    print(f"tensors still alive: {len(alive)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
