"""The wire format: one host's present state, its new metadata and its blocks of finished events."""

import json
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from operator import mul
from typing import Literal

import numpy as np

from rankwatch.protocol.blocks import FormatError, deflate, inflate
from rankwatch.protocol.metadata import METADATA_KINDS, Metadata
from rankwatch.protocol.tables import EVENT, HEARTBEAT, LANE, LEAKS, Column, Table, concatenate

MAGIC = b"RWBATCH"
VERSION = 1
MAX_BATCH_BYTES = 16 << 20
MAX_INFLATED_BYTES = 32 << 20  # for the heading, and for the state
MAX_BATCH_EVENTS = 1 << 19
MAX_BATCH_BLOCKS = 1024
_LONGEST_OVERTAKING_US = 60_000_000
_PREFIX = struct.Struct("<7sBII")  # magic, version, bytes of heading, bytes of state
_BLOCK_PREFIX = struct.Struct("<qI")  # number, bytes
_STATE_COUNTS = struct.Struct("<IIII")

StateTable = Literal["heartbeats", "lanes", "open", "leaks"]
_STATE_TYPES = {"heartbeats": HEARTBEAT, "lanes": LANE, "open": EVENT, "leaks": LEAKS}
_STATE_ROW_BYTES = [dtype.itemsize for dtype in _STATE_TYPES.values()]


@dataclass(frozen=True)
class Origin:
    """Identifies a batch's sender. A stream is one host's reports of one attempt of a job."""

    job: str
    stream: str
    host: str
    world_size: int
    launch: str = ""  # equal on all hosts of one launch; tells apart jobs of one name


@dataclass(frozen=True)
class Clock:
    """A batch's times, in microseconds. All its other times are on the same monotonic clock."""

    taken_us: int  # when the state was read; of two states the later wins
    sent_us: int
    sent_epoch_us: int


@dataclass(frozen=True)
class HostState:
    """The whole state of a host's ranks, so that a lost batch cannot look like a hang."""

    heartbeats: Table
    lanes: Table
    open: Table  # with each rank's failed operations, until a later one completes
    leaks: Table


@dataclass(frozen=True)
class Batch:
    origin: Origin
    clock: Clock
    state: HostState
    metadata: list[Metadata] = field(default_factory=list)
    blocks: list[tuple[int, bytes]] = field(default_factory=list)  # numbered within the stream
    behind: bool = False  # more metadata or blocks are waiting
    is_hurried: bool = False  # for a server that is short of time, and not of bytes


def join_states(states: Sequence[HostState]) -> HostState:
    return HostState(
        concatenate([state.heartbeats for state in states], HEARTBEAT),
        concatenate([state.lanes for state in states], LANE),
        concatenate([state.open for state in states], EVENT),
        concatenate([state.leaks for state in states], LEAKS),
    )


def is_newer(taken_us: int, known_us: int) -> bool:
    """Whether a stream's state replaces the known one. No batch is a minute on its way, so a known
    state that seems that far ahead was wrong, and must not outrank all that follow it."""
    return not 0 <= known_us - taken_us <= _LONGEST_OVERTAKING_US


def pack_state(state: HostState) -> bytes:
    tables = (state.heartbeats, state.lanes, state.open, state.leaks)
    return _STATE_COUNTS.pack(*map(len, tables)) + b"".join(table.tobytes() for table in tables)


def encode_state(state: HostState, *, is_hurried: bool = False) -> bytes:
    return deflate(pack_state(state), is_hurried=is_hurried)


