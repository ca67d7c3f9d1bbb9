"""`dead_rank`: a rank's process ended while the job still needed it.

The culprit is the first rank that raised, crashed or was killed with no failed communication before
that. Ranks that then lost their connection, or that the launcher stopped, are not blamed. A few
ranks that exit with status 0 in mid-job are culprits too. If they ended in good order, the others
made one collective too many, which is a `mismatch`.
"""

import signal
from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import NEVER, listed, mask_of
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Flag
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import SETTLE_US, Finding
from rankwatch.server.analysis.known_errors import OWN_EXCEPTION_ADVICE, advice_on
from rankwatch.server.analysis.rules.base import Rule, hang_finding
from rankwatch.server.analysis.rules.mismatch.conflicts import (
    UNEVEN_ADVICE,
    extra_collective,
    minority_ranks,
)
from rankwatch.server.analysis.state.exits import error_in_flight, is_unexplained


def find_dead_ranks(context: Context) -> list[Finding]:
    exits = context.exits
    if context.has_root_cause:
        return []
    if exits.dead.any():
        context.has_root_cause = True
        context.blamed |= exits.dead
        if not context.has_settled(exits.failure_us):  # a mismatch on another host may be the cause
            context.is_undecided = True
            return []
        return [_dead_rank(context, exits.dead)]
    return _find_early_exits(context)


def _dead_rank(context: Context, dead: Column) -> Finding:
    snapshot, waits = context.snapshot, context.waits
    culprits = listed(dead)
    first = min(culprits, key=lambda rank: context.exits.ended_us[rank])
    waiting, hops = waits.behind(dead)
    waiting = (waiting | context.exits.victim) & ~dead
    direct = np.flatnonzero(hops == 1)
    how, advice = _describe_death(context, first)
    summary = f"{snapshot.who(first)} {how}"
    if others := [rank for rank in culprits if rank != first]:
        summary += f", and {wording.ranks_phrase(others)} ended early too"
    op = None
    if len(direct):
        op = int(direct[np.argmin(waits.since_us[direct])])
        left_waiting = wording.ranks_phrase(waits.waiters(op))
        summary += f", leaving {left_waiting} in {evidence.place_phrase(waits, op)}"
    stuck_us = int((waits.until_us - waits.since_us)[direct].max(initial=0))
    details = {"killed_from_outside": bool(context.exits.killed[dead].all())}
    finding = hang_finding(
        context,
        "dead_rank",
        culprits,
        summary,
        advice,
        waiting=waiting,
        hops=hops,
        stuck_us=stuck_us,
        op=op,
        details=details,
    )
    ended_us = int(context.exits.ended_us[first])  # one whose device has failed may still run
    return replace(finding, began_us=ended_us) if ended_us < NEVER else finding


def _describe_death(context: Context, rank: int) -> tuple[str, str]:
    """How the rank ended, and the advice."""
    snapshot = context.snapshot
    where = wording.at(evidence.site_of(snapshot, rank))
    if fault := snapshot.device_errors.get(rank):
        advice = advice_on(f"CUDA error: {fault.message}")
        return f"hit a CUDA error ({wording.first_line(fault.message)}){where}", advice
    ending = snapshot.endings[rank]
    if not context.exits.ended_well[rank] and (error := error_in_flight(snapshot, rank)):
        advice = advice_on(f"{error.type}: {error.message}") or OWN_EXCEPTION_ADVICE
        return wording.raised(error), advice
    if ending.signal is not None and not context.exits.ended_well[rank]:
        held = snapshot.open.compress(snapshot.open["rank"] == rank)
        name = wording.signal_name(ending.signal)
        advice = advice_on(name) or advice_on(
            "SIGTERM" if context.exits.killed[rank] else "SIGSEGV"
        )
        if ending.signal == signal.SIGABRT and (held["flags"] & Flag.DEVICE).any():
            advice = (
                "It aborted, as PyTorch's watchdog does on a CUDA or NCCL error. Read its output."
            )
        elif ending.signal == signal.SIGABRT and len(held):
            advice = (
                "It aborted while communicating. Gloo does so when more data comes than it "
                "expects, so check that the peers' sizes and splits agree with its own."
            )
        return f"was killed by {name}{where}", advice
    if ending.code:
        return f"exited with status {ending.code}{where}", "Read that rank's output for the reason."
    if is_unexplained(ending):
        advice = (
            "It was killed, or it called os._exit. Read the launcher's output and the kernel log."
        )
        return f"ended without a word{where}", advice
    step = snapshot.heartbeats["step"][rank]
    return f"ended early{where}" + f" after {step} steps" * bool(step), UNEVEN_ADVICE


