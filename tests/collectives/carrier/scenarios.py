"""`python scenarios.py NAME:RANKS...` forks all these jobs at once. None imports torch."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

from rankwatch.collectives import cpu_barrier
from rankwatch.collectives.carrier import Carrier, Graph
from rankwatch.collectives.errors import BarrierTimeout, CollectiveError
from tests.support.ports import free_port


def same(item):
    return item


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.2)  # site: stall


def descriptors_and_threads():
    sockets = [path for path in Path("/proc/self/fd").iterdir() if path.is_socket()]
    return len(sockets), threading.active_count()


def both_forms(rank):
    """Rank 0 is a second late, to a plain barrier and then to one in a graph."""
    ticks, waited_s, held = [], [], []
    done = threading.Event()

    def tick():
        while not done.wait(0.01):
            ticks.append(time.monotonic())

    threading.Thread(target=tick).start()
    cpu_barrier.init()
    graph = Graph()
    graph.source("nap", lambda _: time.sleep(rank == 0) or time.monotonic(), micro_steps=1)
    graph.barrier("meet")
    graph.sink("out", lambda arrived_s: [arrived_s, time.monotonic()])
    graph.connect("nap", "meet", "out")
    time.sleep(rank == 0)
    began_s = time.monotonic()
    cpu_barrier.barrier()  # site: barrier
    waited_s.append([began_s, time.monotonic()])
    done.set()
    with Carrier(graph) as carrier:
        waited_s += carrier.run()["out"]
    for _ in range(3):
        cpu_barrier.barrier()
        cpu_barrier.release()
        cpu_barrier.release()
        time.sleep(0.1)
        held.append(descriptors_and_threads())
        try:
            cpu_barrier.barrier()
        except CollectiveError:
            cpu_barrier.init()
    cpu_barrier.release()
    ticked = sum(waited_s[0][0] < each < waited_s[0][1] for each in ticks)
    return {"waited_s": waited_s, "ticked": ticked, "held": held, "torch": "torch" in sys.modules}


def retried(rank):
    cpu_barrier.init()
    cpu_barrier.barrier()
    if rank == 2:
        wait_for_file("go-on-retried")
    absent = set()
    while True:
        try:
            cpu_barrier.barrier(timeout=0.5)
            break
        except BarrierTimeout as error:
            absent.update(error.absent)
    cpu_barrier.barrier()
    cpu_barrier.release()
    return sorted(absent)


def given_up(rank):
    cpu_barrier.init()
    cpu_barrier.barrier()
    if rank == 1:
        wait_for_file("go-on-given_up")
    cpu_barrier.barrier(timeout=30 if rank == 2 else 1.5)  # so rank 0, which serves it, exits first


def round_trip(work=lambda stage, item: item, on_stop=lambda name: None, micro_steps=4):
    """Down three ranks and back, as a pipeline's passes go."""
    graph = Graph()
    graph.source("in", lambda index: np.full(3, index, "float32"), micro_steps=micro_steps, rank=0)
    for stage in range(3):
        down, up = f"down{stage}", f"up{stage}"
        graph.compute(
            down,
            lambda item, stage=stage: work(stage, item + 1),
            rank=stage,
            on_stop=lambda name=down: on_stop(name),
        )
        (graph.compute if stage else graph.sink)(
            up, lambda *items: sum(items), rank=stage, on_stop=lambda name=up: on_stop(name)
        )
        graph.connect(down, up, capacity=3 - stage)
    graph.connect("in", "down0", "down1", "down2")
    graph.connect("up2", "up1", "up0")
    return graph


def pipeline(rank):
    def note(text):
        with open("pipeline.log", "a") as log:
            print(text, file=log)

    graph = round_trip(on_stop=note)
    graph.sink("slow", lambda _: time.sleep(0.05) or time.monotonic(), rank=2)
    graph.connect("down0", "slow", capacity=4)
    steps = []
    with Carrier(graph) as carrier:
        for _ in range(2):
            results = carrier.run()
            sums = [each.tolist() for each in results.get("up0", [])]
            steps.append({"sums": sums, "slow_s": results.get("slow"), "ended_s": time.monotonic()})
    return steps


def stalled_stage(rank):
    def work(stage, item):
        if stage == 2 and item[0] == 5:
            wait_for_file("go-on-stalled_stage")
        return item

    with Carrier(round_trip(work, micro_steps=8)) as carrier:
        carrier.run()


def failing_stage(rank):
    def work(stage, item):
        return {}["key"] if stage == 1 and item[0] == 4 else item

    with Carrier(round_trip(work)) as carrier:
        carrier.run()


def killed_stage(rank):
    def work(stage, item):
        return os.kill(os.getpid(), signal.SIGKILL) if stage == 2 else item

    with Carrier(round_trip(work)) as carrier:
        carrier.run()


def timeouts(rank):
    """What rank 0 is told, in carriers that go wrong in turn."""
    messages, made = [], []
    cpu_barrier.init()
    for case, (producer, consumer) in enumerate([(0, 1), (1, 0), (1, 0), (0, 1)]):
        graph = Graph()
        graph.source("a", made.append, micro_steps=9 + rank * (case == 3), rank=producer)
        graph.sink("b", same, rank=consumer)
        graph.connect("a", "b", capacity=3)
        try:
            with Carrier(graph) as carrier:
                if rank == 0:
                    carrier.run(timeout=0.2 if case < 2 else 60)
                elif case < 2:
                    cpu_barrier.barrier()
        except (CollectiveError, ValueError) as error:
            messages.append(str(error))
        if rank == 0 and case < 2:
            cpu_barrier.barrier()
    cpu_barrier.barrier()
    return {"messages": messages, "made": len(made)}


def newcomer(rank):
    """Only rank 0 has used a barrier and a carrier before. It runs unwatched."""
    del os.environ["RANKWATCH_SERVER"]
    graph = Graph()
    graph.source("in", same, micro_steps=2)
    graph.sink("out", same)
    graph.connect("in", "out")
    for world_size in (1, 2)[rank:]:
        cpu_barrier.init(world_size=world_size, timeout=60)
        cpu_barrier.barrier()
        with Carrier(graph, timeout=60) as carrier:
            results = carrier.run()
        cpu_barrier.release()
    return results


def main():
    prefix = os.environ["RANKWATCH_JOB"]
    jobs = [argument.split(":") for argument in sys.argv[1:]]
    for name, size in jobs:
        port = str(free_port())
        for rank in range(int(size)):
            if os.fork() == 0:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=size)
                os.environ.update(RANK=str(rank), RANKWATCH_JOB=f"{prefix}-{name}")
                result = None
                try:
                    result = globals()[name](rank)
                except Exception as error:
                    result = f"{type(error).__name__}: {error}"
                    raise
                finally:
                    Path(f"{name}-{rank}.part").write_text(json.dumps(result))
                    os.rename(f"{name}-{rank}.part", f"{name}-{rank}.json")
                return
    for _, size in jobs:
        for _ in range(int(size)):
            os.wait()


if __name__ == "__main__":
    main()
