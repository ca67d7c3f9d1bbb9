"""`transport`: every member has entered an operation with equal arguments, and it does not end.

None of them has moved for --hang-after, or a communication error that no rank caused has ended the
job. There is no culprit. While all of Gloo's ranks use their CPUs, a transfer is under way.
"""

from itertools import islice

import numpy as np

from rankwatch.matching.arrays import mask_of
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.known_errors import advice_on
from rankwatch.server.analysis.rules.base import Rule, hang_finding
from rankwatch.server.analysis.rules.stuck_links import describe_stuck_links
from rankwatch.server.analysis.state.exits import error_in_flight

_MAX_RANKS_READ = 4096


def network_evidence(context: Context, ranks: Column) -> evidence.Evidence:
    """The settings that choose an address and an interface, and what each host's name means."""
    known = context.snapshot.processes
    processes = [known[rank] for rank in ranks[:_MAX_RANKS_READ].tolist() if rank in known]
    settings = dict(processes[0].settings) if processes else {}
    settings.pop("LOCAL_RANK", None)
    addresses = {process.host: process.address for process in processes if process.address}
    return {"settings": settings, "addresses": addresses}


def differing_settings(context: Context) -> str:
    """Advice on the first setting in which the ranks' ways to each other differ."""
    processes = [
        each for each in islice(context.snapshot.processes.values(), _MAX_RANKS_READ) if each.joined
    ]
    for name in ("MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        ranks_by_value: dict[str, list[int]] = {}
        for process in processes:
            ranks_by_value.setdefault(process.settings.get(name, "unset"), []).append(process.rank)
        if len(ranks_by_value) > 1:
            rarest = sorted(ranks_by_value.items(), key=lambda item: len(item[1]))[:3]
            values = [
                f"{value} on {wording.ranks_phrase(sorted(ranks))}" for value, ranks in rarest
            ]
            return f" {name} is {wording.join(values)}."
    return ""


def find_transport_faults(context: Context) -> list[Finding]:
    ops = context.shared(find_stuck_ops) & ~context.waits.is_starting
    return [nobody_finishes(context, "transport", ops)] if ops.any() else []


def find_stuck_ops(context: Context) -> Column:
    """The ops at which all members have arrived, and that have failed or not ended in time."""
    waits, exits = context.waits, context.exits
    count = waits.ops.count
    after_us = np.where(waits.is_starting, context.startup_after_us, context.hang_after_us)
    # Gloo's ranks sleep while they wait. If all of them work, a large transfer is under way.
    has_idler = mask_of(waits.row_op[~context.working[waits.row_rank]], count)
    moving = ~waits.is_on_device & ~has_idler & ~waits.is_connecting & (not context.timed_out)
    after_us = np.where(moving, context.busy_until_us, after_us)
    stuck = waits.all_arrived & waits.has_waiter & (waits.still_us >= after_us)
    failed = exits.abnormal[waits.row_rank] & exits.victim[waits.row_rank]
    if context.has_root_cause:
        stuck &= ~mask_of(waits.row_op[exits.abnormal[waits.row_rank]], count)
    elif failed.any() and not stuck.any():
        # Communication failed, and no rule has found a rank that caused it.
        if not context.has_settled(exits.failure_us):
            context.is_undecided = True
        elif not (exits.abnormal & ~exits.victim & (exits.ended_us <= exits.failure_us)).any():
            earliest = waits.row_op[failed][np.argmin(waits.until_us[waits.row_op[failed]])]
            stuck[earliest] = waits.is_connecting[earliest] or exits.reported.all()
    # A device may have started an operation and be stuck in another, which is a fault already.
    members_by_op = waits.ops
    stuck &= ~(
        waits.is_on_device
        & mask_of(members_by_op.member_op[context.blamed[members_by_op.member_rank]], count)
    )
    unexplained: Column = stuck & ~context.explained
    return unexplained


def nobody_finishes(context: Context, kind: str, ops: Column, other_causes: str = "") -> Finding:
    """The finding for the oldest of these ops. `other_causes` is what the data cannot rule out."""
    snapshot, waits = context.snapshot, context.waits
    candidates = np.flatnonzero(ops)
    op = int(candidates[np.argmin(waits.since_us[candidates])])
    waiting, hops = waits.behind(ops=ops)
    stuck_us = int(waits.still_us[op])
    inside = waits.waiters(op)
    details = network_evidence(context, inside)
    where = evidence.place_phrase(waits, op, with_site=True)
    summary = f"every member entered {where}, but it did not finish"
    if snapshot.has_clock:
        summary = f"every member entered {where}, but it has not finished in "
        summary += wording.duration(stuck_us)
    known_advice = ""
    if len(victims := inside[context.exits.victim[inside]]):
        first = int(victims[np.argmin(context.exits.ended_us[victims])])
        error, connection = error_in_flight(snapshot, first), snapshot.failed_connections.get(first)
        message = error.message if error else connection.error if connection else ""
        summary = f"on {wording.ranks_phrase(victims)}, {where} failed"
        summary += f" ({wording.first_line(message)})" * bool(message)
        known_advice = advice_on(f"{error.type}: {message}" if error else message)
        details["ranks"] = evidence.describe_ranks(snapshot, [first])
    other_causes = other_causes or _other_causes(context, op)
    advice = f"{other_causes} Check the network between the hosts, and GLOO_SOCKET_IFNAME."
    backend = snapshot.groups.metadata[waits.group[op]].backend
    is_nccl = waits.is_on_device[op] or (
        waits.op_code[op] == Op.CREATE_GROUP and backend.startswith("nccl")
    )
    if is_nccl:
        advice = (
            f"{other_causes} Run with NCCL_DEBUG=INFO, check "
            "NCCL_SOCKET_IFNAME and the fabric, and try NCCL_P2P_DISABLE=1 to rule out ACS and the "
            "IOMMU."
        )
    elif kind == "startup":
        advice = (
            "Check that every host reaches MASTER_ADDR and MASTER_PORT, that the port is free, and "
            "that GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME names an interface that all can reach."
        )
    advice = known_advice or advice
    loopback = sorted(
        host
        for host, address in details["addresses"].items()
        if address.startswith(("127.", "unresolved"))
    )
    is_unset = "GLOO_SOCKET_IFNAME" not in details["settings"]
    if loopback and len(set(snapshot.hosts)) > 1 and is_unset and not is_nccl:
        advice = (
            f"Gloo advertises loopback on {wording.join(loopback[:3])}, where the host's "
            "name has no other address. Set GLOO_SOCKET_IFNAME."
        )
    if is_nccl and (links := describe_stuck_links(context)):
        summary, advice = f"{summary}: {links.clause}", links.advice
        details |= links.details
    advice += differing_settings(context)
    return hang_finding(
        context,
        kind,
        [],
        summary,
        advice,
        waiting=waiting,
        hops=hops,
        stuck_us=stuck_us,
        op=op,
        details=details,
    )


def _other_causes(context: Context, op: int) -> str:
    waits = context.waits
    members = waits.ops.member_rank[waits.ops.member_op == op]
    if len(unread := np.sort(members[waits.is_stale[members]])):
        return (
            f"The device of {wording.ranks_phrase(unread)} cannot be read, and may not have "
            "started it. Else it is the network."
        )
    if waits.is_replay[op]:
        return "A kernel of the graph does not end on some member, or it is the network."
    return "No rank is to blame."


RULE = Rule("transport", "hang", find_transport_faults)
