"""Gives the verdict for a job's files, by those of the live rules that need no clock."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import greatest_by, listed
from rankwatch.matching.lateness import SYMMETRIC_OPS
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import LaneFlag, LaneKind, State
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding, Record, Status, Verdict
from rankwatch.server.analysis.offline.entry_times import EntryTimes
from rankwatch.server.analysis.offline.input import (
    RUN_AHEAD,
    OfflineInput,
    RankEvidence,
    snapshot_of,
    view,
)
from rankwatch.server.analysis.offline.root_cause import RootCauseSearch
from rankwatch.server.analysis.offline.undecided import open_question, undecided_finding
from rankwatch.server.analysis.rules.dead_rank import find_dead_ranks
from rankwatch.server.analysis.rules.mismatch import find_mismatches
from rankwatch.server.analysis.rules.straggler import find_stragglers


def analyze_offline(job: OfflineInput) -> Verdict:
    passed: dict[int, int] = {}
    entry_times = EntryTimes(job)
    snapshot = snapshot_of(job, _noting_progress(entry_times.events(), passed))
    context = view(snapshot, np.ones(len(snapshot.open), bool))
    notes = entry_times.notes()
    outdated = _outdated(job, passed)

    findings = find_mismatches(context)
    context.has_root_cause = any(finding.halts for finding in findings)
    if not outdated.any():
        findings += find_dead_ranks(context)
    waits = len(snapshot.open) or context.exits.victim.any()
    waits = waits or (job.rank_evidence > RankEvidence.WHOLE).any()
    if not any(finding.halts for finding in findings):
        if outdated.any():
            notes.append(
                f"The record of {wording.ranks_phrase(listed(outdated))} ends before collectives "
                "that the others completed, so it is older than theirs, or incomplete, and the "
                "files cannot show who waits for whom."
            )
        elif waits and (finding := RootCauseSearch(job, snapshot, context).find_cause()):
            findings.append(finding)
        elif waits:
            notes.append(wording.sentence(open_question(job, context)))
    is_over = job.waited_us or context.exits.abnormal.any()
    if waits and is_over and not any(finding.halts for finding in findings):
        # A mismatch in the very call that failed is the cause, although nobody waits any more.
        failed = set(snapshot.open["seq"].tolist())
        findings = [replace(each, halts=each.seq in failed) for each in findings]
        if not any(finding.halts for finding in findings):
            findings.append(undecided_finding(job, context))
        notes = entry_times.notes()
    findings += find_stragglers(context)
    findings.sort(key=lambda finding: not finding.halts)
    records = [  # files need not have times, so a finding is dated at their end
        Record(id=id_, finding=replace(finding, began_us=None), opened_us=job.end_us)
        for id_, finding in enumerate(findings, 1)
    ]
    status = _status(job, context, findings, undecided=bool(waits or outdated.any()))
    return Verdict(status=status, records=records, note=" ".join(notes), ended=True)


def _noting_progress(events: Iterator[Table], passed: dict[int, int]) -> Iterator[Table]:
    """Passes the events on, and records in `passed` each group's last all-member collective."""
    for table in events:
        whole = np.isin(table["op"], SYMMETRIC_OPS) & (table["state"] == State.COMPLETED)
        groups, index = np.unique(table["group"][whole], return_inverse=True)
        latest = np.zeros(len(groups), np.int64)
        np.maximum.at(latest, index, table["seq"][whole])
        for group, seq in zip(groups.tolist(), latest.tolist(), strict=True):
            passed[group] = max(passed.get(group, 0), seq)
        yield table


def _outdated(job: OfflineInput, passed: dict[int, int]) -> Column:
    """The ranks that must have gone on after their files were written."""
    lanes = job.lanes.compress(job.lanes["kind"] == LaneKind.COLLECTIVE)
    needed = np.array([passed.get(group, 0) for group in lanes["group"].tolist()], np.int64)
    # Where someone waits, a count far beyond what a member entered says the same.
    groups, group = np.unique(lanes["group"], return_inverse=True)
    furthest = greatest_by(group, lanes["finished"], len(groups))[group] - RUN_AHEAD
    needed = np.maximum(needed, furthest * np.isin(lanes["group"], job.open["group"]))
    outdated = np.zeros(job.world_size, bool)
    outdated[lanes["rank"][lanes["entered"] < needed]] = True
    return outdated


def _status(
    job: OfflineInput, context: Context, findings: list[Finding], *, undecided: bool
) -> Status:
    if context.exits.abnormal.any() or (job.rank_evidence == RankEvidence.DEAD).any():
        return "failed"
    if any(finding.halts for finding in findings):
        return "hung"
    if undecided:
        return "hung" if job.waited_us else "unknown"
    if findings:
        return "degraded"
    lanes = job.lanes.compress(job.lanes["kind"] == LaneKind.COLLECTIVE)
    if len(lanes) and (lanes["flags"] & LaneFlag.DESTROYED).all():
        return "finished"
    communicated = len(job.last) or lanes["entered"].any()
    return "healthy" if job.shows_health and communicated else "unknown"
