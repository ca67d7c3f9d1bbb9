"""The block codec: finished events as compressed columns. The server stores blocks as they come."""

import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from rankwatch.protocol.columns import CALL_BYTES, OWN_FIELDS, Events, calls_of
from rankwatch.protocol.tables import CALL, Column, Table

VERSION = 1
MAX_EVENTS = 65536
_HEADER = struct.Struct("<BII8s")  # version, events, distinct calls, each column's width in bytes
_DELTAS = slice(1, 5)  # rank, step, seq and enqueued_us
_ENQUEUED = 4
_LATER_TIMES = slice(5, 8)
_ORIGINS_BYTES = 32  # the first event's value in each of the columns of differences
_STORED = b"\x78\x01\x01"  # begins a zlib stream that is one stored block
_MAX_STORED_BYTES = 5120
_UNSIGNED = (np.uint8, np.uint8, np.uint16, np.uint32, np.uint32, *[np.uint64] * 4)  # by width


class FormatError(ValueError):
    """Bytes that are not what they claim to be."""


class TooLargeError(FormatError):
    """Input past a stated limit."""


def deflate(plain: bytes, *, is_hurried: bool = False) -> bytes:
    """A zlib stream. If its reader is hurried, a short one is stored, and not compressed."""
    if is_hurried and len(plain) <= _MAX_STORED_BYTES:
        return plain.join(_stored_frame(plain))
    # zlib's usual 256 KB of tables take longer to set up than a few KB to pack.
    window_bits = max(9, min(zlib.MAX_WBITS, len(plain).bit_length()))
    stream = zlib.compressobj(1, zlib.DEFLATED, window_bits, memLevel=window_bits - 7)
    return stream.compress(plain) + stream.flush()


def inflate(data: bytes, limit_bytes: int, what: str) -> bytes:
    """Decompress a whole zlib stream, without ever holding more than the limit."""
    # zlib gives up the GIL on each call, and a busy server takes far longer to get it back.
    if data.startswith(_STORED) and len(plain := data[7:-4]) <= min(limit_bytes, 0xFFFF):
        head, checksum = _stored_frame(plain)
        if len(data) > 11 and data.startswith(head) and data.endswith(checksum):
            return plain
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


def inflate_again(data: bytes) -> memoryview:
    """A stream that `inflate` has accepted. If it only stores its bytes, they are not copied."""
    if data.startswith(_STORED):
        return memoryview(data)[7:-4]
    return memoryview(zlib.decompress(data))


def _stored_frame(plain: bytes) -> tuple[bytes, bytes]:
    """What stands before and after these bytes in a zlib stream that only stores them."""
    head = _STORED + struct.pack("<HH", len(plain), len(plain) ^ 0xFFFF)
    return head, zlib.adler32(plain).to_bytes(4, "big")


def encode_block(events: Table) -> bytes:
    """Compress 1 to MAX_EVENTS events, keeping their order. Sorted by rank they are smallest."""
    calls = calls_of(events).tolist()  # hashing bytes is several times faster than `np.unique`
    index_of = {call: index for index, call in enumerate(sorted(set(calls)))}
    numbers = np.empty((len(OWN_FIELDS), len(events)), np.int64)
    numbers[0] = np.fromiter(map(index_of.__getitem__, calls), np.int64, len(calls))
    for row, name in enumerate(OWN_FIELDS[1:], 1):
        numbers[row] = events[name]
    return encode_columns(Events(np.frombuffer(b"".join(index_of), CALL), numbers))


