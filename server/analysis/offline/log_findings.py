"""Combines the cause that logs state with the verdict from the ranks' collectives.

Each finding gets `evidence.lines`: the lines that show it, with their files and numbers.
"""

import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from rankwatch.server.analysis import wording
from rankwatch.server.analysis.findings import Finding, Record, Verdict
from rankwatch.server.analysis.known_errors import OWN_EXCEPTION_ADVICE, advice_on
from rankwatch.server.analysis.offline.fingerprints import find_fingerprint_mismatch
from rankwatch.server.analysis.offline.log_cause import CauseSearch, LoggedCause, Strength
from rankwatch.server.analysis.offline.log_evidence import (
    LogEvidence,
    LoggedFailure,
    LogLine,
    short_host,
)
from rankwatch.server.analysis.offline.undecided import is_undecided

_MAX_LINES = 6
_MAX_WAIT_LINES = 2
_MAX_RANKS = 16
_PEER = re.compile(r"(?:from peer|[cC]onnect to) ([\w.:%-]+)<")
_MAY_BE_OLD = (
    " That may be a GPU of this job, but neither a pid nor a time ties the line to this run. "
    "`dmesg -T` and `journalctl -k` print dates."
)
_SYSTEM = ("kernel", "scheduler")
_KINDS = {"network": "transport", "setup": "startup", "rendezvous": "startup", "timeout": "stall"}


def with_log_evidence(verdict: Verdict, log: LogEvidence, end_us: int) -> tuple[Verdict, bool]:
    """Returns the verdict, and whether its first finding is a cause that the logs state."""
    findings = [record.finding for record in verdict.records]
    waits = findings[0] if findings and findings[0].halts else None
    search = CauseSearch(log)
    cause, stated, notes = search.find(), find_fingerprint_mismatch(log), [verdict.note]
    is_alone = not waits and verdict.status == "unknown" and not log.ranks()
    if cause and not stated and _says_more(cause, waits, verdict, is_alone):
        stated = _finding_of(cause, waits, search.victims, log)
    elif waits:
        findings[0] = _with_lines(waits, log)
    if stated:
        findings, notes = [stated, *(each for each in findings if not each.halts)], []
    shown = [line for each in findings for line in each.evidence.get("lines", ())]
    notes += _unused_statements(log, shown, bool(stated))
    records = [Record(id=n, finding=each, opened_us=end_us) for n, each in enumerate(findings, 1)]
    status = "failed" if stated else verdict.status
    note = " ".join(filter(None, notes))
    return replace(verdict, status=status, records=records, note=note), bool(stated)


def _says_more(cause: LoggedCause, waits: Finding | None, verdict: Verdict, is_alone: bool) -> bool:
    strength, first = cause.strength, cause.failures[0]
    if strength == Strength.UNCONFIRMED:
        # Alone, a kernel log is the subject. Beside a job, it may be of another time.
        return first.source == "kernel" and is_alone
    if waits is None and strength == Strength.XID_BY_BUS:
        return any(each.source == "exit" for each in cause.related)
    if waits is None:
        may_be_harmless = first.source == "warning" or not first.is_certain
        return not (may_be_harmless and verdict.status == "finished")
    if waits.kind == "mismatch":
        return strength == Strength.HARDWARE
    if strength == Strength.XID_BY_BUS:
        return not waits.culprits or bool(set(waits.culprits) & set(cause.culprits))
    if strength <= Strength.EXIT_STATUS:
        return strength != Strength.UNPLACED_EXCEPTION or first.is_certain or is_undecided(waits)
    if strength == Strength.RENDEZVOUS:
        return not waits.culprits or waits.kind != "startup"
    # Ranks that the scheduler stops lose each other, which is no wait of their own.
    if strength == Strength.STOP:
        return not waits.evidence.get("stuck_s") and verdict.status == "failed"
    return is_undecided(waits) and not waits.evidence.get("stuck_s")


