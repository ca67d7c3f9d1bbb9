"""Builds a finding's evidence as plain JSON values: ranks, stacks, calls and the wait chain."""

from dataclasses import asdict
from typing import Any

import numpy as np

from rankwatch.matching.arrays import distinct
from rankwatch.protocol.metadata import Stack
from rankwatch.protocol.names import STACK_MASK
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import NO_PEER, Activity, DeviceFlag, Dtype, Op, Reduction, State
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.state.blocked_ops import are_first_batches
from rankwatch.server.analysis.state.exits import error_in_flight
from rankwatch.server.analysis.state.snapshot import Snapshot
from rankwatch.server.analysis.state.wait_graph import WaitGraph

Evidence = dict[str, Any]

_MAX_RANKS = 16
_MAX_LINKS = 16
_MAX_STACKS = 8
_MAX_STACKS_COMPARED = 8192
_ACTIVITIES: dict[int, str] = {
    Activity.ASLEEP: "asleep",
    Activity.STOPPED: "stopped",
    Activity.HOLDING_GIL: "holding the GIL",
    Activity.COMPUTING: "computing",
    Activity.DOING_IO: "doing I/O",
    Activity.ENDED: "ended",
    Activity.WAITING_FOR_DEVICE: "waiting for its device",
}


def activity_phrase(code: int) -> str:
    return _ACTIVITIES.get(int(code), "alive")


def state_of(snapshot: Snapshot, rank: int) -> str:
    ending = snapshot.endings.get(rank)
    if not snapshot.taken_us[rank]:
        return "never reported" if snapshot.has_clock else "left no evidence"
    if ending is not None and ending.error is not None:
        return f"raised {ending.error.type}"
    if rank in snapshot.device_errors:
        return "hit a CUDA error"
    if ending is not None and ending.signal is not None:
        return f"killed by {wording.signal_name(ending.signal)}"
    if ending is not None and ending.exited_us and ending.code is not None:
        return f"exited with status {ending.code}"
    activity = snapshot.heartbeats["activity"][rank]
    return activity_phrase(activity) if snapshot.has_clock else "state not recorded"


def present_stack(snapshot: Snapshot, rank: int) -> Stack | None:
    """The rank's last stack, or None if it has communicated since."""
    stack = snapshot.stacks.get(rank)
    if stack is None:
        return None
    is_present = (
        stack.taken_us + snapshot.offset_us[rank] >= snapshot.heartbeats["progress_us"][rank]
    )
    return stack if is_present else None


def site_of(snapshot: Snapshot, rank: int) -> str | None:
    """The line to blame: where it raised or exited, else where it is now."""
    ending = snapshot.endings.get(rank)
    if ending is not None and (site := ending.error.site if ending.error else ending.exit_site):
        return site
    if (stack := present_stack(snapshot, rank)) and stack.site:
        return stack.site
    is_own = snapshot.open["device_flags"] & DeviceFlag.SIDE_THREAD == 0
    held = snapshot.open["site"][(snapshot.open["rank"] == rank) & is_own]
    return snapshot.site(held[0]) if len(held) else None


def span_of(snapshot: Snapshot, rank: int) -> str | None:
    """The name of the innermost span that the rank is in."""
    spans = snapshot.spans.compress(snapshot.spans["rank"] == rank)
    return snapshot.site(spans["site"][np.argmax(spans["enqueued_us"])]) if len(spans) else None


def whereabouts(snapshot: Snapshot, rank: int) -> str:
    """The rank's line and span, as ` at train.py:9 in save (span "checkpoint")`."""
    span = span_of(snapshot, rank)
    return wording.at(site_of(snapshot, rank)) + f' (span "{span}")' * bool(span)


def doing(snapshot: Snapshot, rank: int, activity: int) -> str:
    return f"{snapshot.who(rank)} is {activity_phrase(activity)}{whereabouts(snapshot, rank)}"


