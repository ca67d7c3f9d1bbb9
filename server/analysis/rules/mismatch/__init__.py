"""`mismatch`: ranks make different calls at one place in a group's sequence.

Every collective is compared across its members, finished or not: its operation, element count,
dtype, reduction, root, order of dimensions and splits.
So is a send with its receive, the members of each new group, and the
order of calls with equal arguments. The culprits are the minority, or all sides in a tie. It halts
the job if ranks hang or crash in it.
"""

from dataclasses import replace

from rankwatch.matching.arrays import listed
from rankwatch.server.analysis import evidence
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule
from rankwatch.server.analysis.rules.mismatch.calls import conflicts_of_calls, conflicts_of_members
from rankwatch.server.analysis.rules.mismatch.conflicts import Conflict, merge
from rankwatch.server.analysis.rules.mismatch.messages import conflicts_of_messages
from rankwatch.server.analysis.rules.mismatch.order import conflicts_of_order
from rankwatch.server.analysis.rules.mismatch.splits import conflicts_of_splits


def find_mismatches(context: Context) -> list[Finding]:
    conflicts = (
        conflicts_of_members(context) + conflicts_of_calls(context) + conflicts_of_messages(context)
    )
    conflicts += conflicts_of_splits(context)
    conflicts = merge(conflicts + conflicts_of_order(context, conflicts))
    for conflict in conflicts:
        context.explained |= conflict.ops
    context.blamed |= context.waits.laggards_in(context.explained)
    return [_conclude(context, conflict) for conflict in conflicts]


def merge_repeated(findings: list[Finding]) -> list[Finding]:
    """Joins two mismatches of one extra call: the rank goes on, and hangs only in its last."""
    mismatches = [each for each in findings if each.kind == "mismatch"]
    if len(mismatches) < 2 or mismatches[0].halts:
        return findings
    first, last = mismatches[0], mismatches[-1]
    if not mismatches[-1].halts or first.group != last.group or first.culprits != last.culprits:
        return findings
    merged = replace(
        first,
        halts=True,
        waiting=last.waiting,
        advice=f"{first.advice} {last.summary}",
        evidence=last.evidence | {"calls": first.evidence["calls"]},
    )
    return [
        merged,
        *(each for each in findings if each not in (mismatches[0], mismatches[-1])),
    ]


def _conclude(context: Context, conflict: Conflict) -> Finding:
    finding, waits = replace(conflict.finding, began_us=conflict.at_us or None), context.waits
    if not conflict.halts:
        advice = f"The job went on, so its results since then may be wrong. {finding.advice}"
        ranks = evidence.describe_ranks(context.snapshot, finding.culprits)
        details = finding.evidence | {"ranks": ranks}
        return replace(finding, halts=False, advice=advice, evidence=details)
    context.has_root_cause = True
    held = waits.laggards_in(conflict.ops)
    waiting, hops = waits.behind(held, conflict.ops)
    waiting |= held
    waiting[finding.culprits] = False
    stuck_us = int((waits.until_us - waits.since_us)[conflict.ops].max(initial=0))
    # The chain leaves out the mismatch itself, whose members are not in one call.
    details = evidence.of_hang(waits, finding.culprits, waiting, hops, stuck_us, nearest_hops=1)
    if conflict.ops.any() and not finding.began_us:
        finding = replace(finding, began_us=int(waits.since_us[conflict.ops].min()))
    return replace(finding, waiting=listed(waiting), evidence=finding.evidence | details)


RULE = Rule("mismatch", "error", find_mismatches)
