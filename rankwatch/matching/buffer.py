"""Holds events in the chunks that they came in, each with a short table of its matches.

A match is one collective on all its members, or a send with its receive. Matching works on those
tables, so a call is not copied or sorted while it waits for the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import MIXERS, greatest_by, group_by, least_by
from rankwatch.matching.groups import Groups
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, Op, State

Measure = Callable[[Events], Column]  # one integer for each event

_FIELDS = ("key", "found", "group", "seq", "op", "step", "finished_us")


def are_collectives(calls: Table) -> Column:
    mask: Column = (calls["op"] < FIRST_POINT_TO_POINT) & (calls["flags"] & Flag.REFUSED == 0)
    return mask


def are_messages(op: Column) -> Column:
    mask: Column = (op == Op.SEND) | (op == Op.RECV)
    return mask


def can_match(events: Events) -> Column:
    """All but marks, refused calls, failed messages, and the calls of files that number none."""
    calls = events.calls
    by_call = are_messages(calls["op"]) & (calls["state"] != State.FAILED) | are_collectives(calls)
    mask: Column = by_call.take(events["call"]) & (events["seq"] != 0)
    return mask


def link_keys(events: Events | Table) -> Column:
    """A hash of the group and, for a message, of its sender, receiver and tag."""
    calls = events.calls if isinstance(events, Events) else events
    call = events["call"] if isinstance(events, Events) else np.arange(len(events))
    sends, receives = calls["op"] == Op.SEND, calls["op"] == Op.RECV
    of_call = calls["group"] * MIXERS[0] + calls["tag"] * (sends | receives) * MIXERS[4]
    of_call += (calls["peer"] + 1) * (sends * MIXERS[2] + receives * MIXERS[1])
    keys: Column = of_call.take(call)
    if (sends | receives).any():
        keys += (events["rank"] + 1) * (sends * MIXERS[1] + receives * MIXERS[2]).take(call)
    return keys


def match_keys(events: Events | Table) -> Column:
    """A hash that the calls of one match share. Rollups store those of collectives."""
    keys: Column = link_keys(events) + events["seq"] * MIXERS[3]
    return keys


def member_counts(calls: "Table | Matches", groups: Groups, *, unknown_pair: int = 2) -> Column:
    """How many ranks take part in each. If its group is unknown: 0, or `unknown_pair` for a send or
    a receive."""
    sizes = np.append(groups.sizes, 0).take(groups.index_of(calls["group"]))
    return np.where(calls["op"] >= FIRST_POINT_TO_POINT, np.where(sizes, 2, unknown_pair), sizes)


class Chunk:
    """Finished events that came together, grouped by match.

    Events that can match nothing share the key 0.
    """

    def __init__(self, events: Events) -> None:
        self.events = events
        keys = match_keys(events)
        keys *= can_match(events)
        firsts, self.match = group_by(keys)  # by event: its column in `table`
        samples = events.take(firsts)
        self.keys, self.found = keys.take(firsts), np.bincount(self.match)
        self.table = np.array([self.keys, self.found, *(samples[name] for name in _FIELDS[2:])])
        self.pending = np.flatnonzero(self.keys)  # the matches that still lack a call
        self._reduced: dict[tuple[Measure, object], Column] = {}

    def reduced(self, measure: Measure, by: Callable[[Column, Column, int], Column]) -> Column:
        """By match, the least or greatest of a measure. It is computed once."""
        if (measure, by) not in self._reduced:
            self._reduced[measure, by] = by(self.match, measure(self.events), len(self.keys))
        return self._reduced[measure, by]


@dataclass(frozen=True)
class Matches:
    """Some matches, whose calls may lie in several chunks. It reads like a table.

    `matches["found"]` counts the calls so far. The other fields are those of one of the calls.
    """

    table: Column
    # For each chunk: which of its matches are here, and the index of each here.
    parts: Sequence[tuple[Chunk, Column, Column]]

    @classmethod
    def pending_in(cls, chunks: Sequence[Chunk]) -> "Matches":
        tables = [chunk.table.take(chunk.pending, axis=1) for chunk in chunks]
        joined = np.concatenate([np.zeros((len(_FIELDS), 0), np.int64), *tables], axis=1)
        firsts, index = group_by(joined[0])
        table = joined.take(firsts, axis=1)
        table[1] = np.bincount(index, joined[1])
        indices = np.split(index, np.cumsum([len(each.pending) for each in chunks], dtype=int))
        return cls(table, [(c, c.pending, own) for c, own in zip(chunks, indices, strict=False)])

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, name: str) -> Column:
        column: Column = self.table[_FIELDS.index(name)]
        return column

    def take(self, chosen: Column) -> "Matches":
        """Those at these indices, in this order."""
        new_index = np.full(len(self), -1)
        new_index[chosen] = np.arange(len(chosen))
        parts = []
        for chunk, own, index in self.parts if len(chosen) else ():
            if len(kept := np.flatnonzero(new_index.take(index) >= 0)):
                parts.append((chunk, own.take(kept), new_index.take(index.take(kept))))
        return Matches(self.table.take(chosen, axis=1), parts)

    def compress(self, mask: Column) -> "Matches":
        return self.take(np.flatnonzero(mask))

    def reduced(self, measure: Measure, by: Callable[[Column, Column, int], Column]) -> Column:
        """For each match, the least or greatest of a measure over its calls."""
        none = np.zeros(0, np.int64)
        index = np.concatenate([none, *(index for *_, index in self.parts)])
        values = [chunk.reduced(measure, by).take(own) for chunk, own, _ in self.parts]
        return by(index, np.concatenate([none, *values]), len(self))

    def vary_in(self, measure: Measure) -> Column:
        mask: Column = self.reduced(measure, least_by) != self.reduced(measure, greatest_by)
        return mask

    def calls(self) -> tuple[Events, Column]:
        """A copy of their calls, in no particular order, and the match of each."""
        picks, matches = [], [np.zeros(0, np.int64)]
        for chunk, own, index in self.parts:
            by_match = np.full(len(chunk.keys), -1)
            by_match[own] = index
            match = by_match.take(chunk.match)
            rows = np.flatnonzero(match >= 0)
            picks.append((chunk.events, rows))
            matches.append(match.take(rows))
        return Events.gather(picks), np.concatenate(matches)
