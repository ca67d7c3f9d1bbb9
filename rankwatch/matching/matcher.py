"""Keeps calls until every member has reported the same collective or message."""

from collections.abc import Sequence

import numpy as np

from rankwatch.matching.buffer import Chunk, Matches, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.protocol.tables import Column

_SMALL_CHUNK_CALLS = 16384
_MAX_SMALL_CHUNKS = 4


class Matcher:
    """Returns each call once: when its match is complete, or when it is given up on."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []  # oldest first
        self.pending = Matches.pending_in([])  # those that still lack a call

    def add(self, chunk: Chunk, groups: Groups) -> Matches:
        """Returns the matches that are now complete. Those of an unknown group wait for it."""
        self.pending = Matches.pending_in([*self._chunks, chunk])
        members = member_counts(self.pending, groups)
        return self._remove((self.pending["found"] >= members) & (members > 0))

    def give_up(self, chunks: Sequence[Chunk]) -> Matches:
        """Returns the incomplete matches that have a call in these chunks, and forgets them."""
        chosen = np.zeros(len(self.pending), bool)
        for chunk, _, index in self.pending.parts:
            chosen[index] |= chunk in chunks
        return self._remove(chosen)

    def trim(self, max_calls: int) -> Matches | None:
        """Frees memory. If too many calls wait, it gives up on the oldest quarter of them."""
        sizes = np.array([each.found[each.pending].sum() for each in self._chunks], np.int64)
        if sizes.sum() > max_calls:
            count = np.searchsorted(np.cumsum(sizes), sizes.sum() - max_calls * 3 // 4) + 1
            return self.give_up(self._chunks[:count])
        chunks = list(self._chunks)
        if sum(len(chunk.events) for chunk in chunks) > max_calls:  # most finish before this
            for index, (chunk, size) in enumerate(zip(self._chunks[:-1], sizes, strict=False)):
                if 2 * size < len(chunk.events):
                    chunks[index] = _pending_of([chunk])
        small = [chunk for chunk in chunks if len(chunk.events) <= _SMALL_CHUNK_CALLS]
        if len(small) > _MAX_SMALL_CHUNKS:
            chunks[chunks.index(small[0])] = _pending_of(small)
            chunks = [chunk for chunk in chunks if chunk not in small]
        if chunks != self._chunks:
            self._chunks, self.pending = chunks, Matches.pending_in(chunks)
        return None

    def _remove(self, chosen: Column) -> Matches:
        removed = self.pending.compress(chosen)
        for chunk, own, index in self.pending.parts:
            chunk.pending = own[~chosen.take(index)]
        self.pending = self.pending.compress(~chosen)
        self._chunks = [chunk for chunk, *_ in self.pending.parts]
        return removed


def _pending_of(chunks: Sequence[Chunk]) -> Chunk:
    """One chunk with only those calls of these chunks that still wait."""
    return Chunk(Matches.pending_in(chunks).calls()[0].compacted())
