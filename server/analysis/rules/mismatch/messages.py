"""Finds conflicts between a send and its receive. Both ends are at fault."""

import signal

import numpy as np

from rankwatch.matching.arrays import lookup, mask_of
from rankwatch.matching.buffer import link_keys, match_keys
from rankwatch.matching.compare import are_permuted
from rankwatch.protocol import tables
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import NO_PEER, DeviceFlag, Flag, LaneFlag, Op
from rankwatch.server.analysis import evidence
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import SETTLE_US, Finding
from rankwatch.server.analysis.rules.mismatch.conflicts import (
    MAX_CONFLICTS,
    Conflict,
    describe_side,
)
from rankwatch.server.analysis.state.blocked_ops import are_first_batches, are_point_to_point


def conflicts_of_messages(context: Context) -> list[Conflict]:
    """Compares the size, the dtype and the order of dimensions of each send with its receive.

    Gloo aborts the receiver of a message that is too long, and takes any dtype as it comes.
    NCCL checks nothing: a receive that is too long hangs, and a short one may go on.
    """
    snapshot = context.snapshot
    aborted = [rank for rank, ending in snapshot.endings.items() if ending.signal == signal.SIGABRT]
    is_telling = bool(aborted) | (snapshot.open["flags"] & Flag.DEVICE != 0)
    is_telling &= snapshot.open["flags"] & Flag.REFUSED == 0
    held = snapshot.open.compress(are_point_to_point(snapshot.open["op"]) & is_telling)
    calls = tables.concatenate([snapshot.messages, held], tables.EVENT)
    alike = ["dtype", "bytes", "device_flags"][: 3 if (calls["flags"] & Flag.DEVICE).any() else 1]
    alike += ["dim0", "dim1", "dim2"]
    if not aborted and all((calls[name] == calls[name][:1]).all() for name in alike):
        return []
    calls = calls.compress(
        (snapshot.groups.index_of(calls["group"]) >= 0)
        & (snapshot.heartbeats["incomplete"][calls["rank"]] == 0)
    )
    sends, receives = (calls.compress(calls["op"] == op) for op in (Op.SEND, Op.RECV))
    keys = match_keys(sends)
    order = np.argsort(keys)
    partner = lookup(keys[order], match_keys(receives))
    sends, receives = sends.take(order[partner[partner >= 0]]), receives.compress(partner >= 0)
    on_device = sends["flags"] & receives["flags"] & Flag.DEVICE != 0
    crashed = (receives["finished_us"] == 0) & np.isin(receives["rank"], aborted) & ~on_device
    crashed &= sends["bytes"] > receives["bytes"]
    differs = (receives["finished_us"] != 0) & (
        (sends["dtype"] != receives["dtype"]) | are_permuted(sends, receives)
    )
    differs |= on_device & (sends["bytes"] != receives["bytes"])
    # Messages on different communicators may overtake each other, and then numbers say nothing.
    apart = (sends["device_flags"] ^ receives["device_flags"]) & DeviceFlag.PAIR != 0
    if apart.any():
        link = link_keys(sends)
        differs &= ~np.isin(link, link[apart])
    suspects = np.flatnonzero(crashed | differs)
    suspects = suspects[np.argsort(receives["enqueued_us"][suspects], kind="stable")]
    _, firsts = np.unique(receives["rank"][suspects] * 2 + crashed[suspects], return_index=True)
    conflicts = [
        _of_sizes(context, sends[row : row + 1], receives[row : row + 1], bool(crashed[row]))
        for row in suspects[firsts][:MAX_CONFLICTS]
        if crashed[row] or _is_in_order(context, receives[row])
    ]
    apart &= (sends["finished_us"] == 0) | (receives["finished_us"] == 0)
    for row in np.flatnonzero(apart)[:MAX_CONFLICTS]:
        conflicts += _of_communicators(context, sends[row : row + 1], receives[row : row + 1])
    return conflicts


