"""Follows findings over time: each is opened once, updated, closed on recovery, and kept."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rankwatch.server.analysis.engine import Diagnosis
from rankwatch.server.analysis.findings import Finding, Record, Verdict
from rankwatch.server.analysis.hardware_evidence import identity_of, with_hardware
from rankwatch.server.analysis.rules import category_of, rule_of
from rankwatch.server.analysis.state.pauses import Pause

_KILLED = "Then rankwatch killed the job."
_NO_HANGS = ("dead_rank", "silent")
_TREND_GRACE_US = 5_000_000  # so that one at the edge of its limit does not open again and again


class FindingHistory:
    def __init__(self, records: Iterable[Record]) -> None:
        self._records = {record.id: record for record in records}
        self._open = {id_: each.finding for id_, each in self._records.items() if each.open}
        self._seen_us: dict[int, int] = {}

    @property
    def silence_found_us(self) -> int:
        """When the open `silent` finding was opened, or 0."""
        silent = (id_ for id_, finding in self._open.items() if finding.kind == "silent")
        return max((self._records[id_].opened_us for id_ in silent), default=0)

    @property
    def open_culprits(self) -> list[list[int]]:
        return [finding.culprits for finding in self._open.values()]

    def advance(self, diagnosis: Diagnosis, now_us: int) -> Verdict:
        """Opens, updates and closes records to match the diagnosis."""
        earlier = dict(self._open)
        frozen = {id_ for id_, finding in earlier.items() if _cannot_recover(finding, diagnosis)}
        for id_, finding in earlier.items():  # its hardware evidence may come after it
            if id_ in frozen or category_of(finding.kind) == "error":
                earlier[id_] = with_hardware(diagnosis.context.snapshot, finding)
        current: dict[int, Finding] = {}
        for finding in diagnosis.findings:
            is_harmless = category_of(finding.kind) == "trend" or not finding.urgency
            if diagnosis.was_stopped and is_harmless:
                continue  # as the only open finding, it would read as the cause
            same = [id_ for id_, old in earlier.items() if _is_same_fault(old, finding)]
            same.sort(key=lambda id_: earlier[id_].kind != finding.kind)
            if not same and _is_carried(finding, [*current.values(), *earlier.values()]):
                continue
            if diagnosis.is_failing and _follows_from_the_end(finding, earlier, frozen, diagnosis):
                if finding.kind == "dead_rank":
                    earlier |= {id_: _with_end(earlier[id_], finding) for id_ in frozen}
                continue
            if same and same[0] in frozen and finding.kind == "silent":
                same = []
            # After a timeout PyTorch writes dumps on every rank, which looks like work.
            was_stall = same and earlier[same[0]].kind == "stall"
            if was_stall and finding.kind == "busy" and diagnosis.has_timed_out:
                finding = earlier[same[0]]
            if same:
                finding = _no_less_urgent(finding, earlier[same[0]])
            id_ = same[0] if same else self._reopen_or_add(finding, now_us)
            finding = _continued(finding, self._records[id_])
            earlier.pop(id_, None)
            frozen.discard(id_)
            current[id_] = finding
            self._seen_us[id_] = now_us
            self._records[id_] = replace(self._records[id_], finding=finding, closed_us=None)
        for id_, finding in earlier.items():
            if id_ in frozen or self._lingers(id_, finding.kind, diagnosis, now_us):
                current[id_] = finding
                self._records[id_] = replace(self._records[id_], finding=finding)
            else:
                finding = _with_reason_for_closing(finding, diagnosis)
                finding = replace(finding, ended_us=finding.ended_us or self._last_seen_us(id_))
                self._records[id_] = replace(self._records[id_], finding=finding, closed_us=now_us)
        self._open = dict(sorted(current.items(), key=lambda item: not item[1].halts))
        self._mark_recovered(diagnosis.ended_pauses)
        return Verdict(
            status=diagnosis.status_with(list(self._open.values())),
            records=self._in_order(),
            note="" if frozen and diagnosis.is_failing else diagnosis.note,
            ended=diagnosis.ended,
        )

    def end_by_kill(self, diagnosis: Diagnosis, kill: dict[str, Any], now_us: int) -> Verdict:
        """Records the kill on its cause. All that ranks do afterwards follows from the kill, so
        no finding opens, changes or closes any more."""
        if not any(each.halts for each in self._open.values()):  # the hang itself was not judged
            causes = [each for each in diagnosis.findings if each.kind != "dead_rank"]
            self.advance(replace(diagnosis, findings=causes), now_us)
        halting = [id_ for id_, each in self._open.items() if each.halts]
        for id_ in halting[:1]:
            cause = self._open[id_]
            summary = cause.summary + f" {_KILLED}" * ("kill" not in cause.evidence)
            cause = replace(cause, summary=summary, evidence=cause.evidence | {"kill": kill})
            self._open[id_], self._records[id_] = cause, replace(self._records[id_], finding=cause)
        context = diagnosis.context
        return Verdict(
            status="failed",
            records=self._in_order(),
            note="" if halting else "rankwatch killed this job after a hang.",
            ended=context.all_exited and not context.snapshot.behind,
        )

    def _in_order(self) -> list[Record]:
        closed = [record for record in self._records.values() if not record.open]
        closed.sort(key=lambda record: -record.id)
        return [self._records[id_] for id_ in self._open] + closed

    def _mark_recovered(self, ended: Sequence[Pause]) -> None:
        """Marks the findings about pauses that have ended, so that later attempts learn them."""
        for id_, record in self._records.items() if ended else ():
            if any(_is_about(record, pause) for pause in ended):
                self._records[id_] = replace(record, finding=_recovered(record.finding))

    def _reopen_or_add(self, finding: Finding, now_us: int) -> int:
        """The id of a newly opened finding. A leak that goes on after a pause keeps its old one."""
        if finding.kind == "leak":
            for record in self._records.values():
                if not record.open and _is_same_fault(record.finding, finding):
                    return record.id
        id_ = max(self._records, default=0) + 1
        self._records[id_] = Record(id=id_, finding=finding, opened_us=now_us)
        return id_

    def _last_seen_us(self, id_: int) -> int | None:
        """When its rule last returned it. After a restart, a hang's evidence tells."""
        record = self._records[id_]
        if id_ in self._seen_us or not (stuck_s := record.finding.evidence.get("stuck_s")):
            return self._seen_us.get(id_)
        return max(record.opened_us, record.began_us + int(stuck_s) * 1_000_000)

    def _lingers(self, id_: int, kind: str, diagnosis: Diagnosis, now_us: int) -> bool:
        """Whether a finding stays open although its rule no longer returns it."""
        if category_of(kind) == "error":
            return True
        if diagnosis.was_stopped or (kind == "leak" and diagnosis.ended):  # all was released
            return False
        if category_of(kind) != "trend":
            return False
        return now_us - self._seen_us.setdefault(id_, now_us) < _TREND_GRACE_US


