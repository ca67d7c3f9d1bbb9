"""Turns blocked operations into meetings, and finds how far each expected rank has got.

A meeting is one collective, one group's creation, or one send or receive.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import (
    FIRST_LIFECYCLE,
    FIRST_POINT_TO_POINT,
    NO_PEER,
    LaneFlag,
    LaneKind,
    Op,
    State,
)
from rankwatch.server.analysis.arrays import expand, least_by, lookup, runs
from rankwatch.server.analysis.lineup import collective_key
from rankwatch.server.analysis.snapshot import Snapshot


@dataclass(frozen=True)
class Meetings:
    rows: Column  # the waits, as rows of `snapshot.open`
    row_meeting: Column
    first_row: Column  # by meeting: one of its waits
    # One entry for each rank that a meeting expects.
    guest_meeting: Column
    guest_rank: Column
    guest_slot: Column
    arrived: Column
    finished: Column

    @property
    def count(self) -> int:
        return len(self.first_row)


def are_point_to_point(op: Column) -> Column:
    mask: Column = (op >= FIRST_POINT_TO_POINT) & (op < FIRST_LIFECYCLE)
    return mask


def arrange(snapshot: Snapshot, blocking: Column, void: Column) -> Meetings:
    """`blocking` marks the open operations that hold their rank up. `void` marks those that count
    as never entered, because their rank cannot play its part."""
    to_peer = are_point_to_point(snapshot.open["op"])
    whole = _of_groups(
        snapshot, np.flatnonzero(blocking & ~to_peer), np.flatnonzero(void & ~to_peer)
    )
    if not (blocking & to_peer).any():
        return whole
    pairs = _of_pairs(snapshot, np.flatnonzero(blocking & to_peer), to_peer, void)
    return Meetings(
        np.append(whole.rows, pairs.rows),
        np.append(whole.row_meeting, pairs.row_meeting + whole.count),
        np.append(whole.first_row, pairs.first_row),
        np.append(whole.guest_meeting, pairs.guest_meeting + whole.count),
        np.append(whole.guest_rank, pairs.guest_rank),
        np.append(whole.guest_slot, pairs.guest_slot),
        np.append(whole.arrived, pairs.arrived),
        np.append(whole.finished, pairs.finished),
    )


def _of_groups(snapshot: Snapshot, rows: Column, void_rows: Column) -> Meetings:
    groups, frontier = snapshot.groups, snapshot.frontier
    slot, seq = snapshot.open_slot[rows], snapshot.open["seq"][rows]
    # A group runs its collectives in order, so a rank's earliest is the one that holds it.
    earliest = seq == least_by(slot, seq, len(groups.slot_rank))[slot]
    rows, slot, seq = rows[earliest], slot[earliest], seq[earliest]
    keys = collective_key(groups.slot_group[slot], seq)
    order = np.argsort(keys, kind="stable")
    rows, slot, seq = rows[order], slot[order], seq[order]
    starts, row_meeting = runs(keys[order])
    first_row = rows[starts]
    group = groups.slot_group[snapshot.open_slot[first_row]]
    guest_meeting = np.repeat(np.arange(len(starts)), groups.sizes[group])
    guest_slot = expand(groups.starts[group], groups.sizes[group])
    guest_seq = snapshot.open["seq"][first_row][guest_meeting]  # 0 for a creation
    started = frontier.started.copy()
    np.maximum.at(started, slot, seq)
    np.minimum.at(started, snapshot.open_slot[void_rows], snapshot.open["seq"][void_rows] - 1)
    finished = (frontier.finished[guest_slot] >= guest_seq) & (guest_seq > 0)
    arrived = started[guest_slot] >= guest_seq
    return Meetings(
        rows,
        row_meeting,
        first_row,
        guest_meeting,
        groups.slot_rank[guest_slot],
        guest_slot,
        arrived,
        finished,
    )


def _of_pairs(snapshot: Snapshot, rows: Column, to_peer: Column, void: Column) -> Meetings:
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
    started, finished, flags = (
        np.append(lanes[name][order], 0) for name in ("started", "finished", "flags")
    )
    voided = snapshot.open.compress(void & to_peer)
    void_lane = lookup(
        keys, key(snapshot.open_slot[void & to_peer], voided["op"] == Op.SEND, voided["peer"])
    )
    np.minimum.at(started, void_lane, voided["seq"] - 1)

    sends = waits["op"] == Op.SEND
    own = lookup(keys, key(slot, sends, waits["peer"]))
    other = lookup(keys, key(peer_slot, ~sends, waits["rank"]))
    takes_any = (
        lookup(keys, key(np.where(sends, peer_slot, slot), np.zeros_like(sends), NO_PEER)) >= 0
    )
    counted = ((flags[own] | flags[other]) & LaneFlag.UNORDERED == 0) & ~takes_any
    arrived = counted & (started[other] >= waits["seq"])
    if not counted.all():
        offered = to_peer & ~void & (snapshot.open["state"] != State.ENQUEUED)
        arrived[~counted] = _have_partners(
            waits.compress(~counted), snapshot.open.compress(offered)
        )
    done = counted & (finished[other] >= waits["seq"])

    meeting = np.arange(len(rows))
    named = peer_slot >= 0
    anyone = meeting[~named & ~arrived]
    any_meeting = np.repeat(anyone, groups.sizes[group[anyone]])
    any_slot = expand(groups.starts[group[anyone]], groups.sizes[group[anyone]])
    others = any_slot != slot[any_meeting]
    nobody = np.zeros(others.sum(), bool)
    guest_slot = np.concatenate([slot, peer_slot[named], any_slot[others]])
    return Meetings(
        rows,
        meeting,
        rows,
        np.concatenate([meeting, meeting[named], any_meeting[others]]),
        groups.slot_rank[guest_slot],
        guest_slot,
        np.concatenate([np.ones(len(rows), bool), arrived[named], nobody]),
        np.concatenate([np.zeros(len(rows), bool), done[named], nobody]),
    )


def _have_partners(waits: Table, offers: Table) -> list[bool]:
    """With tags or any-source receives the counts say nothing, so open operations are paired."""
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
