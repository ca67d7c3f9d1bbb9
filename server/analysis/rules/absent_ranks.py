"""Finds the living ranks at the ends of the wait chains, and words a finding that blames them.

The rules `stall`, `busy`, `startup` and `silent` share this, and each takes some of those ranks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwatch.matching.arrays import greatest_by, listed, mask_of
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context, overdue
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import hang_finding
from rankwatch.server.analysis.rules.expected_pauses import ExpectedPauses, expect_pauses


@dataclass(frozen=True)
class AbsentRanks:
    """Masks and durations, by rank."""

    stalled: Column
    busy: Column
    not_connected: Column
    unheard: Column
    pauses: ExpectedPauses
    awaited_us: Column
    awaited_at_startup_us: Column


def find_absent_ranks(context: Context) -> AbsentRanks:
    """Sorts the awaited ranks that wait for nobody by what they do, once they are overdue."""
    snapshot, waits, exits = context.snapshot, context.waits, context.exits
    size = snapshot.world_size
    rank, op = waits.missing_rank, waits.missing_op
    root = ~waits.blocked & ~context.blamed & ~exits.victim & ~exits.dead
    root |= waits.has_queue & ~waits.blocked & ~context.blamed & ~exits.dead  # though it timed out
    root |= (waits.progress_us == 0) & ~waits.blocked & ~context.blamed  # it came after the timeout
    unheard = exits.silent | ~exits.reported
    waited_us = (waits.until_us - waits.since_us)[op]
    missing_us = np.where(unheard[rank], waited_us, waits.missing_us)
    # NCCL's ranks may not meet before their first call. One that is not in the job yet is late.
    in_rendezvous = mask_of(snapshot.open["rank"][snapshot.open["op"] == Op.RENDEZVOUS], size)
    outside = (snapshot.heartbeats["joined"] == 0) | in_rendezvous
    starting = waits.is_connecting[op] | (waits.is_first_use[op] & outside[rank])
    # Ranks that the launcher stopped inside a rendezvous will wait no longer.
    abandoned = mask_of(waits.row_op[exits.abnormal[waits.row_rank]], waits.ops.count)
    never_came = starting & ~exits.reported[rank] & abandoned[op] & (not context.has_root_cause)
    if never_came.any() and context.has_settled(exits.failure_us):
        missing_us = np.where(
            never_came, np.maximum(missing_us, context.startup_after_us), missing_us
        )
    hang_us = greatest_by(rank[~starting], missing_us[~starting], size)
    startup_us = greatest_by(rank[starting], missing_us[starting], size)
    lagging = np.flatnonzero(waits.lag_op >= 0)
    hang_us[lagging] = np.maximum(hang_us[lagging], waits.still_us[waits.lag_op[lagging]])
    # An awaited rank's device counts from when it got its work, however long the others waited.
    on_device = (hang_us >= 0) & (context.device_still_us > 0) & ~context.working
    if not context.timed_out:
        hang_us = np.where(on_device, context.device_still_us, hang_us)
    after_us = context.limits.hang_after_us if context.has_root_cause else context.hang_after_us

    if (pending := root & _may_yet_report(context)).any():
        is_overdue = (hang_us >= after_us) | (startup_us >= context.startup_after_us)
        context.is_undecided |= bool((pending & is_overdue).any())
        root &= ~pending
    absent = overdue(root, hang_us, after_us)
    if (unclear := absent & waits.incomplete & ~unheard).any():
        context.notes.append(
            f"Other ranks wait for {wording.ranks_phrase(listed(unclear))}, whose operations are "
            "not all recorded, so the cause cannot be told."
        )
        context.is_undecided = True
    absent &= ~unclear
    pauses = expect_pauses(context, root & ~unheard & (waits.lag_op < 0), hang_us)
    # A host spins while it waits for its device, so there its CPU shows nothing.
    working = context.working & ~waits.has_queue & (waits.lag_op < 0)
    working &= (hang_us < context.busy_until_us) & (pauses.declared_us == 0)
    may_go_on = working | (hang_us < pauses.allowed_us) & (not context.timed_out)
    heard = absent & ~unheard
    return AbsentRanks(
        stalled=heard & ~may_go_on,
        busy=overdue(heard & may_go_on, hang_us, after_us),
        not_connected=overdue(root & ~absent & ~exits.silent, startup_us, context.startup_after_us),
        unheard=unheard & (absent | overdue(root & exits.silent, startup_us, after_us)),
        pauses=pauses,
        awaited_us=hang_us,
        awaited_at_startup_us=startup_us,
    )


def _may_yet_report(context: Context) -> Column:
    """The ranks whose first report may be on its way, as the server has only just begun to listen.

    A job can hang while its server is away. Its hosts then come back one after another.
    """
    snapshot, exits, limits = context.snapshot, context.exits, context.limits
    listened_us = context.now_us - snapshot.watching_since_us
    is_early = 0 <= listened_us < min(limits.silent_after_us, limits.startup_after_us)
    # A job that is ending may get no later verdict.
    if not (is_early and snapshot.has_clock) or exits.exited.any():
        return np.zeros_like(exits.reported)
    pending: Column = ~exits.reported
    for culprits in snapshot.open_culprits:
        pending[culprits] = False
    return pending


def op_awaiting(context: Context, rank: int) -> int:
    """The op that the rank alone has not finished, else the oldest that waits for it."""
    waits = context.waits
    if waits.lag_op[rank] >= 0:
        return int(waits.lag_op[rank])
    direct = waits.missing_op[waits.missing_rank == rank]
    return int(direct[np.argmin(waits.since_us[direct])])


def blame(
    context: Context,
    kind: str,
    ranks: Column,
    op: int | None,
    doing: str,
    advice: str,
    stuck_us: int,
    *,
    waiting: Column | None = None,
    names_op: bool = False,
    halts: bool = True,
    details: dict[str, Any] | None = None,
) -> Finding:
    """Completes `doing`, which says what the culprits do, with who waits, how long, and where.

    `waiting` overrides the wait graph's answer. `names_op` says that `doing` names the op already.
    """
    waits, culprits = context.waits, listed(ranks)
    behind, hops = waits.behind(ranks)
    waiting = behind if waiting is None else waiting
    summary, waiters = doing, np.flatnonzero(waiting)
    if op is not None and context.device_still_us[culprits[0]]:  # `stuck_us` is the device's
        length = wording.duration(waits.until_us[op] - waits.since_us[op])
    else:
        length = wording.duration(stuck_us)
    if len(waiters) and not context.snapshot.has_clock:
        summary += f", and {wording.subject(waiters, 'was', 'were')} left waiting"
    elif len(waiters) and context.timed_out:
        summary += f", and {wording.ranks_phrase(waiters)} timed out after {length}"
    elif len(waiters):
        summary += f", and {wording.subject(waiters, 'has', 'have')} waited {length}"
    if op is not None and len(waiters) and not names_op:
        has_stack = context.snapshot.has_clock and kind != "startup"  # whose line is given instead
        where, inside = evidence.place_phrase(waits, op, with_site=not has_stack), waits.waiters(op)
        if (hops > 1).any():
            summary += f", directly or not, for {where}"
        elif len(inside) < len(waiters):
            summary += f", {wording.ranks_phrase(inside)} in {where}"
        else:
            summary += f" in {where}"
    if op is not None:
        advice += evidence.first_batch_advice(waits, op)
    return hang_finding(
        context,
        kind,
        culprits,
        summary,
        advice,
        waiting=waiting,
        hops=hops,
        stuck_us=stuck_us,
        op=op,
        halts=halts,
        details=details,
    )
