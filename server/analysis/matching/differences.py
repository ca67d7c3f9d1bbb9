"""Keeps the collectives and messages whose calls differ, for the `mismatch` rule.

When too many calls wait for a host that reports late, the oldest collectives are kept as one call
each, so that the host's calls can still be compared.
"""

import numpy as np

from rankwatch.matching.arrays import least_by, lookup, run_starts
from rankwatch.matching.buffer import (
    Chunk,
    Matches,
    are_collectives,
    are_messages,
    link_keys,
    match_keys,
    member_counts,
)
from rankwatch.matching.compare import SortedCalls, are_permuted, sides_of, signatures
from rankwatch.matching.groups import Groups
from rankwatch.matching.matcher import Matcher
from rankwatch.matching.splits import have_splits, unbalanced_in
from rankwatch.protocol import tables
from rankwatch.protocol.columns import Events
from rankwatch.protocol.names import STACK_MASK
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import NO_PEER, DeviceFlag, State

_MAX_SAMPLES = 1 << 18
_MAX_CONFLICTS = 64
_MAX_MESSAGES = 4096
_MIN_PENDING_CALLS = 1 << 18
_PENDING_CALLS_A_RANK = 1024
_MAX_PENDING_CALLS = 1 << 22


class Differences:
    def __init__(self, world_size: int, is_summarized: bool = False) -> None:
        """Of a summarized job it gets only the calls that differ, or that a late host holds up."""
        self.uncompared = 0  # operations that were given up on before every member had reported
        self.diverged: dict[int, Table] = {}  # each group's first collective from differing lines
        self._matcher = Matcher()
        self._max_calls = min(
            max(_MIN_PENDING_CALLS, _PENDING_CALLS_A_RANK * world_size),
            _MAX_PENDING_CALLS // (4 if is_summarized else 1),
        )
        self._conflicts: dict[tuple[int, bytes, bool], Table] = {}
        # By group, and whether it is the last: its first and last all_to_all with wrong splits.
        self._unbalanced: dict[tuple[int, bool], Table] = {}
        self._messages: dict[tuple[int, bool], Table] = {}  # each link's first pair that differs
        self._unordered_groups: set[int] = set()  # whose messages' numbers need not pair up
        # One call for each collective that was given up on, in order of key. `_counts` has its
        # members that made this call, those that have not reported, and its age as a number.
        self._samples = np.zeros(0, tables.EVENT)
        self._sample_keys = np.zeros(0, np.int64)
        self._counts = np.zeros((3, 0), np.int64)

    def add(self, events: Events, groups: Groups) -> Matches:
        """Matches and compares finished events. Returns the matches that are now complete."""
        calls = events.calls
        unordered = are_messages(calls["op"]) & ((calls["tag"] != 0) | (calls["peer"] == NO_PEER))
        self._unordered_groups.update(calls["group"][unordered].tolist())
        complete = self._matcher.add(Chunk(self._compare_with_samples(events, groups)), groups)
        is_message, suspect = are_messages(complete["op"]), complete.vary_in(_signatures)
        if suspect.any():
            self._keep_messages(complete.compress(suspect & is_message))
            self._keep_conflicts(complete.compress(suspect & ~is_message), groups)
        if (unbalanced := unbalanced_in(complete)).any():
            self._keep_unbalanced(complete.compress(unbalanced))
        if len(self.diverged) < _MAX_CONFLICTS:
            self._keep_divergence(complete, complete.vary_in(_lines) & ~suspect & ~is_message)
        if (oldest := self._matcher.trim(self._max_calls)) is not None:
            self._take_samples(oldest, groups)
        return complete

    def suspects(self, open_calls: Table) -> tuple[Table, Table]:
        """The finished calls that may differ from another, finished or open: those of collectives,
        and those of messages. A message whose other end is open is always among them."""
        pending = self._matcher.pending
        suspect, order = pending.vary_in(_signatures), np.argsort(pending["key"])
        index = lookup(pending["key"][order], match_keys(open_calls))
        met, index = open_calls.compress(index >= 0), order[index[index >= 0]]
        differs = signatures(met) != pending.reduced(_signatures, least_by)[index]
        differs |= have_splits(met)  # only all of its calls together can tell
        suspect[index[are_messages(met["op"]) | (are_collectives(met) & differs)]] = True
        calls = pending.compress(suspect).calls()[0].table()
        is_message = are_messages(calls["op"])
        kept = [*self._conflicts.values(), *self._unbalanced.values()]
        return (
            tables.concatenate([*kept, calls[~is_message]], tables.EVENT),
            tables.concatenate([*self._messages.values(), calls[is_message]], tables.EVENT),
        )

    def _keep_conflicts(self, suspects: Matches, groups: Groups) -> None:
        calls = suspects.calls()[0].table()
        group = groups.index_of(calls["group"])
        by_collective = SortedCalls.of(calls, group)
        conflicting = np.flatnonzero(by_collective.differs)
        if len(conflicting) > _MAX_CONFLICTS:  # each group's first matters, and its last
            firsts = run_starts(group[by_collective.order[by_collective.starts[conflicting]]])
            conflicting = conflicting[np.union1d(firsts, (firsts - 1) % len(conflicting))]
        for run in conflicting[:_MAX_CONFLICTS]:
            self._keep_conflict(calls.take(by_collective.rows(run)))

    def _keep_conflict(self, calls: Table) -> None:
        """Keeps a mistake that repeats every step once, at its first sequence number."""
        majority, failed = sides_of(calls)[0]["rank"], (calls["state"] == State.FAILED).any()
        key = (int(calls["group"][0]), majority.tobytes(), bool(failed))
        earlier = self._conflicts.get(key)
        if earlier is None and len(self._conflicts) >= _MAX_CONFLICTS:
            return
        if earlier is None or calls["seq"][0] < earlier["seq"][0]:
            self._conflicts[key] = calls

    def _keep_unbalanced(self, matches: Matches) -> None:
        for group in np.unique(matches["group"])[:_MAX_CONFLICTS].tolist():
            own = np.flatnonzero(matches["group"] == group)
            own = own[np.argsort(matches["seq"][own])]
            if (group, False) not in self._unbalanced and len(self._unbalanced) < _MAX_CONFLICTS:
                self._unbalanced[group, False] = matches.take(own[:1]).calls()[0].table()
            if (group, False) in self._unbalanced:
                self._unbalanced[group, True] = matches.take(own[-1:]).calls()[0].table()

    def _keep_messages(self, differing: Matches) -> None:
        """Keeps each link's first pair, and its first whose ends use different communicators."""
        calls, match = differing.take(np.argsort(differing["seq"], kind="stable")).calls()
        order = np.argsort(match, kind="stable")
        pairs = order[np.searchsorted(match[order], np.arange(len(differing)))[:, None] + (0, 1)]
        ends = [calls.take(end).table() for end in pairs.T]
        own, other = (signatures(end, with_shapes=False) for end in ends)
        pairs = pairs[(own != other) | are_permuted(*ends)]  # the rest are only reshaped
        links, is_pair = link_keys(calls)[pairs[:, 0]], calls["device_flags"] & DeviceFlag.PAIR
        apart = is_pair[pairs[:, 0]] != is_pair[pairs[:, 1]]
        for first in np.unique(links * 2 + apart, return_index=True)[1].tolist():
            key = (int(links[first]), bool(apart[first]))
            if key not in self._messages and len(self._messages) < _MAX_MESSAGES:
                self._messages[key] = calls.take(pairs[first]).table()
            elif key not in self._messages:
                self.uncompared += 2

    def _keep_divergence(self, matches: Matches, diverges: Column) -> None:
        """Keeps equal calls from different lines: no fault, but a later one may begin there."""
        odd = np.flatnonzero(diverges)
        odd = odd[np.argsort(matches["seq"][odd])]
        groups, firsts = np.unique(matches["group"][odd], return_index=True)
        for group, first in zip(groups[:_MAX_CONFLICTS].tolist(), firsts, strict=False):
            if group not in self.diverged:
                self.diverged[group] = matches.take(odd[first : first + 1]).calls()[0].table()

    def _take_samples(self, oldest: Matches, groups: Groups) -> None:
        """Keeps one call of each collective. Those that differ have been a finding already."""
        members, is_message = member_counts(oldest, groups), are_messages(oldest["op"])
        can_pair = ~np.isin(oldest["group"], list(self._unordered_groups))
        lost = (is_message & can_pair) | (members == 0)
        # One late host holds up far more collectives' calls than messages, so those can wait on.
        if 0 < oldest["found"][is_message & can_pair].sum() <= self._max_calls // 8:
            messages = oldest.compress(is_message & can_pair).calls()[0]
            self._matcher.add(Chunk(messages.compacted()), groups)
            lost = members == 0
        self.uncompared += int(oldest["found"][lost].sum())
        agreed = oldest.compress(~is_message & (members > 0) & ~oldest.vary_in(_signatures))
        calls, match = agreed.calls()
        new = calls.take(np.unique(match, return_index=True)[1]).table()
        missing = member_counts(agreed, groups) - agreed["found"]
        self._counts[2] += 1
        self._counts = np.hstack([self._counts, [agreed["found"], missing, 0 * missing]])
        self._samples = tables.concatenate([self._samples, new], tables.EVENT)
        self._sample_keys = np.append(self._sample_keys, agreed["key"])
        self.uncompared += max(len(self._samples) - _MAX_SAMPLES, 0)
        youngest = np.argsort(self._counts[2])[:_MAX_SAMPLES]
        self._keep_samples(youngest[np.argsort(self._sample_keys[youngest])])

    def _compare_with_samples(self, events: Events, groups: Groups) -> Events:
        """Compares the calls of collectives that were given up on, and returns the other events."""
        if not len(self._samples):
            return events
        row = lookup(self._sample_keys, match_keys(events))
        is_late = (row >= 0) & are_collectives(events.calls).take(events["call"])
        if not is_late.any():
            return events
        late, row = events.compress(is_late), row[is_late]
        differs = _signatures(late) != signatures(self._samples.take(row))
        np.add.at(self._counts[0], row[~differs], 1)
        np.subtract.at(self._counts[1], row, 1)
        odd_rows = np.unique(row[differs])
        for each in odd_rows[np.argsort(self._samples["seq"][odd_rows])][:_MAX_CONFLICTS]:
            odd = late.compress(differs & (row == each)).table()
            members = groups.members(int(groups.index_of(odd["group"][:1])[0]))
            ranks = np.setdiff1d(members, odd["rank"])[: self._counts[0, each]]
            others = self._samples[each : each + 1].repeat(len(ranks))
            others["rank"] = ranks
            if len(sides_of(calls := tables.concatenate([others, odd], tables.EVENT))) > 1:
                self._keep_conflict(calls)
        self._keep_samples(np.flatnonzero(self._counts[1] > 0))
        return events.compress(~is_late)

    def _keep_samples(self, rows: Column) -> None:
        self._samples, self._sample_keys = self._samples.take(rows), self._sample_keys[rows]
        self._counts = self._counts[:, rows]


def _signatures(events: Events) -> Column:
    return signatures(events.calls).take(events["call"])


def _lines(events: Events) -> Column:
    """Each call's site. It is 0 in a collective with a root, which often has a line of its own."""
    calls = events.calls
    lines: Column = ((calls["site"] & STACK_MASK) * (calls["peer"] == NO_PEER)).take(events["call"])
    return lines
