"""Writes one rank's operations to its ring. It knows no framework, and does no I/O that can block.

An operation is in the open table before the library is entered, so it outlives SIGKILL. When it
ends it moves to the log. The log may overflow; the open table and the lanes are never behind.
"""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic_ns
from typing import Literal

from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.client.recorder.call_stacks import CallSites
from rankwatch.client.recorder.error_writer import ErrorWriter, message_of
from rankwatch.client.recorder.leak_counter import LeakCounter
from rankwatch.client.recorder.mark_writer import MarkWriter
from rankwatch.client.recorder.operation import (
    STAMP_BYTES,
    Call,
    Lane,
    Operation,
    RecordedGroup,
    packed,
)
from rankwatch.client.recorder.ring_writer import RingWriter, Slots, SlotTable
from rankwatch.protocol.metadata import Connection, Group, Phase
from rankwatch.protocol.ring import LANE, RECORD, Word
from rankwatch.protocol.vocabulary import (
    FIRST_LIFECYCLE,
    FIRST_POINT_TO_POINT,
    NO_PEER,
    DeviceFlag,
    Flag,
    LaneFlag,
    LaneKind,
    Op,
    State,
)

KEPT_DESTROYED_GROUPS = 32  # their lanes show who left a group early
_CUDA_ERROR = re.compile("cuda.?error", re.IGNORECASE)
_ENTERED_WORD, _FINISHED_WORD = 2, 3  # of a lane's row
# An enum's members are slow to look up.
_ENQUEUED, _STARTED, _COMPLETED = map(int, (State.ENQUEUED, State.STARTED, State.COMPLETED))
_CONNECTING = DeviceFlag.CONNECTING | DeviceFlag.BUILDING
_POLLING = DeviceFlag.POLLED | DeviceFlag.CHECKED
_EMPTY_LANE = bytes(LANE.size)
_LANE_KINDS: dict[int, LaneKind] = {
    Op.SEND: LaneKind.SEND,
    Op.RECV: LaneKind.RECV,
    Op.CREATE_GROUP: LaneKind.SPLIT,
}
_PHASES: dict[int, Phase] = {
    Op.RENDEZVOUS: "rendezvous",
    Op.CREATE_GROUP: "create_group",
    Op.DESTROY_GROUP: "destroy_group",
}
_Result = Literal["started", "completed", "failed", "unknown"]


