"""Finds conflicts between the members of a group: in their calls, or in who the members are."""

from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import NEVER, distinct, least_by, mask_of
from rankwatch.matching.buffer import are_collectives
from rankwatch.matching.compare import SortedCalls, sides_of
from rankwatch.protocol import tables
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT, Op, State
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import SETTLE_US, Finding
from rankwatch.server.analysis.rules.mismatch.conflicts import (
    MAX_CONFLICTS,
    Conflict,
    describe_side,
    minority_ranks,
)
from rankwatch.server.analysis.rules.mismatch.threads import two_threads_advice
from rankwatch.server.analysis.state.exits import error_in_flight

_MAX_SIDES = 8
_ADVICE = {
    "op": "Every member must call the same collectives in the same order. Look for a branch on the "
    "rank or on the data, an early exit from a loop, or a caught exception before these lines.",
    "count": "Pad the tensors to one size on all ranks, or exchange sizes first. If the tensors "
    "are different ones, a rank skipped or added a collective before this point.",
    "shape": "The counts agree, so the values arrive scrambled. Look for a transpose or a permute "
    "that only some ranks make.",
    "dtype": "Cast the tensor to one dtype on all ranks before the call.",
    "reduction": "Pass the same reduction on all ranks.",
    "peer": "Pass the same root on all ranks, as a global rank.",
    "members": "Every rank must call new_group for every group, with the same members and in the "
    "same order, also for the groups that it is not in.",
}


class Effect(NamedTuple):
    """What a faulty collective has done to the job."""

    ops: Column  # those that it blocks
    at_us: int  # when its last member entered
    crashed: bool
    halts: bool
    in_flight: bool  # it may yet end, or halt the job


def compared_calls(context: Context) -> tuple[Table, Column]:
    """The unmatched and then the open calls of collectives, and the index of each one's group."""
    snapshot = context.snapshot
    known = are_collectives(snapshot.open) & (snapshot.open_slot >= 0)
    calls = snapshot.open if known.all() else snapshot.open.compress(known)
    group = snapshot.groups.slot_group[snapshot.open_slot[known]]
    if len(snapshot.unmatched):
        calls = tables.concatenate([snapshot.unmatched, calls], tables.EVENT)
        group = np.append(snapshot.groups.index_of(snapshot.unmatched["group"]), group)
    trusted = (group >= 0) & (snapshot.heartbeats["incomplete"] == 0)[calls["rank"]]
    if not trusted.all():
        calls, group = calls.compress(trusted), group[trusted]
    return calls, group


def conflicts_of_calls(context: Context) -> list[Conflict]:
    """Compares the members' open and unmatched calls of each collective."""
    snapshot = context.snapshot
    calls, group = compared_calls(context)
    if not len(calls):
        return []
    by_collective = SortedCalls.of(calls, group)
    conflicts = []
    undecided_groups = set()
    for run in np.flatnonzero(by_collective.differs)[:MAX_CONFLICTS]:
        rows = by_collective.rows(run)
        # A call can be here twice, finished and in an older state. The finished one is first.
        first = least_by(calls["rank"][rows], rows, snapshot.world_size)
        its_group = int(group[rows[0]])
        if its_group not in undecided_groups:
            if conflict := _conflict_of(context, calls.take(first[first < NEVER]), its_group):
                conflicts.append(conflict)
            else:
                undecided_groups.add(its_group)
    return conflicts


