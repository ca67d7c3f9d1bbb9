"""Compares the arguments of the calls of one collective or message."""

from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import MIXERS, group_by, mix, runs, varies_by
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import (
    FIRST_POINT_TO_POINT,
    MAX_SHAPE_DIMENSIONS,
    DeviceFlag,
    Flag,
)

_SEQ_BITS = 40


def collective_key(group: Column, seq: Column) -> Column:
    """A number that sorts by the group's index, and then by sequence number."""
    key: Column = group << _SEQ_BITS | seq & (1 << _SEQ_BITS) - 1
    return key


@dataclass(frozen=True)
class SortedCalls:
    """Calls sorted into one run for each collective, and which of the runs differ."""

    order: Column  # of the calls as given
    starts: Column
    differs: Column  # by run

    @classmethod
    def of(cls, calls: Table, group: Column) -> "SortedCalls":
        key = collective_key(group, calls["seq"])
        order = np.argsort(key, kind="stable")
        starts, run = runs(key[order])
        arguments = _arguments(calls)[order]
        uneven = np.logical_or.reduceat((calls["flags"] & Flag.UNEVEN)[order] != 0, starts)
        count = np.where(uneven[run], 0, calls["count"][order])
        odd = (arguments != arguments[starts][run]) | (count != count[starts][run])
        if (calls["ndim"] > 1).any():
            shapes = _shapes(calls)[:, order] * ~uneven[run]
            odd |= _are_permuted(run, shapes)
        return cls(order, starts, np.logical_or.reduceat(odd, starts))

    def rows(self, run: int) -> Column:
        end = self.starts[run + 1] if run + 1 < len(self.starts) else len(self.order)
        return self.order[self.starts[run] : end]


def _arguments(calls: Table) -> Column:
    """What must be equal on all members, besides the count: operation, dtype, reduction, root."""
    packed: Column = calls["peer"].astype(np.int64)
    for name in ("op", "dtype", "reduction"):
        packed <<= 8
        packed |= calls[name]
    return packed


def _shapes(calls: Table) -> Column:
    """Two hashes of each call's dimensions other than 1: in their order, and in any order.

    Both are 0 if no other order could differ, or if the counts may.
    """
    hashes = np.zeros((2, len(calls)), np.int64)
    dimensions = np.zeros(len(calls), np.int64)
    for axis in range(min(calls["ndim"].max(initial=0), MAX_SHAPE_DIMENSIONS)):
        size = calls[f"dim{axis}"].astype(np.int64)
        counts = (axis < calls["ndim"]) & (size != 1)
        size *= MIXERS[0]
        size = (size ^ size >> 32) * MIXERS[1] * counts
        hashes[0] = np.where(counts, hashes[0] * MIXERS[2] + size, hashes[0])
        hashes[1] += size
        dimensions += counts
    hashes *= (dimensions > 1) & (calls["count"] > 0) & (calls["flags"] & Flag.UNEVEN == 0)
    return hashes


def _are_permuted(match: Column, shapes: Column) -> Column:
    """Marks the calls whose dimensions another call of their match has in another order."""
    firsts, alike = group_by(mix(match) + shapes[1])
    mask: Column = varies_by(alike, shapes[0], len(firsts))[1][alike]
    return mask


def are_permuted(sends: Table, receives: Table) -> Column:
    """Whether each pair of calls has the same dimensions in another order."""
    own, other = _shapes(sends), _shapes(receives)
    mask: Column = (own[0] != other[0]) & (own[1] == other[1])
    mask &= sends["count"] == receives["count"]
    return mask


def signatures(calls: Table, *, with_shapes: bool = True) -> Column:
    """A hash of each call's arguments. Calls that share it agree.

    Others may agree too, if one of them is uneven or only reshaped. Gloo lets a receive be longer
    than its message, so a message's size counts only on a device.
    """
    of_collective = mix(_arguments(calls), calls["count"] * (calls["flags"] & Flag.UNEVEN == 0))
    size = calls["bytes"] * (calls["flags"] & Flag.DEVICE != 0)
    of_message = mix(calls["dtype"], size, calls["device_flags"] & DeviceFlag.PAIR)
    hashes = np.where(calls["op"] < FIRST_POINT_TO_POINT, of_collective, of_message)
    if with_shapes and (calls["ndim"] > 1).any():
        hashes += _shapes(calls)[0]
    return hashes


def sides_of(calls: Table) -> list[Table]:
    """One collective's calls, split by their arguments. The largest side is first.

    If only the order of their dimensions differs, the calls that fit either order are left out.
    """
    is_even = not (calls["flags"] & Flag.UNEVEN).any()
    keys = [calls["count"] * is_even, _arguments(calls)]
    if is_even and all((key == key[0]).all() for key in keys):
        shapes = _shapes(calls)
        if (permuted := _are_permuted(np.zeros(len(calls), np.int64), shapes)).any():
            calls, keys = calls.compress(permuted), [shapes[0][permuted]]
    order = np.lexsort((calls["rank"], *keys))
    starts, _ = runs(*(key[order] for key in keys))
    sides = np.split(calls.take(order), starts[1:])
    return sorted(sides, key=lambda side: (-len(side), side["rank"][0]))
