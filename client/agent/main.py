"""The agent's main loop: finds new ranks, collects from them, and sends until all have ended."""

import contextlib
import os
import time
from collections import Counter
from functools import partial

from rankwatch.client import job_folder
from rankwatch.client.agent.collect.host import HostStream
from rankwatch.client.agent.collect.rank import JoinedRank
from rankwatch.client.agent.event_loop import BackgroundThread, EventLoop
from rankwatch.client.agent.export.file import FileDestination
from rankwatch.client.agent.export.http import HttpDestination
from rankwatch.client.agent.export.sender import Destination, Sender
from rankwatch.client.agent.export.spool import Spool
from rankwatch.client.agent.kill.executor import KillExecutor
from rankwatch.client.agent.losses import Cause
from rankwatch.client.agent.shutdown import Shutdown
from rankwatch.client.safety import is_strict
from rankwatch.client.settings import Settings
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.ring import RING_SUFFIX, Word

_TICK_S = 0.1
# Ranks join close together, and one that is reaped before we find it leaves no exit status.
_JOINING_TICK_S = 0.01
_JOINING_S = 3.0  # after the last new ring
_MAX_FAILURES = 3
_RESET_AFTER_S = 300.0
_SPOOL_MB = 256
_RECORD_MB = 1024


class Agent:
    def __init__(self, folder: str, settings: Settings, losses: Counter[Cause]) -> None:
        self._losses = losses  # of the whole host
        self._folder = folder
        self._job = settings.job
        self._warned: set[str] = set()
        self._loop = EventLoop(self._on_exit)
        self._probes = BackgroundThread(self._loop)
        self._spool = Spool(folder, self._size_bytes("RANKWATCH_SPOOL_MB", _SPOOL_MB))
        destinations: list[Destination] = []
        if settings.server:
            destinations.append(HttpDestination(settings, folder))
        if settings.record:
            limit_bytes = self._size_bytes("RANKWATCH_RECORD_MB", _RECORD_MB)
            destinations.append(FileDestination(settings.record, limit_bytes))
        self._senders = [
            Sender(each, self._loop, partial(self._warn_once, each.address))
            for each in destinations
        ]
        self._shutdown = Shutdown(self._senders, partial(job_folder.post_notice, folder))
        self._streams: list[HostStream] = []
        self._executors: dict[HostStream, KillExecutor] = {}
        self._seen: set[str] = set()
        self._joined_s = 0.0
        self._collected_s = 0.0
        self._idle_since_s = 0.0

    def run(self) -> None:
        has_woken = True
        while True:
            if self._find_new_ranks() or self._until_report_s() <= 0 or self._ranks_need_reading():
                self._collect()
                has_woken = True
            self._follow_kill_orders()
            is_ending = not self._streams or any(s.is_over or s.closing for s in self._streams)
            for sender in self._senders:
                sender.work(self._streams)
            if has_woken or is_ending:
                self._close_finished_streams()
                is_done = not self._streams and job_folder.clean_up(self._folder)
                self._shutdown.report_status(self._streams)
                if is_done:
                    return
                self._release_leaving_ranks()
            is_quiet = not is_ending and all(each.is_idle(self._streams) for each in self._senders)
            has_woken = self._sleep(is_quiet=is_quiet)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            if job_folder.is_first_to_warn(self._folder, f"agent: {topic}"):  # also after a restart
                job_folder.post_notice(self._folder, message)

    def _size_bytes(self, variable: str, default_mb: int) -> int:
        text = os.environ.get(variable) or str(default_mb)
        with contextlib.suppress(ValueError):
            if 0 < float(text) < 1e9:
                return int(float(text) * 2**20)
        self._warn_once(variable, f"{variable} is not a number above 0, and is ignored.")
        return default_mb << 20

    def _ring_names(self) -> set[str]:
        try:
            return {name for name in os.listdir(self._folder) if name.endswith(RING_SUFFIX)}
        except FileNotFoundError:  # someone cleaned the folder; the mapped rings still work
            return set()

    def _find_new_ranks(self) -> bool:
        names = self._ring_names()
        arrivals = []
        for name in names - self._seen:
            path = os.path.join(self._folder, name)
            try:
                arrivals.append(JoinedRank(path, self._probes))
            except (OSError, FormatError) as error:
                self._losses[Cause.UNREADABLE_RING] += 1
                self._warn_once(
                    "ring", f"cannot read a rank's ring ({error}). Training goes on, unobserved."
                )
                with contextlib.suppress(OSError):
                    os.unlink(path)
        self._seen = names
        # Those that an earlier agent gave a stream come first, so that the others can join it.
        # A process that the NCCL plugin watched before its hook did has two rings, in that order.
        arrivals.sort(key=lambda each: each.join.joined_us)
        arrivals.sort(key=lambda each: (not each.ring.words[Word.STREAM], each.process.started_us))
        for rank in arrivals:
            self._place(rank)
            self._joined_s = time.monotonic()
        for stream in [each for each in self._streams if arrivals and each.is_retired]:
            stream.close()
            self._streams.remove(stream)
        return bool(arrivals)

    def _place(self, rank: JoinedRank) -> None:
        stream = next((each for each in self._streams[::-1] if each.accepts(rank)), None)
        if stream is None:
            words = [sender.destination.offsets_word for sender in self._senders]
            self._streams.append(HostStream(self._job, rank, self._probes, self._spool, words))
            self._shutdown.note_restart(rank.join.report)
        else:
            stream.add(rank)

    def _until_report_s(self) -> float:
        period_s = min(sender.report_period_s for sender in self._senders)
        return self._collected_s + period_s - time.monotonic()

    def _ranks_need_reading(self) -> bool:
        for stream in self._streams:
            for number, rank in stream.ranks.items():
                ring = rank.ring
                if rank.plugin.is_filling or (
                    ring.words[Word.CLOSING] and number not in stream.closing
                ):
                    return True
        return False

    def _collect(self) -> None:
        self._collected_s = time.monotonic()
        hang_after_s = min(sender.hang_after_s for sender in self._senders)
        stack_after_us = int(min(5.0, hang_after_s / 2) * 1e6)
        for stream in self._streams:
            if not stream.is_over:
                stream.host_losses.counts = self._losses
                stream.collect(stack_after_us)
            if any(rank.ring.lost for rank in stream.ranks.values()):
                self._warn_once(
                    "overflow",
                    "the event ring is full; raise RANKWATCH_RING_EVENTS. Training goes on and "
                    "hangs are still found; the events that are lost are counted.",
                )
        for stream in self._streams:
            if stream.queue.drop_overflow():
                stream.note_new_state()

    def _follow_kill_orders(self) -> None:
        for stream in self._streams:
            for sender in self._senders:
                if (order := sender.pending(stream).kill_order) and not stream.is_over:
                    if stream not in self._executors:
                        self._executors[stream] = KillExecutor(stream, self._collect)
                    if message := self._executors[stream].follow(order):
                        self._shutdown.note_kill(stream, message)
                        self._shutdown.report_status(self._streams)

    def _release_leaving_ranks(self) -> None:
        for stream in self._streams:
            for number in stream.closing:
                if all(
                    number in sender.pending(stream).flushed_ranks or sender.is_stuck
                    for sender in self._senders
                ):
                    stream.ranks[number].ring.words[Word.FLUSHED] = 1

    def _sleep(self, *, is_quiet: bool) -> bool:
        """Sleep for a tick or, if quiet, until there is work. True after a result or an exit."""
        processes = [each for s in self._streams for each in s.processes() if not each.exited_us]
        tick_s = _JOINING_TICK_S if time.monotonic() - self._joined_s < _JOINING_S else _TICK_S
        while True:  # neither a ring nor the folder can wake us, so each tick checks them
            left_s = max(0.0, self._until_report_s())
            if self._loop.wait(processes, min(tick_s, left_s)):
                return True
            is_due = not is_quiet or left_s <= tick_s
            if is_due or self._ranks_need_reading() or self._ring_names() - self._seen:
                return False

    def _on_exit(self) -> None:
        self._collected_s = 0.0
        for sender in self._senders:
            sender.retry_now()

    def _close_finished_streams(self) -> None:
        over = [stream for stream in self._streams if stream.is_over]
        now_s = time.monotonic()
        # While a later attempt runs, an earlier one can wait for its destinations too.
        is_idle = bool(over) and len(over) == len(self._streams)
        self._idle_since_s = (self._idle_since_s or now_s) if is_idle else 0.0
        for stream in over:
            if all(
                sender.has_delivered(stream)
                or (is_idle and sender.has_timed_out(self._idle_since_s))
                for sender in self._senders
            ):
                self._shutdown.retire(stream)
                self._executors.pop(stream, None)
                self._streams.remove(stream)


def main(folder: str) -> None:
    job_folder.remove_abandoned(folder)
    failures = 0
    losses: Counter[Cause] = Counter()
    while True:
        began_s = time.monotonic()
        try:
            # A new Agent resumes from the rings and the spool.
            return Agent(folder, Settings.resolve(None, None, None), losses).run()
        except Exception:
            losses[Cause.AGENT_ERROR] += 1
            failures = failures + 1 if time.monotonic() - began_s < _RESET_AFTER_S else 1
            if is_strict() or failures == _MAX_FAILURES:
                raise
