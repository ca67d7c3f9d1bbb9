"""Stores arrays in few bytes: the same byte of every number lies together, and zlib packs that."""

import zlib

import msgspec
import numpy as np

from rankwatch.protocol.tables import Column

_Packed = list[tuple[str, list[int], bytes]]
_LARGE_ARRAY = 1 << 16
_DECODER = msgspec.msgpack.Decoder(_Packed)


def pack(*arrays: Column) -> bytes:
    packed: _Packed = []
    for array in arrays:
        planes = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8).T
        # Measured times hardly repeat, so the search for repeats is skipped where it costs most.
        skips_search = array.itemsize == 1 or array.size >= _LARGE_ARRAY
        strategy = zlib.Z_RLE if skips_search else zlib.Z_DEFAULT_STRATEGY
        stream = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=strategy)
        body = stream.compress(planes.tobytes()) + stream.flush()
        packed.append((array.dtype.str, list(array.shape), body))
    return msgspec.msgpack.encode(packed)


def unpack(data: bytes, which: slice = slice(None)) -> list[Column]:
    arrays = []
    for kind, shape, body in _DECODER.decode(data)[which]:
        plain = np.frombuffer(zlib.decompress(body, -zlib.MAX_WBITS), np.uint8)
        planes = plain.reshape(np.dtype(kind).itemsize, -1)
        arrays.append(np.ascontiguousarray(planes.T).view(kind).reshape(shape))
    return arrays
