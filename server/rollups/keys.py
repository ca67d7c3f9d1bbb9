"""Groups rows by key in linear time. Sorting would cost more than all the rest of a rollup."""

import numpy as np

from rankwatch.protocol.tables import Column

# Odd, with well-mixed bits. Products wrap around.
MIXERS = np.array(
    [
        0x9E3779B97F4A7C15,
        0xC2B2AE3D27D4EB4F,
        0xFF51AFD7ED558CCD,
        0xD6E8FEB86659FD93,
        0xBF58476D1CE4E5B9,
    ],
    np.uint64,
).view(np.int64)


def mix(*columns: Column) -> Column:
    """One key for up to five columns of integers."""
    key = np.zeros(len(columns[0]), np.int64)
    for column, mixer in zip(columns, MIXERS[: len(columns)], strict=True):
        key += column.astype(np.int64, copy=False) * mixer
    return key


def distinct(keys: Column) -> tuple[Column, Column]:
    """One row for each distinct key, and for every row, the index of its key among those."""
    rows = np.arange(len(keys))
    if not len(keys):
        return rows, rows
    bits = len(keys).bit_length()
    slots = ((keys * MIXERS[0]).view(np.uint64) >> np.uint64(64 - bits)).view(np.int64)
    holders = np.empty(1 << bits, np.int64)
    holders[slots] = rows
    holder = holders.take(slots)
    displaced = np.flatnonzero(keys.take(holder) != keys)
    if len(displaced):  # their slots went to other keys
        _, first, inverse = np.unique(keys[displaced], return_index=True, return_inverse=True)
        holder[displaced] = displaced[first][inverse]
    chosen = np.flatnonzero(holder == rows)
    rows[chosen] = np.arange(len(chosen))
    return chosen, rows.take(holder)


def run_starts(column: Column) -> Column:
    """Where each run of equal values begins, in a column that is not empty."""
    return np.concatenate([[0], np.flatnonzero(column[1:] != column[:-1]) + 1])
