"""`deadlock`: ranks wait for each other in a cycle.

It is reported once the cycle has stood for a second. A cycle through a wait that is only inferred,
or towards which members are still on their way, must stand for --hang-after. The culprits are the
ranks that chose another order than most did, or the whole cycle if there is no majority.
"""

import numpy as np

from rankwatch.matching.arrays import distinct, listed, lookup, mask_of
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import DeviceFlag
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import SETTLE_US, Finding
from rankwatch.server.analysis.rules.base import Rule, hang_finding
from rankwatch.server.analysis.state.blocked_ops import are_point_to_point
from rankwatch.server.analysis.state.wait_graph import WaitGraph

_QUICK_ROUNDS = 4
_MAX_PAIRS_VOTED_ON = 32


def find_deadlocks(context: Context) -> list[Finding]:
    waits, size = context.waits, context.snapshot.world_size
    # A wait that we only infer, such as DDP's, proves nothing until it has lasted.
    age_us = (waits.until_us - waits.since_us)[waits.row_op]
    rows = (waits.row_is_certain | (age_us >= context.hang_after_us)) & ~context.explained[
        waits.row_op
    ]
    counted = rows.copy()
    lasting = waits.missing_us >= min(SETTLE_US, context.hang_after_us)
    missing = (lasting | context.timed_out) & waits.blocked[waits.missing_rank]
    for _ in range(_QUICK_ROUNDS):  # most chains are short, and go without building a graph
        rows &= mask_of(waits.missing_op[missing], waits.ops.count)[waits.row_op]
        missing &= mask_of(waits.row_rank[rows], size)[waits.missing_rank]
        if not missing.any():
            return []
    cycle = waits.graph_of(rows, missing).on_cycles()
    ranks, ops = cycle[:size], cycle[size:]
    if not ranks.any():
        return []
    # Ranks that are still on their way to the cycle may change which side is the majority.
    arriving = ops[waits.missing_op] & ~waits.blocked[waits.missing_rank]
    stuck_us = int(
        waits.missing_us[missing & ops[waits.missing_op] & ranks[waits.missing_rank]].min()
    )
    context.explained |= ops
    context.has_root_cause = True
    if arriving.any() and stuck_us < context.hang_after_us:
        return []

    # Those that came last, or reported last, are on the cycle too.
    is_inside = mask_of(waits.row_rank[counted & ops[waits.row_op]], size)
    ranks |= is_inside & mask_of(waits.missing_rank[ops[waits.missing_op]], size)
    culprits = _out_of_order(waits, ranks, ops) or listed(ranks)
    waiting, hops = waits.behind(ops=ops)
    own = int(waits.row_op[(waits.row_rank == culprits[0]) & ops[waits.row_op]][0])
    awaited = waits.missing(own)
    other_rank = awaited[ranks[awaited]][0]
    other = int(waits.row_op[(waits.row_rank == other_rank) & ops[waits.row_op]][0])
    summary = (
        f"{wording.ranks_phrase(listed(ranks))} wait in a cycle: rank {culprits[0]} is in "
        f"{evidence.place_phrase(waits, own, with_site=True)} and needs rank {other_rank}, which "
        f"is in {evidence.place_phrase(waits, other, with_site=True)}"
    )
    advice = "Ranks that share groups must use them in the same order."
    if len(culprits) < ranks.sum():
        advice += " " + wording.sentence(
            f"{wording.subject(culprits, 'is', 'are')} out of order with the rest"
        )
    if are_point_to_point(waits.op_code[ops]).all():
        advice = (
            "Let one side receive first, or issue the pair together with batch_isend_irecv. "
            "Check the peers and tags too."
        )
    advice = evidence.skipped_group_advice(waits, ops) or advice
    advice += _polling_advice(waits, ops)
    advice += evidence.first_batch_advice(waits, own) or evidence.first_batch_advice(waits, other)
    finding = hang_finding(
        context,
        "deadlock",
        culprits,
        summary,
        advice,
        waiting=waiting,
        hops=hops,
        stuck_us=stuck_us,
        op=own,
    )
    return [finding]


