"""Collects one rank's heartbeat, rows and metadata from its process and, once joined, its ring."""

import os
from dataclasses import dataclass, replace

import numpy as np

from rankwatch.client.agent.collect.device import DeviceReading, read_device
from rankwatch.client.agent.collect.nccl_plugin import PLAIN_CODE_MAP, PluginFiles, plugin_process
from rankwatch.client.agent.collect.process import WatchedProcess, environment_of, monotonic_us
from rankwatch.client.agent.collect.ring_reader import RECORD, RingReader, RingRows, column
from rankwatch.client.agent.collect.splits import SplitReporter
from rankwatch.client.agent.collect.stacks import OutsideDump, StackBuilder, dump_from_outside
from rankwatch.client.agent.collect.threads import RankThreads
from rankwatch.client.agent.collect.validate import Reading
from rankwatch.client.agent.event_loop import BackgroundThread
from rankwatch.client.agent.export.offsets import ReadOffsets
from rankwatch.client.agent.losses import Cause, Losses
from rankwatch.client.launch_key import launch_key
from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.client.settings import host_name
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.masking import mask_fields, secrets_in
from rankwatch.protocol.metadata import Ending, Loss, Metadata, Process
from rankwatch.protocol.parsing import parse, parse_metadata
from rankwatch.protocol.ring import OVERFLOWS, GpuNote, ThreadDump, ThreadNote, Word
from rankwatch.protocol.tables import Table
from rankwatch.protocol.validation import MAX_NUMBER, check_metadata
from rankwatch.protocol.vocabulary import (
    FIRST_LIFECYCLE,
    MAX_WORLD_SIZE,
    Activity,
    DeviceFlag,
    Flag,
    Op,
    State,
)

_QUIET_US = 250_000  # without progress for this long, we look at what the process is doing
_GIL_HELD_US = 900_000  # several missed heartbeats
_STACK_PERIODS_US = (2_000_000, 30_000_000)
_DISTURBED_US = 1_000_000
_KEPT_FAILURES = 16
_MAX_GPUS = 64
_MAX_PID = 1 << 22
_CONNECTING = (Op.RENDEZVOUS, Op.CREATE_GROUP)
HOST = host_name()


