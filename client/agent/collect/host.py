"""Collects this host's ranks of one attempt of a job, a stream, and builds its batches."""

import secrets
import signal
import socket
import time
from collections.abc import Iterable
from dataclasses import replace

from rankwatch.client.agent.collect import ras, validate
from rankwatch.client.agent.collect.hardware.source import RankView
from rankwatch.client.agent.collect.hardware.watcher import HardwareWatcher
from rankwatch.client.agent.collect.process import (
    WatchedProcess,
    monotonic_us,
)
from rankwatch.client.agent.collect.rank import HOST, JoinedRank, LaunchedRank
from rankwatch.client.agent.collect.siblings import find_siblings
from rankwatch.client.agent.event_loop import BackgroundThread
from rankwatch.client.agent.export.queue import DestinationQueue, ExportQueue
from rankwatch.client.agent.export.spool import Spool, SpooledBlock
from rankwatch.client.agent.losses import Losses
from rankwatch.protocol.batch import Batch, Clock, Origin
from rankwatch.protocol.metadata import DeviceError, Ending, Metadata, RasReport
from rankwatch.protocol.names import storable
from rankwatch.protocol.ring import Word
from rankwatch.protocol.tables import Table

_SLOW_CONNECTION_US = 300_000
_RAS_PERIOD_US = 10_000_000


def _tells_of_a_failure(entry: Metadata) -> bool:
    if isinstance(entry, Ending):
        return bool(entry.error or entry.signal or entry.code or not entry.script_ended_us)
    return isinstance(entry, DeviceError)


