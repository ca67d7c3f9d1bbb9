"""A stream's undelivered facts and blocks, kept until the server acknowledges them."""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from rankwatch.protocol.batch import MAX_BATCH_BLOCKS, MAX_BATCH_EVENTS
from rankwatch.protocol.facts import Fact

MAX_WAITING_BYTES = 16 << 20  # about two million events
_MAX_BLOCK_BYTES_A_BATCH = 2 << 20
_MAX_FACTS_A_BATCH = 500


@dataclass(frozen=True)
class Progress:
    """How far one rank's ring had been read when a block was made."""

    events: int  # of that rank, in the block
    position: int
    lost: int


@dataclass(frozen=True)
class Block:
    number: int
    data: bytes
    ranks: dict[int, Progress]

    @property
    def events(self) -> int:
        return sum(progress.events for progress in self.ranks.values())


class Outbox:
    def __init__(self) -> None:
        self._facts: dict[tuple[type, str], Fact] = {}
        self._unsent: dict[tuple[type, str], Fact] = {}
        self.blocks: deque[Block] = deque()
        self._waiting_bytes = 0

    @property
    def is_empty(self) -> bool:
        return not self._unsent and not self.blocks

    def add_fact(self, fact: Fact) -> None:
        key = (type(fact), fact.key)
        if self._facts.get(key) != fact:
            self._facts[key] = self._unsent[key] = fact

    def resend_facts(self) -> None:
        self._unsent = dict(self._facts)

    def add_block(self, block: Block) -> None:
        self.blocks.append(block)
        self._waiting_bytes += len(block.data)

    def shed(self) -> list[Block]:
        """Drop and return the oldest blocks that are over the limit."""
        dropped = []
        while self._waiting_bytes > MAX_WAITING_BYTES:
            dropped.append(self._pop_block())
        return dropped

    def next_delivery(self) -> tuple[list[Fact], list[Block], bool]:
        """The oldest facts and blocks that fit in a batch, and whether more are waiting."""
        facts = list(islice(self._unsent.values(), _MAX_FACTS_A_BATCH))
        blocks: list[Block] = []
        size_bytes = events = 0
        for block in islice(self.blocks, MAX_BATCH_BLOCKS):
            size_bytes += len(block.data)
            events += block.events
            if blocks and (size_bytes > _MAX_BLOCK_BYTES_A_BATCH or events > MAX_BATCH_EVENTS):
                break
            blocks.append(block)
        return facts, blocks, len(facts) < len(self._unsent) or len(blocks) < len(self.blocks)

    def remove(self, facts: list[Fact], blocks: list[Block]) -> None:
        for fact in facts:
            if self._unsent.get((type(fact), fact.key)) is fact:
                del self._unsent[type(fact), fact.key]
        while blocks and self.blocks and self.blocks[0].number <= blocks[-1].number:
            self._pop_block()

    def _pop_block(self) -> Block:
        block = self.blocks.popleft()
        self._waiting_bytes -= len(block.data)
        return block