class LaunchedRank:
    """A process that was launched as a rank. Until it joins, it is seen only from outside."""

    def __init__(
        self, rank: int, process: WatchedProcess, code_map: CodeMap, probes: BackgroundThread
    ) -> None:
        self.rank = rank
        self.process = process
        self.code_map = code_map
        self.identity = Process(rank, HOST, process.pid, process.started_us, "none", joined=False)
        self.new_metadata: list[Metadata] = [self.identity]
        self.losses = Losses()
        self._secrets = secrets_in(os.environ, environment_of(process.pid))
        self._probes = probes
        self._ending = Ending(rank)
        self.threads = RankThreads(process.pid)
        self._stacks = StackBuilder(rank, code_map)
        self.stack_taken_us = 0
        self._stack_asked_us = 0
        self.stack_is_pending = False

    def collect(self, stack_after_us: int) -> Reading:
        """The present state, and the events that finished since the last call."""
        process = self.process
        self._observe(process.started_us, stack_after_us, DeviceReading(), holds_gil=False)
        return self._heartbeat(process.started_us), RingRows(self.rank)

    def _heartbeat(self, progress_us: int) -> dict[str, int]:
        return {
            "rank": self.rank,
            "activity": self.process.activity,
            "work": self.process.work,
            "progress_us": progress_us,
            "worked_us": self.process.worked_us,
        }

    def take_metadata(self) -> list[Metadata]:
        """The new metadata, masked. Every text from a rank or py-spy passes here."""
        metadata, self.new_metadata = self.new_metadata, []
        masked = [mask_fields(entry, self._secrets) for entry in metadata]
        return [*masked, *self.losses.changed_metadata(self.rank)]

    def _observe(
        self, progress_us: int, stack_after_us: int, device: DeviceReading, *, holds_gil: bool
    ) -> None:
        process = self.process
        now_us = monotonic_us()
        if own_us := int(self.identity.hang_after_s * 1e6):
            stack_after_us = min(stack_after_us, own_us // 2)
        if process.exited_us:
            self._report_exit()
        elif now_us - progress_us < _QUIET_US:
            process.note_progress()
        else:
            disturbed = self.identity.joined and now_us - self._stack_asked_us < _DISTURBED_US
            process.sample(device, holds_gil=holds_gil, disturbed=disturbed)
            shortest_us, longest_us = _STACK_PERIODS_US
            period_us = min(max((now_us - progress_us) // 4, shortest_us), longest_us)
            due = self._stack_asked_us < progress_us or now_us - self._stack_asked_us > period_us
            if due and now_us - progress_us > stack_after_us and not self.stack_is_pending:
                if self._stack_asked_us < progress_us:
                    self._stacks.forget()
                self.ask_for_stack(now_us)

    def _report_exit(self) -> None:
        if self._ending.exited_us:
            return
        ending = replace(
            self._ending, exited_us=self.process.exited_us, in_worker=self.code_map.in_worker
        )
        # Once a worker's function has ended, how its process ends is not the job's affair.
        if (status := self.process.wait_status) is not None and not self._ending.in_worker:
            if os.WIFSIGNALED(status):
                ending = replace(ending, code=None, signal=os.WTERMSIG(status))
            else:
                ending = replace(ending, code=os.WEXITSTATUS(status))
        if self.code_map.ends_with_function and not self._ending.in_worker:
            # Ray may kill a worker that is already leaving, so a later signal changes nothing.
            ending = replace(ending, interrupted=ending.code == 0 or bool(ending.script_ended_us))
        self._ending = ending
        self.new_metadata.append(ending)

    def ask_for_stack(self, now_us: int) -> None:
        self._stack_asked_us = now_us
        self.stack_is_pending = True
        pids = self.process.pid, self._stacks.awaited_pid
        self._probes.submit(lambda: dump_from_outside(*pids), self._on_outside_dump)

    def _on_outside_dump(self, dump: OutsideDump | Exception) -> None:
        self.stack_is_pending = False
        if not isinstance(dump, Exception) and dump.threads:
            self._stacks.outside = dump
            self._report_stack()

    def _report_stack(self) -> None:
        threads, holds_gil = self.threads, self.process.activity == Activity.HOLDING_GIL
        training_id = threads.training_id if self.identity.joined else 0
        if stack := self._stacks.build(
            self._stack_asked_us, training_id, threads.side_ids, holds_gil=holds_gil
        ):
            try:
                check_metadata(stack, MAX_WORLD_SIZE)
            except FormatError:  # the rank's note was damaged
                self._stacks.forget()
            else:
                self.stack_taken_us = stack.taken_us
                self.new_metadata.append(stack)


@dataclass(frozen=True)
class JoinNote:
    """A rank's first note."""

    rank: int
    world_size: int
    pid: int
    joined_us: int
    launch: str
    code_map: CodeMap = PLAIN_CODE_MAP
    report: str = ""  # where its `rankwatch run` listens
    variables: dict[str, str] | None = None  # from the NCCL plugin, which derives nothing itself


class JoinedRank(LaunchedRank):
    def __init__(self, path: str, probes: BackgroundThread) -> None:
        """Raises OSError or FormatError if the files make no sense."""
        ring = self.ring = RingReader(path)
        notes = ring.read_notes()
        join = self.join = parse(JoinNote, notes[0][1] if notes else None, "the first note")
        in_range = 0 <= join.rank < join.world_size <= MAX_WORLD_SIZE and 0 < join.pid <= _MAX_PID
        if not in_range or not 0 < join.joined_us <= monotonic_us():
            raise FormatError("the first note has a number out of range")
        process = WatchedProcess(join.pid, join.joined_us)
        if exited_us := ring.count(Word.EXITED_US) if process.exited_us else 0:
            status = ring.count(Word.WAIT_STATUS) & 0x1FFFF  # an earlier agent saw how it ended
            process.exited_us, process.wait_status = exited_us, status - 1 if status else None
        super().__init__(join.rank, process, join.code_map, probes)
        self.identity = replace(self.identity, joined=True)
        self.is_hooked = join.variables is None  # else the NCCL plugin has made its ring
        if join.variables is not None:
            self.join = replace(join, launch=join.launch or launch_key(join.variables))
            self.identity = plugin_process(self.identity, join.variables)
        self.plugin = PluginFiles(path, ring)
        self.new_metadata = [self.identity]
        self.gpus: tuple[GpuNote, ...] = ()
        self.connecting_since_us = 0
        self.waiting_since_us = 0  # in an operation on its device, if that is long
        self._overflows = dict.fromkeys(OVERFLOWS, 0)  # as last reported
        self._began_us = 0
        self._failures = b""  # as records of the ring
        self._splits = SplitReporter(join.rank, ring.splits)
        self.threads.assume_progress(min(ring.words[Word.PROGRESS_NS], monotonic_us() * 1000))
        self._take_notes(notes[1:])

    def resume(self, offsets: ReadOffsets) -> None:
        self._remember(self.plugin.resume(offsets))

    def collect(self, stack_after_us: int) -> Reading:
        ring = self.ring
        lost, rows = ring.lost, ring.read_rows(self.rank)
        self._take_notes(ring.read_notes())  # after the tables, so that their ids are known
        progress_us = self._follow_threads(rows, has_gap=ring.lost > lost) or self.join.joined_us
        heartbeat_us = ring.words[Word.HEARTBEAT_NS] // 1000
        now_us = monotonic_us()
        progress_us = min(progress_us, now_us)
        holds_gil = heartbeat_us > 0 and now_us - heartbeat_us > _GIL_HELD_US
        has_exited = bool(self.process.exited_us)
        opened, side_us = self.threads.mark_side(rows.open), self.threads.side_device_us
        device, opened = read_device(
            ring.words, opened, now_us, has_exited=has_exited, side_used_us=side_us
        )
        rows = rows._replace(open=opened, finished=self.threads.mark_side(rows.finished))
        rows = self.plugin.add_rows(rows)
        self._take_notes(self.plugin.read_notes())
        progress_us = min(max(progress_us, self.plugin.count(Word.PROGRESS_NS) // 1000), now_us)
        self._observe(progress_us, stack_after_us, device, holds_gil=holds_gil)
        self.waiting_since_us = 0
        if self._stack_asked_us > progress_us and not has_exited:  # it has been quiet for long
            self.new_metadata += self.plugin.changed_links(self.rank, progress_us, now_us)
            if any(flags & Flag.DEVICE for flags in column(rows.open, "flags")):
                self.waiting_since_us = progress_us
        self._remember(rows.finished)
        if self._failures:
            rows = rows._replace(open=rows.open + self._failures)
        if splits := self._splits.report(rows.open, progress_us, now_us, has_exited=has_exited):
            self.new_metadata.append(splits)
        self.connecting_since_us = 0
        if rows.open:
            begun = np.frombuffer(rows.open, RECORD)[["op", "device_flags", "enqueued_ns"]].tolist()
            connecting_ns = [
                ns for op, flags, ns in begun if op in _CONNECTING or flags & DeviceFlag.BUILDING
            ]
            self.connecting_since_us = min(connecting_ns, default=0) // 1000
            own_ns = (
                ns
                for op, flags, ns in begun
                if op != Op.SPAN and not flags & DeviceFlag.SIDE_THREAD
            )
            self._began_us = max(self._began_us, max(own_ns, default=0) // 1000)
        self._began_us = min(now_us, self._began_us)
        heartbeat = self._heartbeat(progress_us) | {
            "incomplete": ring.words[Word.INCOMPLETE] != 0 or self.plugin.is_incomplete(now_us),
            "joined": True,
            "step": ring.count(Word.STEP),
            "operations": self._total(Word.OPERATIONS),
            "began_us": self._began_us,
            "lost_hook": min(self._total(Word.LOST) + ring.damaged_notes, MAX_NUMBER),
            "lost_ring": ring.lost,
        }
        self._count_losses()
        return heartbeat, rows

    def _follow_threads(self, rows: RingRows, *, has_gap: bool) -> int:
        """Returns the rank's last progress in microseconds, leaving its side threads out."""
        words, threads = self.ring.words, self.threads
        progress_ns = min(words[Word.PROGRESS_NS], monotonic_us() * 1000)
        if has_gap:
            threads.assume_progress(progress_ns)
        threads.observe(rows.open + rows.finished, progress_ns, words[Word.STEPPING_THREAD])
        words[Word.TRAINING_PROGRESS_NS] = threads.progress_ns
        self.process.side_threads = threads.side_ids
        return (threads.progress_ns or progress_ns) // 1000

    def _total(self, word: int) -> int:
        return min(self.ring.count(word) + self.plugin.count(word), MAX_NUMBER)

    def _count_losses(self) -> None:
        ring, counts = self.ring, self.losses.counts
        counts[Cause.RING_FULL] = ring.lost - counts[Cause.INVALID_EVENTS]
        counts[Cause.DAMAGED_NOTES] = ring.damaged_notes
        for word, (cause, detail) in OVERFLOWS.items():
            if (count := self._total(word)) != self._overflows[word]:
                self._overflows[word] = count
                self.new_metadata.append(Loss(self.rank, cause, count, detail))

    def count_invalid(self, events: int, state_rows: int) -> None:
        """Count invalid rows. The state is read repeatedly, so only its peak count is kept."""
        self.ring.lost += events
        counts = self.losses.counts
        counts[Cause.INVALID_EVENTS] += events
        counts[Cause.INVALID_STATE] = max(counts[Cause.INVALID_STATE], state_rows)

    def report_address(self, address: str) -> None:
        self.identity = replace(self.identity, address=address)
        self.new_metadata.append(self.identity)

    def ask_for_stack(self, now_us: int) -> None:
        self.ring.words[Word.STACK_REQUEST] = now_us
        super().ask_for_stack(now_us)

    def _report_exit(self) -> None:
        status = self.process.wait_status
        self.ring.words[Word.WAIT_STATUS] = 0 if status is None else status + 1
        self.ring.words[Word.EXITED_US] = self.process.exited_us
        super()._report_exit()

    def _remember(self, records: bytes) -> None:
        if records:
            self._splits.observe(records)
            finished = np.frombuffer(records, RECORD)
            began_ns = finished["enqueued_ns"] * (finished["op"] < FIRST_LIFECYCLE)
            began_ns *= finished["device_flags"] & DeviceFlag.SIDE_THREAD == 0
            self._began_us = max(self._began_us, began_ns.item(began_ns.argmax()) // 1000)
            if self._failures or State.FAILED in finished["state"].tobytes():
                self._keep_failures(finished)

    def _keep_failures(self, finished: Table) -> None:
        """Keep failures in the state until the rank communicates again: they explain its end."""
        failed = (finished["state"] == State.FAILED) & (finished["flags"] & Flag.REFUSED == 0)
        failures = np.frombuffer(self._failures + finished[failed].tobytes(), RECORD)
        went_on = (finished["op"] < FIRST_LIFECYCLE) | (finished["op"] == Op.CREATE_GROUP)
        went_on &= finished["device_flags"] & DeviceFlag.SIDE_THREAD == 0
        recovered_ns = finished["enqueued_ns"][went_on & (finished["state"] == State.COMPLETED)]
        standing = failures[failures["finished_ns"] > recovered_ns.max(initial=0)]
        self._failures = standing[:_KEPT_FAILURES].tobytes()

    def _take_notes(self, notes: list[tuple[str, object]]) -> None:
        for kind, body in notes:
            try:
                if kind == "thread":
                    self.threads.add_thread(parse(ThreadNote, body, kind))
                elif kind == "gpu":
                    self.gpus = tuple({*self.gpus[:_MAX_GPUS], parse(GpuNote, body, kind)})
                elif kind == "thread_dump":
                    self._stacks.inside = parse(ThreadDump, body, kind)
                    self._report_stack()
                entry = parse_metadata(kind, body, self.join.world_size)
            except FormatError:
                self.ring.damaged_notes += 1
                continue
            self.threads.add_metadata(entry)
            if isinstance(entry, Process):
                self.identity = replace(entry, started_us=self.process.started_us)
                self.new_metadata.append(self.identity)
            elif isinstance(entry, Ending):
                # The worker is leaving, and its function has not returned.
                if self.code_map.ends_with_function and not entry.in_worker and not entry.exited_us:
                    entry = replace(entry, interrupted=True)
                self._ending = entry
                self.new_metadata.append(entry)
                if entry.exited_us > 0:  # the process goes on, as a rank of another job
                    self.process.mark_ended(entry.exited_us)
            elif entry is not None:
                self.new_metadata.append(entry)