def encode_columns(events: Events) -> bytes:
    """The same, for events that have no more calls than rows."""
    numbers = events.numbers
    signed = numbers.copy()
    signed[_DELTAS, 0] = 0
    signed[_DELTAS, 1:] -= numbers[_DELTAS, :-1]
    elapsed_us = numbers[_LATER_TIMES] - numbers[_ENQUEUED]
    signed[_LATER_TIMES] = (elapsed_us + (elapsed_us >= 0)) * (numbers[_LATER_TIMES] != 0)
    zigzag = ((signed << 1) ^ (signed >> 63)).astype("<u8")
    widths = bytes((most.bit_length() + 7) // 8 for most in zigzag.max(axis=1).tolist())
    planes = zigzag.view(np.uint8).reshape(len(OWN_FIELDS), len(events), 8).transpose(0, 2, 1)
    parts = [numbers[_DELTAS, 0].astype("<i8").tobytes(), events.calls.tobytes()]
    parts += [column[:width].tobytes() for column, width in zip(planes, widths, strict=True)]
    header = _HEADER.pack(VERSION, len(events), len(events.calls), widths)
    return header + deflate(b"".join(parts))


def count_events(block: bytes) -> int:
    """The number of events that a block's header claims, checked against the limit."""
    return _read_header(block)[0]


def _read_header(block: bytes) -> tuple[int, int, bytes]:
    if len(block) < _HEADER.size:
        raise FormatError("a block is shorter than its header")
    version, count, call_count, widths = _HEADER.unpack_from(block)
    if version != VERSION:
        raise FormatError(f"block format {version} is unknown to this rankwatch; upgrade it")
    if count > MAX_EVENTS:
        raise TooLargeError(f"a block holds more than {MAX_EVENTS} events")
    if not 0 < call_count <= count or max(widths) > 8:
        raise FormatError("a block's header is inconsistent")
    return count, call_count, widths


def decode_block(block: bytes) -> Table:
    return decode_blocks([block]).table()


def decode_blocks(blocks: Sequence[bytes]) -> Events:
    """The blocks' events, end to end. Many blocks at once cost far less than one at a time."""
    if not blocks:
        return Events(np.zeros(0, CALL), np.zeros((len(OWN_FIELDS), 0), np.int64))
    headers = [_read_header(block) for block in blocks]
    counts, call_counts, all_widths = zip(*headers, strict=True)
    widest = bytes(map(max, zip(*set(all_widths), strict=True)))
    starts = [0, *accumulate(counts)]
    planes = np.zeros((sum(widest), starts.pop()), np.uint8)
    origins, calls = [], []
    for block, start, (count, call_count, widths) in zip(blocks, starts, headers, strict=True):
        rows = _rows_of_planes(widths, widest)
        planes_offset = _ORIGINS_BYTES + call_count * CALL_BYTES.itemsize
        expected_bytes = planes_offset + len(rows) * count
        plain = inflate(block[_HEADER.size :], expected_bytes, "a block")
        if len(plain) != expected_bytes:
            raise FormatError("a block is shorter than its header says")
        origins.append(plain[:_ORIGINS_BYTES])
        calls.append(plain[_ORIGINS_BYTES:planes_offset])
        own = np.frombuffer(plain, np.uint8, offset=planes_offset)
        planes[rows, start : start + count] = own.reshape(len(rows), count)
    numbers = _assemble(planes, widest)

    call_index = numbers[0]
    if call_index.min() < 0 or (np.maximum.reduceat(call_index, starts) >= call_counts).any():
        raise FormatError("a block refers to a call that it does not hold")
    call_index += np.repeat(np.cumsum(call_counts) - call_counts, counts)
    # One running sum serves all blocks, once each starts with the jump from its predecessor's end.
    deltas = numbers[_DELTAS]
    jumps = np.frombuffer(b"".join(origins), "<i8").reshape(len(blocks), -1).T.copy()
    jumps[:, 1:] -= (jumps + np.add.reduceat(deltas, starts, axis=1))[:, :-1]
    deltas[:, starts] += jumps
    np.cumsum(deltas, axis=1, out=deltas)
    for coded in numbers[_LATER_TIMES]:
        happened = coded != 0
        coded -= coded > 0
        coded += numbers[_ENQUEUED]
        coded *= happened
    return Events(np.frombuffer(bytearray().join(calls), CALL), numbers)


@lru_cache(maxsize=1024)
def _rows_of_planes(widths: bytes, widest: bytes) -> Column:
    """Where a block's planes go, among the planes of columns that are `widest` bytes wide."""
    firsts = zip(accumulate(widest, initial=0), widths, strict=False)
    return np.array([first + byte for first, width in firsts for byte in range(width)], np.intp)


def _assemble(planes: Column, widths: bytes) -> Column:
    """Signed numbers from their planes. Each is worked on in the narrowest type that holds it."""
    numbers = np.empty((len(widths), planes.shape[1]), np.int64)
    for column, end, width in zip(numbers, accumulate(widths), widths, strict=True):
        zigzag: Column = np.zeros(planes.shape[1], _UNSIGNED[width])
        for plane in planes[end - width : end][::-1]:
            zigzag <<= 8
            zigzag |= plane
        column[:] = ((zigzag >> 1) ^ -(zigzag & 1)).view(f"i{zigzag.itemsize}")
    return numbers
