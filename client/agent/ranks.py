"""One rank as its agent sees it: a process, and a ring once it has joined the job."""

import os
import socket
from dataclasses import dataclass, replace

import numpy as np

from rankwatch.client.agent import stacks
from rankwatch.client.agent.background import Background
from rankwatch.client.agent.ledger import Ledger
from rankwatch.client.agent.processes import WatchedProcess, monotonic_us
from rankwatch.client.agent.ring_reader import RingReader, rows_of
from rankwatch.client.user_code import CodeMap, Frame, stack_text
from rankwatch.protocol import tables
from rankwatch.protocol.batch import HostState
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.facts import Ending, Fact, Process, Stack
from rankwatch.protocol.names import storable
from rankwatch.protocol.parsing import parse, parse_fact
from rankwatch.protocol.ring import Word
from rankwatch.protocol.tables import Table
from rankwatch.protocol.validation import MAX_NUMBER
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, MAX_WORLD_SIZE, Flag, Op, State

_QUIET_US = 250_000  # without progress for this long, we look at what the process is doing
_GIL_HELD_US = 900_000  # several missed heartbeats
_STACK_PERIODS_US = (2_000_000, 30_000_000)
_DISTURBED_US = 1_000_000
_KEPT_FAILURES = 16
_MAX_PID = 1 << 22
_FAILED = int(State.FAILED)  # NumPy is slow to compare with an enum
_CONNECTING = (Op.RENDEZVOUS, Op.CREATE_GROUP)
HOST = storable(socket.gethostname(), 200)


