"""A simulated training job, as the batches that its agents would send.

A host has 8 ranks, which form a tensor group. Hosts form pipelines of up to 4 stages, and the
ranks in the same place of each pipeline form a data group. A step takes a second and has 100
events on each rank. Every time is drawn at random, so no two blocks are alike.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.client.agent.export.summaries import StreamSummaries
from rankwatch.protocol.batch import Batch, Clock, HostState, Origin
from rankwatch.protocol.blocks import encode_columns
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import Connection, Group, Metadata, Process, Site
from rankwatch.protocol.names import content_id, format_ranks
from rankwatch.protocol.tables import CALL, HEARTBEAT, LANE, LEAKS, Column, Table
from rankwatch.protocol.vocabulary import (
    NO_PEER,
    Activity,
    Dtype,
    Flag,
    LaneKind,
    Op,
    Reduction,
    State,
)
from rankwatch.server.analysis import Limits
from rankwatch.server.monitor.report_period import report_period_s

PER_HOST = 8
STEP_US = 1_000_000
BOOT_US = 5_000_000_000  # the hosts' monotonic clocks, when step 0 begins
TENSOR, DATA, WORLD, SEND, RECV, MARK = range(6)  # lanes
_LOOK_US = 500  # an agent looks this far into a slot, when nothing in it has finished
_STRAGGLE_US = 15_000
_SCATTER = 1_000_003  # a prime, so that neighbours do not report at the same time


@dataclass(frozen=True)
class Call:
    lane: int
    op: Op
    count: int
    site: str
    slot_us: int


def _program() -> list[Call]:
    attention = Call(TENSOR, Op.ALL_REDUCE, 4096 * 2048, "model.py:88 in attention", 6000)
    gather = Call(TENSOR, Op.ALL_GATHER, 512 * 2048, "model.py:131 in mlp", 6000)
    scatter = Call(TENSOR, Op.REDUCE_SCATTER, 4096 * 2048, "model.py:137 in mlp", 6000)
    send = Call(SEND, Op.SEND, 4096 * 256, "pipeline.py:52 in forward", 8000)
    receive = Call(RECV, Op.RECV, 4096 * 256, "pipeline.py:47 in forward", 8000)
    buckets = [
        Call(DATA, Op.ALL_REDUCE, 6_553_600 + 4096 * (n % 5), "train.py:64 in step", 24_000)
        for n in range(17)
    ]
    return [
        Call(MARK, Op.STEP, 0, "train.py:58 in step", 4000),
        Call(MARK, Op.SPAN, 0, "load data", 36_000),
        *[*[attention, gather, scatter, attention] * 2, send, receive] * 8,
        *buckets,
        Call(WORLD, Op.ALL_REDUCE, 1, "train.py:71 in step", 40_000),
    ]


PROGRAM = _program()
EVENTS_A_STEP = len(PROGRAM)
_CALLS = list(dict.fromkeys(PROGRAM))
_CALL_OF_SLOT = np.array([_CALLS.index(call) for call in PROGRAM])
_LANE_OF_SLOT = np.array([call.lane for call in PROGRAM])
_SLOT_US = np.array([call.slot_us for call in PROGRAM])
_SLOT_START_US = np.cumsum(_SLOT_US) - _SLOT_US
_IN_LANE = np.arange(MARK + 1)[:, None] == _LANE_OF_SLOT
_BEFORE_SLOT = np.cumsum(_IN_LANE, axis=1) - _IN_LANE  # by lane: its calls earlier in the step
_A_STEP = _IN_LANE.sum(axis=1)


@dataclass(frozen=True)
class Report:
    origin: Origin
    due_us: int
    taken_us: int
    state: HostState
    metadata: list[Metadata]
    blocks: list[tuple[int, bytes]]  # in a large job, each is followed by its summary
    events: int
    is_hurried: bool


@dataclass(frozen=True)
class WrongCall:
    """Once, a rank's first call on a lane in a step has another dtype. Nothing hangs."""

    rank: int
    lane: int
    step: int

    @property
    def slot(self) -> int:
        return self.step * EVENTS_A_STEP + int(_IN_LANE[self.lane].argmax())


