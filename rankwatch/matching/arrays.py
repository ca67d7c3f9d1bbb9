"""Joins and reductions over NumPy columns, which keep the analysis free of loops over ranks."""

import numpy as np

from rankwatch.protocol.tables import Column

NEVER = np.iinfo(np.int64).max
# Odd numbers with well-mixed bits, for hashes. Stored keys depend on them. Products wrap around.
MIXERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xFF51AFD7ED558CCD, 0xD6E8FEB86659FD93,
     0xBF58476D1CE4E5B9], np.uint64
).view(np.int64)  # fmt: skip


def lookup(sorted_keys: Column, keys: Column) -> Column:
    """Each key's index among the sorted keys, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    index = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[index] == keys, index, -1)


def runs(*sorted_columns: Column) -> tuple[Column, Column]:
    """Where each run of equal rows starts, and the run of each row."""
    begins = np.zeros(len(sorted_columns[0]), bool)
    begins[:1] = True
    for column in sorted_columns:
        begins[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(begins), np.cumsum(begins) - 1


def run_starts(column: Column) -> Column:
    """Where each run of equal values starts, in a column that is not empty."""
    return np.concatenate([[0], np.flatnonzero(column[1:] != column[:-1]) + 1])


def mix(*columns: Column) -> Column:
    """One hash of up to five columns of integers."""
    key = np.zeros(len(columns[0]), np.int64)
    for column, mixer in zip(columns, MIXERS[: len(columns)], strict=True):
        key += column.astype(np.int64, copy=False) * mixer
    return key


def group_by(keys: Column) -> tuple[Column, Column]:
    """One row for each distinct key, and for every row, the index of its key among those.

    It uses a hash table, because sorting would cost more than all the rest of the matching.
    """
    rows = np.arange(len(keys))
    if not len(keys):
        return rows, rows
    bits = len(keys).bit_length()
    buckets = ((keys * MIXERS[0]).view(np.uint64) >> np.uint64(64 - bits)).view(np.int64)
    holders = np.empty(1 << bits, np.int64)
    holders[buckets] = rows
    holder = holders.take(buckets)
    displaced = np.flatnonzero(keys.take(holder) != keys)
    if len(displaced):  # their buckets went to other keys
        _, first, inverse = np.unique(keys[displaced], return_index=True, return_inverse=True)
        holder[displaced] = displaced[first][inverse]
    chosen = np.flatnonzero(holder == rows)
    rows[chosen] = np.arange(len(chosen))
    return chosen, rows.take(holder)


def expand(starts: Column, lengths: Column) -> Column:
    """The concatenation of range(start, start + length)."""
    ends = np.cumsum(lengths)
    indices: Column = np.repeat(starts - ends + lengths, lengths)
    indices += np.arange(len(indices))
    return indices


def least_by(index: Column, values: Column, size: int) -> Column:
    least = np.full(size, NEVER)
    np.minimum.at(least, index, values.astype(np.int64, copy=False))
    return least


def greatest_by(index: Column, values: Column, size: int) -> Column:
    greatest = np.full(size, -NEVER)
    np.maximum.at(greatest, index, values.astype(np.int64, copy=False))
    return greatest


def sum_by(index: Column, values: Column, size: int) -> Column:
    sums = np.zeros(size, np.int64)
    np.add.at(sums, index, values.astype(np.int64, copy=False))
    return sums


def varies_by(index: Column, values: Column, size: int) -> tuple[Column, Column]:
    """For each index, one of its values, and whether it has others."""
    sample = np.zeros(size, values.dtype)
    sample[index] = values
    return sample, mask_of(index[sample.take(index) != values], size)


def medians_by(keys: Column, values: Column) -> tuple[Column, Column]:
    """The distinct keys in order, and the lower median of each one's values. All are integers,
    there is at least one, and no key is negative."""
    low = int(values.min())
    value_bits = (int(values.max()) - low).bit_length()
    if value_bits + int(keys.max()).bit_length() < 63:  # one plain sort is many times faster
        packed = keys << value_bits
        packed += values - low
        packed.sort()
        keys, values = packed >> value_bits, packed
    else:
        order = np.lexsort((values, keys))
        keys, values, value_bits = keys[order], values[order] - low, 63
    starts = run_starts(keys)
    middles = starts + (np.diff(starts, append=len(keys)) - 1) // 2
    return keys[starts], (values[middles] & (1 << value_bits) - 1) + low


def quantile_rows(values: Column, keys: Column, fraction: float) -> Column:
    """For each row, the row at this quantile of those with its key. 0.5 is the lower median."""
    order = np.lexsort((values, keys))
    starts, run = runs(keys[order])
    chosen = starts + np.ceil(np.diff(starts, append=len(order)) * fraction).astype(int) - 1
    rows = np.empty_like(order)
    rows[order] = order[chosen][run]
    return rows


def mask_of(index: Column | list[int], size: int) -> Column:
    mask = np.zeros(size, bool)
    mask[index] = True
    return mask


def distinct(ranks: Column) -> Column:
    """The values, sorted and unique. For small ones it is many times faster than np.unique."""
    return np.flatnonzero(np.bincount(ranks))


def listed(mask: Column) -> list[int]:
    indices: list[int] = np.flatnonzero(mask).tolist()
    return indices
