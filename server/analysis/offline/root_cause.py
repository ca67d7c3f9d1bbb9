"""Finds the culprit in a job's files, by trying explanations from the firmest to the weakest."""

from collections.abc import Callable

import numpy as np

from rankwatch.matching.arrays import greatest_by, least_by, mask_of
from rankwatch.matching.lateness import SYMMETRIC_OPS
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, State
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.offline.findings import OfflineFindings
from rankwatch.server.analysis.offline.input import OfflineInput, RankEvidence, view
from rankwatch.server.analysis.rules.deadlock import find_deadlocks
from rankwatch.server.analysis.state.blocked_ops import are_point_to_point
from rankwatch.server.analysis.state.snapshot import Snapshot


class RootCauseSearch:
    """Each step returns a finding or None. In `context` every open operation blocks."""

    def __init__(self, job: OfflineInput, snapshot: Snapshot, context: Context) -> None:
        self._job, self._snapshot, self._context = job, snapshot, context
        self._size = job.world_size
        events = snapshot.open
        self._rank = events["rank"].astype(np.int64)
        self._row = np.arange(len(events))
        self._collective = (events["op"] < FIRST_POINT_TO_POINT) & (snapshot.open_slot >= 0)
        self._message = are_point_to_point(events["op"]) & (snapshot.open_slot >= 0)
        self._on_device = events["flags"] & Flag.DEVICE != 0
        self._may_be_over = events["flags"] & Flag.OPAQUE != 0
        self._started = (events["state"] == State.STARTED) | (events["started_us"] > 0)
        self._oldest = self._row == least_by(self._rank, self._row, self._size)[self._rank]
        self._elsewhere = (job.rank_evidence == RankEvidence.WAITING) | context.exits.victim
        self._heard = (job.rank_evidence == RankEvidence.WHOLE) & ~self._elsewhere
        self._missing = (job.rank_evidence == RankEvidence.NONE) & ~self._elsewhere
        self._missing &= ~context.waits.blocked
        self._guessed = np.isin(snapshot.groups.ids, list(job.guessed_groups))
        self._findings = OfflineFindings(job, snapshot, context, self._elsewhere)

    def find_cause(self) -> Finding | None:
        steps: list[Callable[[], Finding | None]] = [self._given_up_on]
        if self._job.is_stuck:
            steps += [
                self._seen_to_stall,
                self._unplaced_and_unstarted,
                self._cycle_on_hosts,
                self._left_no_evidence,
                self._outside_a_guessed_group,
                self._lagging_in_a_rooted_call,
                self._no_device_started,
                self._cycle_of_messages,
                self._first_in_line_for_all,
                self._passed_by_its_peers,
                self._cycle,
                self._crossed_queues,
                self._nobody_absent,
            ]
        return next(filter(None, (step() for step in steps)), None)

    def _given_up_on(self) -> Finding | None:
        rank_evidence = self._job.rank_evidence
        lost = rank_evidence >= RankEvidence.UNRESPONSIVE
        dead = bool((rank_evidence == RankEvidence.DEAD).any())
        return self._findings.given_up_on(lost, dead=dead) if lost.any() else None

    def _seen_to_stall(self) -> Finding | None:
        """Blames ranks whose device has stopped, and ranks that are awaited and wait for
        nothing."""
        lagging = self._lagging(np.isin(self._snapshot.open["op"], SYMMETRIC_OPS))
        unstarted = self._never_started()
        stuck = mask_of(self._rank[lagging | unstarted], self._size)
        context = self._without(stuck) if stuck.any() else self._context
        idle = self._awaited(context) & self._heard & ~context.waits.blocked & ~stuck
        certain = idle & self._awaited_for_certain(context)
        if stuck.any():
            rows = lagging if lagging.any() else unstarted
            return self._findings.stuck_device(context, stuck | certain, rows)
        if not idle.any():
            return None
        if idle.sum() > 1 and not (certain.any() and self._job.shows_waits):
            return self._findings.one_of(idle)
        idle = certain if certain.any() else idle
        # When most of the job is at rest, the odd ones are those that went on.
        is_at_rest = 2 * (self._heard & ~context.waits.blocked).sum() > self._size
        return (
            self._findings.extra_collective(idle) if is_at_rest else None
        ) or self._findings.idle(idle)

    def _awaited_for_certain(self, context: Context) -> Column:
        waits = context.waits
        ops = mask_of(waits.row_op[~self._may_be_over[waits.rows]], waits.ops.count)
        return mask_of(waits.missing_rank[ops[waits.missing_op]], self._size)

    def _lagging(self, candidates: Column) -> Column:
        """The collectives that a few still hold, although their peers have finished them."""
        snapshot = self._snapshot
        groups, finished = snapshot.groups, snapshot.frontier.finished
        rows = np.flatnonzero(candidates & self._collective)
        group, seq = groups.slot_group[snapshot.open_slot[rows]], snapshot.open["seq"][rows]
        by_group = greatest_by(groups.slot_group, finished, len(groups.sizes))
        furthest, at_furthest = by_group[group], finished == by_group[groups.slot_group]
        done = np.bincount(groups.slot_group, at_furthest, len(groups.sizes))[group]
        holding = np.bincount(group, seq == furthest, len(groups.sizes))[group]
        # Peers that finished a later one too prove that the link is not what holds it.
        lags = seq < furthest
        # On a host, what looks like their finishing it may have been their giving up.
        lags |= (seq == furthest) & (holding <= done) & self._on_device[rows]
        if not self._job.shows_history:  # those that finished may have made another call
            laggards = np.bincount(group[lags & self._first_in_group(rows)], None, len(by_group))
            lags &= ((laggards == 1) | (2 * laggards < groups.sizes))[group]
        return mask_of(rows[lags], len(self._row))

    def _first_in_group(self, rows: Column) -> Column:
        return mask_of(np.unique(self._snapshot.open_slot[rows], return_index=True)[1], len(rows))

    def _never_started(self) -> Column:
        """The oldest calls of ranks that have started nothing, where peers have started theirs."""
        snapshot, started = self._snapshot, self._started
        groups, events = snapshot.groups, snapshot.open
        if not (started & (self._collective | self._message)).any():
            return np.zeros(len(started), bool)
        group, rows = groups.slot_group[snapshot.open_slot], self._collective & started
        reached = greatest_by(group[rows], events["seq"][rows], len(groups.sizes))[group]
        peers = events["peer"][self._message & started]
        is_awaited = self._collective & (events["seq"] <= reached)
        is_awaited |= self._message & mask_of(peers[peers >= 0], self._size)[self._rank]
        queued = (events["state"] == State.ENQUEUED) | self._job.shows_starts
        unstarted: Column = is_awaited & queued & self._oldest & self._on_device
        unstarted &= ~mask_of(self._rank[started], self._size)[self._rank]
        unstarted &= ~self._elsewhere[self._rank]
        return unstarted

    def _without(self, ranks: Column) -> Context:
        return view(self._snapshot, ~ranks[self._rank], ranks[self._rank])

    def _awaited(self, context: Context) -> Column:
        return mask_of(context.waits.missing_rank, self._size)

    def _unplaced_and_unstarted(self) -> Finding | None:
        culprits = mask_of(sorted(self._job.unstarted_ranks), self._size)
        return self._findings.device_starts_nothing(culprits) if self._are_few(culprits) else None

    def _cycle_on_hosts(self) -> Finding | None:
        return None if self._on_device.any() else self._cycle()

    def _left_no_evidence(self) -> Finding | None:
        """Blames a few awaited ranks that left no file. It comes late, since a file may be lost."""
        culprits = self._awaited(self._context) & self._missing
        if not culprits.any() and self._has_unplaced_waits():
            culprits = self._missing
        return self._findings.left_no_evidence(culprits) if self._are_few(culprits) else None

    def _has_unplaced_waits(self) -> bool:
        return bool(self._elsewhere.any() or self._guessed[self._context.waits.group].any())

    def _are_few(self, ranks: Column) -> bool:
        return bool(ranks.sum() == 1 or 0 < 2 * ranks.sum() < self._size)

    def _outside_a_guessed_group(self) -> Finding | None:
        """Blames a few idle ranks that may belong to a group whose members are only guessed."""
        waits = self._context.waits
        only_callers = (waits.seq == 1) | (not self._job.shows_history)
        unplaced = self._elsewhere.any() or (self._guessed[waits.group] & only_callers).any()
        idle = self._heard & ~waits.blocked
        if not unplaced or self._missing.any() or not self._are_few(idle):
            return None
        return self._findings.idle(idle)

    def _lagging_in_a_rooted_call(self) -> Finding | None:
        """Blames ranks left behind in a broadcast or the like. That is weak: a root may end
        early."""
        rows = self._lagging(self._oldest)
        stuck = mask_of(self._rank[rows], self._size)
        if not self._are_few(stuck) or self._missing.any():
            return None
        return self._findings.stuck_device(self._without(stuck), stuck, rows)

    def _no_device_started(self) -> Finding | None:
        if not self._job.shows_starts or self._started.any() or not len(self._row):
            return None
        if self._missing.any() or self._elsewhere.any():
            return None
        return self._findings.all_devices(mask_of(self._rank, self._size))

    def _cycle_of_messages(self) -> Finding | None:
        """Finds a deadlock among each rank's first queued send or receive."""
        if not (self._message & self._on_device).any():
            return None
        slot, seq = self._snapshot.open_slot, self._snapshot.open["seq"]
        first = least_by(self._rank, self._row, self._size)[self._rank]
        in_front = self._message[first] & (slot == slot[first]) & (seq == seq[first])
        behind = self._message & self._on_device & ~in_front & ~self._started
        context = view(self._snapshot, self._oldest & self._message & ~self._may_be_over, behind)
        return next(iter(find_deadlocks(context)), None)

    def _first_in_line_for_all(self) -> Finding | None:
        """Blames the transport for a collective that is every member's oldest open operation."""
        waits = self._context.waits
        queued = mask_of(waits.row_op[~self._oldest[waits.rows]], waits.ops.count)
        return self._transport(~queued & ~are_point_to_point(waits.op_code))

    def _passed_by_its_peers(self) -> Finding | None:
        """Blames ranks that have only queued sends and receives, when their peers went on past
        theirs to a collective."""
        waits, queued = self._context.waits, self._message & self._on_device
        went_on = mask_of(self._rank[queued & self._oldest], self._size)[waits.row_rank]
        ops = mask_of(waits.row_op[went_on & self._collective[waits.rows]], waits.ops.count)
        culprits = mask_of(waits.missing_rank[ops[waits.missing_op]], self._size) & self._heard
        culprits &= ~mask_of(self._rank[~queued], self._size)
        return self._findings.idle(culprits) if self._are_few(culprits) else None

    def _cycle(self) -> Finding | None:
        context = view(self._snapshot, self._oldest & ~self._may_be_over)
        return next(iter(find_deadlocks(context)), None)

    def _crossed_queues(self) -> Finding | None:
        """Finds a deadlock where all have queued everything, in orders that no stream can
        follow."""
        if not self._job.shows_order:
            return None
        rows = self._row[self._collective]
        first = self._row == least_by(self._rank[rows], rows, self._size)[self._rank]
        context = view(self._snapshot, first, self._collective & ~first)
        return next(iter(find_deadlocks(context)), None)

    def _nobody_absent(self) -> Finding | None:
        if self._missing.any() or self._elsewhere.any():
            return None
        return self._transport(np.ones(self._context.waits.ops.count, bool))

    def _transport(self, candidates: Column) -> Finding | None:
        waits = self._context.waits
        ops = candidates & waits.all_arrived & ~self._guessed[waits.group]
        return self._findings.transport(ops) if ops.any() else None