def _is_in_order(context: Context, receive: np.void) -> bool:
    """Whether equal numbers mean the same message. With tags or any source they may not."""
    lanes = context.snapshot.frontier.peer_lanes
    ends = (receive["rank"], receive["peer"])
    lanes = lanes.compress((lanes["group"] == receive["group"]) & np.isin(lanes["rank"], ends))
    between = np.isin(lanes["peer"], (*ends, NO_PEER))
    return not (lanes["flags"][between] & LaneFlag.UNORDERED).any()


def _of_sizes(context: Context, send: Table, receive: Table, crashed: bool) -> Conflict:
    waits = context.waits
    sent, received = (
        describe_side(context.snapshot, side, ["count", "dtype"]) for side in (send, receive)
    )
    advice = "Receive into a tensor of the sender's shape and dtype, or send the size first."
    finding = _finding(context, send, receive, f"{sent}, but {received}", advice)
    blocked = waits.missing_op[(waits.missing_rank == receive["rank"][0]) & crashed]
    ops, halts = mask_of(blocked, waits.ops.count), crashed
    if receive["flags"][0] & Flag.DEVICE:
        # Bytes that are missing or left over can jam a later message between the two instead.
        ops = _between(context, receive) & (waits.seq >= receive["seq"][0]) & waits.all_arrived
        ops &= (waits.still_us >= SETTLE_US) & ~waits.is_first_use
        halts = bool(ops.any()) or bool(context.exits.abnormal[finding.culprits].any())
    return Conflict(finding, int(receive["enqueued_us"][0]), ops, halts)


def _of_communicators(context: Context, send: Table, receive: Table) -> list[Conflict]:
    """The conflict of a batched call with a lone one. In a lazy group they never meet."""
    waits = context.waits
    ops = _between(context, receive) & (waits.seq == receive["seq"][0])
    for side in (send, receive):  # a first batch waits for the whole group
        own = waits.row_op[waits.row_rank == side["rank"][0]]
        ops[own] |= are_first_batches(side)[0] & waits.is_first_use[own]
    stuck = ops & (waits.still_us >= context.hang_after_us)
    if not stuck.any():
        context.explained |= ops
        return []
    said = [
        f"{describe_side(context.snapshot, side, [])} "
        + ("alone" if side["device_flags"][0] & DeviceFlag.PAIR else "in a batch")
        for side in (send, receive)
    ]
    advice = (
        "A batch uses the group's communicator, and a lone call that of the pair. Use "
        "batch_isend_irecv on both ends or on neither, or pass device_id= to init_process_group."
    )
    finding = _finding(context, send, receive, f"{said[0]}, but {said[1]}", advice)
    return [Conflict(finding, int(receive["enqueued_us"][0]), ops, True)]


def _between(context: Context, receive: Table) -> Column:
    """The ops in which either end waits for a message that goes this way."""
    calls = context.snapshot.open.take(context.waits.ops.first_row)
    rank, peer = receive["rank"][0], receive["peer"][0]
    receiving = (calls["op"] == Op.RECV) & (calls["rank"] == rank) & (calls["peer"] == peer)
    sending = (calls["op"] == Op.SEND) & (calls["rank"] == peer) & (calls["peer"] == rank)
    ops: Column = (calls["group"] == receive["group"][0]) & (receiving | sending)
    return ops


def _finding(
    context: Context, send: Table, receive: Table, difference: str, advice: str
) -> Finding:
    snapshot = context.snapshot
    group = snapshot.groups.name(snapshot.groups.index_of(receive["group"])[0])
    return Finding(
        kind="mismatch",
        culprits=sorted({int(send["rank"][0]), int(receive["rank"][0])}),
        group=group,
        seq=int(receive["seq"][0]),
        op="recv",
        summary=f"In group {group}, {difference}.",
        advice=advice,
        evidence={
            "calls": [evidence.describe_call(snapshot, side, group) for side in (send, receive)]
        },
    )
