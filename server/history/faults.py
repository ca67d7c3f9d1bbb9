"""Finds the findings of an attempt that point at a host, and how likely each is by chance."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rankwatch.protocol.names import content_id, parse_ranks, storable
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis.findings import Finding, Record
from rankwatch.server.analysis.hardware import is_hardware_fault, meaning_of
from rankwatch.server.analysis.known_errors import look_up
from rankwatch.server.analysis.wording import sentence
from rankwatch.server.store import Job
from rankwatch.server.store.summaries import HostFault

# A sick host can cause these. The other kinds come from the program, or name no culprit.
_KINDS_OF_HOSTS = ("stall", "dead_rank", "straggler", "silent", "startup", "transport")
_DEATHS_OF_HOSTS = (
    *(f"killed by SIG{name}" for name in ("KILL", "SEGV", "BUS", "ILL", "ABRT")),
    "hit a CUDA error",
    "ended",  # without a word
)
_BLAMES_OF_THE_JOB = ("program", "memory", "setup")
_PORTS = ("infiniband", "ethernet")
_HOSTS_OF_A_SWITCH = 4  # if the ports of so many fail together, the hosts are not the cause
_TOGETHER_US = 60_000_000
_MAX_TEXTS = 3
_MAX_TEXT_CHARS = 300


class Placement:
    """Which host held which ranks."""

    def __init__(self, world_size: int, streams: Sequence[tuple[str, str]]) -> None:
        self.hosts = sorted({host for host, _ in streams})
        self._world_size = world_size
        self._streams = streams

    @cached_property
    def _host_index(self) -> Column:
        """By rank. It is -1 for a rank that never joined."""
        index_of = {host: index for index, host in enumerate(self.hosts)}
        indices = np.full(self._world_size, -1)
        for host, ranks in self._streams:
            for run in parse_ranks(ranks) if ranks else ():
                indices[run.start : run.stop : run.step] = index_of[host]
        return indices

    def host_of(self, ranks: list[int]) -> str | None:
        """The one host that held all of these ranks."""
        indices = np.unique(self._host_index[ranks])
        return self.hosts[indices[0]] if len(indices) == 1 and indices[0] >= 0 else None

    def chance_of(self, culprits: list[int]) -> float:
        """An upper bound on any one host's chance to hold such culprits.

        Programs give the first and the last rank extra work, and schedulers put them on the same
        hosts again and again. So they prove nothing, and the chance is that among the others.
        """
        if not culprits:
            return 1 / len(self.hosts)
        if min(culprits) == 0 or max(culprits) == self._world_size - 1:
            return 1.0
        inner = self._host_index[1:-1]
        if len(culprits) > 1:  # perhaps all of a host's ranks, which the outer hosts cannot give
            inner = inner[~np.isin(inner, self._host_index[[0, -1]])]
        counts = np.bincount(inner[inner >= 0])
        return float(counts.max() / counts.sum()) if len(counts) else 1.0


def find_host_faults(job: Job, placement: Placement, records: Sequence[Record]) -> list[HostFault]:
    """One for each finding and each host that it blames or has hardware evidence of."""
    faults, of_switches = [], _failures_of_switches(records)
    for record in records:
        finding, texts = record.finding, dict[str, list[str]]()
        for host, text in _hardware_evidence(finding, with_ports=record.id not in of_switches):
            texts.setdefault(storable(host, 200), []).append(storable(text, _MAX_TEXT_CHARS))
        # A failing device counts for as long as it fails. Any other fault is over once it began.
        at_us = record.began_us
        if finding.kind == "hardware":
            at_us = record.ended_us or job.updated_us
        faults += [
            HostFault(
                host=host,
                finding_id=record.id,
                kind=finding.kind,
                at_us=at_us,
                hardware=list(dict.fromkeys(own))[:_MAX_TEXTS],
            )
            for host, own in texts.items()
        ]
        if not texts and (blamed := _blamed_host(finding, placement)):
            faults.append(
                HostFault(
                    host=blamed,
                    finding_id=record.id,
                    kind=finding.kind,
                    at_us=at_us,
                    hardware=[],
                    chance=placement.chance_of(finding.culprits),
                    job_key=content_id(job.team, job.name),
                    repeat_keys=_repeat_keys(job, finding),
                )
            )
    return faults


def _failures_of_switches(records: Sequence[Record]) -> set[int]:
    """The ids of the findings around whose start the ports of many hosts failed."""
    by_minute = defaultdict[int, set[str]](set)
    for record in records:
        entries = record.finding.evidence.get("hardware") or ()
        hosts = {each["host"] for each in entries if each["source"] in _PORTS}
        for step in (-1, 0, 1):
            by_minute[record.began_us // _TOGETHER_US + step] |= hosts
    return {
        record.id
        for record in records
        if len(by_minute[record.began_us // _TOGETHER_US]) >= _HOSTS_OF_A_SWITCH
    }


def _hardware_evidence(finding: Finding, *, with_ports: bool) -> Iterator[tuple[str, str]]:
    """Hosts and texts: the agent's entries, and CUDA errors that only hardware causes."""
    for entry in finding.evidence.get("hardware") or ():
        if (
            entry.get("host")
            and is_hardware_fault(entry)
            and (with_ports or entry["source"] not in _PORTS)
        ):
            # Not the kernel's own line, which names the process. Other teams read this.
            yield entry["host"], entry.get("summary") or entry["text"]
    for rank in finding.evidence.get("ranks", ()) if finding.kind == "dead_rank" else ():
        message = _error_message(rank)
        known = look_up(message) if "CUDA error: uncorrectable" in message else None
        if known and known.blame == "hardware" and rank.get("host"):
            yield rank["host"], sentence(known.meaning)


