"""Finds the all_to_all calls whose members disagree on their splits, and the pairs that do.

rankwatch/protocol/splits.py explains the checksum.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import least_by, sum_by
from rankwatch.matching.buffer import Matches
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import CallSplits
from rankwatch.protocol.splits import (
    CHECKSUM_SHIFT,
    HAS_CHECKSUM,
    HAS_SURPLUS,
    MAX_EXACT_MEMBERS,
    MODULUS,
    SHORT_BITS,
    SHORT_MODULUS,
    weight,
)
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import MAX_SHAPE_DIMENSIONS, Op

_WORD = 1 << 32
_MAX_MEMBERS_FOR_SHORT = 128  # in a larger group, some rank would fit by chance too often


class Disagreement(NamedTuple):
    """In elements. The two numbers are None where only their difference is known."""

    sender: int
    receiver: int
    surplus: int
    sent: int | None = None
    expected: int | None = None


def have_splits(calls: Table) -> Column:
    mask: Column = (calls["op"] == Op.ALL_TO_ALL) & (calls["tag"] & HAS_SURPLUS != 0)
    return mask


def _kinds(calls: Table) -> Column:
    """0 for a call that says nothing of its splits, 1 with its surplus, 3 with a checksum too."""
    kinds: Column = (calls["tag"] & (HAS_SURPLUS | HAS_CHECKSUM)) * have_splits(calls)
    return kinds


def _checksums(calls: Table) -> Column:
    checksums: Column = calls["tag"].astype(np.int64) % _WORD >> CHECKSUM_SHIFT
    return checksums


def _surpluses(calls: Table) -> Column:
    surpluses: Column = calls["dim3"].astype(np.int64) * (calls["ndim"] < MAX_SHAPE_DIMENSIONS)
    return surpluses


def _are_unbalanced(least_kind: Column, surplus: Column, checksum: Column) -> Column:
    by_checksum = (least_kind & HAS_CHECKSUM != 0) & (checksum % MODULUS != 0)
    mask: Column = (least_kind != 0) & (surplus % _WORD != 0) | by_checksum
    return mask


def unbalanced_by(collective: Column, calls: Table, count: int) -> Column:
    """For each collective, whether its calls disagree. It must have one of each member."""
    return _are_unbalanced(
        least_by(collective, _kinds(calls), count),
        sum_by(collective, _surpluses(calls), count),
        sum_by(collective, _checksums(calls), count),
    )


def unbalanced_in(complete: Matches) -> Column:
    """The same for matches, whose calls are not copied."""
    if not (complete["op"] == Op.ALL_TO_ALL).any():
        return np.zeros(len(complete), bool)
    return _are_unbalanced(
        complete.reduced(_kind_of_each, least_by),
        complete.reduced(_surplus_of_each, sum_by),
        complete.reduced(_checksum_of_each, sum_by),
    )


def _kind_of_each(events: Events) -> Column:
    return _kinds(events.calls).take(events["call"])


def _surplus_of_each(events: Events) -> Column:
    return _surpluses(events.calls).take(events["call"])


def _checksum_of_each(events: Events) -> Column:
    return _checksums(events.calls).take(events["call"])


def total_surplus(calls: Table) -> int:
    """How many more elements the members of one call send than they expect."""
    return (int(_surpluses(calls).sum()) + _WORD // 2) % _WORD - _WORD // 2


def only_pair(calls: Table, exact: Mapping[int, CallSplits]) -> Disagreement | None:
    """The pair that explains the checksums of all members, if one does alone."""
    surplus, ranks = total_surplus(calls), calls["rank"].tolist()
    has_checksums = (_kinds(calls) & HAS_CHECKSUM).all()
    # In a larger group, some pair would fit by chance too often.
    if not surplus % MODULUS or not has_checksums or len(ranks) > MAX_EXACT_MEMBERS:
        return None
    of_pair = int(_checksums(calls).sum()) * pow(surplus, -1, MODULUS) % MODULUS
    receivers = {weight(rank, as_sender=False): rank for rank in ranks}
    for sender in ranks:
        needed = of_pair * pow(weight(sender, as_sender=True), -1, MODULUS) % MODULUS
        if (receiver := receivers.get(needed)) is not None:
            sent = _by_peer(exact.get(sender), "sent").get(receiver)
            expected = _by_peer(exact.get(receiver), "expected").get(sender)
            if sent is None and expected is not None:
                sent = expected + surplus
            expected = None if sent is None else sent - surplus
            return Disagreement(sender, receiver, surplus, sent, expected)
    return None


def only_rank(calls: Table, *, as_sender: bool) -> int | None:
    """The sender, or the receiver, that is in all pairs which disagree, if there is one."""
    surplus, ranks = total_surplus(calls), calls["rank"].tolist()
    has_checksums = ((_kinds(calls) & HAS_CHECKSUM != 0) & (calls["ndim"] < 3)).all()
    if not surplus % SHORT_MODULUS or not has_checksums or len(ranks) > _MAX_MEMBERS_FOR_SHORT:
        return None
    short = calls["dim2"].astype(np.int64) >> SHORT_BITS * as_sender & (1 << SHORT_BITS) - 1
    total = int(short.sum()) % SHORT_MODULUS
    fitting = [
        rank
        for rank in ranks
        if weight(rank, as_sender=as_sender) * surplus % SHORT_MODULUS == total
    ]
    return fitting[0] if len(fitting) == 1 else None


def exact_pairs(exact: Mapping[int, CallSplits]) -> list[Disagreement]:
    """Those that disagree, among the ranks whose splits are known."""
    expected = {rank: _by_peer(own, "expected") for rank, own in exact.items()}
    return [
        Disagreement(sender, receiver, sent - wanted, sent, wanted)
        for sender, own in sorted(exact.items())
        for receiver, sent in _by_peer(own, "sent").items()
        if (wanted := expected.get(receiver, {}).get(sender, sent)) != sent
    ]


def _by_peer(splits: CallSplits | None, name: str) -> dict[int, int]:
    return dict(zip(splits.peers, getattr(splits, name), strict=False)) if splits else {}
