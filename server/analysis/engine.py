"""Runs the rules in order of precedence: a snapshot and a time go in, findings come out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import NEVER
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Op, State
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding, Limits, Status
from rankwatch.server.analysis.hardware_evidence import with_hardware
from rankwatch.server.analysis.notes import limits_of_the_data, unseen_ranks
from rankwatch.server.analysis.rules import RULES, category_of
from rankwatch.server.analysis.rules.mismatch import merge_repeated
from rankwatch.server.analysis.state.pauses import Pause
from rankwatch.server.analysis.state.snapshot import Snapshot


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # the root cause first
    trends: list[Finding]  # as their rules gave them
    quiet_status: Status  # what the job's status is, leaving the findings aside
    note: str  # what the data cannot show
    is_failing: bool  # a rank has ended badly, so what hung it can no longer recover
    has_timed_out: bool  # the framework has given up on an operation
    ended: bool
    silent: Column  # by rank
    pauses: list[Pause]
    progress_us: Column  # by rank
    context: Context
    ended_pauses: Sequence[Pause] = ()  # since the last diagnosis; `PauseHistory` finds them

    @property
    def may_be_in_trouble(self) -> bool:
        """Whether a finding that halts the job is there, or may soon be."""
        context = self.context
        return context.has_root_cause or context.is_undecided or context.has_long_wait

    @property
    def was_stopped(self) -> bool:
        """Whether the job has ended badly, and no finding says why: it was stopped from outside."""
        return self.quiet_status == "failed" and not any(each.halts for each in self.findings)

    @property
    def status(self) -> Status:
        return self.status_with(self.findings)

    def status_with(self, findings: list[Finding]) -> Status:
        if any(finding.halts for finding in findings):
            died = any(finding.kind == "dead_rank" for finding in findings)
            return "failed" if died or self.is_failing or self.ended else "hung"
        is_running = self.quiet_status in ("healthy", "starting")
        return "degraded" if findings and is_running else self.quiet_status


def analyze(
    snapshot: Snapshot, now_us: int, limits: Limits, trends: list[Finding] | None = None
) -> Diagnosis:
    """`trends` are those of a recent diagnosis. If they are given, their rules do not run."""
    context = Context(snapshot, now_us, limits)
    rules = [rule for rule in RULES if trends is None or rule.category != "trend"]
    found = [finding for rule in rules for finding in context.run(rule.find)] + (trends or [])
    trends = [finding for finding in found if category_of(finding.kind) == "trend"]
    found = [with_hardware(snapshot, finding) for finding in merge_repeated(found)]
    findings = sorted(found, key=lambda finding: not finding.halts)
    ended = context.all_exited and not snapshot.behind
    return Diagnosis(
        findings=findings,
        trends=trends,
        quiet_status=_quiet_status(context, ended),
        note=" ".join(context.notes + limits_of_the_data(context, findings)),
        is_failing=bool(
            context.exits.abnormal.any()
            or (context.exits.ended_well.any() and context.exits.failure_us < NEVER)
        ),
        has_timed_out=bool(context.exits.timed_out.any()),
        ended=ended and not context.is_undecided,
        silent=context.exits.silent,
        pauses=context.pauses,
        progress_us=context.waits.progress_us,
        context=context,
    )


def _quiet_status(context: Context, ended: bool) -> Status:
    snapshot, exits = context.snapshot, context.exits
    if context.is_undecided:
        return "unknown"
    if ended:
        return "failed" if exits.abnormal.any() else "finished"
    if exits.silent.any() or exits.abnormal.any():
        return "unknown"
    events = snapshot.open
    connecting = np.isin(events["op"], (Op.RENDEZVOUS, Op.CREATE_GROUP)) & (
        events["state"] != State.FAILED
    )
    has_communicated = (snapshot.frontier.entered > 0).any() or len(snapshot.frontier.peer_lanes)
    is_building = context.waits.is_first_use.any() and not (snapshot.frontier.finished > 0).any()
    is_building = is_building and not snapshot.frontier.peer_lanes["finished"].any()
    if not exits.reported.any() or (not has_communicated and connecting.any()) or is_building:
        return "starting"
    is_blind = context.waits.incomplete[exits.reported].all() or unseen_ranks(context).any()
    return "unknown" if is_blind else "healthy"