def _continued(finding: Finding, record: Record) -> Finding:
    """The finding, with what its record already knows. A fault begins only once."""
    carry_over = rule_of(finding.kind).carry_over
    if carry_over and record.finding.kind == finding.kind:
        finding = carry_over(record.finding, finding)
    return replace(finding, began_us=record.began_us)


def _cannot_recover(finding: Finding, diagnosis: Diagnosis) -> bool:
    """Whether the ranks of this hang have died or fallen silent, so that it must stay open."""
    if not _is_wait(finding) or not finding.halts:
        return False
    return diagnosis.is_failing or bool(diagnosis.silent[finding.culprits + finding.waiting].any())


def _is_carried(finding: Finding, others: list[Finding]) -> bool:
    """Whether this is a `hardware` finding that says nothing more than those that halt the job."""
    if finding.kind != "hardware":
        return False
    entries = (
        entry for each in others if each.halts for entry in each.evidence.get("hardware", ())
    )
    return set(map(identity_of, entries)) >= set(map(identity_of, finding.evidence["hardware"]))


def _is_silent_host(finding: Finding) -> bool:
    """Such a finding has its own start, the last report, so it continues no other kind."""
    return finding.kind == "silent" and bool(finding.evidence.get("hosts"))


def _with_reason_for_closing(finding: Finding, diagnosis: Diagnosis) -> Finding:
    """Marks a finding that closes although nobody saw it recover."""
    if category_of(finding.kind) == "no_data":
        return finding
    if diagnosis.is_failing:
        return replace(finding, evidence=finding.evidence | {"cut_short": "the job ended"})
    if diagnosis.silent[finding.culprits + finding.waiting].any():
        return replace(finding, evidence=finding.evidence | {"cut_short": "reports stopped"})
    return finding


