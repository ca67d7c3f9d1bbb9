"""Finds where the waits in a job's files end. The firmest evidence is asked first."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag, Op, State
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.arrays import greatest_by, least_by, listed, mask_of
from rankwatch.server.analysis.case import Case, Fault
from rankwatch.server.analysis.deadlocks import find_deadlocks
from rankwatch.server.analysis.findings import Finding, Kind
from rankwatch.server.analysis.lateness import SYMMETRIC_OPS
from rankwatch.server.analysis.meetings import are_point_to_point
from rankwatch.server.analysis.remains import Remains, Testimony, view
from rankwatch.server.analysis.snapshot import Snapshot

_DEVICE_ADVICE = "Its device or its link finishes nothing. Check that host's GPU and kernel log."
_IDLE_ADVICE = (
    "It skipped the call, or is stuck outside communication: in data loading, a lock or the GIL. "
    "Read its output; under `rankwatch run` its stack is taken."
)
_MISSING_ADVICE = (
    "A rank that was killed, crashed or froze leaves nothing: read its output and its host's "
    "kernel log. If its file was only left out, add it, since that can change this verdict."
)
_EXTRA_ADVICE = (
    "Make every rank run the same collectives. Look for a check of the rank around this call, or "
    "for unequal numbers of batches."
)
_TRANSPORT_ADVICE = (
    "No rank is to blame. Check the network and the interface (NCCL_SOCKET_IFNAME or "
    "GLOO_SOCKET_IFNAME), and each host's kernel log for GPU errors. With NCCL, try "
    "NCCL_DEBUG=INFO and NCCL_P2P_DISABLE=1."
)


class Inquest:
    """`case` is the view in which every open operation blocks. Masks of rows are of the open."""

    def __init__(self, remains: Remains, snapshot: Snapshot, case: Case) -> None:
        self._remains, self._snapshot, self._case = remains, snapshot, case
        self._size = remains.world_size
        events = snapshot.open
        self._rank = events["rank"].astype(np.int64)
        self._row = np.arange(len(events))
        self._collective = (events["op"] < FIRST_POINT_TO_POINT) & (snapshot.open_slot >= 0)
        self._oldest = self._row == least_by(self._rank, self._row, self._size)[self._rank]
        self._elsewhere = (remains.testimony == Testimony.WAITING) | case.fates.victim
        self._heard = (remains.testimony == Testimony.WHOLE) & ~self._elsewhere
        self._missing = (remains.testimony == Testimony.NONE) & ~self._elsewhere
        self._missing &= ~case.waits.blocked
        self._guessed = np.isin(snapshot.groups.ids, list(remains.guessed_groups))

    def find_cause(self) -> Fault | None:
        steps: list[Callable[[], Fault | None]] = [self._given_up_on]
        if self._remains.is_stuck:
            steps += [
                self._seen_to_stall,
                self._cycle_on_hosts,
                self._left_no_evidence,
                self._outside_a_guessed_group,
                self._lagging_in_a_rooted_call,
                self._first_in_line_for_all,
                self._passed_by_its_peers,
                self._cycle,
                self._crossed_queues,
                self._nobody_absent,
            ]
        return next(filter(None, (step() for step in steps)), None)

    def _given_up_on(self) -> Fault | None:
        testimony = self._remains.testimony
        lost = testimony >= Testimony.UNRESPONSIVE
        if not lost.any():
            return None
        dead = (testimony == Testimony.DEAD).any()
        what = "declared dead by NCCL" if dead else "not answering NCCL's queries"
        summary = f"{self._who(lost)} {'was' if lost.sum() == 1 else 'were'} {what}"
        advice = "Read that rank's output, and its host's kernel log."
        return self._blame(self._case, "dead_rank" if dead else "stall", lost, summary, advice)

    def _seen_to_stall(self) -> Fault | None:
        """Ranks whose device has stopped, and ranks that are awaited and wait for nothing."""
        lagging = self._lagging(np.isin(self._snapshot.open["op"], SYMMETRIC_OPS))
        unstarted = self._never_started()
        stuck = mask_of(self._rank[lagging | unstarted], self._size)
        case = self._without(stuck) if stuck.any() else self._case
        idle = self._awaited(case) & self._heard & ~case.waits.blocked & ~stuck
        if not stuck.any():
            return (self._extra_collective(idle) or self._idle(idle)) if idle.any() else None
        return self._stuck_device(case, stuck | idle, lagging if lagging.any() else unstarted)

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
        on_device = snapshot.open["flags"][rows] & Flag.DEVICE != 0
        lags |= (seq == furthest) & (holding <= done) & on_device
        return mask_of(rows[lags], len(self._row))

    def _never_started(self) -> Column:
        """The oldest calls of ranks that have started nothing, where peers have started them."""
        snapshot = self._snapshot
        started = snapshot.open["state"] == State.STARTED
        groups, seq = snapshot.groups, snapshot.open["seq"]
        rows: Column = self._collective & started
        if not rows.any():
            return rows
        group = groups.slot_group[snapshot.open_slot]
        reached = greatest_by(group[rows], seq[rows], len(groups.sizes))[group]
        queued = self._collective & self._oldest & (snapshot.open["state"] == State.ENQUEUED)
        unstarted: Column = queued & (seq <= reached)
        unstarted &= ~mask_of(self._rank[started], self._size)[self._rank]
        return unstarted

    def _without(self, ranks: Column) -> Case:
        return view(self._snapshot, ~ranks[self._rank], ranks[self._rank])

    def _awaited(self, case: Case) -> Column:
        return mask_of(case.waits.lack_rank, self._size)

    def _stuck_device(self, case: Case, culprits: Column, rows: Column) -> Fault:
        snapshot = self._snapshot
        row = int(np.argmax(rows))
        call, groups = snapshot.open[row], snapshot.groups
        group = int(groups.slot_group[snapshot.open_slot[row]])
        finished = (snapshot.frontier.finished[groups.slots(group)] >= call["seq"]).any()
        summary = (
            f"{snapshot.who(int(call['rank']))} never {'finished' if finished else 'started'} "
            f"{wording.operation(call, groups.name(group))}"
            f"{wording.at(snapshot.site(call['site']))}, which its peers did"
        )
        if culprits.sum() > 1:
            summary = f"{self._who(culprits)} have stalled ({summary})"
        fault = self._blame(case, "stall", culprits, summary, _DEVICE_ADVICE, say_where=False)
        place = {"group": groups.name(group), "op": wording.word(Op, call["op"])}
        return Fault(replace(fault.finding, seq=int(call["seq"]), **place))  # type: ignore[arg-type]

    def _idle(self, culprits: Column) -> Fault:
        snapshot, last = self._snapshot, self._remains.last
        summary = f"{self._who(culprits)} stopped communicating"
        calls = last.compress(
            (last["rank"] == np.argmax(culprits)) & (last["state"] != State.FAILED)
        )
        if culprits.sum() == 1 and len(calls):
            group = snapshot.groups.name(int(snapshot.groups.index_of(calls["group"])[0]))
            summary += f" after {wording.operation(calls[0], group)}"
            summary += wording.at(snapshot.site(calls[0]["site"]))
        return self._blame(self._case, "stall", culprits, summary, _IDLE_ADVICE)

    def _extra_collective(self, idle: Column) -> Fault | None:
        """When most of the job is at rest, the odd ones are those that went on."""
        waits = self._case.waits
        meeting = self._nearest_meeting(self._case, idle)
        entered, absent = waits.waiters(meeting), np.sort(waits.lacks(meeting))
        absent = absent[idle[absent]]
        at_rest = (self._heard & ~waits.blocked).sum()
        if len(entered) >= len(absent) or 2 * at_rest <= self._size:
            return None
        if waits.op[meeting] >= FIRST_POINT_TO_POINT:
            return None
        summary = (
            f"only {wording.ranks_phrase(entered)} entered "
            f"{evidence.place_phrase(waits, meeting, with_site=True)}, and "
            f"{wording.ranks_phrase(absent)} never did"
        )
        meetings = mask_of([meeting], waits.meetings.count)
        waiting, hops = waits.behind(meetings=meetings)
        waiting[entered] = False
        finding = Finding(
            kind="mismatch",
            culprits=entered.tolist(),
            waiting=listed(waiting),
            summary=wording.sentence(summary),
            advice=_EXTRA_ADVICE,
            evidence=evidence.of_hang(waits, entered.tolist(), waiting, hops, 0),
            **evidence.place(waits, meeting),
        )
        return Fault(finding)

    def _cycle_on_hosts(self) -> Fault | None:
        return None if (self._snapshot.open["flags"] & Flag.DEVICE).any() else self._cycle()

    def _left_no_evidence(self) -> Fault | None:
        """Asked only when no rank with evidence explains the waits: a file may just be lost."""
        culprits = self._awaited(self._case) & self._missing
        if not culprits.any() and self._has_unplaced_waits():
            culprits = self._missing
        if not self._are_few(culprits):
            return None
        summary = f"{self._who(culprits)} left no evidence"
        return self._blame(self._case, "stall", culprits, summary, _MISSING_ADVICE)

    def _has_unplaced_waits(self) -> bool:
        return bool(self._elsewhere.any() or self._guessed[self._case.waits.group].any())

    def _are_few(self, ranks: Column) -> bool:
        return bool(ranks.sum() == 1 or 0 < 2 * ranks.sum() < self._size)

    def _outside_a_guessed_group(self) -> Fault | None:
        """A group's members are known from its calls, so one that made none is not among them."""
        waits = self._case.waits
        unplaced = self._elsewhere.any() or (self._guessed[waits.group] & (waits.seq == 1)).any()
        idle = self._heard & ~waits.blocked
        if not unplaced or self._missing.any() or not self._are_few(idle):
            return None
        return self._idle(idle)

    def _lagging_in_a_rooted_call(self) -> Fault | None:
        """A root may finish early, so this is weaker proof than an all-reduce gives."""
        rows = self._lagging(self._oldest)
        stuck = mask_of(self._rank[rows], self._size)
        if not self._are_few(stuck) or self._missing.any():
            return None
        return self._stuck_device(self._without(stuck), stuck, rows)

    def _first_in_line_for_all(self) -> Fault | None:
        """A collective that nothing older holds up on any member."""
        waits = self._case.waits
        queued = mask_of(waits.row_meeting[~self._oldest[waits.rows]], waits.meetings.count)
        return self._transport(~queued & ~are_point_to_point(waits.op))

    def _passed_by_its_peers(self) -> Fault | None:
        """A device's sends and receives do not hold up a host whose peers went on past theirs."""
        waits, events = self._case.waits, self._snapshot.open
        queued = are_point_to_point(events["op"]) & (events["flags"] & Flag.DEVICE != 0)
        went_on = mask_of(self._rank[queued & self._oldest], self._size)[waits.row_rank]
        meetings = mask_of(
            waits.row_meeting[went_on & self._collective[waits.rows]], waits.meetings.count
        )
        culprits = mask_of(waits.lack_rank[meetings[waits.lack_meeting]], self._size) & self._heard
        culprits &= ~mask_of(self._rank[~queued], self._size)
        return self._idle(culprits) if self._are_few(culprits) else None

    def _cycle(self) -> Fault | None:
        return next(iter(find_deadlocks(view(self._snapshot, self._oldest))), None)

    def _crossed_queues(self) -> Fault | None:
        """All have queued everything, but in orders that no one stream could follow."""
        rows = self._row[self._collective]
        first = self._row == least_by(self._rank[rows], rows, self._size)[self._rank]
        case = view(self._snapshot, first, self._collective & ~first)
        return next(iter(find_deadlocks(case)), None)

    def _nobody_absent(self) -> Fault | None:
        if self._missing.any() or self._elsewhere.any():
            return None
        return self._transport(np.ones(self._case.waits.meetings.count, bool))

    def _transport(self, candidates: Column) -> Fault | None:
        waits = self._case.waits
        meetings = candidates & waits.is_full & ~self._guessed[waits.group]
        if not meetings.any():
            return None
        meeting = int(np.flatnonzero(meetings)[np.argmin(waits.since_us[meetings])])
        waiting, hops = waits.behind(meetings=meetings)
        where = evidence.place_phrase(waits, meeting, with_site=True)
        finding = Finding(
            kind="startup" if waits.is_connecting[meeting] else "transport",
            culprits=[],
            waiting=listed(waiting),
            summary=f"Every member entered {where}, but it did not finish.",
            advice=_TRANSPORT_ADVICE,
            evidence=evidence.of_hang(waits, [], waiting, hops, 0),
            **evidence.place(waits, meeting),
        )
        return Fault(finding)

    def _who(self, ranks: Column) -> str:
        if ranks.sum() == 1:
            return self._snapshot.who(int(np.argmax(ranks)))
        return wording.ranks_phrase(listed(ranks))

    def _nearest_meeting(self, case: Case, culprits: Column) -> int:
        """The oldest that lacks a culprit, or the oldest of all if none names one."""
        waits = case.waits
        direct = waits.lack_meeting[culprits[waits.lack_rank]]
        direct = direct if len(direct) else np.arange(waits.meetings.count)
        to_peer = are_point_to_point(waits.op[direct])
        return int(direct[np.lexsort((waits.since_us[direct], to_peer))[0]])

    def _blame(
        self,
        case: Case,
        kind: Kind,
        culprits: Column,
        summary: str,
        advice: str,
        *,
        say_where: bool = True,
    ) -> Fault:
        waits = case.waits
        _, hops = waits.behind(culprits)
        waiting = (waits.blocked | self._elsewhere) & ~culprits
        place = {}
        if waiting.any():
            summary += f", and {wording.subject(listed(waiting), 'was', 'were')} left waiting"
        if waits.meetings.count:
            meeting = self._nearest_meeting(case, culprits)
            place = evidence.place(waits, meeting)
            kind = "startup" if kind == "stall" and waits.is_connecting[meeting] else kind
            if say_where and waiting.any():
                direct = len(waits.waiters(meeting)) == waiting.sum()
                summary += " in " if direct else ", directly or not, for "
                summary += evidence.place_phrase(waits, meeting, with_site=True)
        finding = Finding(
            kind=kind,
            culprits=listed(culprits),
            waiting=listed(waiting),
            summary=wording.sentence(summary),
            advice=advice,
            evidence=evidence.of_hang(waits, listed(culprits), waiting, hops, 0),
            **place,
        )
        return Fault(finding)
