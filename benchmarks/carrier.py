"""What the CPU barrier and the carrier cost.

    python benchmarks/carrier.py

Two ranks on loopback. Each figure is the median of several rounds, in microseconds.
"""

import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np

from rankwatch.collectives import cpu_barrier
from rankwatch.collectives.carrier import Carrier, Graph

ROUNDS = 9
MICRO_STEPS = 200


def median_us(action: Callable[[], object], calls: int) -> float:
    rounds = []
    for _ in range(ROUNDS):
        began_s = time.perf_counter()
        for _ in range(calls):
            action()
        rounds.append((time.perf_counter() - began_s) / calls * 1e6)
    return statistics.median(rounds)


def item_us(size_bytes: int, sink_rank: int) -> float:
    item = np.zeros(size_bytes, np.uint8)
    graph = Graph()
    graph.source("source", lambda _: item, micro_steps=MICRO_STEPS, rank=0)
    graph.sink("sink", len, rank=sink_rank)
    graph.connect("source", "sink")
    with Carrier(graph) as carrier:
        return median_us(carrier.run, 1) / MICRO_STEPS


def measure(rank: int, port: int) -> None:
    cpu_barrier.init(rank, 2, "127.0.0.1", port)
    figures = {
        "a barrier": median_us(cpu_barrier.barrier, 200),
        "an item within a rank": item_us(1024, 0),
        "1 KiB between ranks": item_us(1024, 1),
        "1 MiB between ranks": item_us(1 << 20, 1),
    }
    cpu_barrier.release()
    for name, figure in figures.items() if rank == 0 else ():
        print(f"{name:24}{figure:8.1f} us")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [multiprocessing.Process(target=measure, args=(rank, port)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
