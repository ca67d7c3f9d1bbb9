"""`busy`, then `stall`, of a whole job: every rank has stopped outside any collective.

The job has made three steps, or has looped over its collectives, and now no rank has communicated
or made a step for --hang-after, nor for twice its usual gap. That is `busy`. At six times that, if
no rank is working, it is a `stall` of all of them. A long load before the first steps is neither.
"""

import numpy as np

from rankwatch.matching.arrays import listed, mask_of
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule, hang_finding
from rankwatch.server.analysis.rules.expected_pauses import describe_pause, expect_pauses
from rankwatch.server.analysis.rules.stall import advice_from_stack

_MIN_STEPS = 3
_TIMES_THE_USUAL_GAP = 2
_TIMES_UNTIL_STALL = 6
_SHARED_ADVICE = (
    "They stopped together, so look at what they share: a file system, a data server or a lock."
)


def find_job_stall(context: Context) -> list[Finding]:
    snapshot, waits, ranks = context.snapshot, context.waits, context.exits.reported
    if not _is_in_its_loop(context):
        return []
    moved_us = max(int(waits.progress_us[ranks].max()), snapshot.rhythm.moved_us)
    paused_us = int(context.exits.observed_us[ranks].min()) - moved_us
    pauses = expect_pauses(context, ranks, np.full(len(ranks), paused_us))
    usual_gap_us = snapshot.rhythm.usual_gap_us
    after_us = max(context.limits.hang_after_us, _TIMES_THE_USUAL_GAP * usual_gap_us)
    if paused_us < after_us:
        return []
    culprits, working = listed(ranks), context.working & ranks
    # One rank's span or usual pause explains the rest, which may be waiting for its file.
    pauses = pauses.shared_by_all()
    limit_us = max(_TIMES_UNTIL_STALL * context.limits.hang_after_us, after_us)
    limit_us = int(pauses.declared_us[0]) or max(limit_us, int(pauses.allowed_us[0]))
    is_busy = bool(working.any()) or paused_us < limit_us
    example = int(np.argmax(working)) if working.any() else culprits[0]
    activity = snapshot.heartbeats["work" if working.any() else "activity"][example]
    summary = (
        f"no rank has communicated for {wording.duration(paused_us)}, and "
        f"{evidence.doing(snapshot, example, activity)}"
    )
    expectation, details = describe_pause(context, pauses, culprits, paused_us, is_busy=is_busy)
    if working.any():
        advice = "Ranks use their CPUs or do I/O, as in an evaluation or a checkpoint."
    elif is_busy:
        advice = f"All ranks are idle. This is a stall once it lasts {wording.duration(limit_us)}."
    else:
        advice = f"{_SHARED_ADVICE} {advice_from_stack(snapshot, example)}".strip()
    waiting, hops = waits.behind()
    finding = hang_finding(
        context,
        "busy" if is_busy else "stall",
        culprits,
        summary,
        expectation + advice,
        waiting=waiting,
        hops=hops,
        stuck_us=paused_us,
        halts=not is_busy,
        details=details,
    )
    return [finding]


def _is_in_its_loop(context: Context) -> bool:
    """Whether training has begun and not ended, all of it is seen, and no other rule applies."""
    snapshot, waits, exits = context.snapshot, context.waits, context.exits
    if snapshot.heartbeats["step"].max() < _MIN_STEPS and not snapshot.rhythm.loops:
        return False
    if context.has_root_cause or context.is_undecided or snapshot.behind or context.has_long_wait:
        return False
    in_a_group = mask_of(snapshot.groups.slot_rank[~snapshot.frontier.destroyed], waits.size)
    is_ending = exits.ended_well | exits.abnormal | exits.exited | ~in_a_group
    is_unseen = exits.silent | waits.incomplete | waits.is_stale
    has_stuck_device = (
        context.device_still_us >= context.limits.hang_after_us // 2
    ) & ~context.working
    excluded = (is_ending | is_unseen | has_stuck_device) & exits.reported
    return bool(exits.reported.any() and not excluded.any())


RULE = Rule("stall", "hang", find_job_stall)
