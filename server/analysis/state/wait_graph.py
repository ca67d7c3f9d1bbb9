"""Builds who waits for whom: a graph from ranks to blocked ops, and from those to absent members.

States are read at different moments on different hosts. So a duration here is always a stretch in
which both sides are known to have stood still, and never "now minus something".
"""

import numpy as np

from rankwatch.matching.arrays import NEVER, distinct, greatest_by, least_by, mask_of
from rankwatch.matching.lateness import SYMMETRIC_OPS
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import (
    FIRST_MARK,
    FIRST_POINT_TO_POINT,
    NO_PEER,
    Activity,
    DeviceFlag,
    Flag,
    Op,
    State,
)
from rankwatch.server.analysis.findings import SETTLE_US
from rankwatch.server.analysis.state.blocked_ops import (
    are_point_to_point,
    are_splits,
    find_blocked_ops,
)
from rankwatch.server.analysis.state.device_waits import are_unawaited, classify_on_device
from rankwatch.server.analysis.state.exits import Exits, are_opaque_regions
from rankwatch.server.analysis.state.graph import Digraph
from rankwatch.server.analysis.state.snapshot import Snapshot

_BATCHED = Flag.DEVICE | Flag.OPAQUE
_MAX_UNSEEN_HOPS = 64
_PASSING_US = SETTLE_US // 4


