"""An operation as the recorder keeps it while it is open, with its call, its lane and its group."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.protocol.metadata import Group, Phase
from rankwatch.protocol.ring import CHECK_MASK, RECORD
from rankwatch.protocol.vocabulary import NO_PEER, Op, State

STAMP_BYTES = 8  # at the start of a record


class Call(NamedTuple):
    """What an operation asks for, in the order of the ring's record."""

    elements: int = 0
    size_bytes: int = 0
    peer: int = NO_PEER
    tag: int = 0
    op: int = Op.OTHER
    dtype: int = 0
    reduction: int = 0
    ndim: int = 0
    dim0: int = 0
    dim1: int = 0
    dim2: int = 0
    dim3: int = 0


@dataclass(slots=True)
class Lane:
    offset: int  # 0 if the table had no room
    group: int
    peer: int
    kind: int
    flags: int = 0
    entered: int = 0
    finished: int = 0


@dataclass(slots=True)
class RecordedGroup:
    entry: Group
    members: list[int]  # global ranks, by rank in the group
    collectives: Lane
    peers: dict[tuple[int, int], Lane] = field(default_factory=dict)
    used: bool = False


@dataclass(slots=True)
class Operation:
    id: int
    enqueued_ns: int
    group: int
    seq: int
    site: int
    call: Call
    step: int
    flags: int
    lane: Lane | None = None
    state: int = State.STARTED
    started_ns: int = 0
    blocked_ns: int = 0  # when a thread, or on a device a stream, began to wait for it
    finished_ns: int = 0
    offset: int = 0  # in the open table; 0 if it had no room
    phase: Phase | None = None  # set if it is also a connection timing
    device_flags: int = 0
    # In a graph's replay, the calls and sites before it on its lane. They are logged at its end.
    earlier: Sequence[tuple[Call, int]] = ()


def packed(stamp: int, op: Operation) -> bytes:
    return RECORD.pack(
        stamp, op.started_ns, op.blocked_ns, op.finished_ns, op.state, op.flags, op.device_flags,
        op.step & CHECK_MASK, op.id, op.enqueued_ns, op.group, op.seq, op.site, *op.call,
        stamp & CHECK_MASK,
    )  # fmt: skip
