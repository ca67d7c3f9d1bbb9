"""Queues a stream's metadata and finished events until each destination has acknowledged them."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

from rankwatch.client.agent.collect.process import monotonic_us
from rankwatch.client.agent.export.offsets import DeliveryOffsets, EventRange, ReadOffsets
from rankwatch.client.agent.export.refusals import Refusals
from rankwatch.client.agent.export.spool import Spool, SpooledBlock
from rankwatch.client.agent.losses import Cause, Losses
from rankwatch.protocol import tables
from rankwatch.protocol.batch import MAX_BATCH_BLOCKS, MAX_BATCH_EVENTS
from rankwatch.protocol.blocks import MAX_EVENTS, encode_block
from rankwatch.protocol.kill_order import KillOrder
from rankwatch.protocol.metadata import Group, Metadata
from rankwatch.protocol.names import count_ranks
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import MAX_WORLD_SIZE

_MAX_METADATA_A_BATCH = 500
_MAX_MEMBERS_A_BATCH = 2 * MAX_WORLD_SIZE
_FIRST_RETRY_OF_REFUSED_S = 5.0

MetadataKey = tuple[type, str]

# While nothing can be sent, events gather for longer: larger blocks take less room.
_GATHER_EVENTS = 4096
_GATHER_US = 10_000_000


class DestinationQueue:
    """The metadata and blocks of one stream that one destination has not yet acknowledged."""

    def __init__(self) -> None:
        self.deliveries: dict[int, DeliveryOffsets] = {}  # by rank
        self.metadata: dict[MetadataKey, Metadata] = {}
        self.blocks: dict[int, SpooledBlock] = {}  # by number, oldest first
        self.has_new_state = True  # a state that is newer than the last one taken
        self.attempt = 0  # as the server numbers them
        self.kill_order: KillOrder | None = None  # from the last answer
        self.verdict = ""  # likewise
        self.was_acknowledged = False
        self.flushed_ranks: set[int] = set()  # ranks whose final report was acknowledged
        self.losses = Losses()  # of this destination alone
        self.loss_metadata: dict[MetadataKey, Metadata] = {}
        self.refusals = Refusals()
        self.refused_metadata: dict[MetadataKey, Metadata] = {}  # set aside for a later try
        self._retry_delay_s = _FIRST_RETRY_OF_REFUSED_S
        self._retry_at_s = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self.has_new_state or self.metadata or self.blocks)

    @property
    def delivered(self) -> int:
        return sum(delivery.delivered for delivery in self.deliveries.values())

    @property
    def last_posted(self) -> int:
        """The last block that was posted. It may have been stored, even if no answer came."""
        return max(delivery.last_posted for delivery in self.deliveries.values())

    def expect(self, block: SpooledBlock) -> None:
        ranges = self._ranges(block)
        if any(delivery.lacks(part) for delivery, part in ranges):
            self.blocks[block.number] = block
            for delivery, part in ranges:
                delivery.expect(part)

    def note_posted(self, block: SpooledBlock) -> None:
        for delivery, _ in self._ranges(block):
            delivery.note_posted(block.number)

    def remove(self, block: SpooledBlock, *, is_delivered: bool) -> None:
        if self.blocks.pop(block.number, None) is not None:
            for delivery, part in self._ranges(block):
                delivery.remove(part, is_delivered=is_delivered)

    def count_loss(self, cause: Cause, count: int) -> None:
        self.losses.counts[cause] += count
        for entry in self.losses.changed_metadata(min(self.deliveries)):
            key = type(entry), entry.key
            self.metadata[key] = self.loss_metadata[key] = entry

    def forget(self, metadata: list[Metadata]) -> None:
        for entry in metadata:
            if self.metadata.get((type(entry), entry.key)) is entry:
                del self.metadata[type(entry), entry.key]
            if self.refused_metadata.pop((type(entry), entry.key), None) is not None:
                self.count_loss(Cause.REFUSED_METADATA, -1)

    def set_aside(self, key: MetadataKey) -> None:
        """Keep a refused metadata entry for a later try. It counts as lost until one succeeds."""
        if (entry := self.metadata.pop(key, None)) is None:
            return
        is_new = key not in self.refused_metadata
        self.refused_metadata[key] = entry
        self._retry_at_s = time.monotonic() + self._retry_delay_s
        if is_new:
            self.count_loss(Cause.REFUSED_METADATA, 1)

    def retry_refused_metadata_if_due(self) -> None:
        if self.refused_metadata and time.monotonic() >= self._retry_at_s:
            self._retry_delay_s *= 2
            self._retry_at_s = time.monotonic() + self._retry_delay_s
            self.retry_refused_metadata()

    def retry_refused_metadata(self) -> None:
        for key, entry in self.refused_metadata.items():
            self.metadata.setdefault(key, entry)

    def next_metadata(self) -> list[Metadata]:
        metadata: list[Metadata] = []
        members = 0
        most = min(_MAX_METADATA_A_BATCH, self.refusals.max_parts)
        for entry in islice(self.metadata.values(), most):
            if isinstance(entry, Group):
                members += count_ranks(entry.members)
            if members > _MAX_MEMBERS_A_BATCH:
                break
            metadata.append(entry)
        return metadata

    def next_blocks(self, limit_bytes: int, max_blocks: int) -> list[SpooledBlock]:
        """The oldest blocks that fit in a batch. The first one fits whatever its size."""
        blocks: list[SpooledBlock] = []
        size_bytes = events = 0
        for block in islice(self.blocks.values(), min(max_blocks, MAX_BATCH_BLOCKS)):
            size_bytes += block.size_bytes
            events += block.events
            if blocks and (size_bytes > limit_bytes or events > MAX_BATCH_EVENTS):
                break
            blocks.append(block)
        return blocks

    def _ranges(self, block: SpooledBlock) -> list[tuple[DeliveryOffsets, EventRange]]:
        deliveries = self.deliveries
        return [(deliveries[each.rank], each) for each in block.ranges if each.rank in deliveries]


class ExportQueue:
    """Seals events into blocks, and keeps each in the spool until every destination has it."""

    def __init__(self, stream: str, spool: Spool, offsets_words: Iterable[int]) -> None:
        self.by_destination = {first_word: DestinationQueue() for first_word in offsets_words}
        self.unsealed_events = 0  # read, and not yet in a block
        self._stream = stream
        self._spool = spool
        self._metadata: dict[MetadataKey, Metadata] = {}
        self._blocks: dict[int, SpooledBlock] = {}
        self._read_offsets: dict[int, ReadOffsets] = {}
        self._unsealed: dict[int, list[Table]] = {}
        self._positions: dict[int, int] = {}
        self._last_number = 0

    def add_ranks(self, headers: dict[int, memoryview]) -> dict[int, ReadOffsets]:
        """Add ranks. The first call recovers an earlier agent's blocks, so it needs all of them."""
        left = [] if self._read_offsets else self._spool.recover(self._stream)
        read_offsets = {rank: ReadOffsets(words) for rank, words in headers.items()}
        self._read_offsets |= read_offsets
        for block in left:
            self._seal(block)
        for first_word, pending in self.by_destination.items():
            for rank, words in headers.items():
                pending.deliveries[rank] = DeliveryOffsets(words, first_word, read_offsets[rank])
        for block in left:
            self._offer(block)
        for pending in self.by_destination.values():
            lost = sum(pending.deliveries[rank].lost for rank in headers)
            pending.count_loss(Cause.BEFORE_RESTART, lost)
        return read_offsets

    def add_metadata(self, entry: Metadata) -> None:
        key = (type(entry), entry.key)
        if self._metadata.get(key) != entry:
            self._metadata[key] = entry
            for pending in self.by_destination.values():
                pending.metadata[key] = entry

    def resend_metadata(self, pending: DestinationQueue) -> None:
        pending.metadata = self._metadata | pending.loss_metadata

    def add_events(self, rank: int, events: Table, position: int) -> None:
        if len(events):
            self._unsealed.setdefault(rank, []).append(events)
            self._positions[rank] = position
            self.unsealed_events += len(events)

    def undelivered(self, pending: DestinationQueue) -> int:
        """The events that a destination does not have, whether lost or still waiting."""
        sealed = sum(offsets.sealed for offsets in self._read_offsets.values())
        return sealed + self.unsealed_events - pending.delivered

    def seal_if_due(self) -> None:
        is_old = monotonic_us() - self._last_number > _GATHER_US
        if is_old or self.unsealed_events >= _GATHER_EVENTS:
            self.seal()

    def seal(self) -> None:
        for ranges, events in self._split_unsealed():
            self._last_number = max(self._last_number + 1, monotonic_us())
            data = encode_block(tables.concatenate(events, tables.EVENT))
            block = self._spool.put(self._stream, self._last_number, ranges, data)
            self._seal(block)
            self._offer(block)
        self._unsealed, self.unsealed_events = {}, 0

    def load(
        self, pending: DestinationQueue, limit_bytes: int, max_blocks: int
    ) -> list[tuple[SpooledBlock, bytes]]:
        """The blocks for a destination's next batch."""
        if not pending.blocks:
            self.seal()
        loaded = []
        for block in pending.next_blocks(limit_bytes, max_blocks):
            if (data := self._spool.read(block)) is None:
                self._drop(block, Cause.SPOOL_DAMAGED)
            else:
                pending.note_posted(block)
                loaded.append((block, data))
        return loaded

    def acknowledge(
        self, pending: DestinationQueue, blocks: list[SpooledBlock], metadata: list[Metadata]
    ) -> None:
        pending.forget(metadata)
        for block in blocks:
            pending.remove(block, is_delivered=True)
            self._discard_if_done(block)

    def give_up(self, pending: DestinationQueue, block: SpooledBlock, cause: Cause | None) -> None:
        if cause and block.number in pending.blocks:
            pending.count_loss(cause, block.events)
        pending.remove(block, is_delivered=False)
        self._discard_if_done(block)

    def drop_overflow(self) -> bool:
        """Drop the oldest blocks while the spool is over a limit. Returns whether any went.

        One that was posted stays: it may be stored already, and must not also count as lost.
        """
        spool = self._spool
        if not spool.is_full and not spool.memory_is_full:
            return False
        doubts = [(pending.blocks, pending.last_posted) for pending in self.by_destination.values()]
        count = len(self._blocks)
        for number, block in list(self._blocks.items()):
            if not spool.is_full and not spool.memory_is_full:
                break
            in_doubt = any(number <= posted and number in waiting for waiting, posted in doubts)
            if not in_doubt and (spool.is_full or block.is_in_memory):
                self._drop(block, Cause.SPOOL_FULL if spool.is_full else Cause.DISK_FULL)
        return len(self._blocks) < count

    def close(self) -> None:
        for block in list(self._blocks.values()):
            self._drop(block, None)  # nothing more is sent; the job's last line has the count

    def _split_unsealed(self) -> Iterator[tuple[list[EventRange], list[Table]]]:
        ranges: list[EventRange] = []
        pieces: list[Table] = []
        room = MAX_EVENTS
        for rank, parts in sorted(self._unsealed.items()):
            rest = parts[0] if len(parts) == 1 else tables.concatenate(parts, tables.EVENT)
            start = self._read_offsets[rank].sealed
            while len(rest):
                piece, rest = rest[:room], rest[room:]
                end = start + len(piece)
                ranges.append(EventRange(rank, start, end, self._positions[rank] - len(rest)))
                pieces.append(piece)
                start, room = end, room - len(piece)
                if not room:
                    yield ranges, pieces
                    ranges, pieces, room = [], [], MAX_EVENTS
        if ranges:
            yield ranges, pieces

    def _seal(self, block: SpooledBlock) -> None:
        self._last_number = max(self._last_number, block.number)
        for part in block.ranges:
            if part.rank in self._read_offsets:
                self._read_offsets[part.rank].seal(part)

    def _offer(self, block: SpooledBlock) -> None:
        self._blocks[block.number] = block
        for pending in self.by_destination.values():
            pending.expect(block)
        self._discard_if_done(block)

    def _drop(self, block: SpooledBlock, cause: Cause | None) -> None:
        for pending in self.by_destination.values():
            self.give_up(pending, block, cause)

    def _discard_if_done(self, block: SpooledBlock) -> None:
        is_awaited = any(block.number in pending.blocks for pending in self.by_destination.values())
        if not is_awaited and self._blocks.pop(block.number, None) is not None:
            self._spool.discard(block)
