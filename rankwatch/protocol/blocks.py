"""The block codec: finished events as compressed columns. The server stores blocks as they come."""

import struct
import zlib

import numpy as np

from rankwatch.protocol.tables import CALL, EVENT, Column, Table

VERSION = 1
MAX_EVENTS = 65536
_HEADER = struct.Struct("<BII")  # version, events, distinct calls
_DELTA_COLUMNS = ("rank", "step", "seq", "enqueued_us")
_LATER_TIMES = ("started_us", "blocked_us", "finished_us")
_COLUMN_COUNT = 1 + len(_DELTA_COLUMNS) + len(_LATER_TIMES)
_CALL_BYTES = np.dtype((np.void, CALL.itemsize))


class FormatError(ValueError):
    """Bytes that are not what they claim to be."""


class TooLargeError(FormatError):
    """Input past a stated limit."""


def inflate(data: bytes, limit_bytes: int, what: str) -> bytes:
    """Decompress a whole zlib stream, without ever holding more than the limit."""
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(data, limit_bytes + 1)
    except zlib.error as error:
        raise FormatError(f"{what} is not valid zlib data") from error
    if len(plain) > limit_bytes:
        raise TooLargeError(f"{what} expands to more than {limit_bytes} bytes")
    if not stream.eof or stream.unused_data:
        raise FormatError(f"{what} is cut short or has bytes after its end")
    return plain


def _calls_of(events: Table) -> Column:
    """Each event's leading call fields as one opaque value, sharing the table's memory."""
    return events.view(
        np.dtype({"names": ["call"], "formats": [_CALL_BYTES], "itemsize": EVENT.itemsize})
    )["call"]


def encode_block(events: Table) -> bytes:
    """Compress 1 to MAX_EVENTS events, keeping their order. Sorted by rank they are smallest."""
    calls, call_index = np.unique(_calls_of(events), return_inverse=True)
    columns: list[Column] = [call_index.astype(np.int64)]
    columns += [np.diff(events[name].astype(np.int64), prepend=0) for name in _DELTA_COLUMNS]
    for name in _LATER_TIMES:
        elapsed_us = events[name] - events["enqueued_us"]
        columns.append(np.where(events[name] == 0, 0, elapsed_us + (elapsed_us >= 0)))
    signed = np.stack(columns)
    zigzag = ((signed << 1) ^ (signed >> 63)).astype("<i8")
    planes = zigzag.view(np.uint8).reshape(_COLUMN_COUNT, len(events), 8).transpose(0, 2, 1)
    body = zlib.compress(calls.tobytes() + planes.tobytes(), 1)
    return _HEADER.pack(VERSION, len(events), len(calls)) + body


def count_events(block: bytes) -> int:
    """The number of events that a block's header claims, checked against the limit."""
    if len(block) < _HEADER.size:
        raise FormatError("a block is shorter than its header")
    version, count, call_count = _HEADER.unpack_from(block)
    if version != VERSION:
        raise FormatError(f"block format {version} is unknown to this rankwatch; upgrade it")
    if count > MAX_EVENTS:
        raise TooLargeError(f"a block holds more than {MAX_EVENTS} events")
    if not 0 < call_count <= count:
        raise FormatError("a block's header is inconsistent")
    return int(count)


def decode_block(block: bytes) -> Table:
    count = count_events(block)
    call_count = _HEADER.unpack_from(block)[2]
    calls_bytes = call_count * CALL.itemsize
    expected_bytes = calls_bytes + _COLUMN_COUNT * 8 * count
    plain = inflate(block[_HEADER.size :], expected_bytes, "a block")
    if len(plain) != expected_bytes:
        raise FormatError("a block is shorter than its header says")
    planes = np.frombuffer(plain, np.uint8, offset=calls_bytes).reshape(_COLUMN_COUNT, 8, count)
    zigzag = np.ascontiguousarray(planes.transpose(0, 2, 1)).view("<u8")[:, :, 0]
    call_index, *columns = (zigzag >> 1).astype(np.int64) ^ -(zigzag & 1).astype(np.int64)
    if call_index.min() < 0 or call_index.max() >= call_count:
        raise FormatError("a block refers to a call that it does not hold")
    events = np.zeros(count, EVENT)
    _calls_of(events)[:] = np.frombuffer(plain, _CALL_BYTES, call_count)[call_index]
    for name, deltas in zip(_DELTA_COLUMNS, columns, strict=False):
        events[name] = np.cumsum(deltas)
    for name, coded in zip(_LATER_TIMES, columns[len(_DELTA_COLUMNS) :], strict=True):
        events[name] = np.where(coded == 0, 0, events["enqueued_us"] + coded - (coded > 0))
    return events
