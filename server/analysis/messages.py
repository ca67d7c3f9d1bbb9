"""Conflicts between a send and its receive. Both ends are at fault."""

import signal

import numpy as np

from rankwatch.protocol import tables
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import NO_PEER, LaneFlag, Op
from rankwatch.server.analysis import evidence
from rankwatch.server.analysis.arrays import lookup, mask_of
from rankwatch.server.analysis.case import Case
from rankwatch.server.analysis.conflicts import MAX_CONFLICTS, Conflict, said_by
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.meetings import are_point_to_point

_MIXER = 0x1E3779B97F4A7C15


def conflicts_of_messages(case: Case) -> list[Conflict]:
    """Gloo aborts the receiver of a message that is too long, and takes any dtype as it comes."""
    snapshot = case.snapshot
    aborted = [rank for rank, ending in snapshot.endings.items() if ending.signal == signal.SIGABRT]
    held = snapshot.open.compress(are_point_to_point(snapshot.open["op"]) & bool(aborted))
    calls = tables.concatenate([snapshot.messages, held], tables.EVENT)
    if not aborted and (calls["dtype"] == calls["dtype"][:1]).all():
        return []
    calls = calls.compress(
        (snapshot.groups.index_of(calls["group"]) >= 0)
        & (snapshot.pulses["blind"][calls["rank"]] == 0)
    )
    sends, receives = (calls.compress(calls["op"] == op) for op in (Op.SEND, Op.RECV))
    keys = _key(sends, "rank", "peer")
    order = np.argsort(keys)
    partner = lookup(keys[order], _key(receives, "peer", "rank"))
    sends, receives = sends.take(order[partner[partner >= 0]]), receives.compress(partner >= 0)
    crashed = (receives["finished_us"] == 0) & np.isin(receives["rank"], aborted)
    crashed &= sends["bytes"] > receives["bytes"]
    misread = (receives["finished_us"] != 0) & (sends["dtype"] != receives["dtype"])
    suspects = np.flatnonzero(crashed | misread)
    _, firsts = np.unique(receives["rank"][suspects] * 2 + crashed[suspects], return_index=True)
    return [
        _conflict(case, sends[row : row + 1], receives[row : row + 1], bool(crashed[row]))
        for row in suspects[firsts][:MAX_CONFLICTS]
        if crashed[row] or _is_in_order(case, receives[row])
    ]


def _key(calls: Table, source: str, destination: str) -> Column:
    key: Column = calls["group"].copy()
    for name in (source, destination, "tag", "seq"):
        key = key * _MIXER + calls[name]
    return key


def _is_in_order(case: Case, receive: np.void) -> bool:
    """With tags or any-source receives, equal numbers need not mean the same message."""
    lanes = case.snapshot.frontier.peer_lanes
    ends = (receive["rank"], receive["peer"])
    lanes = lanes.compress((lanes["group"] == receive["group"]) & np.isin(lanes["rank"], ends))
    between = np.isin(lanes["peer"], (*ends, NO_PEER))
    return not (lanes["flags"][between] & LaneFlag.UNORDERED).any()


def _conflict(case: Case, send: Table, receive: Table, crashed: bool) -> Conflict:
    snapshot, waits = case.snapshot, case.waits
    group = snapshot.groups.name(snapshot.groups.index_of(receive["group"])[0])
    sent, received = (said_by(snapshot, side, ["count", "dtype"]) for side in (send, receive))
    finding = Finding(
        kind="mismatch",
        culprits=sorted({int(send["rank"][0]), int(receive["rank"][0])}),
        group=group,
        seq=int(receive["seq"][0]),
        op="recv",
        summary=f"In group {group}, {sent}, but {received}.",
        advice="Receive into a tensor of the sender's size and dtype, or send the size first.",
        evidence={
            "calls": [evidence.describe_call(snapshot, side, group) for side in (send, receive)]
        },
    )
    blocked = waits.lack_meeting[(waits.lack_rank == receive["rank"][0]) & crashed]
    return Conflict(
        finding, int(receive["enqueued_us"][0]), mask_of(blocked, waits.meetings.count), crashed
    )
