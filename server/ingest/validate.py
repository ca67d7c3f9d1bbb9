"""Decodes and checks batches, and works out what the store indexes them by.

A batch's tables are too small for NumPy to pay, so those of one job's batches are checked together.
"""

import json
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

import msgspec
import numpy as np

from rankwatch.protocol import summary, validation
from rankwatch.protocol.batch import (
    MAGIC,
    MAX_BATCH_EVENTS,
    Clock,
    HostState,
    Origin,
    decode_state,
    join_states,
    split_batch,
)
from rankwatch.protocol.blocks import FormatError, TooLargeError, count_events, decode_blocks
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import METADATA_TYPES, Ending, Group, Metadata, Process, Site
from rankwatch.protocol.names import count_ranks
from rankwatch.protocol.summary import Extent, Joined, extents_of, join_packed, open_summary
from rankwatch.protocol.summary_validation import check_summaries
from rankwatch.protocol.tables import EVENT, LOSS_REASONS
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server.store.rows import SentBlock, ValidBatch

MAX_BATCH_METADATA = 100_000
MAX_BATCH_MEMBERS = 1 << 22  # summed over its groups
MAX_HEADING_VALUES = 1 << 20
_FARTHEST_AHEAD_US = 86_400_000_000
_HEADING_OFFSET = 16
_ORIGIN_BYTES = 16384  # holds the longest origin, with every character escaped
_ORIGIN = re.compile(r'"origin"\s*:\s*')


class _Heading(msgspec.Struct):
    origin: Origin
    clock: Clock
    behind: bool = False
    facts: dict[str, msgspec.Raw] = {}  # the metadata by kind, under its stored name


_HEADING = msgspec.json.Decoder(_Heading)
_METADATA_LISTS = {
    kind: msgspec.json.Decoder(list[metadata_type])  # type: ignore[valid-type]
    for kind, metadata_type in METADATA_TYPES.items()
}


class UnpackedBatch(NamedTuple):
    """A batch whose heading is valid, and whose tables and blocks have yet to be checked."""

    heading: _Heading
    metadata: list[Metadata]
    encoded_state: bytes
    state: HostState
    blocks: list[tuple[int, bytes, int]]  # number, data, events
    summaries: list[tuple[Extent, memoryview]]  # of the blocks that have one
    expanded_bytes: int


def validate_batch(body: bytes, team: str = NO_TEAM) -> ValidBatch:
    """Decode and check one batch. Raises FormatError, or its subclass TooLargeError."""
    return check_together([unpack(body)], team)[0][0]


def sender_of(body: bytes) -> Origin | None:
    """Who sent a batch that is not stored, if its first bytes say. The body may be cut short."""
    if not body.startswith(MAGIC):
        return None
    try:
        packed = body[_HEADING_OFFSET : _HEADING_OFFSET + _ORIGIN_BYTES]
        text = zlib.decompressobj().decompress(packed, _ORIGIN_BYTES).decode(errors="replace")
        if (found := _ORIGIN.search(text)) is None:
            return None
        origin = msgspec.convert(json.JSONDecoder().raw_decode(text, found.end())[0], Origin)
        validation.check_origin(origin)
    except (zlib.error, ValueError, RecursionError, msgspec.ValidationError):
        return None
    return origin


def unpack(body: bytes) -> UnpackedBatch:
    heading_json, encoded_state, numbered_blocks = split_batch(body)
    heading, metadata = _read_heading(heading_json)
    validation.check_origin(heading.origin)
    validation.check_clock(heading.clock)
    if metadata:
        metadata = _checked(metadata, heading.origin.world_size)
    state = decode_state(encoded_state)
    blocks: dict[int, tuple[int, bytes, int]] = {}
    summaries: dict[int, tuple[Extent, memoryview]] = {}
    events = 0
    for number, data in numbered_blocks:
        if number in blocks and data.startswith(summary.MAGIC):
            summaries[number] = open_summary(data, *blocks[number][1:])
        else:
            count = count_events(data)
            blocks.setdefault(number, (number, data, count))
            events += count
    if events > MAX_BATCH_EVENTS:
        raise TooLargeError(f"a batch holds more than {MAX_BATCH_EVENTS} events")
    rows = events + len(state.heartbeats) + len(state.lanes) + len(state.open) + len(state.leaks)
    size_bytes = len(heading_json) + rows * EVENT.itemsize
    in_order = [summaries[number] for number in blocks if number in summaries]
    return UnpackedBatch(
        heading, metadata, encoded_state, state, [*blocks.values()], in_order, size_bytes
    )


