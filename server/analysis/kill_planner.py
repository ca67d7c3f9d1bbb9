"""Times the hang of a job that has asked to be killed, and gives its agents their orders.

Its timer is kept in memory only, so a restart or a takeover of the server starts the wait again.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankwatch.matching.arrays import NEVER, mask_of
from rankwatch.protocol.kill_order import ORDER_LIFETIME_US, KillOrder, Step
from rankwatch.protocol.metadata import HostKill, Process
from rankwatch.protocol.names import storable
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.engine import Diagnosis
from rankwatch.server.analysis.findings import Record, Verdict
from rankwatch.server.analysis.kill_conditions import is_surely_stuck, positions_of
from rankwatch.server.analysis.lifecycle import FindingHistory

_LONGEST_PREPARATION_US = 30_000_000
_LONGEST_FINISH_US = 60_000_000
_MAX_REASON_CHARS = 500


@dataclass
class _Hang:
    """A stretch of time in which one finding was open and no rank moved."""

    finding_id: int
    positions: Column
    since_us: int
    preparing_since_us: int = 0
    is_prepared: bool = False


class KillPlanner:
    def __init__(self, history: FindingHistory) -> None:
        self._history = history
        self._kill_after_s: dict[int, float] = {}  # by rank, of those that asked
        self._hosts: dict[int, HostKill] = {}
        self._kill: dict[str, Any] | None = None  # the evidence, until `_hosts` changes
        self._first_kill: HostKill | None = None
        self._hang: _Hang | None = None
        self._awaited_until_us = 0  # until then, a host may still obey the last order to kill
        self._last = Verdict(status="unknown", records=[])

    def observe(self, entry: Process | HostKill) -> None:
        if isinstance(entry, HostKill):
            self._hosts[entry.rank], self._kill = entry, None
            self._first_kill = self._first_kill or (entry if entry.killed_us else None)
        elif entry.kill_after_s:
            self._kill_after_s[entry.rank] = entry.kill_after_s

    def advance(self, diagnosis: Diagnosis, now_us: int) -> Verdict:
        """Advances the findings, and returns the verdict with the order that holds now."""
        if self._first_kill is not None:
            return self._after_kill(diagnosis, self._first_kill, now_us)
        context, hang = diagnosis.context, self._hang
        # A killed rank's peers may report their errors before its host reports the kill.
        may_be_killed = now_us < self._awaited_until_us and context.exits.failure_us < NEVER
        if may_be_killed and not (hang and np.array_equal(hang.positions, positions_of(context))):
            return self._last
        verdict = self._last = self._history.advance(diagnosis, now_us)
        if not self._kill_after_s:
            return verdict
        cause = _cause_in(verdict)
        if cause and is_surely_stuck(context, diagnosis.findings) and self._all_asked(context):
            return replace(verdict, kill_order=self._order(context, cause, now_us))
        self._hang = None
        return verdict

    def _all_asked(self, context: Context) -> bool:
        joined = context.snapshot.heartbeats["joined"] != 0
        return bool(mask_of(list(self._kill_after_s), len(joined))[joined].all())

    def _order(self, context: Context, cause: Record, now_us: int) -> KillOrder | None:
        hang, positions = self._hang, positions_of(context)
        if not (hang and hang.finding_id == cause.id and np.array_equal(hang.positions, positions)):
            hang = self._hang = _Hang(cause.id, positions, now_us)
        # The hang has lasted only as long as the oldest report shows.
        seen_us = int(
            context.snapshot.taken_us[context.exits.reported & ~context.exits.exited].min()
        )
        expires_us = seen_us + ORDER_LIFETIME_US
        if seen_us - hang.since_us < self._after_s * 1e6 or now_us >= expires_us:
            return None
        hang.preparing_since_us = hang.preparing_since_us or now_us
        is_late = seen_us - hang.preparing_since_us >= _LONGEST_PREPARATION_US
        hang.is_prepared = hang.is_prepared or is_late or self._are_hosts_ready(context, hang)
        if hang.is_prepared:
            self._awaited_until_us = expires_us
        step: Step = "kill" if hang.is_prepared else "prepare"
        return KillOrder(hang.since_us, step, _reason(cause), expires_us)

    @property
    def _after_s(self) -> float:
        """If ranks differ, the longest."""
        return max(self._kill_after_s.values(), default=0.0)

    def _are_hosts_ready(self, context: Context, hang: _Hang) -> bool:
        snapshot = context.snapshot
        ready = [rank for rank, each in self._hosts.items() if each.order == hang.since_us]
        needed = (snapshot.heartbeats["joined"] != 0) & ~context.exits.exited
        are_ready = np.isin(snapshot.host[needed], snapshot.host[ready])
        return bool(are_ready.all()) and not snapshot.behind

    def _after_kill(self, diagnosis: Diagnosis, first: HostKill, now_us: int) -> Verdict:
        context = diagnosis.context
        if self._kill is None:
            hosts = [each for each in self._hosts.values() if each.order == first.order]
            self._kill = {
                "at_us": first.killed_us + int(context.snapshot.offset_us[first.rank]),
                "after_s": self._after_s,
                "ranks": sorted(rank for each in hosts for rank in each.killed),
                "stacks": sum(each.stacks for each in hosts),
                "dumps": sum(each.dumps for each in hosts),
            }
        verdict = self._history.end_by_kill(diagnosis, self._kill, now_us)
        if context.all_exited or now_us - self._kill["at_us"] > _LONGEST_FINISH_US:
            return verdict
        order = KillOrder(first.order, "finish", "", now_us + ORDER_LIFETIME_US)
        return replace(verdict, kill_order=order)


def _cause_in(verdict: Verdict) -> Record | None:
    return next((each for each in verdict.records[:1] if each.open and each.finding.halts), None)


def _reason(cause: Record) -> str:
    return storable(f"{cause.finding.kind}: {cause.finding.summary}", _MAX_REASON_CHARS)