def effect_of(context: Context, calls: Table, group: int) -> Effect:
    exits, waits = context.exits, context.waits
    seq, at_us = int(calls["seq"][0]), int(calls["enqueued_us"].max())
    of_group = (waits.group == group) & (waits.op_code < FIRST_POINT_TO_POINT)
    # Bytes left over from it can jam the group's next collective instead.
    jammed = of_group & (waits.seq == seq + 1) & waits.all_arrived & (waits.still_us >= SETTLE_US)
    # NCCL goes on reading the wrong bytes, so there any later one can.
    later = of_group & waits.is_on_device & (waits.seq > seq) & waits.all_arrived
    jammed |= later & (waits.still_us >= max(context.hang_after_us // 2, SETTLE_US))
    ops = (of_group & (waits.seq == seq)) | jammed
    holders = calls["rank"][calls["finished_us"] == 0]
    # An open call is stuck only if it was still open well after the last member entered.
    stuck = (exits.observed_us[holders] - at_us >= SETTLE_US) | exits.abnormal[holders]
    crashed = bool((calls["state"] == State.FAILED).any() or exits.abnormal[holders].any())
    halts = crashed or bool(stuck.any() or jammed.any())
    return Effect(ops, at_us, crashed, halts, not halts and not exits.exited[holders].all())


def _conflict_of(context: Context, calls: Table, group: int) -> Conflict | None:
    """The conflict in one collective, or None while more reports could change the verdict."""
    snapshot, exits, waits = context.snapshot, context.exits, context.waits
    sides = sides_of(calls)
    if len(sides) < 2:
        return None
    seq = int(calls["seq"][0])
    ops, at_us, crashed, halts, in_flight = effect_of(context, calls, group)
    members = snapshot.groups.members(group)
    to_come = ~exits.exited[members] & ~mask_of(calls["rank"], snapshot.world_size)[members]
    outvoted = len(sides[0]) > len(sides[1]) + to_come.sum() and context.has_settled(at_us, members)
    overdue = context.now_us - at_us >= context.hang_after_us or not snapshot.has_clock
    overdue &= context.has_settled(at_us, members)
    on_their_way = to_come & (exits.reported & ~exits.silent & ~waits.blocked)[members]
    overdue &= len(sides[0]) > len(sides[1]) or not on_their_way.any()  # they will break the tie
    if in_flight or (to_come.any() and not outvoted and not overdue):
        context.explained |= ops
        context.has_root_cause |= crashed
        context.is_undecided |= halts
        return None

    name = snapshot.groups.name(group)
    culprits = minority_ranks([side["rank"] for side in sides])
    fields = [
        field
        for field in _ADVICE
        if field not in ("members", "shape") and len({side[0][field] for side in sides}) > 1
    ]
    fields = ["op"] if "op" in fields else fields or ["shape"]
    said = [describe_side(snapshot, side, fields, sides[:3]) for side in sides[:3]]
    advice = two_threads_advice(snapshot, sides) or _ADVICE[fields[0]]
    if error := error_in_flight(snapshot, culprits[0]) if fields == ["op"] else None:
        handling = snapshot.handlings.get(culprits[0])
        if handling and handling.error == error and not exits.victim[culprits[0]]:
            advice = (
                f"Rank {culprits[0]} {wording.raised(error)} "
                "and made this call while handling it; fix that first."
            )
    steps = [int(side["step"].max()) for side in sides[:2]]
    if steps[0] != steps[1]:
        advice += " " + wording.sentence(
            f"{wording.subject(sides[1]['rank'], 'is', 'are')} in step {steps[1]}, "
            f"and {wording.ranks_phrase(sides[0]['rank'])} in step {steps[0]}"
        )
    advice += evidence.earlier_divergence(snapshot, calls[0], culprits)
    finding = Finding(
        kind="mismatch",
        culprits=culprits,
        group=name,
        seq=seq,
        op=wording.word(Op, sides[0][0]["op"]),
        summary=f"At collective #{seq} of group {name}, {wording.join(said[1:])}, but {said[0]}.",
        advice=advice,
        evidence={"calls": evidence.describe_sides(snapshot, sides[:_MAX_SIDES], name)},
    )
    return Conflict(finding, int(calls["enqueued_us"].min()), ops, halts)


def conflicts_of_members(context: Context) -> list[Conflict]:
    """Finds groups that have one number, and different members on different ranks."""
    snapshot, waits = context.snapshot, context.waits
    groups = snapshot.groups
    conflicts = []
    for variants in groups.clashes[:MAX_CONFLICTS]:
        callers = {
            group: groups.members(group)[snapshot.frontier.entered[groups.slots(group)] >= 0]
            for group in variants
        }
        ordered = sorted(
            (group for group in variants if len(callers[group])),
            key=lambda group: -len(callers[group]),
        )
        if len(ordered) < 2:
            continue
        sides = [callers[group] for group in ordered]
        ops = np.isin(waits.group, variants)
        expected = distinct(np.concatenate([groups.members(group) for group in variants]))
        failed = bool(context.exits.abnormal[expected].any())
        still_us = (waits.until_us - waits.since_us)[ops].max(initial=0)
        halts = failed or still_us >= SETTLE_US
        if ops.any() and not halts:
            context.explained |= ops
            continue
        if not halts and sum(map(len, sides)) < len(expected):
            continue
        name = groups.name(variants[0])
        said = [
            f"[{groups.metadata[group].members[:60]}] on {wording.ranks_phrase(callers[group])}"
            f"{wording.at(groups.metadata[group].site)}"
            for group in ordered[:3]
        ]
        calls = [
            {"ranks": callers[group].tolist(), "op": "create_group", "group": name}
            | {"members": groups.metadata[group].members, "site": groups.metadata[group].site}
            for group in ordered[:_MAX_SIDES]
        ]
        finding = Finding(
            kind="mismatch",
            culprits=minority_ranks(sides),
            group=name,
            op="create_group",
            summary=f"Group {name} has members {said[0]}, but {wording.join(said[1:])}.",
            advice=_ADVICE["members"],
            evidence={"calls": calls},
        )
        conflicts.append(Conflict(finding, 0, ops, bool(halts)))
    return conflicts