def _finding_of(
    cause: LoggedCause, waits: Finding | None, victims: set[int], log: LogEvidence
) -> Finding:
    first, culprits = cause.failures[0], cause.culprits
    hosts = {each.rank: each.host for each in log.processes if each.host}
    is_death = cause.strength in (Strength.OUT_OF_MEMORY, Strength.SIGNAL, Strength.EXIT_STATUS)
    if is_death and not culprits and waits and waits.kind in ("stall", "dead_rank"):
        # The log does not say who died, but the others' waits do.
        places = {short_host(hosts.get(rank) or first.host) for rank in waits.culprits}
        culprits = waits.culprits if not first.host or places == {short_host(first.host)} else []
    # The kernel or the scheduler may know why a rank failed.
    reasons = [e for e in cause.related if e.source in _SYSTEM and e.known != first.known]
    reasons = [e for e in reasons if e.blame != "scheduler" and first.source not in _SYSTEM]
    reason = min([first, *reasons], key=lambda each: (each.blame != "hardware", each is first))
    kind = _KINDS.get(first.blame, "dead_rank")
    summary = _summary(cause, reason, culprits, hosts, log)
    waiting = sorted(victims.union(waits.waiting if waits else ()).difference(culprits))
    if waiting and culprits:
        summary += f", and {wording.subject(waiting, 'was', 'were')} left waiting"
        if waits and waits.op and waits.seq:
            summary += f" in {waits.op} #{waits.seq} of group {waits.group}"
    advice = OWN_EXCEPTION_ADVICE if first.error else "Read its output and its host's kernel log."
    advice = reason.known.explanation if reason.known else advice
    if reason.known and (reason.source in _SYSTEM or kind == "startup"):
        advice = reason.known.advice  # the summary has the meaning
    if kind == "dead_rank" and not culprits and cause.strength < Strength.RENDEZVOUS:
        advice += " The logs do not say which rank it was."
    if reason.bus and not reason.is_certain and reason.rank is not None:
        advice += " Only its bus id ties this Xid to the rank, so check that it is of this run."
    told = [first, reason, *cause.failures[1:3], *cause.related]
    timeouts = [log.waits[rank] for rank in waiting if rank in log.waits][:1]
    evidence: dict[str, Any] = {
        "stuck_s": waits.evidence.get("stuck_s") if waits else None,
        "ranks": _describe_ranks(culprits, told + cause.failures, hosts),
        "chain": waits.evidence["chain"] if waits and culprits == waits.culprits != [] else [],
        "stacks": [],
        "blame": reason.blame,
        "lines": _cite([*(each.line for each in told), *timeouts]),
    }
    if not culprits and cause.strength < Strength.STOP:
        evidence["hosts"] = _hosts_of(cause.failures, log)
    if reason.message.startswith("Xid"):
        where = {"host": reason.host or hosts.get(reason.rank), "device": reason.bus}
        code = {"source": "xid", "code": int(reason.message.split()[1]), "text": reason.line.text}
        ranks = [] if reason.rank is None else [reason.rank]
        evidence["hardware"] = [where | code | {"blame": reason.blame, "ranks": ranks}]
    finding = Finding(
        kind=kind,
        culprits=culprits,
        waiting=waiting,
        summary=wording.sentence(summary),
        advice=advice,
        evidence=evidence,
    )
    return replace(finding, group=waits.group, seq=waits.seq, op=waits.op) if waits else finding


def _summary(
    cause: LoggedCause,
    reason: LoggedFailure,
    culprits: list[int],
    hosts: dict[int | None, str],
    log: LogEvidence,
) -> str:
    first = cause.failures[0]
    rank = first.rank if first.rank in culprits or not culprits else culprits[0]
    host = hosts.get(rank) or first.host
    who = _name(first) if rank is None or (first.source == "scheduler" and not culprits) else ""
    who = (who or f"rank {rank}") + f" on {host}" * bool(host)
    meaning = reason.known.meaning if reason.known else ""
    if first.blame == "network":
        places = _hosts_of(cause.failures, log)
        between = f" between {wording.join(places[:4])}" if len(places) > 1 else ""
        return f"the network failed{between}: {who} {_what(first)}"
    if first.source == "scheduler" and first.blame != "memory":
        return meaning + f" ({first.host})" * bool(first.host)
    text = f"{who} {_what(first)}"
    if reason is not first and reason.message.startswith("Xid"):
        text += f" and {_what(reason)}"
    if first.blame in ("setup", "rendezvous"):
        return f"{meaning}: {text}"
    if reason.source in _SYSTEM:
        text += f": {meaning}"
    if cause.strength == Strength.SYMPTOM:
        return f"{text}, which only follows from a fault that these logs do not show"
    if cause.strength == Strength.BARE_EXIT and rank is not None:
        return f"{text}, but the logs do not show whether it was the first to fail"
    return wording.several(culprits, "failed", text) if culprits else text


