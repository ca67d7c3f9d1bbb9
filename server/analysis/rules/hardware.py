"""`hardware`: a device or a link that the job uses is failing or throttled.

Each host has one finding, and its culprits are the ranks that use the device. A broken GPU stays
reported; anything else closes when it is over. None is opened for what a finding that halts the job
already carries.
"""

from typing import Any

from rankwatch.server.analysis import hardware_evidence
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule
from rankwatch.server.analysis.state.hardware_log import KnownEvent

_MAX_FINDINGS = 8  # further hosts share the last, so that a failed switch is not a flood of alerts
_MAX_ENTRIES = 256


def find_failing_devices(context: Context) -> list[Finding]:
    snapshot = context.snapshot
    by_host: dict[int, list[KnownEvent]] = {}  # in the order in which they came
    for known in snapshot.hardware.of_devices.values():
        if _is_due(context, known) and hardware_evidence.is_current(snapshot, known):
            by_host.setdefault(snapshot.host[known.event.rank], []).append(known)
    hosts = list(by_host.values())
    parts = [[each] for each in hosts[: _MAX_FINDINGS - 1]] + [hosts[_MAX_FINDINGS - 1 :]]
    return [_finding(context, part) for part in parts if part]


def _is_due(context: Context, known: KnownEvent) -> bool:
    snapshot, event, after_s = context.snapshot, known.event, known.meaning.warns_after_s
    if after_s is None or not snapshot.taken_us[event.rank]:
        return False
    age_us = snapshot.taken_us[event.rank] - snapshot.offset_us[event.rank] - event.first_us
    return bool(age_us >= after_s * 1e6)


def _finding(context: Context, hosts: list[list[KnownEvent]]) -> Finding:
    snapshot = context.snapshot
    events = hardware_evidence.most_telling_first(each for host in hosts for each in host)
    entries = [hardware_evidence.describe(snapshot, each) for each in events[:_MAX_ENTRIES]]
    summary, first = entries[0]["summary"], events[0].event
    if len(hosts) > 1:
        summary += f" In all, {len(hosts):,} further hosts have faults."
    elif (devices := len({each.event.device for each in events})) > 1:
        summary += f" In all, {devices} devices of that host have faults."
    return Finding(
        kind="hardware",
        halts=False,
        culprits=sorted({rank for each in events for rank in each.event.ranks}),
        summary=summary,
        advice=events[0].meaning.advice,
        evidence={"hardware": entries},
        began_us=first.first_us + int(snapshot.offset_us[first.rank]),
    )


def _hosts_of(finding: Finding) -> set[Any]:
    return {entry["host"] for entry in finding.evidence["hardware"]}


RULE = Rule(
    "hardware",
    "trend",
    find_failing_devices,
    is_same=lambda old, new: not _hosts_of(old).isdisjoint(_hosts_of(new)),
)
