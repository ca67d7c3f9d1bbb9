"""`stall` of GPUs that no recorded operation waits for.

A device has had work for --hang-after, and has finished none. Its rank is the culprit. But if most
devices are stuck and a few ranks have launched nothing, those few are: the devices wait for them
in communication that no hook sees. While the culprits' pause is expected, it is `busy`.
"""

import numpy as np

from rankwatch.matching.arrays import listed
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context, overdue
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule, hang_finding
from rankwatch.server.analysis.rules.expected_pauses import describe_pause, expect_pauses

DEVICE_ADVICE = (
    "Its kernels take very long, or one does not end, perhaps in communication that is not "
    "recorded, such as DeepEP or a direct call of NCCL. See what that rank launched last, and "
    "check its host's GPU and kernel log."
)


def find_stuck_devices(context: Context) -> list[Finding]:
    waits, exits = context.waits, context.exits
    after_us = context.limits.hang_after_us
    # A wait that is seen explains more, and the rules before this one follow it.
    if context.has_root_cause or context.is_undecided or context.has_long_wait:
        return []
    still_us = context.device_still_us
    candidates = (still_us > 0) & ~waits.blocked & ~waits.incomplete
    if exits.timed_out.any():  # the watchdog has given up on operations that never started
        still_us, after_us = exits.observed_us - waits.progress_us, 0
        candidates |= waits.has_queue & exits.abnormal
    pauses = expect_pauses(context, candidates & (not exits.timed_out.any()), still_us)
    stuck = overdue(candidates, still_us, after_us)
    if not stuck.any():
        return []
    stuck_us = int(still_us[stuck].max())
    if (candidates & ~stuck).any() and stuck_us < 2 * after_us:
        return []  # whom to name depends on whether those are stuck too
    others = exits.reported & ~exits.exited & ~exits.silent & ~stuck
    idle = others & (exits.observed_us - waits.progress_us >= after_us // 2)
    # Most devices do not fail at once. They wait for the few ranks that have launched nothing.
    if (idle == others).all() and 0 < idle.sum() < stuck.sum():
        culprits, waiting = listed(idle), stuck
        pauses = expect_pauses(context, idle, np.full(len(idle), stuck_us))
        is_working = context.working[idle].all() and stuck_us < context.busy_until_us
        is_working = is_working and not pauses.declared_us.any()
        summary, advice = _describe_idle_ranks(context, culprits, stuck, stuck_us)
    else:
        culprits, waiting, is_working = listed(stuck), np.zeros_like(stuck), False
        summary, advice = _describe_stuck_devices(context, stuck, idle, stuck_us)
    is_busy = bool(is_working or (stuck_us < pauses.allowed_us[culprits]).all())
    expectation, details = describe_pause(context, pauses, culprits, stuck_us, is_busy=is_busy)
    finding = hang_finding(
        context,
        "busy" if is_busy else "stall",
        culprits,
        summary,
        expectation + advice,
        waiting=waiting,
        hops=waits.behind()[1],
        stuck_us=stuck_us,
        halts=not is_busy,
        details=details,
    )
    return [finding]


def _describe_stuck_devices(
    context: Context, stuck: Column, idle: Column, stuck_us: int
) -> tuple[str, str]:
    snapshot, culprits = context.snapshot, listed(stuck)
    if len(culprits) == 1:
        whose = f"the device of {snapshot.who(culprits[0])} has"
    elif stuck.all():
        whose = "every rank's device has"
    else:
        whose = f"the devices of {wording.ranks_phrase(culprits)} have"
    summary = f"{whose} not finished in {wording.duration(stuck_us)} the work that was queued"
    if where := evidence.whereabouts(snapshot, culprits[0]):
        summary += f", and rank {culprits[0]} is{where}"
    advice = DEVICE_ADVICE
    if idle.any():
        advice += f" If it is communication, look at {wording.ranks_phrase(listed(idle))} too."
    return summary, advice


def _describe_idle_ranks(
    context: Context, culprits: list[int], stuck: Column, stuck_us: int
) -> tuple[str, str]:
    snapshot, first = context.snapshot, culprits[0]
    activity = snapshot.heartbeats["work" if context.working[first] else "activity"][first]
    doing = evidence.doing(snapshot, first, activity)
    summary = (
        f"{wording.several(culprits, 'have launched nothing', doing)}, and the devices of "
        f"{wording.ranks_phrase(listed(stuck))} have not finished their work in "
        f"{wording.duration(stuck_us)}"
    )
    advice = (
        "Those devices probably wait for it in communication that is not recorded, such as DeepEP "
        "or a direct call of NCCL. See what keeps that rank from its part."
    )
    return summary, advice


RULE = Rule("stall", "hang", find_stuck_devices)