def describe_ranks(snapshot: Snapshot, ranks: list[int]) -> list[Evidence]:
    described = []
    for rank in ranks[:_MAX_RANKS]:
        process, stack = snapshot.processes.get(rank), present_stack(snapshot, rank)
        error = error_in_flight(snapshot, rank)
        described.append(
            {
                "rank": rank,
                "host": snapshot.host_of(rank),
                "pid": process.pid if process and process.pid else None,
                "state": state_of(snapshot, rank),
                "site": site_of(snapshot, rank),
                "step": int(snapshot.heartbeats["step"][rank]),
                "stack": stack.frames if stack else [],
                "stack_source": stack.source if stack else None,
                "thread": stack.thread or None if stack else None,
                "threads": [asdict(each) for each in stack.threads] if stack else [],
                "omitted_threads": stack.omitted_threads if stack else 0,
                "error": asdict(error) if error else None,
            }
        )
    return described


def describe_call(snapshot: Snapshot, calls: Table, group: str) -> Evidence:
    """Describes one side of a mismatch: ranks that made the same call."""
    call = calls[0]
    return {
        "ranks": distinct(calls["rank"]).tolist(),
        "op": wording.word(Op, call["op"]),
        "group": group,
        "seq": int(call["seq"]) or None,
        "dtype": wording.word(Dtype, call["dtype"]) if call["dtype"] else None,
        "count": int(call["count"]),
        "shape": wording.shape_of(call),
        "reduction": wording.word(Reduction, call["reduction"]) if call["reduction"] else None,
        "peer": None if call["peer"] == NO_PEER else int(call["peer"]),
        "site": snapshot.site(call["site"]),
        "stack": snapshot.sites.stack(int(call["site"])),
        "thread": snapshot.sites.thread(int(call["site"])) or None,
    }


def describe_sides(snapshot: Snapshot, sides: list[Table], group: str) -> list[Evidence]:
    """Describes all sides of a mismatch, each with a site that the others do not share."""
    sites = [int(side["site"][0]) for side in sides]
    return [
        describe_call(snapshot, side, group) | {"site": snapshot.sites.apart_from(site, sites)}
        for side, site in zip(sides, sites, strict=True)
    ]


def earlier_divergence(snapshot: Snapshot, call: np.void, culprits: list[int]) -> str:
    """Advice on where the culprits first came to a collective of this group by another line."""
    for calls in snapshot.diverged:
        if calls["group"][0] != call["group"] or calls["seq"][0] >= call["seq"]:
            continue
        stacks = calls["site"] & STACK_MASK
        odd = stacks == stacks[np.argmax(calls["rank"] == culprits[0])]
        if set(calls["rank"][odd].tolist()) <= set(culprits):
            own = calls.compress(odd)
            sites = [int(own["site"][0]), int(calls["site"][~odd][0])]
            if not (frames := snapshot.sites.first_difference(*sites)):
                continue
            return (
                f" The call sites first differed at #{calls['seq'][0]}: "
                f"{wording.ranks_phrase(np.sort(own['rank']))}"
                f"{wording.at(snapshot.sites.phrase(sites[0], frames[0]))}, and others"
                f"{wording.at(snapshot.sites.phrase(sites[1], frames[1]))}."
            )
    return ""


def call_at(waits: WaitGraph, op: int) -> np.void:
    call: np.void = waits.snapshot.open[waits.ops.first_row[op]]
    return call


def place(waits: WaitGraph, op: int) -> dict[str, Any]:
    """A finding's `group`, `seq` and `op`."""
    return {
        "group": waits.snapshot.groups.name(waits.group[op]),
        "seq": int(waits.seq[op]) or None,
        "op": wording.word(Op, waits.op_code[op]),
    }


def place_phrase(waits: WaitGraph, op: int, *, with_site: bool = False) -> str:
    call = call_at(waits, op)
    text = wording.operation(call, waits.snapshot.groups.name(waits.group[op]))
    return text + wording.at(waits.snapshot.site_phrase(call["site"])) * with_site


def first_batch_advice(waits: WaitGraph, op: int) -> str:
    is_first = are_first_batches(waits.snapshot.open[[waits.ops.first_row[op]]]).any()
    return bool(is_first) * (
        " A group's first batch builds its communicator, so every member must take part. Pass "
        "device_id= to init_process_group, or run a collective on the group first."
    )


