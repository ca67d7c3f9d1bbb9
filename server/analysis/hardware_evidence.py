"""Adds to a finding the hardware events that may explain it, and has its advice follow them.

An event must be of a device that the culprit uses, of the time when the trouble began, and able to
cause such a finding. It replaces the advice only if the rank shows no cause of its own.
"""

import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rankwatch.matching.arrays import mask_of
from rankwatch.protocol.metadata import HARDWARE_REFRESH_US
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.hardware import Effect, meaning_of
from rankwatch.server.analysis.known_errors import look_up
from rankwatch.server.analysis.state.exits import error_in_flight, is_unexplained
from rankwatch.server.analysis.state.hardware_log import KnownEvent
from rankwatch.server.analysis.state.snapshot import Snapshot

MAX_ENTRIES = 16
_MAX_CULPRITS = 1024
_LEASE_US = 5 * HARDWARE_REFRESH_US // 2  # an event that was not reported again by then is over
_LEAD_US = 30_000_000  # a rank that went on for longer after an event has survived it
_KILL_US = 10_000_000  # between a kill and the agent's reading of it, or a worker's and the error
_STOPS = Effect.BREAKS | Effect.BLOCKS | Effect.KILLS
# A mismatch, a deadlock and a leak are the program's, whatever its devices do.
_EXPLAINED_BY = {
    **dict.fromkeys(("dead_rank", "stall", "transport", "startup", "shutdown", "silent"), _STOPS),
    **dict.fromkeys(("straggler", "slowdown"), Effect.SLOWS),
    "busy": Effect.SLOWS | Effect.BREAKS,
}
_ALSO = " On what the host reported, which may be unrelated: "
_BLAMES = ("hardware", "memory", "network", "program", "setup", "unknown", "nobody")
_SOURCES = ("xid", "nvml", "infiniband", "ethernet", "cgroup", "kernel")


def is_current(snapshot: Snapshot, known: KnownEvent) -> bool:
    """Whether it still held when its host last reported."""
    event = known.event
    age_us = snapshot.taken_us[event.rank] - snapshot.offset_us[event.rank] - event.last_us
    return not event.is_over and bool(Effect.BREAKS in known.meaning.effect or age_us < _LEASE_US)


def most_telling_first(events: Iterable[KnownEvent]) -> list[KnownEvent]:
    def order(known: KnownEvent) -> tuple[object, ...]:
        event, meaning = known
        only_slows = not meaning.effect & _STOPS
        source = _SOURCES.index(event.source)
        return _BLAMES.index(meaning.blame), only_slows, source, event.first_us, event.key

    return sorted(events, key=order)


def describe(snapshot: Snapshot, known: KnownEvent) -> dict[str, Any]:
    """An entry of `evidence.hardware`."""
    event, meaning = known
    host = snapshot.host_of(event.rank) or "its host"
    clause = meaning.clause.format(device=f"{event.name or event.device} on {host}", host=host)
    is_a_line = event.source in ("xid", "kernel")  # of the kernel's log; NVML's Xids have none
    summary = wording.sentence(clause if is_a_line else f"{clause} ({event.text})")
    return {
        "host": snapshot.host_of(event.rank),
        "device": event.device,
        "source": event.source,
        "code": int(event.code) if event.source == "xid" else event.code,
        "text": event.text if is_a_line and event.text else summary,
        "blame": meaning.blame,
        "ranks": event.ranks,
        "summary": summary,
    }


def identity_of(entry: dict[str, Any]) -> tuple[object, ...]:
    return entry["host"], entry["device"], entry["source"], entry["code"]


def with_hardware(snapshot: Snapshot, finding: Finding) -> Finding:
    """The finding with its hardware evidence. One that has some already gets what is new."""
    effects = _EXPLAINED_BY.get(finding.kind)
    if not snapshot.hardware or effects is None:
        return finding
    involved = _involved_ranks(snapshot, finding)
    if finding.culprits:
        candidates = snapshot.hardware.of_ranks(finding.culprits[:_MAX_CULPRITS])
    else:  # no rank stands out, so the events that are no device's fault are taken from a few
        sample = snapshot.hardware.of_ranks(np.flatnonzero(involved)[:MAX_ENTRIES].tolist())
        devices = snapshot.hardware.of_devices
        candidates = [*devices.values(), *(e for e in sample if e.event.key not in devices)]
    ranks: dict[str, int] = {}  # by event: the first involved rank that it concerns
    events: list[KnownEvent] = []
    for known in most_telling_first(each for each in candidates if each.meaning.effect & effects):
        rank = next((each for each in known.event.ranks if involved[each]), None)
        if rank is not None and _is_timely(snapshot, known, rank, effects):
            ranks[known.event.key] = rank
            events.append(known)
            if len(events) == MAX_ENTRIES:
                break
    if not events or events[0].meaning.blame == "nobody":
        return finding
    is_cause = _is_cause(snapshot, finding, events[0], ranks[events[0].event.key])
    return _rewritten(finding, [describe(snapshot, each) for each in events], is_cause=is_cause)


