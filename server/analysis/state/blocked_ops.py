"""Groups the ranks' blocking calls into blocked ops, and finds how far each member has got.

A blocked op is one collective, one creation of a group or a communicator, or one send or receive.
The rules refer to it by its index, `op`.
"""

from dataclasses import dataclass, fields

import numpy as np

from rankwatch.matching.arrays import expand, least_by, lookup, mask_of, runs
from rankwatch.matching.compare import collective_key
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import (
    FIRST_LIFECYCLE,
    FIRST_POINT_TO_POINT,
    NO_PEER,
    DeviceFlag,
    LaneFlag,
    LaneKind,
    Op,
    State,
)
from rankwatch.server.analysis.state.snapshot import Snapshot


@dataclass(frozen=True)
class BlockedOps:
    rows: Column  # the waits, as rows of `snapshot.open`
    row_op: Column
    first_row: Column  # by op: one of its waits
    # One entry for each rank that a blocked op expects.
    member_op: Column
    member_rank: Column
    member_slot: Column
    entered: Column  # its host has made the call
    arrived: Column  # and its device, if it has one, has started it
    finished: Column

    @property
    def count(self) -> int:
        return len(self.first_row)


def are_point_to_point(op: Column) -> Column:
    mask: Column = (op >= FIRST_POINT_TO_POINT) & (op < FIRST_LIFECYCLE)
    return mask


def are_splits(events: Table) -> Column:
    """Marks the splits: creations that have a sequence number in the parent group."""
    mask: Column = (events["op"] == Op.CREATE_GROUP) & (events["seq"] > 0)
    return mask


def are_first_batches(events: Table) -> Column:
    """Marks sends and receives whose call builds the group's communicator, with every member."""
    building = events["device_flags"] & (DeviceFlag.BUILDING | DeviceFlag.PAIR)
    mask: Column = (building == DeviceFlag.BUILDING) & are_point_to_point(events["op"])
    return mask


def find_blocked_ops(snapshot: Snapshot, blocking: Column, not_entered: Column) -> BlockedOps:
    """Groups the open operations that `blocking` marks into blocked ops. `not_entered` marks those
    that count as never entered, because their rank cannot do its part."""
    events, frontier = snapshot.open, snapshot.frontier
    to_peer, splits = are_point_to_point(events["op"]), are_splits(events)
    first_batches = are_first_batches(events)

    def of_groups(kind: Column, seq: Column, *counts: Column) -> BlockedOps:
        rows, not_entered_rows = np.flatnonzero(blocking & kind), np.flatnonzero(not_entered & kind)
        return _of_groups(snapshot, rows, not_entered_rows, seq, *counts)

    counts = (frontier.entered, frontier.started, frontier.finished)
    parts = [of_groups(~to_peer & ~splits, events["seq"], *counts)]
    if (blocking & splits).any():
        unknown = np.zeros_like(frontier.splits)
        parts.append(of_groups(splits, events["seq"], frontier.splits, frontier.splits, unknown))
    if (blocking & first_batches).any():
        joined, first = frontier.joined.astype(np.int64), np.ones(len(events), np.int64)
        parts.append(of_groups(first_batches, first, joined, joined, np.zeros_like(joined)))
    if (pairs := blocking & to_peer & ~first_batches).any():
        parts.append(_of_pairs(snapshot, np.flatnonzero(pairs), to_peer, not_entered))
    return parts[0] if len(parts) == 1 else _join(parts)


def miss_a_caller(snapshot: Snapshot, rows: Column) -> Column:
    """For each of these open operations, whether a rank that it needs has not made its call."""
    events, groups = snapshot.open.take(rows), snapshot.groups
    least = least_by(groups.slot_group, snapshot.frontier.entered, len(groups.sizes))
    is_missing: Column = events["seq"] > least[groups.slot_group[snapshot.open_slot[rows]]]
    if (to_peer := are_point_to_point(events["op"])).any():
        nothing = np.zeros(len(snapshot.open), bool)
        pairs = _of_pairs(snapshot, rows[to_peer], nothing, nothing)
        is_missing[to_peer] = mask_of(pairs.member_op[~pairs.entered], pairs.count)
    return is_missing | are_first_batches(events)


def _join(parts: list[BlockedOps]) -> BlockedOps:
    firsts = np.cumsum([0] + [part.count for part in parts[:-1]])

    def column(name: str) -> Column:
        columns = [getattr(part, name) for part in parts]
        if name.endswith("_op"):
            columns = [each + first for each, first in zip(columns, firsts, strict=True)]
        return np.concatenate(columns)

    return BlockedOps(*(column(each.name) for each in fields(BlockedOps)))


