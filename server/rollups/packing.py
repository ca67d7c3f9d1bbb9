"""Stores arrays in few bytes: the same byte of every number lies together, and zlib packs that."""

import zlib

import msgspec
import numpy as np

from rankwatch.protocol.tables import Column

_Packed = list[tuple[str, list[int], bytes]]
_DECODER = msgspec.msgpack.Decoder(_Packed)


def pack(*arrays: Column) -> bytes:
    packed: _Packed = []
    for array in arrays:
        planes = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8).T
        # Measured times hardly repeat, so for single bytes the search for repeats is skipped.
        strategy = zlib.Z_RLE if array.itemsize == 1 else zlib.Z_DEFAULT_STRATEGY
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
