"""Times the collectives library's all_reduce on Gloo against torch.distributed's own.

    torchrun --nproc-per-node 2 benchmarks/library.py

The two take turns in one job, so that the ratio holds on a busy machine.
"""

import statistics
import time

import numpy as np
import torch
import torch.distributed as dist

from rankwatch import collectives

ROUNDS = 9
CALLS_BY_ELEMENTS = {1: 200, 1 << 18: 30, 1 << 22: 4}


def seconds_a_call(all_reduce, data, calls):
    began_s = time.perf_counter()
    for _ in range(calls):
        all_reduce(data)
    return (time.perf_counter() - began_s) / calls


def main():
    dist.init_process_group("gloo")
    with collectives.init("gloo") as comm:
        for elements, calls in CALLS_BY_ELEMENTS.items():
            array = np.zeros(elements, np.float32)
            contenders = ((comm.all_reduce, array), (dist.all_reduce, torch.from_numpy(array)))
            rounds = [[seconds_a_call(*each, calls) for each in contenders] for _ in range(ROUNDS)]
            ours_s, theirs_s = map(statistics.median, zip(*rounds, strict=True))
            if comm.rank == 0:
                print(
                    f"{array.nbytes:>10,} bytes: library {ours_s * 1e6:,.0f} us, "
                    f"torch.distributed {theirs_s * 1e6:,.0f} us, ratio {ours_s / theirs_s:.2f}"
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