def skipped_group_advice(waits: WaitGraph, ops: Column) -> str:
    """Advice if one of these ops needs a rank that has gone past the creation of its group."""
    snapshot, op = waits.snapshot, waits.missing_op
    never_created = snapshot.frontier.entered[waits.missing_slot] < 0
    never_created |= waits.op_code[op] == Op.CREATE_GROUP
    skipped = (
        ops[op] & never_created & (waits.op_code[op] != Op.RENDEZVOUS) & ~waits.missing_has_called
    )
    skipped &= (waits.blocked | waits.exits.ended_well)[waits.missing_rank]
    if not skipped.any():
        return ""
    # A rank that skips one gives later groups numbers that are too low, and misses the highest.
    order = snapshot.groups.creation_order[waits.group[op]]
    latest = op[skipped][np.argmax(order[skipped])]
    ranks = distinct(waits.missing_rank[skipped & (op == latest)])
    group = snapshot.groups.metadata[waits.group[latest]]
    return wording.sentence(
        f"{wording.ranks_phrase(ranks)} skipped a call of new_group, and so never created group "
        f"{group.name}{f' (made at {group.site})' * bool(group.site)}. Every rank must call "
        "new_group for every group, in the same order, also for those that it is not in"
    )


def of_hang(
    waits: WaitGraph,
    culprits: list[int],
    waiting: Column,
    hops: Column,
    stuck_us: int,
    nearest_hops: int = 0,
) -> Evidence:
    """The evidence that every hang has. `hops` gives each op's distance from the cause."""
    snapshot = waits.snapshot
    involved = np.flatnonzero((hops >= nearest_hops) & waits.has_waiter)
    nearest = involved[np.argsort(hops[involved], kind="stable")[:_MAX_LINKS]]
    chain = [
        {
            "ranks": waits.waiters(op).tolist(),
            **place(waits, op),
            "site": snapshot.site(call_at(waits, op)["site"]),
            "stack": snapshot.sites.stack(int(call_at(waits, op)["site"])),
            "waits_for": waits.missing(op).tolist(),
        }
        for op in nearest
    ]
    evidence: Evidence = {
        "stuck_s": max(0, int(stuck_us // 1_000_000)),
        "ranks": describe_ranks(snapshot, culprits),
        "chain": chain,
        "stacks": _identical_stacks(
            snapshot, culprits + np.flatnonzero(waiting)[:_MAX_STACKS_COMPARED].tolist()
        ),
    }
    if not snapshot.has_clock:
        evidence["stuck_s"] = snapshot.timeout_us // 1_000_000 or None
    elif (left_us := _until_timeout_us(waits, hops >= 0)) is not None:
        evidence["timeout_in_s"] = max(0, int(left_us // 1_000_000))
    return evidence


def _identical_stacks(snapshot: Snapshot, ranks: list[int]) -> list[Evidence]:
    alike: dict[tuple[str, ...], Evidence] = {}
    for rank in sorted(snapshot.stacks.keys() & ranks):
        if stack := present_stack(snapshot, rank):
            entry = {"ranks": [], "site": stack.site, "frames": stack.frames}
            alike.setdefault(tuple(stack.frames), entry)["ranks"].append(rank)
    return sorted(alike.values(), key=lambda entry: len(entry["ranks"]))[:_MAX_STACKS]


def _until_timeout_us(waits: WaitGraph, ops: Column) -> float | None:
    """How long until the framework gives up on the first of these ops."""
    snapshot = waits.snapshot
    running = (snapshot.open["state"][waits.rows] != State.FAILED) & ~waits.exits.exited[
        waits.row_rank
    ]
    live = np.zeros_like(ops)
    live[waits.row_op[running]] = True
    chosen = np.flatnonzero(ops & live)
    timeout_us = snapshot.groups.timeouts_us[waits.group[chosen]]
    left_us = float((timeout_us - (waits.until_us - waits.since_us)[chosen]).min(initial=np.inf))
    return left_us if np.isfinite(left_us) else None