def _blamed_host(finding: Finding, placement: Placement) -> str | None:
    """The one host that the finding points at, unless the program or its limits explain it."""
    evidence = finding.evidence
    if finding.kind not in _KINDS_OF_HOSTS or _is_explained(finding):
        return None
    if finding.kind == "transport":  # the host that all stuck links share
        hosts: list[str] = evidence.get("hosts", [])
        return hosts[0] if len(hosts) == 1 and hosts[0] in placement.hosts else None
    return placement.host_of(finding.culprits) if finding.culprits else None


def _is_explained(finding: Finding) -> bool:
    """Whether the cause is known to be the job's own, or lies outside the host."""
    evidence = finding.evidence
    ranks = evidence.get("ranks") or ()
    return (
        any(rank.get("error") for rank in ranks)
        or (
            finding.kind == "dead_rank"
            and any(r.get("state") not in _DEATHS_OF_HOSTS for r in ranks)
        )
        or any(map(_blames_the_job, evidence.get("hardware") or ()))
        or any(each.get("gc_share", 0) >= 0.5 for each in evidence.get("lateness", ()))
    )


def _blames_the_job(entry: dict[str, Any]) -> bool:
    """Whether an entry tells of a program's Xid, or of a limit that the job has hit."""
    return meaning_of(entry["source"], entry["code"], entry["text"]).blame in _BLAMES_OF_THE_JOB


def _error_message(rank: dict[str, Any]) -> str:
    error = rank.get("error")
    return f"{error['type']}: {error['message']}" if error else ""


def _repeat_keys(job: Job, finding: Finding) -> tuple[int, ...]:
    """Keys for the culprit's rank in this program, which is known by its name and by its line.

    A job that is submitted again gets a new number in its name, and often the same hosts.
    """
    rank = str(finding.culprits[:1])
    ranks = finding.evidence.get("ranks") or [{}]
    site = finding.evidence.get("late_at") or ranks[0].get("site")
    keys = [content_id(rank, "name", re.sub(r"\d+", "", job.name))]
    return (*keys, content_id(rank, "site", site)) if site else tuple(keys)
