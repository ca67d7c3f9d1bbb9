"""The input of every rule in one run of the analysis, and what earlier rules have explained."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from rankwatch.matching.arrays import NEVER
from rankwatch.protocol.tables import Column
from rankwatch.protocol.vocabulary import Activity
from rankwatch.server.analysis.findings import SETTLE_US, Finding, Limits
from rankwatch.server.analysis.state.exits import classify_exits
from rankwatch.server.analysis.state.pauses import Pause
from rankwatch.server.analysis.state.snapshot import Snapshot
from rankwatch.server.analysis.state.wait_graph import WaitGraph

_SHORTEST_WORK_MEMORY_US = 1_200_000  # two of the agent's samples
_BUSY_HANG_AFTERS = 60
_Result = TypeVar("_Result")


def overdue(candidates: Column, stuck_us: Column, after_us: int) -> Column:
    """The candidates that are stuck for `after_us`, with those that stopped just after them."""
    if not (candidates & (stuck_us >= after_us)).any():
        return np.zeros_like(candidates)
    mask: Column = candidates & (stuck_us >= max(after_us - SETTLE_US, after_us // 2))
    return mask


class Context:
    """`waits` says who waits for whom, and `exits` how ranks ended. Masks are by rank or by op."""

    def __init__(self, snapshot: Snapshot, now_us: int, limits: Limits) -> None:
        self.snapshot = snapshot
        self.now_us = now_us
        self.limits = limits
        exits = self.exits = classify_exits(snapshot, now_us, limits)
        waits = self.waits = WaitGraph(snapshot, exits)
        self.explained = np.zeros(waits.ops.count, bool)  # ops that a finding accounts for
        self.blamed = np.zeros(snapshot.world_size, bool)  # culprits of a finding that halts
        self.has_root_cause = False  # the cause of the hang or the crash is known
        self.is_undecided = False  # something is wrong, and the next reports will say what
        self.notes: list[str] = []
        self.pauses: list[Pause] = []
        self.all_exited = not snapshot.has_clock or bool(
            exits.reported.any() and (exits.exited | ~exits.reported).all()
        )
        self._shared: dict[object, Any] = {}

        # Once the framework's timeout has ended a rank, there is nothing more to wait for.
        gave_up = (exits.timed_out & exits.abnormal)[waits.row_rank]
        waited_us = (waits.until_us - waits.since_us)[waits.row_op[gave_up]]
        self.timed_out = bool(gave_up.any())
        self.hang_after_us = min(limits.hang_after_us, int(waited_us.min(initial=NEVER)) // 2)
        self.startup_after_us = min(limits.startup_after_us, int(waited_us.min(initial=NEVER)) // 2)

    def run(self, find: Callable[["Context"], list[Finding]]) -> list[Finding]:
        """Runs one rule, and records its culprits, so that later rules do not blame them again."""
        findings = find(self)
        for finding in findings:
            if finding.halts:
                self.has_root_cause = self.blamed[finding.culprits] = True
        return findings

    def shared(self, compute: Callable[["Context"], _Result]) -> _Result:
        """The result of `compute`, which runs once, for the first of the rules that need it."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        result: _Result = self._shared[compute]
        return result

    @cached_property
    def has_long_wait(self) -> bool:
        """Whether a rank has waited for half of --hang-after. The wait graph then tells more."""
        waited_us = (self.waits.until_us - self.waits.since_us)[self.waits.has_waiter]
        return bool((waited_us >= self.limits.hang_after_us // 2).any())

    @cached_property
    def timeout_us(self) -> float:
        """The shortest of the framework's timeouts on the ops in which ranks wait."""
        groups = self.waits.group[self.waits.has_waiter]
        return float(self.snapshot.groups.timeouts_us[groups].min(initial=np.inf))

    @cached_property
    def busy_until_us(self) -> int:
        """How long ranks may wait for one that works, before that counts as a stall."""
        return int(min(_BUSY_HANG_AFTERS * self.limits.hang_after_us, self.timeout_us / 2))

    @cached_property
    def working(self) -> Column:
        """The ranks that were lately seen computing or doing I/O, or whose device finished work."""
        heartbeats = self.snapshot.heartbeats
        memory_us = max(self.limits.hang_after_us // 2, _SHORTEST_WORK_MEMORY_US)
        # A device shows that it works only when it finishes all that was queued.
        device_memory_us = max(self.limits.hang_after_us - SETTLE_US, memory_us)
        on_device = heartbeats["activity"] == Activity.WAITING_FOR_DEVICE
        recent = self.exits.observed_us - heartbeats["worked_us"] <= np.where(
            on_device, device_memory_us, memory_us
        )
        frozen = np.isin(heartbeats["activity"], (Activity.STOPPED, Activity.HOLDING_GIL))
        frozen |= heartbeats["work"] == Activity.WAITING_FOR_DEVICE
        working: Column = (heartbeats["worked_us"] > 0) & recent & ~frozen
        return working

    @cached_property
    def device_still_us(self) -> Column:
        """By rank: how long its device has had work and finished none, or 0."""
        heartbeats, exits = self.snapshot.heartbeats, self.exits
        is_busy = (heartbeats["activity"] == Activity.WAITING_FOR_DEVICE) & ~self.waits.is_stale
        still_us = exits.observed_us - np.maximum(self.waits.progress_us, heartbeats["worked_us"])
        return np.where(is_busy & ~exits.silent, np.maximum(still_us, 1), 0)

    def has_settled(self, since_us: int, ranks: Column | slice = slice(None)) -> bool:
        """Whether these ranks have all reported on what followed, or never will."""
        if not self.snapshot.has_clock:
            return True
        exits = self.exits
        live = (exits.reported & ~exits.exited & ~exits.silent)[ranks]
        heard = (self.snapshot.taken_us[ranks] >= since_us + SETTLE_US // 2)[live].all()
        return bool(
            heard
            and not self.snapshot.behind
            and (self.all_exited or self.now_us - since_us >= SETTLE_US)
        )