def decode_state(data: bytes) -> HostState:
    packed = inflate(data, MAX_INFLATED_BYTES, "the state")
    if len(packed) < _STATE_COUNTS.size:
        raise FormatError("the state is shorter than its header")
    rows_bytes = sum(map(mul, _STATE_COUNTS.unpack_from(packed), _STATE_ROW_BYTES))
    if _STATE_COUNTS.size + rows_bytes > len(packed):
        raise FormatError("the state is shorter than its header says")
    offset, tables = _STATE_COUNTS.size, []
    for count, dtype in zip(_STATE_COUNTS.unpack_from(packed), _STATE_TYPES.values(), strict=True):
        tables.append(np.frombuffer(packed, dtype, count, offset))
        offset += count * dtype.itemsize
    return HostState(*tables)


class PackedStates:
    """Reads one table of many packed states at once, which costs far less than decoding each."""

    def __init__(self, packed: Sequence[memoryview]) -> None:
        self._packed = packed
        headers = b"".join([each[: _STATE_COUNTS.size] for each in packed])
        self._rows = np.frombuffer(headers, "<u4").reshape(-1, len(_STATE_TYPES)).astype(np.int64)

    def rows(self, name: StateTable) -> Column:
        """How many each state has."""
        return self._rows[:, list(_STATE_TYPES).index(name)]

    def table(self, name: StateTable) -> Table:
        """The rows of all, end to end and writable."""
        index, sizes = list(_STATE_TYPES).index(name), self._rows * _STATE_ROW_BYTES
        starts = _STATE_COUNTS.size + sizes[:, :index].sum(axis=1)
        bounds = zip(
            self._packed, starts.tolist(), (starts + sizes[:, index]).tolist(), strict=True
        )
        parts = [each[start:end] for each, start, end in bounds if start < end]
        return np.frombuffer(bytearray().join(parts), _STATE_TYPES[name])


def encode_batch(batch: Batch) -> bytes:
    metadata: dict[str, list[object]] = {}
    for entry in batch.metadata:
        metadata.setdefault(METADATA_KINDS[type(entry)], []).append(asdict(entry))
    document = {
        "origin": vars(batch.origin),
        "clock": vars(batch.clock),
        "behind": batch.behind,
        "facts": metadata,
    }
    heading = json.dumps(document, separators=(",", ":")).encode()
    state = encode_state(batch.state, is_hurried=batch.is_hurried)
    return join_batch(heading, state, batch.blocks, is_hurried=batch.is_hurried)


def join_batch(
    heading_json: bytes, state: bytes, blocks: list[tuple[int, bytes]], *, is_hurried: bool = False
) -> bytes:
    """The inverse of `split_batch`."""
    heading = deflate(heading_json, is_hurried=is_hurried)
    parts = [_PREFIX.pack(MAGIC, VERSION, len(heading), len(state)), heading, state]
    for number, block in blocks:
        parts += [_BLOCK_PREFIX.pack(number, len(block)), block]
    return b"".join(parts)


def split_batch(data: bytes) -> tuple[bytes, bytes, list[tuple[int, bytes]]]:
    """A batch's heading as JSON text, and its state and numbered blocks, still encoded."""
    if len(data) < _PREFIX.size or not data.startswith(MAGIC):
        raise FormatError("this is not a rankwatch batch")
    _, version, heading_bytes, state_bytes = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise FormatError(f"batch format {version} is unknown to this server; upgrade it")
    state_offset = _PREFIX.size + heading_bytes
    blocks_offset = offset = state_offset + state_bytes
    blocks: list[tuple[int, bytes]] = []
    while offset + _BLOCK_PREFIX.size <= len(data):
        if len(blocks) == MAX_BATCH_BLOCKS:
            raise FormatError(f"a batch holds more than {MAX_BATCH_BLOCKS} blocks")
        number, size = _BLOCK_PREFIX.unpack_from(data, offset)
        offset += _BLOCK_PREFIX.size + size
        blocks.append((number, data[offset - size : offset]))
    if offset != len(data):
        raise FormatError("the batch is cut short or has bytes after its end")
    heading = inflate(data[_PREFIX.size : state_offset], MAX_INFLATED_BYTES, "the heading")
    return heading, data[state_offset:blocks_offset], blocks
