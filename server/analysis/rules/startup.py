"""`startup`: a rendezvous, or the creation of a group or a communicator, does not end.

After --startup-after, the ranks that have not arrived are the culprits. If all have arrived and
still cannot connect, or the connection fails, there is no culprit.
"""

from rankwatch.matching.arrays import listed
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules import stall, transport
from rankwatch.server.analysis.rules.absent_ranks import blame, find_absent_ranks, op_awaiting
from rankwatch.server.analysis.rules.base import Rule


def find_absent_at_startup(context: Context) -> list[Finding]:
    absent, waits = context.shared(find_absent_ranks), context.waits
    if not (culprits := listed(absent.not_connected)):
        return []
    op = op_awaiting(context, culprits[0])
    doing, advice = _describe_culprit(context, culprits[0], op)
    doing = wording.several(culprits, "have not arrived", doing)
    advice += transport.differing_settings(context)
    # The launcher may have cut the wait short.
    waited_us = int(waits.until_us[op] - waits.since_us[op])
    stuck_us = min(int(absent.awaited_at_startup_us[culprits].max()), waited_us)
    ranks, details = absent.not_connected, transport.network_evidence(context, waits.waiters(op))
    return [blame(context, "startup", ranks, op, doing, advice, stuck_us, details=details)]


def _describe_culprit(context: Context, rank: int, op: int) -> tuple[str, str]:
    snapshot = context.snapshot
    if not context.exits.reported[rank]:
        return (
            f"nothing was heard of rank {rank}",
            "Check that every rank was launched and is still running, that all have the same "
            "WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and that each host reaches that address.",
        )
    if (snapshot.open["op"][snapshot.open["rank"] == rank] == Op.RENDEZVOUS).any():
        return (
            f"{snapshot.who(rank)} has not reached the store",
            "Check that its host reaches MASTER_ADDR and MASTER_PORT.",
        )
    advice = "Every member must make this call. See what keeps that rank from getting there."
    return stall.describe_culprit(context, rank, op, advice)


def find_failed_connections(context: Context) -> list[Finding]:
    ops = context.shared(transport.find_stuck_ops) & context.waits.is_starting
    return [transport.nobody_finishes(context, "startup", ops)] if ops.any() else []


ABSENT_RANK = Rule("startup", "hang", find_absent_at_startup)
NO_CONNECTION = Rule("startup", "hang", find_failed_connections)
