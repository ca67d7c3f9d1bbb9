"""What watching adds to a Paddle job: two ranks on Gloo, watched and not by turns in one run.

    GLOO_SOCKET_IFNAME=lo rankwatch run -- python benchmarks/paddle_overhead.py

Figures are the calling thread's CPU time, as the median of each side's rounds.
"""

import statistics
import time

import paddle
import paddle.distributed as dist

from rankwatch.client import session

ROUNDS = 15
CALLS = 100


def measure() -> None:
    dist.init_parallel_env()
    watched = session.current
    assert watched is not None, "start this under rankwatch run"
    layers = [paddle.nn.Linear(256, 256) for _ in range(4)]
    model = paddle.DataParallel(paddle.nn.Sequential(*layers))
    optimizer = paddle.optimizer.SGD(0.001, parameters=model.parameters())
    inputs, small = paddle.randn([64, 256]), paddle.zeros([16])

    def step() -> None:
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    for name, action in {"all_reduce": lambda: dist.all_reduce(small), "step": step}.items():
        rounds_us: list[list[float]] = [[], []]
        for turn in range(2 * ROUNDS):
            session.current = watched if turn % 2 else None  # the hooks then only pass through
            began_s = time.thread_time()
            for _ in range(CALLS):
                action()
            rounds_us[turn % 2].append((time.thread_time() - began_s) / CALLS * 1e6)
        off_us, on_us = map(statistics.median, rounds_us)
        if dist.get_rank() == 0:
            print(f"{name:12}{off_us:8.0f} us unwatched, {on_us - off_us:+.0f} us watched")


if __name__ == "__main__":
    dist.spawn(measure, nprocs=2, backend="gloo")
