"""What watching adds to a PyTorch job, beside torch.profiler and TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python benchmarks/hook.py [--rounds 5]

One rank on Gloo, so that no peer's delay hides the cost. The ways take turns, each in a process of
its own. Figures are wall time: the median of the rounds, and their range.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from rankwatch.demo.serving import plain_environment, run_server

WAYS = ("bare", "rankwatch", "torch.profiler", "DETAIL")


def median_us(action: Callable[[], object], calls: int) -> float:
    times_us = []
    for _ in range(calls):
        began_s = time.perf_counter()
        action()
        times_us.append((time.perf_counter() - began_s) * 1e6)
    return statistics.median(times_us)


def be_the_rank(way: str) -> NoReturn:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
    model: torch.nn.Module = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs, small = torch.randn(128, 1024), torch.zeros(16)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    with torch.profiler.profile() if way == "torch.profiler" else contextlib.nullcontext():
        all_reduce_us = median_us(lambda: dist.all_reduce(small), 5000)
        times_us = {"all_reduce": all_reduce_us}
        if way != "DETAIL":  # under it, torch 2.13 crashes in DDP's constructor
            model = torch.nn.parallel.DistributedDataParallel(model)
            times_us["DDP step"] = median_us(step, 40)
        print(json.dumps(times_us))
    sys.stdout.flush()
    os._exit(0)  # the teardown is not what is measured


def measure(way: str, server: str) -> dict[str, float]:
    command, environment = [sys.executable, __file__, "--as", way], plain_environment()
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    if way == "rankwatch":
        command = [sys.executable, "-m", "rankwatch", "run", "--server", server, "--", *command]
    if way == "DETAIL":
        environment["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{way} ended with status {ended.returncode}\n{ended.stderr}")
    return json.loads(ended.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--as", dest="way", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.way:
        be_the_rank(args.way)
    with run_server() as server:
        rounds = [{way: measure(way, server.url) for way in WAYS} for _ in range(args.rounds)]
    for what in rounds[0]["bare"]:
        bare_us = statistics.median(each["bare"][what] for each in rounds)
        for way in (each for each in WAYS if what in rounds[0][each]):
            times_us = [each[way][what] for each in rounds]
            middle_us = statistics.median(times_us)
            print(
                f"{what:12}{way:16}{middle_us:9,.0f} us ({min(times_us):,.0f} to "
                f"{max(times_us):,.0f}), {middle_us / bare_us:.3f} times"
            )


if __name__ == "__main__":
    main()