def _polling_advice(waits: WaitGraph, ops: Column) -> str:
    polled = waits.snapshot.open["device_flags"][waits.rows] & DeviceFlag.POLLED != 0
    if not (rows := polled & ops[waits.row_op]).any():
        return ""
    polls = wording.subject(distinct(waits.row_rank[rows]), "polls", "poll")
    return " " + wording.sentence(f"{polls} a handle and nothing else, which is a wait too")


def _out_of_order(waits: WaitGraph, ranks: Column, ops: Column) -> list[int]:
    """The ranks that wait at one op although most would have gone to another one first."""
    count = waits.ops.count
    rows = ranks[waits.row_rank] & ops[waits.row_op]
    waits_at = np.full(waits.size, -1)
    waits_at[waits.row_rank[rows]] = waits.row_op[rows]
    missing = ranks[waits.missing_rank] & ops[waits.missing_op]
    rank = waits.missing_rank[missing]
    pairs, pair_of_missing, votes = np.unique(
        waits_at[rank] * count + waits.missing_op[missing], return_inverse=True, return_counts=True
    )
    here, there = np.divmod(pairs, count)
    waiters = np.bincount(waits.row_op, minlength=count)
    to_peer = are_point_to_point(waits.op_code)
    for group in distinct(waits.group[to_peer & ops])[:_MAX_PAIRS_VOTED_ON]:
        exchange = to_peer & (waits.group == group)  # its sends and receives are one side
        waiters[exchange] = len(distinct(waits.row_rank[exchange[waits.row_op]]))
    # Of two collectives that wait for each other, only the ranks in both have chosen an order.
    opposite = lookup(pairs, there * count + here)
    is_mutual = (opposite >= 0) & ~to_peer[here] & ~to_peer[there]
    lead = np.where(is_mutual, votes[opposite] - votes, waiters[there] - waiters[here])
    for index in range(min(len(pairs), _MAX_PAIRS_VOTED_ON)):
        did_there, skipped_there = _votes_of_counterparts(waits, here[index], there[index])
        did_here, skipped_here = _votes_of_counterparts(waits, there[index], here[index])
        lead[index] += 2 * (did_there - did_here)
        if is_mutual[index] and not lead[index]:
            lead[index] = skipped_here - skipped_there
    return listed(mask_of(rank[lead[pair_of_missing] > 0], waits.size))


def _votes_of_counterparts(waits: WaitGraph, here: int, there: int) -> tuple[int, int]:
    """How many who wait here have done the counterpart of `there` in their own group, and not.

    Where a rank waits is not enough: one that skips its tensor-parallel collective finds the
    majority beside it in the next one. Those ranks did theirs first, so they vote for `there`.
    """
    if waits.is_connecting[there]:
        return 0, 0
    groups, frontier = waits.snapshot.groups, waits.snapshot.frontier
    group, seq = waits.group[there], waits.seq[there]
    voters = mask_of(waits.waiters(here), waits.size)
    if are_point_to_point(waits.op_code[there]):
        if are_point_to_point(waits.op_code[here]):
            return 0, 0
        voters[waits.missing(there)] = False
        lanes = frontier.peer_lanes
        did = groups.slot_group[frontier.peer_lane_slot] == group
        did &= voters[lanes["rank"]] & (lanes["entered"] == seq)
        return len(distinct(lanes["rank"][did])), 0
    voters[groups.members(group)] = False
    slots = np.flatnonzero(voters[groups.slot_rank] & groups.counterparts(group)[groups.slot_group])
    # Of a voter's several such groups, the counterpart is the one created nearest.
    distance = np.abs(
        groups.creation_order[groups.slot_group[slots]] - groups.creation_order[group]
    )
    slots = slots[np.argsort(distance, kind="stable")]
    _, nearest = np.unique(groups.slot_rank[slots], return_index=True)
    done = int((frontier.entered[slots[nearest]] >= seq).sum())
    return done, len(nearest) - done


RULE = Rule("deadlock", "hang", find_deadlocks)