def check_together(
    batches: Sequence[UnpackedBatch], team: str = NO_TEAM, *, uses_summaries: bool = False
) -> tuple[list[ValidBatch], Events | Joined]:
    """Check batches that share a team and a world size. Returns them, and their events in order.

    If summaries are used and every block has one, they stand for the events, and no block is
    decoded. Raises FormatError if any of the batches is wrong.
    """
    world_size = batches[0].heading.origin.world_size
    state = join_states([batch.state for batch in batches])
    heartbeat_counts = [len(batch.state.heartbeats) for batch in batches]
    validation.check_state(state, world_size, np.repeat(np.arange(len(batches)), heartbeat_counts))
    sent = [block for batch in batches for block in batch.blocks]
    summaries = [each for batch in batches for each in batch.summaries]
    events: Events | Joined
    if uses_summaries and sent and len(summaries) == len(sent):
        extents, packed = zip(*summaries, strict=True)
        events = join_packed(packed)
        check_summaries(events, extents, world_size)
    else:
        events = decode_blocks([data for _, data, _ in sent])
        validation.check_events(events, world_size)
        starts = [0, *accumulate(count for *_, count in sent)][:-1]
        extents = tuple(extents_of(events, starts)) if sent else ()

    blocks = (SentBlock(*block, *extent) for block, extent in zip(sent, extents, strict=True))
    joined_ranks = iter(np.where(state.heartbeats["joined"], state.heartbeats["rank"], -1).tolist())
    open_since_us = iter(state.open["enqueued_us"].tolist())
    has_losses = any(state.heartbeats[name].any() for name in LOSS_REASONS)
    valid = []
    for batch, heartbeat_count in zip(batches, heartbeat_counts, strict=True):
        joined = set(islice(joined_ranks, heartbeat_count))
        joined.discard(-1)
        processes = [entry for entry in batch.metadata if isinstance(entry, Process)]
        joined.update(each.rank for each in processes if each.joined)
        exits_us = [entry.exited_us for entry in batch.metadata if isinstance(entry, Ending)]
        own_blocks = list(islice(blocks, len(batch.blocks)))
        times_us = [batch.heading.clock.taken_us, *islice(open_since_us, len(batch.state.open))]
        for block in own_blocks:
            times_us.append(block.first_us)
            if block.last_us > batch.heading.clock.sent_us + _FARTHEST_AHEAD_US:
                raise FormatError("an event is more than a day later than the batch's sent_us")
        valid.append(
            ValidBatch(
                team=team,
                origin=batch.heading.origin,
                clock=batch.heading.clock,
                behind=batch.heading.behind,
                state=batch.encoded_state,
                metadata=batch.metadata,
                blocks=own_blocks,
                joined_ranks=frozenset(joined),
                dropped=_dropped(batch.state) if has_losses else {},
                first_event_us=min(times_us),
                first_start_us=min((p.started_us for p in processes if p.started_us), default=None),
                first_exit_us=min(filter(None, exits_us), default=None),
            )
        )
    return valid, events


def _dropped(state: HostState) -> dict[str, int]:
    sums = {reason: sum(state.heartbeats[name].tolist()) for name, reason in LOSS_REASONS.items()}
    return {reason: count for reason, count in sums.items() if count}


def _read_heading(text: bytes) -> tuple[_Heading, list[Metadata]]:
    # Counted before they are decoded, when each costs a byte and not an object.
    if len(text) > MAX_HEADING_VALUES and text.count(b",") >= MAX_HEADING_VALUES:
        raise TooLargeError(f"the heading holds more than {MAX_HEADING_VALUES} values")
    metadata: list[Metadata] = []
    part = "the heading is"
    try:
        heading = _HEADING.decode(text)
        for kind, listed in heading.facts.items():
            if kind not in _METADATA_LISTS:
                raise validation.UnknownCodeError(f"the kind of metadata {kind[:40]!r}")
            part = f"the {kind} metadata is"
            metadata += _METADATA_LISTS[kind].decode(listed)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"{part} not valid: {str(error)[:200]}") from None
    return heading, metadata


def _checked(metadata: list[Metadata], world_size: int) -> list[Metadata]:
    if len(metadata) > MAX_BATCH_METADATA:
        raise TooLargeError(f"a batch holds more than {MAX_BATCH_METADATA} metadata entries")
    members = 0
    for entry in metadata:
        is_shared = isinstance(entry, Site) or (
            isinstance(entry, Group) and len(entry.members) < 99
        )
        members += (_check_shared if is_shared else _check_metadata)(entry, world_size)
        if members > MAX_BATCH_MEMBERS:
            raise TooLargeError(f"a batch's groups have more than {MAX_BATCH_MEMBERS} members")
    return list({(type(entry), entry.key): entry for entry in metadata}.values())


def _check_metadata(entry: Metadata, world_size: int) -> int:
    """Check an entry, and return the number of group members that it names."""
    validation.check_metadata(entry, world_size)
    return count_ranks(entry.members) if isinstance(entry, Group) else 0


_check_shared = lru_cache(maxsize=512)(_check_metadata)  # at a launch, every host tells of the same