class HostStream:
    def __init__(
        self,
        job: str,
        first: JoinedRank,
        probes: BackgroundThread,
        spool: Spool,
        offsets_words: Iterable[int],
    ) -> None:
        # Kept in the rings, so that the successor of a killed agent goes on with the same stream.
        self._id = first.ring.words[Word.STREAM] or secrets.randbits(63) | 1
        launch = storable(first.join.launch, 255)
        self.origin = Origin(job, f"{self._id:016x}", HOST, first.join.world_size, launch)
        self.ranks: dict[int, JoinedRank] = {}
        self.launched: dict[int, LaunchedRank] = {}
        self.queue = ExportQueue(self.origin.stream, spool, offsets_words)
        self.host_losses = Losses()
        self.is_over = False  # as of the last collection
        self.closing: set[int] = set()  # the ranks whose final report is in the last collection
        self._arrivals: list[JoinedRank] = []
        self._probes = probes
        self._hardware = HardwareWatcher()
        self._address_was_asked = False
        self._ras_asked_us = -_RAS_PERIOD_US
        self.add(first)

    @property
    def is_retired(self) -> bool:
        """Whether an earlier agent began to remove these rings, so that some may be missing."""
        return any(rank.ring.words[Word.RETIRED] == self._id for rank in self.ranks.values())

    @property
    def heartbeats(self) -> Table:
        """As of the last collection."""
        return self._state.heartbeats

    def accepts(self, rank: JoinedRank) -> bool:
        """Whether a rank belongs here, and not to a restart or another job of the same name."""
        if rank.rank in self.ranks or rank.join.world_size != self.origin.world_size:
            return False
        if rank.ring.words[Word.STREAM]:
            return rank.ring.words[Word.STREAM] == self._id
        exits_us = [each.process.exited_us for each in self.ranks.values()]
        return (
            rank.join.launch == self.origin.launch
            and all(each.is_hooked == rank.is_hooked for each in self.ranks.values())
            and not self.is_retired
            and not any(0 < exited_us < rank.process.started_us for exited_us in exits_us)
        )

    def add(self, rank: JoinedRank) -> None:
        rank.ring.words[Word.STREAM] = self._id
        self.ranks[rank.rank] = rank
        self._arrivals.append(rank)
        self.is_over = False
        if (earlier := self.launched.pop(rank.rank, None)) is not None:
            earlier.process.close()

    def processes(self) -> list[WatchedProcess]:
        return [rank.process for rank in (*self.ranks.values(), *self.launched.values())]

    def collect(self, stack_after_us: int) -> None:
        """Read every rank: the state replaces the last one, and the events are kept."""
        self._admit_arrivals()
        self.closing = {rank.rank for rank in self.ranks.values() if rank.ring.words[Word.CLOSING]}
        self._taken_us = monotonic_us()
        everyone = [*self.ranks.values(), *self.launched.values()]
        self._read(everyone, stack_after_us)
        metadata = [entry for each in everyone for entry in each.take_metadata()]
        is_urgent = any(map(_tells_of_a_failure, metadata))
        for entry in (*self._hardware.collect(self._rank_views(), is_urgent=is_urgent), *metadata):
            self.queue.add_metadata(entry)
        for loss in self.host_losses.changed_metadata(min(self.ranks)):
            self.queue.add_metadata(loss)
        self.is_over = all(rank.process.exited_us for rank in self.ranks.values())
        self.queue.seal_if_due()
        self.note_new_state()
        self._look_into_slow_connections()
        self._ask_ras_if_stuck()

    def _read(self, everyone: list[LaunchedRank], stack_after_us: int) -> None:
        readings = [rank.collect(stack_after_us) for rank in everyone]
        self._state, checked = validate.combine(readings, self.origin.world_size)
        for rank, each in zip(self.ranks.values(), checked, strict=False):
            if each.invalid_events or each.invalid_state_rows:
                rank.count_invalid(each.invalid_events, each.invalid_state_rows)
            self.queue.add_events(rank.rank, each.events, rank.plugin.position)

    def _rank_views(self) -> list[RankView]:
        return [
            RankView(
                number,
                rank.process.pid,
                rank.gpus,
                has_remote_peers=len(self.ranks) < self.origin.world_size,
                has_exited=bool(rank.process.exited_us),
                was_killed=rank.process.wait_status == signal.SIGKILL,
            )
            for number, rank in self.ranks.items()
        ]

    def note_new_state(self) -> None:
        for pending in self.queue.by_destination.values():
            pending.has_new_state = True

    def next_batch(
        self, pending: DestinationQueue, limit_bytes: int
    ) -> tuple[Batch, list[SpooledBlock]]:
        """The newest state, with the oldest metadata and blocks that the destination lacks."""
        metadata = pending.next_metadata()
        loaded = self.queue.load(pending, limit_bytes, pending.refusals.max_parts - len(metadata))
        waiting = len(pending.metadata) + len(pending.blocks) + self.queue.unsealed_events
        pending.has_new_state = behind = waiting > len(metadata) + len(loaded)
        heartbeats = self._state.heartbeats.copy()
        heartbeats["lost_spool"][: len(self.ranks)] = [
            pending.deliveries[rank].lost for rank in self.ranks
        ]
        self._taken_us += 1  # the losses may have grown, and only a later state replaces one
        clock = Clock(self._taken_us, monotonic_us(), time.time_ns() // 1000)
        numbered = [(block.number, data) for block, data in loaded]
        state = replace(self._state, heartbeats=heartbeats)
        blocks = [block for block, _ in loaded]
        return Batch(self.origin, clock, state, metadata, numbered, behind), blocks

    def close(self) -> None:
        self._admit_arrivals()
        for rank in self.ranks.values():
            rank.ring.words[Word.RETIRED] = self._id
        self.queue.close()
        self._hardware.close()
        for process in self.processes():
            process.close()
        for rank in self.ranks.values():
            rank.ring.remove()

    def _admit_arrivals(self) -> None:
        if self._arrivals:
            headers = {rank.rank: rank.ring.words for rank in self._arrivals}
            for rank, offsets in self.queue.add_ranks(headers).items():
                self.ranks[rank].resume(offsets)
            self._arrivals = []

    def _look_into_slow_connections(self) -> None:
        """Find the launcher's other children, which the waiting ranks may be waiting for."""
        slow = [
            rank
            for rank in self.ranks.values()
            if 0 < rank.connecting_since_us < self._taken_us - _SLOW_CONNECTION_US
        ]
        if not slow:
            return
        known = {process.pid for process in self.processes()}
        for number, pid in find_siblings(slow[0]).items():
            is_new = number not in self.ranks and number not in self.launched and pid not in known
            if is_new and number < self.origin.world_size:
                process = WatchedProcess(pid, monotonic_us())
                self.launched[number] = LaunchedRank(
                    number, process, slow[0].code_map, self._probes
                )
        on_other_hosts = len(self.ranks) + len(self.launched) < self.origin.world_size
        if on_other_hosts and self._is_multi_host(slow[0]) and not self._address_was_asked:
            self._address_was_asked = True  # Gloo advertises this address, unless told otherwise
            self._probes.submit(
                lambda: socket.gethostbyname(socket.gethostname()), self._on_address
            )

    def _ask_ras_if_stuck(self) -> None:
        """Once in a wait, and only on rank 0's host: any process answers for the whole job."""
        since_us = max(rank.waiting_since_us for rank in self.ranks.values())
        is_due = (
            since_us > self._ras_asked_us and self._taken_us > self._ras_asked_us + _RAS_PERIOD_US
        )
        if since_us and is_due and (first := self.ranks.get(0)):
            self._ras_asked_us = asked_us = self._taken_us
            pids = [process.pid for process in self.processes()]
            address = first.identity.settings.get("NCCL_RAS_ADDR", "")

            def report(lines: list[str] | Exception) -> None:
                if lines and not isinstance(lines, Exception):
                    first.new_metadata.append(RasReport(0, asked_us, lines))

            self._probes.submit(lambda: ras.ask(pids, address), report)

    @staticmethod
    def _is_multi_host(rank: JoinedRank) -> bool:
        master = rank.identity.settings.get("MASTER_ADDR", "localhost")
        return master not in ("localhost", "::1") and not master.startswith("127.")

    def _on_address(self, address: str | Exception) -> None:
        for rank in self.ranks.values():
            rank.report_address(address if isinstance(address, str) else "unresolved")
