"""Adds a summary to each block of a batch, for a server that has asked for them."""

from dataclasses import dataclass, field, replace

import numpy as np

from rankwatch.matching.summarize import Summarizer
from rankwatch.protocol.batch import MAX_BATCH_BLOCKS, MAX_BATCH_BYTES, Batch
from rankwatch.protocol.blocks import decode_blocks
from rankwatch.protocol.metadata import Group, Member, Metadata
from rankwatch.protocol.names import count_ranks
from rankwatch.protocol.summary import encode_summary, extents_of
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT

_MAX_SUMMARY_BYTES = MAX_BATCH_BYTES // 2  # the server decodes a batch that lacks one


@dataclass
class StreamSummaries:
    """Is shown each batch of one stream before it is posted, so that it knows the groups."""

    is_wanted: bool = False
    _sizes: dict[int, int] = field(default_factory=dict)  # by group
    _renumbered: set[int] = field(default_factory=set)  # groups whose peers are not global ranks
    _summarizer: Summarizer = field(default_factory=Summarizer)
    _posted: dict[int, bytes] = field(default_factory=dict)  # by block, in case it is sent again

    def add_to(self, batch: Batch) -> Batch:
        for entry in batch.metadata:
            self._observe(entry)
        if not self.is_wanted or 2 * len(batch.blocks) > MAX_BATCH_BLOCKS:
            return batch
        parts, size_bytes, posted = [], 0, {}
        for number, block in batch.blocks:
            if (data := self._posted.get(number)) is None:
                events = decode_blocks([block])
                summary = self._summarizer.summarize(events, self._member_counts)
                data = encode_summary(summary, block, *extents_of(events, [0]))
            posted[number] = data
            parts += [(number, block), (number, data)]
            if (size_bytes := size_bytes + len(data)) > _MAX_SUMMARY_BYTES:
                return batch
        self._posted = posted
        return replace(batch, blocks=parts, is_hurried=True)

    def _observe(self, entry: Metadata) -> None:
        if isinstance(entry, Group):
            self._sizes[entry.id] = count_ranks(entry.members)
        elif isinstance(entry, Member):
            self._sizes[entry.group] = entry.size
            self._renumbered.add(entry.group)

    def _member_counts(self, calls: Table) -> Column:
        groups, is_message = calls["group"].tolist(), calls["op"] >= FIRST_POINT_TO_POINT
        ends = [2 * (group in self._sizes and group not in self._renumbered) for group in groups]
        return np.where(is_message, ends, [self._sizes.get(group, 0) for group in groups])