class Recorder:
    def __init__(self, rank: int, writer: RingWriter, code_map: CodeMap) -> None:
        self.rank = rank
        self.writer = writer
        self.sites = CallSites(code_map, writer)
        self.leaks = LeakCounter(writer)
        self._memory = writer.memory
        self._words = writer.words
        self._all_words = memoryview(writer.memory).cast("Q")  # each is stored whole
        self._pid = os.getpid()
        self._destroyed: deque[RecordedGroup] = deque()
        self._open_on_device = 0
        # Re-entrant, because the garbage collector and signal handlers interrupt us.
        self._lock = threading.RLock()
        self.marks = MarkWriter(writer, self.sites, self._lock)
        self.errors = ErrorWriter(rank, writer, code_map)

    @property
    def communications(self) -> int:
        return self.writer.slots.communications

    @property
    def transfers(self) -> int:
        return self.writer.slots.transfers

    def share_ring(self, take_over: Callable[[Slots], Slots]) -> None:
        """Let a second writer keep the slots, which both then draw on."""
        with self._lock:
            assert isinstance(self.writer.slots, Slots), "the ring has a second writer already"
            self.writer.slots = take_over(self.writer.slots)

    def add_group(self, entry: Group, members: list[int], entered: int = 0) -> RecordedGroup:
        """Start a group's frontier. `entered` counts the collectives that it ran before us."""
        self.writer.write_metadata(entry)
        with self._lock:
            lane = self._new_lane(entry.id, NO_PEER, LaneKind.COLLECTIVE)
            lane.entered = lane.finished = entered
            self._publish_lane(lane)
        return RecordedGroup(entry, members, lane, used=entered > 0)

    def retire_group(self, group: RecordedGroup) -> None:
        with self._lock:
            group.collectives.flags |= LaneFlag.DESTROYED
            self._publish_lane(group.collectives)
            self._destroyed.append(group)
            if len(self._destroyed) > KEPT_DESTROYED_GROUPS:
                oldest = self._destroyed.popleft()
                for lane in (oldest.collectives, *oldest.peers.values()):
                    if lane.offset:
                        self._memory[lane.offset : lane.offset + LANE.size] = _EMPTY_LANE
                        self.writer.slots.give_back(SlotTable.LANES, lane.offset)
                        lane.offset = 0

    def count_earlier(self, group: RecordedGroup, call: Call, count: int) -> None:
        """Number the lane of this call from `count`: so many ran on it before we watched."""
        with self._lock:
            group.used = True
            lane = self._lane_for(group, call)
            lane.entered = lane.finished = count
            self._publish_lane(lane)

    def begin(
        self,
        group: RecordedGroup,
        call: Call,
        site: int,
        flags: int = 0,
        phase: Phase | None = None,
        device_flags: int = 0,
        earlier: Sequence[tuple[Call, int]] = (),
    ) -> Operation:
        """Record that the calling thread is about to enter an operation.

        `phase` names a part of a connection that is timed apart from the rest.
        """
        words = self._words
        with self._lock:
            slots = self.writer.slots
            now_ns, on_device = monotonic_ns(), flags & Flag.DEVICE != 0
            # A host that adds to its device's queue does not show that the device moves.
            if not (on_device and self._open_on_device) or device_flags & _CONNECTING:
                words[Word.PROGRESS_NS] = now_ns
            self._open_on_device += on_device
            lane, seq = None, 0
            if call.op >= FIRST_LIFECYCLE:
                phase = phase or _PHASES[call.op]
                if phase == "split_group":
                    lane = self._lane_for(group, call)
                    seq = lane.entered = lane.entered + 1
            else:
                is_collective = call.op < FIRST_POINT_TO_POINT
                lane = group.collectives if is_collective else self._lane_for(group, call)
                seq = lane.entered = lane.entered + 1 + len(earlier)
                phase = None if group.used else "first_collective"
                group.used = True
            number = slots.count_operation(lane is not None, call.elements > 0)
            state, started_ns = (_ENQUEUED, 0) if on_device else (_STARTED, now_ns)
            offset = slots.take(SlotTable.OPEN)
            operation = Operation(
                number, now_ns, group.entry.id, seq, site, call, words[Word.STEP],
                flags | Flag.WAITING, lane, state, started_ns, now_ns, 0, offset, phase,
                device_flags, earlier,
            )  # fmt: skip
            if offset:
                # The stamp goes last and alone: one copy stores its bytes in any order.
                record = packed(number, operation)
                self._memory[offset + STAMP_BYTES : offset + RECORD.size] = record[STAMP_BYTES:]
                self._all_words[offset >> 3] = number
            else:
                slots.count(Word.INCOMPLETE, 1)
                slots.count(Word.WITHOUT_OPEN_ROW, 1)
            # After the open record, so that a reader never takes the operation for finished.
            if lane is not None and lane.offset:
                self._all_words[(lane.offset >> 3) + _ENTERED_WORD] = lane.entered
        if operation.phase:
            self._report_connection(operation, operation.phase, "started")
        if device_flags & DeviceFlag.BUILDING:
            self._note_building(group, operation)
        return operation

    def _note_building(self, group: RecordedGroup, operation: Operation) -> None:
        if not operation.device_flags & DeviceFlag.PAIR:
            with self._lock:
                group.collectives.flags |= LaneFlag.JOINED
                self._publish_lane(group.collectives)
        self._report_connection(operation, "create_communicator", "started")

    def set_device_flags(self, operation: Operation, add: int = 0, remove: int = 0) -> None:
        with self._lock:
            if operation.finished_ns:
                return
            removed = operation.device_flags & remove
            operation.device_flags = operation.device_flags & ~remove | add
            if removed & _CONNECTING:
                self._words[Word.PROGRESS_NS] = monotonic_ns()
            self._rewrite(operation)
        if removed & DeviceFlag.BUILDING:
            self._report_connection(operation, "create_communicator", "completed")

    def mark_polled(self, operation: Operation, flag: int) -> bool:
        """Sets POLLED, CHECKED or neither. Returns whether the operation is still open."""
        with self._lock:
            if not operation.finished_ns and operation.device_flags & _POLLING != flag:
                operation.device_flags = operation.device_flags & ~_POLLING | flag
                if not operation.flags & Flag.WAITING:
                    may_wait = flag == DeviceFlag.POLLED or not operation.flags & Flag.HANDLE
                    operation.blocked_ns = monotonic_ns() * may_wait
                self._rewrite(operation)
            return not operation.finished_ns

    def set_flags(self, operation: Operation, add: int = 0, remove: int = 0) -> None:
        with self._lock:
            if operation.finished_ns:
                return
            operation.flags = operation.flags & ~remove | add
            if operation.flags & (Flag.HANDLE | Flag.WAITING) == Flag.HANDLE:
                operation.blocked_ns = 0
            elif not operation.blocked_ns:
                operation.blocked_ns = monotonic_ns()
            self._rewrite(operation)

    def start(self, operation: Operation, started_ns: int) -> None:
        """Record that a device has reached an operation that was enqueued."""
        with self._lock:
            if operation.finished_ns:
                return
            self._words[Word.PROGRESS_NS] = monotonic_ns()
            operation.state = State.STARTED
            operation.started_ns = max(started_ns, operation.enqueued_ns)
            self._rewrite(operation)

    def finish(
        self,
        operation: Operation,
        state: int,
        error: BaseException | None = None,
        finished_ns: int = 0,
    ) -> None:
        """Move an operation to the log, as of now or `finished_ns`. Only the first call counts."""
        message = message_of(error) if error else ""
        with self._lock:
            if operation.finished_ns:
                return
            now_ns, on_device = monotonic_ns(), operation.flags & Flag.DEVICE != 0
            self._open_on_device -= on_device
            if not (on_device and self._open_on_device and state == State.UNKNOWN):
                self._words[Word.PROGRESS_NS] = now_ns
            operation.finished_ns = (
                max(finished_ns, operation.started_ns) if finished_ns else now_ns
            )
            operation.state = state
            if message and is_timeout(message):
                operation.flags |= Flag.TIMED_OUT
            if on_device and state == State.FAILED:
                # Here the flag says that the rank's own device broke, and not the communication.
                is_broken = _CUDA_ERROR.search(message) is not None
                operation.flags = operation.flags & ~Flag.OPAQUE | Flag.OPAQUE * is_broken
            if operation.device_flags & DeviceFlag.REPLAYED:
                self._log_replayed(operation)
            self.writer.slots.log(packed(0, operation))
            lane = operation.lane
            if lane is not None and state == _COMPLETED and operation.seq > lane.finished:
                lane.finished = operation.seq
                if lane.offset:
                    self._all_words[(lane.offset >> 3) + _FINISHED_WORD] = lane.finished
            if operation.offset:
                self._all_words[operation.offset >> 3] = 0
                self.writer.slots.give_back(SlotTable.OPEN, operation.offset)
            else:
                self.writer.slots.count(Word.INCOMPLETE, -1)
        if operation.device_flags & DeviceFlag.BUILDING:
            result: _Result = "failed" if state == State.FAILED else "completed"
            self._report_connection(operation, "create_communicator", result, message)
        if operation.phase:
            # A device's library connects inside the call, so its return ends the connection.
            connected = state == State.COMPLETED or on_device
            if state == State.FAILED:
                self._report_connection(operation, operation.phase, "failed", message)
            else:
                self._report_connection(
                    operation, operation.phase, "completed" if connected else "unknown"
                )

    def _log_replayed(self, last: Operation) -> None:
        """Logs the calls before it. The graph's length is not theirs, so all get its end alone."""
        last.flags |= Flag.LATE_END
        if last.state == _COMPLETED:
            last.started_ns = last.finished_ns
        slots = self.writer.slots
        each = replace(last, state=_COMPLETED if last.state == _COMPLETED else State.UNKNOWN)
        for seq, (call, site) in enumerate(last.earlier, last.seq - len(last.earlier)):
            each.id = slots.count_operation(False, call.elements > 0)
            each.seq, each.call, each.site = seq, call, site
            slots.log(packed(0, each))

    def refuse(self, operation: Operation, error: BaseException) -> None:
        """End a call that never reached the peers. It gives its sequence number back."""
        with self._lock:
            lane = operation.lane
            if lane is not None and lane.entered == operation.seq:
                lane.entered -= 1
                self._publish_lane(lane)
            operation.flags |= Flag.REFUSED
        self.finish(operation, State.FAILED, error)

    def is_ours(self) -> bool:
        """False in a forked child, which shares the ring's memory with the rank."""
        return os.getpid() == self._pid

    def count_lost(self, *, incomplete: bool) -> None:
        """Count an operation that was not recorded. `incomplete`: the lanes are now wrong."""
        with self._lock:
            self.writer.slots.count(Word.LOST, 1)
            self.writer.slots.count(Word.INCOMPLETE, incomplete)

    def _lane_for(self, group: RecordedGroup, call: Call) -> Lane:
        kind = _LANE_KINDS.get(call.op)
        if kind is None:
            return group.collectives
        lane = group.peers.get((kind, call.peer))
        if lane is None:
            lane = group.peers[kind, call.peer] = self._new_lane(group.entry.id, call.peer, kind)
        if (call.tag or call.peer == NO_PEER) and not lane.flags & LaneFlag.UNORDERED:
            lane.flags |= LaneFlag.UNORDERED
            self._publish_lane(lane)
        return lane

    def _new_lane(self, group: int, peer: int, kind: int) -> Lane:
        lane = Lane(self.writer.slots.take(SlotTable.LANES), group, peer, kind)
        for word in (Word.INCOMPLETE, Word.WITHOUT_LANE):
            self.writer.slots.count(word, not lane.offset)
        self._publish_lane(lane)
        return lane

    def _publish_lane(self, lane: Lane) -> None:
        if lane.offset:
            # Not pack_into, which zeroes first: a reader would see a rank that never arrived.
            self._memory[lane.offset : lane.offset + LANE.size] = LANE.pack(
                lane.group, lane.peer, lane.kind, lane.flags, lane.entered, lane.finished
            )

    def _rewrite(self, operation: Operation) -> None:
        if offset := operation.offset:
            self._memory[offset : offset + RECORD.size] = packed(operation.id, operation)

    def _report_connection(
        self, operation: Operation, phase: Phase, state: _Result, error: str = ""
    ) -> None:
        began_ns = operation.enqueued_ns
        ended_ns = began_ns if state == "started" else operation.finished_ns or monotonic_ns()
        duration_ns = max(0, ended_ns - began_ns)
        peer = operation.call.peer if operation.device_flags & DeviceFlag.PAIR else NO_PEER
        self.writer.write_metadata(
            Connection(
                self.rank, operation.group, phase, state, began_ns // 1000, duration_ns, error, peer
            )
        )


def is_timeout(message: str) -> bool:
    return "timed out" in message.lower() or "timeout" in message.lower()
