"""Finds the transfer times of events that are to be drawn, whose peers may be in other blocks."""

import numpy as np

from rankwatch.matching.arrays import lookup, mask_of
from rankwatch.matching.blocked_time import is_timed, share_transfers, transfers_us
from rankwatch.matching.buffer import Chunk, Matches, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.protocol.columns import Events
from rankwatch.protocol.tables import Column, Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, State
from rankwatch.server.api.queries.selection import find_blocks, load
from rankwatch.server.rollups.parts import FEWEST_MEMBERS, Transfers
from rankwatch.server.rollups.query import RollupQuery, weight_of
from rankwatch.server.store import Job, Reader
from rankwatch.server.store.block_index import INDEX_ENTRY

SKEW_US = 300_000  # members finish together, as far as the estimates of their clocks agree
_MAX_WEIGHT = 500_000
_MAX_SEARCHES = 8
_MAX_STORED_US = 300_000_000


class TransferTimes:
    def __init__(self, reader: Reader, job: Job, groups: Groups, rollups: RollupQuery) -> None:
        self._reader = reader
        self._job = job
        self._groups = groups
        self._rollups = rollups

    def find(self, events: Events, rows: Column, read: Table) -> tuple[Column, Column]:
        """For some timed events: the transfer time, and whether it is sure. `read` are the blocks
        of all the events."""
        timed = is_timed(events)
        chunk, wanted = Chunk(events.compress(timed)), events.take(rows)
        rows = (timed.cumsum() - 1).take(rows)
        match = chunk.match.take(rows)
        keys, members = chunk.keys.take(match), member_counts(events.calls, self._groups)
        members, transfer_us = members.take(wanted["call"]), transfers_us(chunk, rows)
        failed = wanted["state"] == State.FAILED  # it only waited
        unsure = ((chunk.found.take(match) < members) | (keys == 0)) & ~failed & (members > 1)
        large = unsure & (members >= FEWEST_MEMBERS)
        if large.any() and (stored := self._stored(wanted["finished_us"][large])):
            index = lookup(stored.keys, keys)
            transfer_us[unsure & (index >= 0)] = stored.transfer_us[index[unsure & (index >= 0)]]
            unsure &= index < 0
        if (lacking := unsure & (keys != 0)).any():
            blocks, searched_all = self._blocks_near(wanted.compress(lacking), read)
            others = load(self._reader, self._job, blocks)
            matches = Matches.pending_in([chunk, Chunk(others.compress(is_timed(others)))])
            share_transfers(matches)
            transfer_us[lacking] = transfers_us(chunk, rows[lacking])
            # A file may hold only some ranks. Then those that it has are all there is to go by.
            enough = matches["found"] >= (
                2 if searched_all else member_counts(matches, self._groups)
            )
            unsure &= ~np.isin(keys, matches["key"][enough])
        return transfer_us, ~unsure & (members > 0)

    def _stored(self, ends_us: Column) -> Transfers | None:
        last_us = int(ends_us.max()) + SKEW_US
        first_us = max(int(ends_us.min()) - SKEW_US, last_us - _MAX_STORED_US)
        parts = self._rollups.stored_parts(0, first_us, last_us, "transfers")
        found = [transfers for part in parts for transfers in part.transfers]
        return Transfers.merge(found) if found else None

    def _blocks_near(self, events: Events, read: Table) -> tuple[Table, bool]:
        """The unread blocks in which these events' peers would lie, and whether that is all."""
        ends_us = np.sort(events["finished_us"])
        gaps = np.flatnonzero(np.diff(ends_us) > 4 * SKEW_US) + 1
        widest = np.sort(gaps[np.argsort(ends_us[gaps - 1] - ends_us[gaps])[: _MAX_SEARCHES - 1]])
        ranks = self._members(events.compacted().calls)
        found = [
            find_blocks(self._reader, self._job, int(e[0]) - SKEW_US, int(e[-1]) + SKEW_US, ranks)
            for e in (np.split(ends_us, widest) if ranks.any() else [])
        ]
        entries = concatenate([each for each in found if each is not None], INDEX_ENTRY)
        entries = entries[np.unique(entries["position"], return_index=True)[1]]
        entries = entries[~np.isin(entries["position"], read["position"])]
        searched_all = all(each is not None for each in found) and weight_of(entries) <= _MAX_WEIGHT
        while weight_of(entries) > _MAX_WEIGHT:
            entries = entries[len(entries) // 8 + 1 :]
        return entries, searched_all

    def _members(self, calls: Table) -> Column:
        to_peer = calls["op"] >= FIRST_POINT_TO_POINT
        in_group = np.isin(self._groups.ids, calls["group"][~to_peer])[self._groups.slot_group]
        ranks = mask_of(self._groups.slot_rank[in_group], self._job.world_size)
        ranks[calls["peer"][to_peer & (calls["peer"] >= 0)]] = True
        return ranks
