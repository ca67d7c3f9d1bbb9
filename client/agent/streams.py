"""A stream: this host's ranks of one attempt of a job, and the batches that tell of them."""

import secrets
import socket
import time
from collections import Counter

import numpy as np

from rankwatch.client.agent.background import Background
from rankwatch.client.agent.outbox import Block, Outbox, Progress
from rankwatch.client.agent.processes import (
    WatchedProcess,
    children_of,
    environment_of,
    monotonic_us,
)
from rankwatch.client.agent.ranks import HOST, JoinedRank, LaunchedRank
from rankwatch.client.settings import launch_key
from rankwatch.protocol import tables
from rankwatch.protocol.batch import Batch, Clock, HostState, Origin
from rankwatch.protocol.blocks import MAX_EVENTS, encode_block
from rankwatch.protocol.facts import Fact
from rankwatch.protocol.ring import Word
from rankwatch.protocol.tables import Table

_SLOW_CONNECTION_US = 300_000


class Stream:
    def __init__(self, job: str, first: JoinedRank, probes: Background) -> None:
        # Kept in the rings, so that the successor of a killed agent goes on with the same stream.
        self._id = first.ring.words[Word.STREAM] or secrets.randbits(63) | 1
        self.origin = Origin(job, f"{self._id:016x}", HOST, first.world_size, first.launch)
        self.ranks: dict[int, JoinedRank] = {}
        self.launched: dict[int, LaunchedRank] = {}
        self.outbox = Outbox()
        self.was_acknowledged = False
        self.has_news = True
        self.is_over = False  # as of the last collection
        self.closing: list[JoinedRank] = []  # those whose last words the last collection holds
        self._probes = probes
        self._address_was_asked = False
        self._last_block_number = 0
        self.add(first)

    def accepts(self, rank: JoinedRank) -> bool:
        """False for a rank of a restart, or of another job with the same name."""
        if rank.ring.words[Word.STREAM]:
            return rank.ring.words[Word.STREAM] == self._id
        exits_us = [each.process.exited_us for each in self.ranks.values()]
        return (
            (rank.launch, rank.world_size) == (self.origin.launch, self.origin.world_size)
            and rank.rank not in self.ranks
            and not any(0 < exited_us < rank.process.started_us for exited_us in exits_us)
        )

    def add(self, rank: JoinedRank) -> None:
        rank.ring.words[Word.STREAM] = self._id
        self.ranks[rank.rank] = rank
        self.is_over = False
        if (earlier := self.launched.pop(rank.rank, None)) is not None:
            earlier.process.close()

    @property
    def undelivered(self) -> int:
        """The events that the server does not have, whether lost or still waiting."""
        lost = sum(rank.lost_undelivered for rank in self.ranks.values())
        return lost + sum(block.events for block in self.outbox.blocks)

    def processes(self) -> list[WatchedProcess]:
        return [rank.process for rank in (*self.ranks.values(), *self.launched.values())]

    def collect(self, stack_after_us: int) -> None:
        """Read every rank: the state replaces the last one, and the events become blocks."""
        self.closing = [rank for rank in self.ranks.values() if rank.ring.words[Word.CLOSING]]
        self._taken_us = monotonic_us()
        everyone = [*self.ranks.values(), *self.launched.values()]
        states, events = zip(*(rank.collect(stack_after_us) for rank in everyone), strict=True)
        self._state = HostState(
            tables.concatenate([state.pulses for state in states], tables.PULSE),
            tables.concatenate([state.lanes for state in states], tables.LANE),
            tables.concatenate([state.open for state in states], tables.EVENT),
            tables.concatenate([state.backlog for state in states], tables.BACKLOG),
        )
        self._add_blocks(tables.concatenate(events, tables.EVENT))
        for rank in everyone:
            for fact in rank.new_facts:
                self.outbox.add_fact(fact)
            rank.new_facts = []
        self.is_over = all(rank.process.exited_us for rank in self.ranks.values())
        self.has_news = True
        self._look_into_slow_connections()

    def _add_blocks(self, events: Table) -> None:
        for start in range(0, len(events), MAX_EVENTS):
            part = events[start : start + MAX_EVENTS]
            ranks, counts = np.unique(part["rank"], return_counts=True)
            progress = {
                rank: Progress(count, self.ranks[rank].ring.position, self.ranks[rank].ring.lost)
                for rank, count in zip(ranks.tolist(), counts.tolist(), strict=True)
            }
            self._last_block_number = max(self._last_block_number + 1, monotonic_us())
            self.outbox.add_block(Block(self._last_block_number, encode_block(part), progress))

    def next_batch(self) -> tuple[Batch, list[Block]]:
        facts, blocks, behind = self.outbox.next_delivery()
        clock = Clock(self._taken_us, monotonic_us(), time.time_ns() // 1000)
        numbered = [(block.number, block.data) for block in blocks]
        self.has_news = behind
        return Batch(self.origin, clock, self._state, facts, numbered, behind), blocks

    def settle(self, facts: list[Fact], blocks: list[Block], *, lost: bool) -> None:
        """Forget what the server has taken, or what it never will."""
        self.outbox.remove(facts, blocks)
        losses: Counter[int] = Counter()
        for block in blocks:
            for rank, progress in block.ranks.items():
                words = self.ranks[rank].ring.words
                words[Word.SHIPPED], words[Word.LOST_RING] = progress.position, progress.lost
                losses[rank] += progress.events * lost
        for rank, count in losses.items():
            self.ranks[rank].lost_undelivered += count
            self.ranks[rank].ring.words[Word.LOST_SPOOL] = self.ranks[rank].lost_undelivered

    def close(self) -> None:
        for process in self.processes():
            process.close()
        for rank in self.ranks.values():
            rank.ring.remove()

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
        for pid in set(children_of(slow[0].process.parent)) - known:
            environ = environment_of(pid)
            text = environ.get("RANK") or environ.get("PADDLE_TRAINER_ID", "")
            number = int(text) if text.isdecimal() else self.origin.world_size
            is_new = number not in self.ranks and number not in self.launched
            has_master = "MASTER_PORT" in environ or "PADDLE_MASTER" in environ
            ours = launch_key(environ) == self.origin.launch and has_master
            if is_new and ours and number < self.origin.world_size:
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

    @staticmethod
    def _is_multi_host(rank: JoinedRank) -> bool:
        master = rank.identity.settings.get("MASTER_ADDR", "localhost")
        return master not in ("localhost", "::1") and not master.startswith("127.")

    def _on_address(self, address: str | Exception) -> None:
        for rank in self.ranks.values():
            rank.tell_address(address if isinstance(address, str) else "unresolved")