class WaitGraph:
    """`row_*` has an entry for each wait, and `missing_*` one for each member that an op waits for.
    The other columns are by op or by rank."""

    def __init__(self, snapshot: Snapshot, exits: Exits) -> None:
        self.snapshot = snapshot
        self.exits = exits
        size = self.size = snapshot.world_size
        # When each rank last moved. Its agent has left out what side threads do.
        self.progress_us = snapshot.heartbeats["progress_us"].copy()
        rank = snapshot.open["rank"].astype(np.int64)
        flags = np.ascontiguousarray(snapshot.open["flags"])
        state = np.ascontiguousarray(snapshot.open["state"])
        device_flags = np.ascontiguousarray(snapshot.open["device_flags"])
        self.is_stale = mask_of(rank[device_flags & DeviceFlag.STALE != 0], size)
        blocking, not_entered, certain, unneeded = self._classify(rank, flags, state)
        blocking &= ~self._find_passing_waits(rank, state)

        ops = self.ops = find_blocked_ops(snapshot, blocking, not_entered)
        rows, row_op = ops.rows, ops.row_op
        count = ops.count
        self.op_code = snapshot.open["op"][ops.first_row]
        self.seq = snapshot.open["seq"][ops.first_row]
        self.group = snapshot.groups.slot_group[snapshot.open_slot[ops.first_row]]
        self.is_connecting = np.isin(self.op_code, (Op.RENDEZVOUS, Op.CREATE_GROUP))
        # NCCL connects inside the call, on at least one member.
        self.is_first_use = mask_of(row_op[device_flags[rows] & DeviceFlag.CONNECTING != 0], count)
        self.is_starting = self.is_connecting | self.is_first_use
        self.is_on_device = flags[ops.first_row] & Flag.DEVICE != 0
        self._update_all_arrived()
        self._unmark_exited_members()
        is_replayed = device_flags[rows] & DeviceFlag.REPLAYED != 0
        self.is_replay = mask_of(row_op[is_replayed], count)
        unseen = self.is_stale | mask_of(rank[rows[is_replayed]], size)
        held_elsewhere = self._unmark_members_blocked_elsewhere(unseen, rank[rows], row_op)

        # When all have arrived, a wait that we only infer may be over: polling needs the GIL.
        asleep = snapshot.heartbeats["activity"][rank[rows]] == Activity.ASLEEP
        pollable = asleep & (flags[rows] & Flag.OPAQUE == 0)
        real = ~self.all_arrived[row_op] | certain[rows] | pollable | (state[rows] == State.FAILED)
        real |= flags[rows] & Flag.WAITING != 0
        real |= (flags[rows] & _BATCHED == Flag.DEVICE) | is_replayed  # a device is polled apart
        real &= ~held_elsewhere
        # A device's batch ends as one. While one call misses a rank, the others may be over.
        batched = (flags[rows] & _BATCHED == _BATCHED) & (state[rows] != State.FAILED)
        if (is_missing := batched & ~self.all_arrived[row_op]).any():
            real &= ~(batched & ~is_missing & mask_of(rank[rows[is_missing]], size)[rank[rows]])
        real &= ~self._find_idle_side_waits(rows, row_op, rank, real)
        rows, row_op = rows[real], row_op[real]
        if (polled := device_flags[rows] & DeviceFlag.POLLED != 0).any():
            kept = ~self._find_optional_polls(polled, rank[rows], row_op)
            rows, row_op = rows[kept], row_op[kept]
        self._time_ops(rows, row_op, rank, state)
        lagging = self._find_laggards(rows, row_op, rank)

        on = ~lagging[rank[rows]]
        self._link(rows[on], row_op[on], rank, certain)
        if (doubted := unneeded[self.rows]).any():
            cycle = self.graph.on_cycles()
            in_cycle = cycle[self.row_rank] & cycle[size + self.row_op]
            if (in_cycle & doubted).any() and (in_cycle & ~doubted).any():
                kept = ~(in_cycle & doubted)
                self._link(self.rows[kept], self.row_op[kept], rank, certain)

    def _link(self, rows: Column, row_op: Column, rank: Column, certain: Column) -> None:
        """Builds the graph of these waits."""
        ops, exits = self.ops, self.exits
        self.rows, self.row_op, self.row_rank = rows, row_op, rank[rows]
        self.row_is_certain = certain[rows]
        self.blocked = mask_of(self.row_rank, self.size)
        self.has_waiter = mask_of(row_op, ops.count)
        is_missing = self._missing_members()
        self.missing_op = ops.member_op[is_missing]
        self.missing_rank = ops.member_rank[is_missing]
        self.missing_slot = ops.member_slot[is_missing]
        self.missing_has_called = ops.entered[is_missing]
        self.missing_us = np.minimum(
            self.until_us[self.missing_op], exits.observed_us[self.missing_rank]
        ) - np.maximum(self.since_us[self.missing_op], self.progress_us[self.missing_rank])
        self.graph = self.graph_of(
            np.ones(len(self.rows), bool), np.ones(len(self.missing_rank), bool)
        )

    def _classify(
        self, rank: Column, flags: Column, state: Column
    ) -> tuple[Column, Column, Column, Column]:
        """The open operations that block, that count as not entered, that certainly block, and
        that their rank may not need."""
        snapshot, exits = self.snapshot, self.exits
        events, heartbeats = snapshot.open, snapshot.heartbeats
        op = np.ascontiguousarray(events["op"])
        relevant = (op < FIRST_MARK) & (op != Op.DESTROY_GROUP)
        self.incomplete = (heartbeats["incomplete"] != 0) | mask_of(
            rank[relevant & (snapshot.open_slot < 0)], self.size
        )
        relevant &= snapshot.open_slot >= 0
        failed, on_device = state == State.FAILED, flags & Flag.DEVICE != 0
        waiting = flags & Flag.WAITING != 0
        # A rank that began something else during this wait has a second thread.
        overtaken = (
            waiting
            & ~failed
            & (
                heartbeats["began_us"][rank]
                > np.maximum(events["blocked_us"], events["enqueued_us"])
            )
        )
        on_host = ~are_unawaited(events) & ~(overtaken & are_point_to_point(op))
        device = classify_on_device(snapshot, relevant & on_device)
        blocking = (
            np.where(on_device, device.blocking, on_host & device.host_counts | exits.victim[rank])
            | failed
        )
        certain = np.where(on_device, device.certain, waiting & ~overtaken)
        if (splits := are_splits(events)).any():  # a group's creation waits in its parent's split
            blocking &= splits | (op != Op.CREATE_GROUP) | ~mask_of(rank[splits], self.size)[rank]
        out = (
            exits.dead
            | exits.ended_well
            | exits.silent
            | (heartbeats["activity"] == Activity.STOPPED)
        )
        not_entered = out[rank] | _cannot_reach_store(snapshot, rank, op) & ~failed
        timeouts_us = events["finished_us"][failed & (flags & Flag.TIMED_OUT != 0)]
        if len(timeouts_us):  # who came after the others had given up was absent when it mattered
            too_late = failed & (events["enqueued_us"] > timeouts_us.min())
            not_entered |= too_late
            self.progress_us[rank[too_late]] = 0
        if exits.timed_out.any():  # had it reached the collective, it would have failed with them
            outlived = exits.observed_us[rank] - SETTLE_US > exits.failure_us
            not_entered |= are_opaque_regions(flags) & outlived & ~exits.timed_out[rank]
        is_own = events["device_flags"] & DeviceFlag.SIDE_THREAD == 0
        self.has_queue = mask_of(rank[device.unstarted & is_own], self.size)
        blocking &= relevant & ~not_entered & ~self.incomplete[rank]
        return blocking, relevant & not_entered, certain, device.unneeded

    def _find_passing_waits(self, rank: Column, state: Column) -> Column:
        """Marks the waits that had only just begun, in a collective that a member has finished.

        Hosts report at different moments, so a healthy job has them in dozens of collectives of
        each group. They show nothing, and each would add all of its group to the graph.
        """
        snapshot, events, groups = self.snapshot, self.snapshot.open, self.snapshot.groups
        if not snapshot.has_clock or (self.exits.exited | self.exits.abnormal).any():
            return np.zeros(len(events), bool)
        finished = greatest_by(groups.slot_group, snapshot.frontier.finished, len(groups.sizes))
        group = np.append(groups.slot_group, -1).take(snapshot.open_slot)
        since_us = np.maximum(events["enqueued_us"], events["started_us"])
        passing: Column = self.exits.observed_us.take(rank) - since_us < _PASSING_US
        passing &= (events["op"] < FIRST_POINT_TO_POINT) & (state != State.FAILED)
        passing &= (events["seq"] > 0) & (events["seq"] <= np.append(finished, 0).take(group))
        return passing

    def _update_all_arrived(self) -> None:
        ops = self.ops
        self.all_arrived = ~mask_of(ops.member_op[~ops.arrived], ops.count)

    def _unmark_exited_members(self) -> None:
        """Counts an exited member as absent from an unfinished op that misses nobody else.

        A device drops its queue when it breaks or its process ends, so the op may never have run
        there.
        """
        ops = self.ops
        if (gone := self.exits.dead | self.exits.exited & self.exits.ended_well).any():
            unexplained = (self.all_arrived & self.is_on_device)[ops.member_op]
            ops.arrived[unexplained & gone[ops.member_rank] & ~ops.finished] = False
            self._update_all_arrived()

    def _unmark_members_blocked_elsewhere(
        self, unseen: Column, row_rank: Column, row_op: Column
    ) -> Column:
        """Counts a member as absent if its device is unseen and it waits in another op. Returns a
        mask of the waits that this overrules.

        We do not see how far a CUDA graph has got, nor a device whose events are not read.
        """
        ops, overruled = self.ops, np.zeros(len(row_rank), bool)
        for _ in range(_MAX_UNSEEN_HOPS if unseen.any() else 0):
            held = unseen & mask_of(row_rank[~self.all_arrived[row_op]], self.size)
            absent = held[ops.member_rank] & self.all_arrived[ops.member_op]
            absent &= ~ops.finished
            if not absent.any():
                break
            overruled |= held[row_rank] & self.all_arrived[row_op]
            ops.arrived[absent] = False
            self._update_all_arrived()
        return overruled

    def _find_idle_side_waits(
        self, rows: Column, row_op: Column, rank: Column, real: Column
    ) -> Column:
        """Marks the waits of side threads that do not hold their rank up.

        One does if the device has training's work queued behind it. It may if it has lasted, since
        the training thread can be waiting for that thread. But not if the training thread is seen
        to wait elsewhere, or was already missed when this wait began.
        """
        events, ops = self.snapshot.open, self.ops
        is_side = events["device_flags"] & DeviceFlag.SIDE_THREAD != 0
        side: Column = is_side[rows] & (events["state"][rows] != State.FAILED)
        if not side.any():
            return side
        own, training = rank[rows], real & ~is_side[rows]
        since_us = np.maximum(events["enqueued_us"], events["started_us"])[rows]
        is_missed = mask_of(row_op[training], ops.count)[ops.member_op] & ~ops.arrived
        missed = mask_of(ops.member_rank[is_missed], self.size)[own]
        idle = self.exits.observed_us[own] - since_us < SETTLE_US
        idle |= mask_of(ops.member_op[ops.finished], ops.count)[row_op]
        idle |= missed & (since_us > self.progress_us[own] - SETTLE_US)
        idle &= ~mask_of(rank[~is_side & (events["state"] == State.ENQUEUED)], self.size)[own]
        marked: Column = side & (idle | mask_of(own[training], self.size)[own])
        return marked

    def _find_optional_polls(self, polled: Column, row_rank: Column, row_op: Column) -> Column:
        """Marks the polls for blocked ranks, of a rank that also polls for a free one.

        Any of its handles may end such a rank's wait.
        """
        ops = self.ops
        is_held = mask_of(row_rank, self.size) | self.exits.ended_well
        needs_held = mask_of(ops.member_op[~ops.arrived & is_held[ops.member_rank]], ops.count)
        may_end = polled & ~needs_held[row_op] & ~self.all_arrived[row_op]
        optional: Column = polled & ~may_end & mask_of(row_rank[may_end], self.size)[row_rank]
        return optional

    def _time_ops(self, rows: Column, row_op: Column, rank: Column, state: Column) -> None:
        """Sets each op's start and last sighting, and how long all its members have stood still."""
        events, ops, exits = self.snapshot.open, self.ops, self.exits
        count = ops.count
        since_us = np.maximum(events["enqueued_us"][rows], events["started_us"][rows])
        on_host = events["flags"][rows] & Flag.DEVICE == 0
        on_host |= events["device_flags"][rows] & DeviceFlag.POLLED != 0
        since_us = np.maximum(since_us, events["blocked_us"][rows] * on_host)
        cut_off = (state[rows] == State.FAILED) & ~exits.timed_out[rank[rows]]
        until_us = np.where(cut_off, events["finished_us"][rows], exits.observed_us[rank[rows]])
        self.since_us = least_by(row_op, since_us, count)
        self.until_us = np.maximum(greatest_by(row_op, until_us, count), 0)
        self.since_us = np.minimum(self.since_us, self.until_us)
        # Where all have arrived: how long all its members have stood still.
        moved_us = self.progress_us.copy()
        failures = rows[state[rows] == State.FAILED]
        moved_us[rank[failures]] = events["enqueued_us"][failures]
        seen_us = np.where(exits.ended_well, NEVER, exits.observed_us)
        self.moved_us = np.maximum(
            greatest_by(ops.member_op, moved_us[ops.member_rank], count), self.since_us
        )
        all_seen_us = least_by(ops.member_op, seen_us[ops.member_rank], count)
        self.still_us = np.minimum(all_seen_us, self.until_us) - self.moved_us

    def _find_laggards(self, rows: Column, row_op: Column, rank: Column) -> Column:
        """The few ranks that still hold an operation which their peers finished. They wait for
        nobody, so a wait chain ends at them."""
        ops = self.ops
        done = np.bincount(ops.member_op[ops.finished], minlength=ops.count)
        holding = np.bincount(ops.member_op, minlength=ops.count) - done
        conclusive = np.isin(self.op_code, SYMMETRIC_OPS) | self.is_on_device
        lags = (
            self.all_arrived
            & ~self.is_first_use
            & ((holding < done) | ((holding == done) & conclusive))
        )
        held = lags[row_op] & (self.snapshot.open["state"][rows] != State.FAILED)
        lagging_rank, op = rank[rows[held]], row_op[held]
        np.maximum.at(self.progress_us, lagging_rank, self.moved_us[op])
        self.lag_op = np.full(self.size, -1)
        self.lag_op[lagging_rank] = op
        return self.lag_op >= 0

    def _missing_members(self) -> Column:
        ops = self.ops
        op, rank = ops.member_op, ops.member_rank
        is_missing: Column = ~ops.arrived & self.has_waiter[op]
        from_anyone = (self.op_code == Op.RECV) & (
            self.snapshot.open["peer"][ops.first_row] == NO_PEER
        )
        if from_anyone.any():
            # Any one rank can end such a wait, so it is as young as the liveliest of them.
            free = is_missing & ~self.blocked[rank] & ~self.exits.ended_well[rank]
            has_free = mask_of(op[free], ops.count)
            is_missing &= ~(from_anyone & has_free)[op] | free
            self.since_us = np.where(from_anyone, self.moved_us, self.since_us)
        return is_missing

    def graph_of(self, rows: Column, missing: Column) -> Digraph:
        """The graph of the chosen waits and missing members. Ops are numbered after the ranks."""
        sources = np.append(self.row_rank[rows], self.missing_op[missing] + self.size)
        targets = np.append(self.row_op[rows] + self.size, self.missing_rank[missing])
        return Digraph(self.size + self.ops.count, sources, targets)

    def behind(
        self, ranks: Column | None = None, ops: Column | None = None
    ) -> tuple[Column, Column]:
        """The ranks held up by these ranks or ops, and each op's hops to them, or -1."""
        goals = [np.zeros(0, np.int64) if ranks is None else np.flatnonzero(ranks)]
        if ops is not None:
            goals.append(np.flatnonzero(ops) + self.size)
        hops = self.graph.hops_to(np.concatenate(goals))
        return hops[: self.size] > 0, hops[self.size :]

    def laggards_in(self, ops: Column) -> Column:
        laggards: Column = np.append(ops, False)[self.lag_op]
        return laggards

    def waiters(self, op: int) -> Column:
        return distinct(self.row_rank[self.row_op == op])

    def missing(self, op: int) -> Column:
        return self.missing_rank.compress(self.missing_op == op)


def _cannot_reach_store(snapshot: Snapshot, rank: Column, op: Column) -> Column:
    """Marks the rendezvous of ranks that do not reach a store which others have reached."""
    in_rendezvous: Column = op == Op.RENDEZVOUS
    if not (
        (op == Op.CREATE_GROUP) | (snapshot.open["device_flags"] & DeviceFlag.BUILDING != 0)
    ).any():
        return np.zeros_like(in_rendezvous)
    # Rank 0 may host the store, and then stays in the rendezvous until all others have come.
    hosting = in_rendezvous.sum() > 1 or not snapshot.heartbeats["joined"].all()
    left_out: Column = in_rendezvous & ~((rank == 0) & hosting)
    return left_out
