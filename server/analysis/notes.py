"""Words the health document's note: what the data cannot show, with each cause and count."""

from collections import defaultdict

import numpy as np

from rankwatch.matching.arrays import NEVER, listed
from rankwatch.protocol.metadata import Loss
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.state.exits import is_unexplained

_MAX_CAUSES = 16


def unseen_ranks(context: Context) -> Column:
    """The ranks that may hang unseen: they show no progress, and some of their state is missing."""
    exits, waits = context.exits, context.waits
    quiet = exits.observed_us - waits.progress_us >= context.limits.hang_after_us
    unseen: Column = (waits.is_stale | waits.incomplete) & quiet & ~exits.exited & ~exits.ended_well
    return unseen


def _of_losses(losses: list[Loss]) -> list[str]:
    by_cause: dict[str, list[Loss]] = defaultdict(list)
    for loss in losses:
        if loss.count > 0:
            by_cause[loss.cause].append(loss)
    return [
        wording.sentence(
            f"{(each[-1].detail or cause or 'something was lost').rstrip('.')} "
            f"({sum(one.count for one in each):,} on "
            f"{wording.ranks_phrase(sorted(one.rank for one in each))})"
        )
        for cause, each in sorted(by_cause.items())[:_MAX_CAUSES]
    ]


def limits_of_the_data(context: Context, findings: list[Finding]) -> list[str]:
    snapshot, exits = context.snapshot, context.exits
    notes = []
    if context.is_undecided and not context.notes:
        notes.append("Something is wrong, and the next reports will show what.")
    elif exits.abnormal.any() and not any(finding.halts for finding in findings):
        first = int(np.argmin(np.where(exits.abnormal, exits.ended_us, NEVER)))
        notes.append(
            "No rank is to blame for the end: the job seems to have been stopped from outside, "
            f"rank {first} first."
        )
    if not findings and (
        lost := [rank for rank, each in snapshot.endings.items() if is_unexplained(each)]
    ):
        notes.append(f"The exit status of {wording.ranks_phrase(sorted(lost))} is unknown.")
    if (blind := snapshot.heartbeats["incomplete"] != 0).any():
        notes.append(
            f"Not every operation of {wording.ranks_phrase(listed(blind))} is recorded, "
            "so a hang there can be missed."
        )
    if (unread := unseen_ranks(context) & context.waits.is_stale).any():
        notes.append(
            f"The device of {wording.ranks_phrase(listed(unread))} is not being read, as when a "
            "call holds the GIL or the driver's lock, so a hang there can be missed."
        )
    if not exits.reported.all() and (snapshot.frontier.finished > 0).any():
        notes.append(
            wording.sentence(
                f"{wording.subject(np.flatnonzero(~exits.reported), 'does', 'do')} not report"
            )
        )
    if snapshot.uncompared:
        notes.append(
            f"{snapshot.uncompared:,} operations were not compared across ranks, because some of "
            "their members reported too late or not at all."
        )
    if snapshot.ignored_groups:
        notes.append(
            f"{snapshot.ignored_groups:,} groups are beyond what one job may have, so a hang in "
            "them can be missed."
        )
    if snapshot.ignored_sites:
        notes.append(f"{snapshot.ignored_sites:,} call sites are beyond what a finding can name.")
    return notes + _of_losses(list(snapshot.losses.values()))