class Cluster:
    """In the last call of `stall_step`, all ranks wait for `culprit`, which never enters it.

    With a `slowdown`, steps and reports are so many times further apart. Calls take as long.
    """

    def __init__(
        self,
        job: str,
        ranks: int,
        *,
        stall_step: int | None = None,
        straggler: int | None = None,
        wrong_calls: Sequence[WrongCall] = (),
        slowdown: int = 1,
    ) -> None:
        if ranks < 2 * PER_HOST or ranks % (2 * PER_HOST):
            raise ValueError(f"the number of ranks must be a multiple of {2 * PER_HOST}")
        self.job, self.ranks, self.hosts = job, ranks, ranks // PER_HOST
        self.culprit = ranks // 3
        self._stages = 4 if self.hosts % 4 == 0 else 2
        self._stall = np.inf if stall_step is None else (stall_step + 1) * EVENTS_A_STEP - 1
        self._straggler = straggler
        self._wrong_calls, self._slowdown = wrong_calls, slowdown
        self._random = np.random.default_rng(ranks)
        launch = uuid.uuid4().hex[:12]
        self._origins = [
            Origin(job, uuid.uuid4().hex[:16], f"node-{host:04}", ranks, launch)
            for host in range(self.hosts)
        ]
        self._summaries = [
            StreamSummaries(ranks > Limits().summarize_above_ranks) for _ in range(self.hosts)
        ]
        self._groups: dict[range, Group] = {}
        self._calls = [self._calls_of(host) for host in range(self.hosts)]
        self._lanes = [self._lanes_of(host) for host in range(self.hosts)]

    @property
    def stall_us(self) -> int:
        """When the ranks begin to wait for the culprit."""
        return self.start_us(int(self._stall))

    def start_us(self, slot: int) -> int:
        step, slot = divmod(slot, EVENTS_A_STEP)
        return self.time_us(step * STEP_US + int(_SLOT_START_US[slot]))

    def time_us(self, elapsed_us: int) -> int:
        """What the hosts' clocks read when, at full speed, so much time would have passed."""
        return BOOT_US + elapsed_us * self._slowdown

    def ends_of(self, wrong: WrongCall) -> set[int]:
        return {wrong.rank, self._peer(wrong.rank, wrong.lane)} - {NO_PEER}

    def stream_of(self, rank: int) -> str:
        return self._origins[rank // PER_HOST].stream

    def reports(self, seconds: int, hosts: range | None = None) -> Iterator[Report]:
        """In the order in which they are due, with the hosts spread evenly. Each reports as often
        as a server with the default settings asks, but at most once a second."""
        longest_s = max(1, int(self._period_s(is_moving=True)))
        steps, hosts = longest_s + 2, hosts or range(self.hosts)
        times = np.zeros(
            (len(hosts), PER_HOST, steps * EVENTS_A_STEP, 4), np.int32
        )  # within their steps
        due, sent = [0] * self.hosts, [0] * self.hosts  # each host's next second and slot
        for second in range(seconds):
            if second * EVENTS_A_STEP <= self._stall:
                times[:, :, :-EVENTS_A_STEP] = times[:, :, EVENTS_A_STEP:]
                by_host = self._times_in_a_step().reshape(self.hosts, PER_HOST, EVENTS_A_STEP, 4)
                times[:, :, -EVENTS_A_STEP:] = by_host[hosts]
                window = (second + 1 - steps) * EVENTS_A_STEP
                starts_us = self.time_us(STEP_US * np.arange(second + 1 - steps, second + 1))
            for host in sorted(hosts, key=lambda h: h * _SCATTER % self.hosts):
                if due[host] == second:
                    own = times[hosts.index(host)]
                    own = (own + starts_us.repeat(EVENTS_A_STEP)[:, None]) * (own != 0)
                    report = self._report(host, second, sent[host], own, window)
                    period_s = max(1, int(self._period_s(is_moving=report.events > 0)))
                    due[host] += period_s if second else 1 + host % longest_s
                    sent[host] += report.events // PER_HOST
                    yield report

    def _period_s(self, *, is_moving: bool) -> float:
        return report_period_s(self.ranks, Limits().hang_after_s, is_moving=is_moving)

    def _report(self, host: int, second: int, first: int, times: Column, window: int) -> Report:
        """`times` begin at the slot `window`, and `first` is the first that it has not sent."""
        phase_us = _LOOK_US + (STEP_US - _LOOK_US) * (host * _SCATTER % self.hosts) // self.hosts
        slot = int(np.searchsorted(_SLOT_START_US, phase_us - _LOOK_US, side="right")) - 1
        taken_us = self.start_us(second * EVENTS_A_STEP + slot) + _LOOK_US
        end = int(min(second * EVENTS_A_STEP + slot, self._stall))
        blocks = []
        if first < end:
            events = self._events(
                host, np.arange(first, end), times[:, first - window : end - window]
            )
            blocks.append((second + 1, encode_columns(events)))
        state = self._state(host, end, times[:, end - window - 1 : end - window + 1], taken_us)
        metadata = [] if second else self._introductions(host)
        batch = Batch(self._origins[host], Clock(taken_us, 0, 0), state, metadata, blocks)
        batch = self._summaries[host].add_to(batch)
        due_us, count = self.time_us(second * STEP_US + phase_us), max(end - first, 0) * PER_HOST
        return Report(
            batch.origin, due_us, taken_us, state, metadata, batch.blocks, count, batch.is_hurried
        )

    def _times_in_a_step(self) -> Column:
        """By rank and slot: when it was enqueued, started, waited for and finished."""
        shape = (self.ranks, EVENTS_A_STEP)
        noise = self._random.standard_exponential((3, *shape), np.float32)
        enqueued = np.minimum(noise[0] * _SLOT_US / 14, _SLOT_US * 0.6)
        if self._straggler is not None:
            enqueued[self._straggler, _LANE_OF_SLOT == DATA] = _STRAGGLE_US
        started = enqueued + 20 + np.minimum(noise[1] * 25, 200)
        finished = started.copy()
        for lane, by_group, axis in (
            (TENSOR, (self.hosts, PER_HOST, -1), 1),
            (DATA, (-1, self._stages * PER_HOST, _A_STEP[DATA]), 0),
            (WORLD, (self.ranks, 1), 0),
        ):
            members = started[:, _IN_LANE[lane]].reshape(by_group)
            last = np.broadcast_to(members.max(axis=axis, keepdims=True), members.shape)
            finished[:, _IN_LANE[lane]] = last.reshape(self.ranks, -1)
        finished += _SLOT_US * 0.25 + np.minimum(noise[2] * 15, 150)
        times = np.stack(
            [enqueued, started, started, finished], axis=2, dtype=np.int32, casting="unsafe"
        )
        times += _SLOT_START_US[:, None] * self._slowdown + 1  # 0 would mean "not yet"
        times[:, ~_IN_LANE[WORLD], 2] = 0  # only there does a thread wait, for the loss
        return times

    def _events(self, host: int, slots: Column, times: Column) -> Events:
        step, slot = np.divmod(slots, EVENTS_A_STEP)
        lane = _LANE_OF_SLOT[slot]
        calls, index = self._calls[host]
        numbers = np.empty((8, PER_HOST, len(slots)), np.int64)
        numbers[0] = index[:, _CALL_OF_SLOT[slot]]
        numbers[1] = np.arange(host * PER_HOST, (host + 1) * PER_HOST)[:, None]
        numbers[2] = step + 1
        numbers[3] = (step * _A_STEP[lane] + _BEFORE_SLOT[lane, slot] + 1) * (lane != MARK)
        numbers[4:] = times.transpose(2, 0, 1)
        for wrong in self._wrong_calls:
            if wrong.rank // PER_HOST == host and slots[0] <= wrong.slot <= slots[-1]:
                at = (0, wrong.rank % PER_HOST, wrong.slot - slots[0])
                calls = np.append(calls, calls[numbers[at]])
                calls["dtype"][-1], numbers[at] = Dtype.FLOAT16, len(calls) - 1
        events = Events(calls, numbers.reshape(8, -1))
        return events if len(events) >= len(calls) else events.compacted()

    def _state(self, host: int, current: int, times: Column, taken_us: int) -> HostState:
        """`times` are those of the slot before the current one, and of that one."""
        step, slot = divmod(current, EVENTS_A_STEP)
        lane = _LANE_OF_SLOT[slot]
        rank = np.arange(host * PER_HOST, (host + 1) * PER_HOST)
        is_in = (times[:, 1, 1] <= taken_us) & (lane != MARK)
        if current == self._stall:
            is_in &= rank != self.culprit
        lanes = self._lanes[host].copy()
        done = (step * _A_STEP + _BEFORE_SLOT[:, slot])[:MARK]
        lanes["finished"] = done
        lanes["entered"] = lanes["started"] = done + np.outer(is_in, np.arange(MARK) == lane)
        held = self._events(host, np.array([current]), times[:, 1:]).table().compress(is_in)
        held["state"], held["finished_us"] = State.STARTED, 0
        heartbeats = np.zeros(PER_HOST, HEARTBEAT)
        heartbeats["rank"], heartbeats["joined"], heartbeats["activity"] = rank, 1, Activity.ASLEEP
        heartbeats["step"], heartbeats["operations"] = step + 1, current + is_in
        heartbeats["began_us"] = np.where(is_in, times[:, 1, 0], times[:, 0, 0])
        heartbeats["progress_us"] = np.where(is_in, times[:, 1, 0], times[:, 0, 3])
        return HostState(heartbeats, lanes.ravel(), held, np.zeros(0, LEAKS))

    def _group(self, rank: int, lane: int) -> Group:
        pipeline = self._stages * PER_HOST
        if lane == TENSOR:
            name, first = f"tp{rank // PER_HOST}", rank - rank % PER_HOST
            members = range(first, first + PER_HOST)
        elif lane == DATA:
            name, members = f"dp{rank % pipeline}", range(rank % pipeline, self.ranks, pipeline)
        else:
            name, members = "0", range(self.ranks)
        if members not in self._groups:
            text = format_ranks(members)
            self._groups[members] = Group(content_id(name, text), name, text, "nccl", "", 600.0)
        return self._groups[members]

    def _peer(self, rank: int, lane: int) -> int:
        if lane not in (SEND, RECV):
            return NO_PEER
        pipeline = self._stages * PER_HOST
        return (
            rank - rank % pipeline + (rank + (PER_HOST if lane == SEND else -PER_HOST)) % pipeline
        )

    def _calls_of(self, host: int) -> tuple[Table, Column]:
        """The host's distinct calls, and the index of each rank's."""
        rows: dict[tuple[int, ...], int] = {}
        index = np.zeros((PER_HOST, len(_CALLS)), np.int64)
        for place, call in enumerate(_CALLS):
            moves, site = call.lane != MARK, content_id(call.site)
            reduction = Reduction.SUM * (call.op in (Op.ALL_REDUCE, Op.REDUCE_SCATTER))
            codes = (moves, call.op, Dtype.BFLOAT16 * moves, reduction, State.COMPLETED)
            for local, rank in enumerate(range(host * PER_HOST, (host + 1) * PER_HOST)):
                group, peer = self._group(rank, call.lane).id * moves, self._peer(rank, call.lane)
                row = (group, site, call.count, 2 * call.count, peer, 0, call.count, 0, 0, 0)
                row += (*codes, Flag.DEVICE * moves, 0)
                index[local, place] = rows.setdefault(row, len(rows))
        return np.array(list(rows), CALL), index

    def _lanes_of(self, host: int) -> Table:
        kinds = (*[LaneKind.COLLECTIVE] * 3, LaneKind.SEND, LaneKind.RECV)
        rows = [
            (self._group(rank, lane).id, rank, self._peer(rank, lane), kinds[lane], 0, 0, 0, 0)
            for rank in range(host * PER_HOST, (host + 1) * PER_HOST)
            for lane in range(MARK)
        ]
        return np.array(rows, LANE).reshape(PER_HOST, MARK)

    def _introductions(self, host: int) -> list[Metadata]:
        ranks = range(host * PER_HOST, (host + 1) * PER_HOST)
        name = self._origins[host].host
        return [
            *{self._group(rank, lane) for rank in ranks for lane in (TENSOR, DATA, WORLD)},
            *(Site(content_id(site), site) for site in {call.site for call in _CALLS}),
            *(Process(rank, name, 4000 + rank % PER_HOST, BOOT_US - STEP_US) for rank in ranks),
            *(
                Connection(rank, self._group(rank, lane).id, phase, "completed", at_us, length_ns)
                for rank in ranks
                for lane, phase, at_us, length_ns in (
                    (WORLD, "rendezvous", BOOT_US - 900_000, 200_000_000 + 997 * rank),
                    (TENSOR, "create_group", BOOT_US - 500_000, 100_000_000 + 499 * rank),
                    (DATA, "create_group", BOOT_US - 300_000, 150_000_000 + 251 * rank),
                )
            ),
        ]
