"""Makes the all_to_all entries of dumps comparable: by their totals, and lists by their splits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankwatch.matching.splits import have_splits
from rankwatch.protocol.metadata import CallSplits
from rankwatch.protocol.splits import CHECKSUM_SHIFT, HAS_SURPLUS, MAX_EXACT_MEMBERS, SplitWeights
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import State
from rankwatch.server.importers.parsed_job import CallTable, checked

_EXACT_CALLS = 4  # of a rank in a group: its first open call, and those just before

Sizes = tuple[tuple[int, ...], ...]


def outputs_of(entry: dict[str, Any]) -> Sizes | None:
    """An all_to_all's output sizes, or None if they may be incomplete.

    NCCL's recorder once kept only the first tensor of each list. It did not name threads then.
    """
    is_whole = "thread_name" in entry or len(entry["input_sizes"]) > 1
    return tuple(map(tuple, entry.get("output_sizes") or ())) or None if is_whole else None


class DumpSplits:
    """Until a call's group is known, its `tag` has the index of its lists, and no checksum."""

    def __init__(self, calls: CallTable) -> None:
        self._calls = calls
        self._lists: list[tuple[list[int], list[int]]] = [([], [])]

    def add(self, call: int, inputs: Sequence[Any], outputs: Sizes) -> int:
        """Returns the call with its surplus."""
        sent, expected = (
            [checked(math.prod(map(checked, shape[:64]))) for shape in sizes]
            for sizes in (inputs, outputs)
        )
        index = len(self._lists) if 1 < len(sent) == len(expected) else 0
        if index:
            self._lists.append((sent, expected))
        tag = index << CHECKSUM_SHIFT | HAS_SURPLUS
        return self._calls.with_splits(call, tag, sum(sent) - sum(expected))

    def settle(
        self, rank: int, group: int, members: Sequence[int] | None, rows: Table
    ) -> list[CallSplits]:
        """Gives the rows' lists their checksums, and returns the splits of the last ones.

        Without `members` a rank's dump may be missing, and the totals then say nothing.
        """
        distinct, inverse = np.unique(rows["call"], return_inverse=True)
        calls = self._calls.table[distinct]
        if not (chosen := np.flatnonzero(have_splits(calls)).tolist()):
            return []
        weights, lists = SplitWeights(rank, members or ()), {}
        for each in chosen:
            sent, expected = self._lists[calls["tag"][each] >> CHECKSUM_SHIFT]
            if members is None:
                distinct[each] = self._calls.with_splits(distinct[each], 0, 0)
            elif len(sent) == len(members):
                (tag, short), surplus = weights.checksums(sent, expected), sum(sent) - sum(expected)
                distinct[each] = self._calls.with_splits(distinct[each], tag, surplus, short)
                lists[each] = (sent, expected)
        rows["call"] = distinct[inverse]
        if members is None or len(members) > MAX_EXACT_MEMBERS:
            return []
        listed = np.flatnonzero(np.isin(inverse, list(lists)))
        unfinished = listed[rows["state"][listed] != State.COMPLETED]
        return [
            CallSplits(group, int(rows["seq"][row]), list(members), *lists[inverse[row]])
            for row in listed[listed <= unfinished.min(initial=len(rows))][-_EXACT_CALLS:]
        ]
