"""Finds the stretches of an attempt that were lost to hangs, a restart and stragglers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from rankwatch.server.analysis.findings import Record
from rankwatch.server.store import Job
from rankwatch.server.store.earlier_attempts import TEARDOWN_US
from rankwatch.server.store.summaries import Loss

_LONGEST_GAP_US = 600_000_000  # after this, the job was in a queue or waited for a person


def is_restart(job: Job, previous: Job) -> bool:
    """Whether an attempt takes over from one that did not finish."""
    gap_us = job.started_us - previous.updated_us
    if previous.status == "finished" or gap_us < -TEARDOWN_US:
        return False
    if gap_us < 0 and previous.status not in ("failed", "hung"):  # the two ran side by side
        return False
    return job.launch == previous.launch or gap_us <= _LONGEST_GAP_US


def restart_began_us(job: Job, previous: Job) -> int:
    """The end of the attempt before, if the launcher has held the hosts since then."""
    gap_us = job.started_us - previous.updated_us
    held = gap_us < 0 or (job.launch == previous.launch and gap_us <= _LONGEST_GAP_US)
    return min(previous.updated_us, job.updated_us) if held else job.started_us


def find_losses(
    records: Sequence[Record], start_us: int, end_us: int, resumed_us: int | None
) -> list[Loss]:
    """The losses between two times, without overlap. `resumed_us` is the end of a restart.

    Each moment goes to one loss: the earliest hang, else the restart, else the worst straggler.
    """
    hangs = sorted(_hangs(records, end_us), key=lambda loss: loss.start_us)
    restart = [Loss(kind="restart", start_us=start_us, end_us=resumed_us)] if resumed_us else []
    stragglers = sorted(_stragglers(records, end_us), key=lambda loss: -loss.share)
    clipped = [
        replace(each, start_us=max(each.start_us, start_us), end_us=min(each.end_us, end_us))
        for each in (*hangs, *restart, *stragglers)
    ]
    return _without_overlap([each for each in clipped if each.start_us < each.end_us])


def _hangs(records: Sequence[Record], end_us: int) -> Iterator[Loss]:
    for record in records:
        finding = record.finding
        began_us, ended_us = record.began_us, record.ended_us or end_us
        has_halted = finding.evidence.get("has_halted")
        if halted := finding.evidence.get("halted"):  # silence costs only while ranks wait
            began_us = max(began_us, halted["since_us"])
            ended_us = ended_us if finding.halts else min(ended_us, halted["until_us"])
        elif not (finding.halts or (has_halted and (finding.kind == "busy" or not record.open))):
            continue
        if finding.began_us is None:  # schema 1 has only how long it had lasted when last seen
            stuck_us = round((finding.evidence.get("stuck_s") or 0) * 1e6)
            began_us = min(began_us, ended_us - stuck_us)
        # A stalled rank that wakes up is `busy` until the others go on.
        kind = "stall" if finding.kind == "busy" else finding.kind
        yield Loss(kind=kind, start_us=began_us, end_us=ended_us)


def _stragglers(records: Sequence[Record], end_us: int) -> Iterator[Loss]:
    for record in (each for each in records if each.finding.kind == "straggler"):
        evidence = record.finding.evidence
        shares = (each["share"] for each in evidence.get("lateness", ()))
        # Schema 1 has only the share as it was last seen.
        cost = evidence.get("cost") or {
            "mean_share": max(shares, default=0.0),
            "until_us": record.ended_us or end_us,
        }
        yield Loss(
            kind="straggler",
            start_us=record.began_us,
            end_us=cost["until_us"],
            share=cost["mean_share"],
        )


def _without_overlap(losses: list[Loss]) -> list[Loss]:
    """Cuts the losses up, and gives each piece to the first in the list that covers it."""
    by_start = sorted(enumerate(losses), key=lambda item: item[1].start_us, reverse=True)
    edges = sorted({at_us for each in losses for at_us in (each.start_us, each.end_us)})
    covering: dict[int, Loss] = {}
    pieces = []
    for start_us, end_us in pairwise(edges):
        while by_start and by_start[-1][1].start_us <= start_us:
            covering.update([by_start.pop()])
        covering = {place: each for place, each in covering.items() if each.end_us > start_us}
        if covering:
            pieces.append(replace(covering[min(covering)], start_us=start_us, end_us=end_us))
    return pieces
