"""Words the finding of a job that hung or failed, when its files name no culprit."""

import numpy as np

from rankwatch.matching.arrays import listed
from rankwatch.matching.lateness import SYMMETRIC_OPS
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import FIRST_POINT_TO_POINT
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.offline.input import OfflineInput, RankEvidence
from rankwatch.server.analysis.rules.base import hang_finding

_MORE_FILES = (
    "Add the output of every rank, and the hosts' kernel logs. NCCL_DEBUG=INFO gives the job's "
    "size, and TORCH_NCCL_ENABLE_TIMING=1 which devices started. Under `rankwatch run` the wait is "
    "followed to its end."
)
_STAGGERED = (
    "The ranks that are ahead only wait for those behind. A root can run ahead like this when a "
    "link delivers nothing, so check the network of the hosts that are furthest behind, with "
    "NCCL_DEBUG=INFO. It is not certain: ranks that made different calls can look the same."
)


def is_undecided(finding: Finding) -> bool:
    return bool(finding.evidence.get("undecided"))


def open_question(job: OfflineInput, context: Context) -> str:
    """Says who waits where, and why that names no culprit."""
    waits = context.waits
    text = f"{wording.subject(listed(_blocked(job, context)), 'was', 'were')} left waiting"
    if waits.ops.count:
        op = int(np.argmin(waits.since_us))
        text = f"{wording.ranks_phrase(waits.waiters(op))} entered "
        text += evidence.place_phrase(waits, op, with_site=True)
        if len(is_missing := np.sort(waits.missing(op))):
            text += f", with no sign of {wording.ranks_phrase(is_missing)} there"
    if not job.is_stuck and job.waited_us:
        return f"{text}; the files are too incomplete to name a culprit"
    if not job.is_stuck:
        return f"{text}; nothing in the files says that this wait lasted"
    if (job.rank_evidence == RankEvidence.NONE).any():
        return f"{text}; too many ranks left no evidence to name a culprit"
    return (
        f"{text}; the files do not show everyone that was awaited, so the cause may be the "
        "network, or a rank that left no evidence"
    )


def undecided_finding(job: OfflineInput, context: Context) -> Finding:
    waits, blocked = context.waits, _blocked(job, context)
    kind, summary, advice = "stall", open_question(job, context), _MORE_FILES
    op = int(np.argmin(waits.since_us)) if waits.ops.count else None
    if job.waited_us and len(ops := _collectives_of_one_group(context)) > 1:
        op, last = int(ops[0]), int(ops[-1])
        behind, ahead = (wording.ranks_phrase(waits.waiters(each)) for each in (op, last))
        summary = (
            f"the ranks timed out in different collectives: {behind} furthest behind, in "
            f"{evidence.place_phrase(waits, op, with_site=True)}, and {ahead} furthest ahead, in "
            f"{evidence.place_phrase(waits, last)}"
        )
        if blocked.all() and not np.isin(waits.op_code[ops[:-1]], SYMMETRIC_OPS).any():
            kind, advice = "transport", _STAGGERED
            summary += "; none is absent, so the network is the likeliest cause"
        elif blocked.all():
            summary += "; their calls differed, or these numbers are of different groups"
        else:
            summary += f"; there is no timeout of {wording.ranks_phrase(listed(~blocked))}"
    hops = np.zeros(waits.ops.count, np.int64)
    details = {"undecided": True}
    return hang_finding(
        context, kind, [], summary, advice,
        waiting=blocked, hops=hops, stuck_us=0, op=op, details=details,
    )  # fmt: skip


def _blocked(job: OfflineInput, context: Context) -> Column:
    waiting = job.rank_evidence == RankEvidence.WAITING
    blocked: Column = context.waits.blocked | context.exits.victim | waiting
    return blocked


def _collectives_of_one_group(context: Context) -> Column:
    """The open collectives, in the order of their numbers, if all are of one group."""
    waits = context.waits
    ops = np.flatnonzero(waits.op_code < FIRST_POINT_TO_POINT)
    is_one_group = len(set(waits.group[ops].tolist())) == 1
    return ops[np.argsort(waits.seq[ops])] if is_one_group else ops[:0]
