"""`python -m tests.client.agent.hardware_ranks [GPU GPU]`: two ranks as in `ranks`, on those of
the rig's GPUs. On SIGUSR1, a rank takes memory until it is killed."""

import os
import signal
import sys
from dataclasses import asdict

from rankwatch.protocol.ring import GpuNote
from tests.client.agent.ranks import Rank
from tests.rig.health import bus_of, uuid_of


def take_memory(*_):
    _ = [b"x" * (16 << 20) for _ in range(64)]


def main():
    gpus = list(map(int, sys.argv[1:]))
    signal.signal(signal.SIGUSR1, take_memory)
    for number in range(2):
        if os.fork() == 0:
            rank = Rank(number, 2)
            for gpu in gpus[number : number + 1]:
                rank.recorder.writer.append_note("gpu", asdict(GpuNote(bus_of(gpu), uuid_of(gpu))))
            return rank.follow() if number else rank.lead()
    return os._exit(any([os.wait()[1] for _ in range(2)]))  # noqa: C419 (wait for both)


if __name__ == "__main__":
    main()