class LaunchedRank:
    """A process that was launched as a rank. Until it joins, it is seen only from outside."""

    def __init__(
        self, rank: int, process: WatchedProcess, code_map: CodeMap, probes: Background
    ) -> None:
        self.rank = rank
        self.process = process
        self.code_map = code_map
        self.identity = Process(rank, HOST, process.pid, process.started_us, "none", joined=False)
        self.new_facts: list[Fact] = [self.identity]
        self._probes = probes
        self._ending = Ending(rank)
        self._stack: Stack | None = None
        self._stack_asked_us = 0
        self._stack_is_pending = False

    def collect(self, stack_after_us: int) -> tuple[HostState, Table]:
        """The present state, and the events that finished since the last call."""
        self._observe(self.process.started_us, stack_after_us, holds_gil=False)
        nothing = np.zeros(0, tables.EVENT)
        pulse = self._pulse(self.process.started_us)
        return HostState(
            pulse, np.zeros(0, tables.LANE), nothing, np.zeros(0, tables.BACKLOG)
        ), nothing

    def _pulse(self, progress_us: int) -> Table:
        pulse = np.zeros(1, tables.PULSE)
        pulse["rank"] = self.rank
        pulse["activity"] = self.process.activity
        pulse["work"] = self.process.work
        pulse["worked_us"] = self.process.worked_us
        pulse["progress_us"] = progress_us
        return pulse

    def _observe(self, progress_us: int, stack_after_us: int, *, holds_gil: bool) -> None:
        process = self.process
        now_us = monotonic_us()
        if process.exited_us:
            self._tell_exit()
        elif now_us - progress_us < _QUIET_US:
            process.note_progress()
        else:
            disturbed = self.identity.joined and now_us - self._stack_asked_us < _DISTURBED_US
            process.sample(holds_gil=holds_gil, disturbed=disturbed)
            shortest_us, longest_us = _STACK_PERIODS_US
            period_us = min(max((now_us - progress_us) // 4, shortest_us), longest_us)
            due = self._stack_asked_us < progress_us or now_us - self._stack_asked_us > period_us
            if due and now_us - progress_us > stack_after_us and not self._stack_is_pending:
                self._ask_for_stack(now_us)

    def _tell_exit(self) -> None:
        if self._ending.exited_us:
            return
        ending = replace(self._ending, exited_us=self.process.exited_us)
        if (status := self.process.wait_status) is not None:
            if os.WIFSIGNALED(status):
                ending = replace(ending, code=None, signal=os.WTERMSIG(status))
            else:
                ending = replace(ending, code=os.WEXITSTATUS(status))
        self._ending = ending
        self.new_facts.append(ending)

    def _ask_for_stack(self, now_us: int) -> None:
        self._stack_asked_us = now_us
        self._stack_is_pending = True
        self._probes.submit(lambda: stacks.main_thread_frames(self.process.pid), self._on_frames)

    def _on_frames(self, frames: list[Frame] | Exception) -> None:
        self._stack_is_pending = False
        if frames and not isinstance(frames, Exception):
            site = self.code_map.site_of(frames)
            self._tell_stack(Stack(self.rank, monotonic_us(), "py-spy", stack_text(frames), site))

    def _tell_stack(self, stack: Stack) -> None:
        """py-spy's frames are preferred; only the rank itself knows the exception in flight."""
        earlier = self._stack
        if earlier is not None and earlier.source != stack.source:
            inside, outside = (stack, earlier) if stack.source == "inside" else (earlier, stack)
            if earlier.taken_us >= self._stack_asked_us:
                stack = replace(outside, handling=inside.handling)
        elif earlier is not None and stack.source == "py-spy" and earlier.frames == stack.frames:
            stack = replace(stack, handling=earlier.handling)
        self._stack = stack
        self.new_facts.append(stack)


@dataclass(frozen=True)
class Join:
    """A rank's first note."""

    rank: int
    world_size: int
    pid: int
    joined_us: int
    launch: str
    code_map: CodeMap
    report: str = ""  # where its `rankwatch run` listens


class JoinedRank(LaunchedRank):
    def __init__(self, path: str, probes: Background) -> None:
        """Raises OSError or FormatError if the files make no sense."""
        ring = self.ring = RingReader(path)
        notes = ring.read_notes()
        join = self.join = parse(Join, notes[0][1] if notes else None, "the first note")
        in_range = 0 <= join.rank < join.world_size <= MAX_WORLD_SIZE and 0 < join.pid <= _MAX_PID
        if not in_range or not 0 < join.joined_us <= monotonic_us():
            raise FormatError("the first note has a number out of range")
        process = WatchedProcess(join.pid, join.joined_us)
        if exited_us := ring.count(Word.EXITED_US) if process.exited_us else 0:
            status = ring.count(Word.WAIT_STATUS) & 0x1FFFF  # an earlier agent saw how it ended
            process.exited_us, process.wait_status = exited_us, status - 1 if status else None
        super().__init__(join.rank, process, join.code_map, probes)
        self.identity = replace(self.identity, joined=True)
        self.new_facts = [self.identity]
        self.connecting_since_us = 0
        self._began_us = 0
        self._failures = np.zeros(0, tables.EVENT)
        self._take_notes(notes[1:])

    def resume(self, ledger: Ledger) -> None:
        self._remember(
            self.ring.resume(self.rank, ledger.position, ledger.position - ledger.sealed)
        )

    def collect(self, stack_after_us: int) -> tuple[HostState, Table]:
        ring = self.ring
        lanes, open_events, finished, backlog = ring.read(self.rank)
        self._take_notes(ring.read_notes())  # after the tables, so that their ids are known
        progress_us = ring.words[Word.PROGRESS_NS] // 1000 or self.join.joined_us
        heartbeat_us = ring.words[Word.HEARTBEAT_NS] // 1000
        now_us = monotonic_us()
        progress_us = min(progress_us, now_us)
        holds_gil = heartbeat_us > 0 and now_us - heartbeat_us > _GIL_HELD_US
        self._observe(progress_us, stack_after_us, holds_gil=holds_gil)
        self._remember(finished)
        if len(self._failures):
            open_events = tables.concatenate([open_events, self._failures], tables.EVENT)
        opened = list(rows_of(open_events, "op", "enqueued_us")) if len(open_events) else []
        self.connecting_since_us = min((us for op, us in opened if op in _CONNECTING), default=0)
        self._began_us = max(0, min(now_us, max([self._began_us, *(us for _, us in opened)])))
        pulse = self._pulse(progress_us)
        pulse["began_us"] = self._began_us
        pulse["joined"] = True
        pulse["blind"] = ring.words[Word.BLIND] != 0
        pulse["step"] = ring.count(Word.STEP)
        pulse["operations"] = ring.count(Word.OPERATIONS)
        pulse["lost_hook"] = min(ring.count(Word.LOST) + ring.damaged_notes, MAX_NUMBER)
        pulse["lost_ring"] = ring.lost
        return HostState(pulse, lanes, open_events, backlog), finished

    def tell_address(self, address: str) -> None:
        self.identity = replace(self.identity, address=address)
        self.new_facts.append(self.identity)

    def _ask_for_stack(self, now_us: int) -> None:
        self.ring.words[Word.STACK_REQUEST] = now_us
        super()._ask_for_stack(now_us)

    def _tell_exit(self) -> None:
        status = self.process.wait_status
        self.ring.words[Word.WAIT_STATUS] = 0 if status is None else status + 1
        self.ring.words[Word.EXITED_US] = self.process.exited_us
        super()._tell_exit()

    def _remember(self, finished: Table) -> None:
        if len(finished):
            began_us = finished["enqueued_us"][finished["op"] < FIRST_LIFECYCLE]
            self._began_us = int(began_us.max(initial=self._began_us))
            self._keep_failures(finished)

    def _keep_failures(self, finished: Table) -> None:
        """Failures stay in the state until the rank communicates again: they explain its end."""
        failed = finished["state"] == _FAILED
        if not np.count_nonzero(failed) and not len(self._failures):
            return
        new = finished[failed & (finished["flags"] & Flag.REFUSED == 0)]
        failures = tables.concatenate([self._failures, new], tables.EVENT)
        went_on = (finished["op"] < FIRST_LIFECYCLE) | (finished["op"] == Op.CREATE_GROUP)
        recovered_us = finished["enqueued_us"][went_on & (finished["state"] == State.COMPLETED)]
        self._failures = failures[failures["finished_us"] > recovered_us.max(initial=0)][
            :_KEPT_FAILURES
        ]

    def _take_notes(self, notes: list[tuple[str, object]]) -> None:
        for kind, body in notes:
            try:
                fact = parse_fact(kind, body, self.join.world_size)
            except FormatError:
                self.ring.damaged_notes += 1
                continue
            if isinstance(fact, Stack):
                self._tell_stack(fact)
            elif isinstance(fact, Process):
                self.identity = replace(fact, started_us=self.process.started_us)
                self.new_facts.append(self.identity)
            elif isinstance(fact, Ending):
                self._ending = fact
                self.new_facts.append(fact)
                if fact.exited_us > 0:  # the process goes on, as a rank of another job
                    self.process.mark_ended(fact.exited_us)
            elif fact is not None:
                self.new_facts.append(fact)
