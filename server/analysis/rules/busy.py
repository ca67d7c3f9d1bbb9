"""`busy`: ranks wait for a rank that is working, or whose pause is expected.

It is the rule of `stall`, for a rank that has used its CPU or done I/O in the last half of
--hang-after, or that is where a pause is expected (see expected_pauses.py).
"""

from dataclasses import replace

from rankwatch.matching.arrays import listed
from rankwatch.protocol.vocabulary import Activity, Flag
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.absent_ranks import blame, find_absent_ranks, op_awaiting
from rankwatch.server.analysis.rules.base import Rule
from rankwatch.server.analysis.rules.expected_pauses import describe_pause

_MAY_SPIN_ADVICE = (
    "Its GPU's own work is not recorded, and a host that waits for a hung kernel uses its CPU "
    "too. If the stack ends in a CUDA call, check that kernel and the GPU. "
)


def find_busy_ranks(context: Context) -> list[Finding]:
    snapshot, absent = context.snapshot, context.shared(find_absent_ranks)
    if not (culprits := listed(absent.busy)):
        return []
    first, halts = culprits[0], context.timed_out
    activity = snapshot.heartbeats["work" if context.working[first] else "activity"][first]
    op, stuck_us = op_awaiting(context, first), int(absent.awaited_us[culprits].max())
    may_spin = activity == Activity.COMPUTING and _has_unprobed_device(context, first, op)
    if may_spin:
        either = "computing or waiting for"
        alone = f"{snapshot.who(first)} is {either} its GPU{evidence.whereabouts(snapshot, first)}"
        doing = wording.several(culprits, f"are {either} their GPUs", alone)
    else:
        doing = wording.several(culprits, "are busy", evidence.doing(snapshot, first, activity))
    advice, details = describe_pause(context, absent.pauses, culprits, stuck_us, is_busy=not halts)
    limit_us = int(absent.pauses.allowed_us[first])
    if context.working[first] and not absent.pauses.declared_us[first]:
        limit_us = max(limit_us, context.busy_until_us)
    if not details["expected"]:
        advice += "It may be doing long work, or be in a loop that does not end; see its stack. "
        if may_spin:
            advice += _MAY_SPIN_ADVICE
    if halts:
        advice += "If the work is needed, raise the group's timeout."
    else:
        advice += f"This is a stall once it lasts {wording.duration(limit_us)}."
    finding = blame(
        context, "busy", absent.busy, op, doing, advice, stuck_us, halts=halts, details=details
    )
    if (left_s := finding.evidence.get("timeout_in_s")) is not None:
        timeout = f" The framework's timeout fires in {wording.duration(left_s * 1e6)}."
        finding = replace(finding, advice=finding.advice + timeout)
    return [finding]


def _has_unprobed_device(context: Context, rank: int, op: int) -> bool:
    """Only PyTorch's hooks probe a rank's streams. The library reports CuPy beside PyTorch."""
    process = context.snapshot.processes.get(rank)
    if process is None or not evidence.call_at(context.waits, op)["flags"] & Flag.DEVICE:
        return False
    return "torch" not in process.versions or "cupy" in process.versions


RULE = Rule("busy", "pause", find_busy_ranks)
