"""Joins and reductions over NumPy columns, which keep the analysis free of loops over ranks."""

import numpy as np

from rankwatch.protocol.tables import Column

NEVER = np.iinfo(np.int64).max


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


def expand(starts: Column, lengths: Column) -> Column:
    """The concatenation of range(start, start + length)."""
    ends = np.cumsum(lengths)
    indices: Column = np.repeat(starts - ends + lengths, lengths) + np.arange(lengths.sum())
    return indices


def least_by(index: Column, values: Column, size: int) -> Column:
    least = np.full(size, NEVER)
    np.minimum.at(least, index, values.astype(np.int64))
    return least


def greatest_by(index: Column, values: Column, size: int) -> Column:
    greatest = np.full(size, -NEVER)
    np.maximum.at(greatest, index, values.astype(np.int64))
    return greatest


def mask_of(index: Column | list[int], size: int) -> Column:
    mask = np.zeros(size, bool)
    mask[index] = True
    return mask


def distinct(ranks: Column) -> Column:
    """Sorted and unique. For small non-negative numbers it is many times faster than np.unique."""
    return np.flatnonzero(np.bincount(ranks))


def listed(mask: Column) -> list[int]:
    indices: list[int] = np.flatnonzero(mask).tolist()
    return indices