def _is_wait(finding: Finding) -> bool:
    return category_of(finding.kind) in ("hang", "pause")


def _follows_from_the_end(
    finding: Finding, earlier: dict[int, Finding], frozen: set[int], diagnosis: Diagnosis
) -> bool:
    """Whether it only comes from a hung job's teardown. A rank's own failure does not."""
    if finding.kind != "dead_rank":
        return bool(frozen) and _is_wait(finding)
    hangs = [each for each in earlier.values() if each.halts and each.kind not in _NO_HANGS]
    blamed = {rank for hang in hangs for rank in hang.culprits}
    # People abort a hung process to get its traceback or its core.
    is_aborted = bool(diagnosis.context.exits.aborted[finding.culprits].all())
    is_aborted &= blamed >= set(finding.culprits)
    return bool(hangs) and (finding.evidence["killed_from_outside"] or is_aborted)


def _with_end(hang: Finding, death: Finding) -> Finding:
    """The hang, with how its first rank was then ended."""
    first = death.evidence["ranks"][0]
    if "ended_by" in hang.evidence:
        return hang
    summary = f"{hang.summary} Then rank {first['rank']} was {first['state']}."
    ended_by = {"rank": first["rank"], "state": first["state"]}
    return replace(hang, summary=summary, evidence=hang.evidence | {"ended_by": ended_by})


def _no_less_urgent(new: Finding, old: Finding) -> Finding:
    """Keeps a finding's urgency from falling, so that no rise of it is announced twice."""
    if new.urgency >= old.urgency:
        return new
    return replace(new, evidence=new.evidence | {"expected": False, "has_halted": old.urgency == 2})


def _is_about(record: Record, pause: Pause) -> bool:
    """Whether the finding closed during this pause of one of its culprits."""
    finding = record.finding
    if "pause" not in finding.evidence or (record.closed_us or 0) <= pause.progress_us:
        return False
    return pause.rank in finding.culprits


def _recovered(finding: Finding) -> Finding:
    pause = finding.evidence["pause"] | {"recovered": True}
    return replace(finding, evidence=finding.evidence | {"pause": pause})


def _is_same_fault(old: Finding, new: Finding) -> bool:
    """Whether the new finding continues the old one, perhaps as another kind."""
    is_trend = "trend" in (category_of(old.kind), category_of(new.kind))
    if old.kind == new.kind:
        if is_same := rule_of(old.kind).is_same:
            return is_same(old, new)
        if is_trend or (old.kind != "mismatch" and not old.culprits):
            return True
    if is_trend or _is_silent_host(old) or _is_silent_host(new):
        return False
    if new.kind == "mismatch" and (old.group, old.seq) == (new.group, new.seq):
        return True
    if (old.kind, new.kind) == ("dead_rank", "startup"):  # the others then failed in the same way
        return not new.culprits
    if old.kind == "mismatch" and new.kind != "mismatch":
        return new.kind == "dead_rank" and old.halts and old.culprits == new.culprits
    # A busy rank that falls asleep, or a stalled one that dies, is still one fault.
    return not set(old.culprits).isdisjoint(new.culprits)