def _find_early_exits(context: Context) -> list[Finding]:
    """Finds ops that wait for a rank which ended well, or which destroyed the group."""
    snapshot, waits, exits = context.snapshot, context.waits, context.exits
    rank = waits.missing_rank
    destroyed = snapshot.frontier.destroyed[waits.missing_slot]
    gone = (exits.ended_well[rank] | (destroyed & ~exits.abnormal[rank])) & ~waits.blocked[rank]
    # A host that has made the call may go on to its end while its device is still on the way.
    gone &= ~(waits.missing_has_called & waits.is_on_device[waits.missing_op] & ~exits.exited[rank])
    gone &= ~waits.incomplete[rank] & ~context.explained[waits.missing_op]
    for each in snapshot.handlings.keys() & rank[gone & ~exits.ended_well[rank]].tolist():
        if error_in_flight(snapshot, each):  # it is cleaning up after an error, not leaving
            gone &= rank != each
    if context.timed_out:  # one that left after the others had given up was merely late
        gone &= ~exits.ended_well[rank] | (exits.ended_us[rank] < exits.failure_us)
    if not gone.any():
        return []
    ops = mask_of(waits.missing_op[gone], waits.ops.count)
    ended_early = mask_of(rank[gone], snapshot.world_size)
    context.explained |= ops
    context.blamed |= ended_early
    context.has_root_cause = True

    # The largest group has the most votes.
    candidates = np.flatnonzero(ops)
    members_by_op = np.bincount(waits.ops.member_op)[candidates]
    op = int(candidates[np.lexsort((waits.since_us[candidates], -members_by_op))[0]])
    left = rank[gone & (waits.missing_op == op)]
    is_member = waits.ops.member_op == op
    entered = waits.ops.member_rank[is_member & waits.ops.arrived]
    to_come = np.setdiff1d(waits.missing(op), left)
    to_come = to_come[(exits.reported & ~exits.exited & ~exits.silent & ~waits.blocked)[to_come]]
    since_us = max(waits.since_us[op], snapshot.heartbeats["progress_us"][left].max())
    if (exits.ended_well & ~exits.exited)[left].any():  # its exit status may yet show a failure
        since_us = max(since_us, exits.ended_us[left][exits.ended_well[left]].max() + SETTLE_US)
    open_vote = abs(len(left) - len(entered)) <= len(to_come) and len(to_come) > 0
    if open_vote or not context.has_settled(since_us):
        context.is_undecided = True
        return []

    lead = len(entered) - len(left)
    if not lead and len(entered) + len(left) < snapshot.world_size:
        lead = _vote_of_the_rest(context, op, ended_early)
    orderly = destroyed[gone & (waits.missing_op == op)].all()
    abrupt = exits.called_exit[left].all()
    sudden = (abrupt or not orderly) if lead > 0 else (not lead and abrupt and not orderly)
    if exits.ended_well[left].all() and sudden:
        return [_dead_rank(context, ended_early & exits.ended_well)]
    culprits = (
        minority_ranks([entered, left]) if not lead else (left if lead > 0 else entered).tolist()
    )
    step = snapshot.heartbeats["step"][left[0]]
    others = f"{wording.ranks_phrase(left)} ended without it" + f" after {step} steps" * bool(step)
    return [extra_collective(context, op, ops, culprits, np.sort(entered), len(left), others)]


def _vote_of_the_rest(context: Context, op: int, ended_early: Column) -> int:
    """Breaks a tie. Positive if the rest of the job did, or goes on to do, what was entered."""
    snapshot, waits = context.snapshot, context.waits
    groups = snapshot.groups
    slots = groups.counterparts(waits.group[op])[groups.slot_group]
    if slots.any() and waits.op_code[op] < FIRST_POINT_TO_POINT:
        did = snapshot.frontier.entered[slots] >= waits.seq[op]
        ended_without = ~did & context.exits.ended_well[groups.slot_rank[slots]]
        if lead := int(did.sum()) - int(ended_without.sum()):
            return lead
    return snapshot.world_size - 2 * int((context.exits.ended_well | ended_early).sum())


RULE = Rule("dead_rank", "error", find_dead_ranks)