def _of_groups(
    snapshot: Snapshot,
    rows: Column,
    not_entered_rows: Column,
    open_seq: Column,
    entered: Column,
    started: Column,
    finished: Column,
) -> BlockedOps:
    """The blocked ops that need a whole group. `open_seq` numbers the open operations, and the last
    three arguments count by slot in the same way."""
    groups = snapshot.groups
    slot, seq = snapshot.open_slot[rows], open_seq[rows]
    # A group runs its collectives in order, so a rank's earliest is the one that holds it.
    earliest = seq == least_by(slot, seq, len(groups.slot_rank))[slot]
    rows, slot, seq = rows[earliest], slot[earliest], seq[earliest]
    keys = collective_key(groups.slot_group[slot], seq)
    order = np.argsort(keys, kind="stable")
    rows, slot, seq = rows[order], slot[order], seq[order]
    starts, row_op = runs(keys[order])
    first_row = rows[starts]
    group = groups.slot_group[snapshot.open_slot[first_row]]
    member_op = np.repeat(np.arange(len(starts)), groups.sizes[group])
    member_slot = expand(groups.starts[group], groups.sizes[group])
    member_seq = open_seq[first_row][member_op]  # 0 for a creation
    started = started.copy()
    np.maximum.at(started, slot, seq)
    np.minimum.at(started, snapshot.open_slot[not_entered_rows], open_seq[not_entered_rows] - 1)
    return BlockedOps(
        rows,
        row_op,
        first_row,
        member_op,
        groups.slot_rank[member_slot],
        member_slot,
        entered[member_slot] >= member_seq,
        started[member_slot] >= member_seq,
        (finished[member_slot] >= member_seq) & (member_seq > 0),
    )


def _of_pairs(snapshot: Snapshot, rows: Column, to_peer: Column, not_entered: Column) -> BlockedOps:
    """The blocked ops of sends and receives: one for each, with its peer as the other member."""
    groups, size = snapshot.groups, snapshot.world_size
    waits = snapshot.open.take(rows)
    slot = snapshot.open_slot[rows]
    group = groups.slot_group[slot]
    peer_slot = groups.slot_of(group, waits["peer"])

    def key(slot: Column, sends: Column, peer: Column | int) -> Column:
        packed: Column = (slot * 2 + sends) * (size + 1) + peer + 1
        return packed

    lanes = snapshot.frontier.peer_lanes
    keys = key(snapshot.frontier.peer_lane_slot, lanes["kind"] == LaneKind.SEND, lanes["peer"])
    order = np.argsort(keys)
    keys = keys[order]
    # A last row of zeros stands for every lane that does not exist.
    entered, started, finished, flags = (
        np.append(lanes[name][order], 0) for name in ("entered", "started", "finished", "flags")
    )
    unentered = snapshot.open.compress(not_entered & to_peer)
    unentered_lane = lookup(
        keys,
        key(
            snapshot.open_slot[not_entered & to_peer], unentered["op"] == Op.SEND, unentered["peer"]
        ),
    )
    np.minimum.at(started, unentered_lane, unentered["seq"] - 1)

    sends = waits["op"] == Op.SEND
    own = lookup(keys, key(slot, sends, waits["peer"]))
    other = lookup(keys, key(peer_slot, ~sends, waits["rank"]))
    takes_any = (
        lookup(keys, key(np.where(sends, peer_slot, slot), np.zeros_like(sends), NO_PEER)) >= 0
    )
    counted = ((flags[own] | flags[other]) & LaneFlag.UNORDERED == 0) & ~takes_any
    arrived = counted & (started[other] >= waits["seq"])
    if not counted.all():
        offered = to_peer & ~not_entered & (snapshot.open["state"] != State.ENQUEUED)
        arrived[~counted] = _have_partners(
            waits.compress(~counted), snapshot.open.compress(offered)
        )
    called = arrived | (counted & (entered[other] >= waits["seq"]))
    done = counted & (finished[other] >= waits["seq"])

    op = np.arange(len(rows))
    named = peer_slot >= 0
    anyone = op[~named & ~arrived]
    any_op = np.repeat(anyone, groups.sizes[group[anyone]])
    any_slot = expand(groups.starts[group[anyone]], groups.sizes[group[anyone]])
    others = any_slot != slot[any_op]
    nobody = np.zeros(others.sum(), bool)
    member_slot = np.concatenate([slot, peer_slot[named], any_slot[others]])
    return BlockedOps(
        rows,
        op,
        rows,
        np.concatenate([op, op[named], any_op[others]]),
        groups.slot_rank[member_slot],
        member_slot,
        np.concatenate([np.ones(len(rows), bool), called[named], nobody]),
        np.concatenate([np.ones(len(rows), bool), arrived[named], nobody]),
        np.concatenate([np.zeros(len(rows), bool), done[named], nobody]),
    )


def _have_partners(waits: Table, offers: Table) -> list[bool]:
    """Whether each wait has an open partner. With tags or any source, counts cannot tell."""
    columns = ["op", "group", "rank", "peer", "tag"]
    offered = set(offers[columns].tolist())
    awaited = {(group, peer, tag) for op, group, _, peer, tag in offered if op == Op.SEND}

    def has_partner(op: int, group: int, rank: int, peer: int, tag: int) -> bool:
        if op == Op.SEND:
            return any((Op.RECV, group, peer, source, tag) in offered for source in (rank, NO_PEER))
        if peer == NO_PEER:
            return (group, rank, tag) in awaited
        return (Op.SEND, group, peer, rank, tag) in offered

    return [has_partner(*wait) for wait in waits[columns].tolist()]