def _name(failure: LoggedFailure) -> str:
    if failure.local_rank is not None:
        return f"local rank {failure.local_rank}"
    if failure.task is not None:
        return f"task {failure.task}"
    return f"process {failure.pid}" if failure.pid else "a process"


def _what(failure: LoggedFailure) -> str:
    if failure.error:
        return wording.raised(failure.error)
    if failure.source == "warning":
        return f'logged "{wording.first_line(failure.message)}"'
    if failure.source == "ras":
        return "was declared dead by NCCL"
    if failure.message.startswith("Xid"):
        return f"hit {failure.message} on GPU {failure.bus}"
    if failure.signal:
        return f"was killed by {wording.signal_name(failure.signal)}"
    return f"exited with status {failure.code}" if failure.code else "was killed"


def _hosts_of(failures: list[LoggedFailure], log: LogEvidence) -> list[str]:
    """The hosts that complain, and their peers. Hosts that all name each other need no address."""
    own = list(dict.fromkeys(short_host(each.host) for each in failures if each.host))
    addresses = (found[1] for each in failures if (found := _PEER.search(each.message)))
    peers = list(dict.fromkeys(short_host(log.hosts_by_address.get(a, a)) for a in addresses))
    return own if len(own) == len(peers) == 2 else list(dict.fromkeys(own + peers))[:_MAX_RANKS]


def _describe_ranks(
    culprits: list[int], failures: list[LoggedFailure], hosts: dict[int | None, str]
) -> list[dict[str, Any]]:
    described: list[dict[str, Any]] = []
    for rank in culprits[:_MAX_RANKS]:
        own = [each for each in failures if each.rank in (rank, None)] or failures
        own.sort(key=lambda each: each.rank is None and not each.error)
        error = next((each.error for each in own if each.error), None)
        described.append(
            {
                "rank": rank,
                "host": hosts.get(rank) or own[0].host or None,
                "pid": next((each.pid for each in own if each.pid and each.rank == rank), None),
                "state": f"raised {error.type}" if error else _what(own[0]).removeprefix("was "),
                "site": error.site or None if error else None,
                "step": 0,
                "stack": [],
                "stack_source": None,
                "error": asdict(error) if error else None,
            }
        )
    return described


def _with_lines(finding: Finding, log: LogEvidence) -> Finding:
    """Adds the lines of the culprits, and of a few ranks that waited."""
    by_rank = {each.rank: each.line for each in reversed(log.failures) if each.source != "kernel"}
    by_rank |= log.counts.items()
    by_rank |= log.waits.items()
    own = [by_rank[rank] for rank in finding.culprits if rank in by_rank][:_MAX_WAIT_LINES]
    waiting = [by_rank[rank] for rank in finding.waiting if rank in by_rank]
    if not (lines := _cite(own + waiting[:1] + waiting[1:][-1:])):
        return finding
    warning = next((each for each in log.failures if each.source == "warning"), None)
    advice = finding.advice
    if warning and not finding.culprits:
        advice = advice_on(warning.message) or advice
    return replace(finding, advice=advice, evidence=finding.evidence | {"lines": lines})


def _cite(lines: Iterable[LogLine]) -> list[dict[str, Any]]:
    return [asdict(line) for line in list(dict.fromkeys(lines))[:_MAX_LINES]]


def _unused_statements(log: LogEvidence, shown: list[dict[str, Any]], is_stated: bool) -> list[str]:
    """Notes on what the logs state, and no finding has used."""
    notes: dict[str, str] = {}
    for each in log.failures:
        is_statement = each.source == "kernel" or "DUE TO" in each.message
        if is_statement and each.known and each.known.meaning not in notes:
            what = f"{each.message} on GPU {each.bus}, " * each.message.startswith("Xid")
            text = f"{each.line.file}:{each.line.line} also says: {what}{each.known.meaning}."
            text += _MAY_BE_OLD * each.may_be_old
            notes[each.known.meaning] = "" if asdict(each.line) in shown else text
    doubtful = [each for each in log.failures if each.error and not each.is_certain]
    for each in doubtful[-1:] if not is_stated else ():
        what = wording.first_line(each.message)
        notes[""] = (
            f"{each.line.file}:{each.line.line} has an error that may have been caught: {what}."
        )
    return list(filter(None, notes.values()))[:3]
