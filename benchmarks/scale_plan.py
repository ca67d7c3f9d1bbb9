"""The load of scale.py: a large job with planted faults, and a small one, made ahead of time."""

import heapq
import multiprocessing
import os
from dataclasses import dataclass, replace
from operator import attrgetter

import msgspec
from cluster import BOOT_US, DATA, PER_HOST, SEND, STEP_US, TENSOR, Cluster, WrongCall
from load import Packet

from rankwatch.protocol.batch import encode_state, join_states

HANG_AFTER_S = 10
WARM_UP_S = 10  # the rate is taken after that
LATE_S = 20
_LATE_FROM_S = 12
_AFTER_STALL_S = HANG_AFTER_S + 6
_LAUNCHED_RANKS_A_SECOND = 4096
_CONNECTING = encode_state(join_states([]))
_made: Cluster  # for the processes that make its packets


@dataclass
class Plan:
    """Its seconds are those of the job at full speed."""

    seconds: int
    slowdown: int
    large: Cluster
    small: Cluster
    packets: list[Packet]
    mismatches_us: dict[WrongCall, int]  # from when each is counted
    late_ranks: tuple[int, ...]

    @property
    def launch_s(self) -> float:
        return _launch_s(self.large.ranks)

    @classmethod
    def of(cls, ranks: int, seconds: int, slowdown: int) -> "Plan":
        """A run that is long enough has a host that is late, with wrong calls of its own."""
        # Each is in another data group and another pipeline, so that each is a finding of its own.
        timely = [
            WrongCall(ranks // 2 + 1, DATA, WARM_UP_S + 1),
            WrongCall(ranks // 4 + 2, SEND, WARM_UP_S + 3),
            WrongCall(ranks // 8 + 3, TENSOR, WARM_UP_S + 5),
        ]
        first = ranks - PER_HOST
        late_ranks = tuple(range(first, ranks)) if seconds > _LATE_FROM_S + LATE_S else ()
        late = [WrongCall(first + 4, DATA, _LATE_FROM_S), WrongCall(first + 5, SEND, _LATE_FROM_S)]
        late = late if late_ranks else []
        large = Cluster(
            f"large-{ranks}",
            ranks,
            stall_step=seconds,
            wrong_calls=timely + late,
            slowdown=slowdown,
        )
        small = Cluster(f"small-{ranks}", 16, stall_step=WARM_UP_S - 1, slowdown=slowdown)
        total_s = seconds + _AFTER_STALL_S
        packets = [*_packets_of(large, total_s), *map(Packet.of, small.reports(total_s))]
        mismatches_us = {each: large.start_us(each.slot) for each in timely}
        if late_ranks:
            from_us, until_us = (
                large.time_us(at_s * STEP_US) for at_s in (_LATE_FROM_S, _LATE_FROM_S + LATE_S)
            )
            mismatches_us |= dict.fromkeys(late, until_us)
            packets = [
                replace(each, due_us=until_us)
                if each.stream == large.stream_of(first) and from_us <= each.due_us < until_us
                else each
                for each in packets
            ]
        packets = _launched_over(packets, _launch_s(ranks))
        packets.sort(key=attrgetter("due_us", "taken_us"))
        return cls(seconds, slowdown, large, small, packets, mismatches_us, late_ranks)


def _launch_s(ranks: int) -> float:
    return ranks / _LAUNCHED_RANKS_A_SECOND


def _launched_over(packets: list[Packet], launch_s: float) -> list[Packet]:
    """Hosts introduce their ranks and connections before the first step, as they connect."""
    firsts = [each for each in packets if bytes(each.heading["facts"]) != b"{}"]
    introductions = []
    for index, each in enumerate(firsts):
        due_us = BOOT_US - round(launch_s * 1e6 * (1 - index / len(firsts)))
        early = {"due_us": due_us, "taken_us": due_us, "state": _CONNECTING, "blocks": []}
        introductions.append(replace(each, events=0, **early))
        each.heading = each.heading | {"facts": msgspec.Raw(b"{}")}
    return introductions + packets


def _packets_of(cluster: Cluster, seconds: int) -> list[Packet]:
    global _made
    _made, count = cluster, min(len(os.sched_getaffinity(0)), cluster.hosts)
    shares = [(seconds, range(first, cluster.hosts, count)) for first in range(count)]
    with multiprocessing.get_context("fork").Pool(count, maxtasksperchild=1) as pool:
        return list(heapq.merge(*pool.starmap(_make, shares, 1), key=attrgetter("due_us")))


def _make(seconds: int, hosts: range) -> list[Packet]:
    return list(map(Packet.of, _made.reports(seconds, hosts)))