def _involved_ranks(snapshot: Snapshot, finding: Finding) -> Column:
    if ranks := finding.culprits or finding.waiting:
        return mask_of(np.array(ranks), snapshot.world_size)
    if finding.kind == "silent":
        named = set(finding.evidence["hosts"])
        hosts = [index for index, host in enumerate(snapshot.hosts) if host in named]
        return np.isin(snapshot.host, hosts) & (snapshot.taken_us > 0)
    return np.ones(snapshot.world_size, bool)


def _is_timely(snapshot: Snapshot, known: KnownEvent, rank: int, effects: Effect) -> bool:
    event, meaning = known
    if meaning.effect & effects == Effect.SLOWS:
        return is_current(snapshot, known)
    if event.code == "unresponsive" and event.is_over:  # the driver was only slow
        return False
    if event.code == "oom_kill" and not _was_killed_by(snapshot, known, rank):
        return False  # the cgroup may be that of a whole session, with other programs in it
    ending = snapshot.endings.get(rank)
    if ending and ending.exited_us and event.first_us > ending.exited_us + _KILL_US:
        return False
    progress_us = snapshot.heartbeats["progress_us"][rank] - snapshot.offset_us[rank]
    return bool(event.last_us >= progress_us - _LEAD_US)


def _was_killed_by(snapshot: Snapshot, known: KnownEvent, rank: int) -> bool:
    """Whether the rank, or its DataLoader's worker, was killed at the time of this event."""
    ending = snapshot.endings.get(rank)
    if ending is None:
        return False
    error = error_in_flight(snapshot, rank)
    was_killed = ending.signal == signal.SIGKILL or is_unexplained(ending)
    was_killed = was_killed or bool(error and "signal: Killed" in error.message)
    ended_us = ending.script_ended_us or ending.exited_us
    return (
        was_killed and known.event.first_us - _KILL_US < ended_us < known.event.last_us + _KILL_US
    )


def _is_cause(snapshot: Snapshot, finding: Finding, known: KnownEvent, rank: int) -> bool:
    """Whether the event explains the finding so well that the rule's own advice would mislead."""
    event, meaning = known
    if Effect.KILLS in meaning.effect:
        return finding.kind == "dead_rank" and _was_killed_by(snapshot, known, rank)
    if event.source in ("infiniband", "ethernet"):
        return finding.kind in ("transport", "silent") and Effect.BLOCKS in meaning.effect
    if finding.kind in ("straggler", "slowdown"):
        return meaning.blame == "hardware" and event.code != "nvlink_errors"
    if Effect.BREAKS not in meaning.effect or meaning.blame not in ("hardware", "program"):
        return False
    error = error_in_flight(snapshot, rank)
    said = error and look_up(f"{error.type}: {error.message}")
    if rank in snapshot.device_errors or (error and said and "CUDA" in error.message):
        # A program's Xid only settles an error that CUDA's own message leaves open.
        fault = snapshot.device_errors.get(rank)
        said = look_up(f"CUDA error: {fault.message}") if fault else said
        return meaning.blame == "hardware" or bool(said and said.blame == "unknown")
    is_stopped = snapshot.heartbeats["activity"][rank] == Activity.STOPPED
    return meaning.blame == "hardware" and not is_stopped and (not error or bool(said))


def _rewritten(finding: Finding, entries: list[dict[str, Any]], *, is_cause: bool) -> Finding:
    summary, advice = finding.summary, finding.advice
    if earlier := finding.evidence.get("hardware"):
        summary = summary.replace(f" {earlier[0]['summary']}", "")
        advice = advice.partition(_ALSO)[0]
        known = set(map(identity_of, entries))
        entries = [*entries, *(each for each in earlier if identity_of(each) not in known)]
    first = entries[0]
    own = meaning_of(first["source"], first["code"], first["text"]).advice
    return replace(
        finding,
        summary=f"{summary} {first['summary']}",
        advice=own if is_cause or advice == own else f"{advice}{_ALSO}{own}",
        evidence=finding.evidence | {"hardware": entries[:MAX_ENTRIES]},
    )
