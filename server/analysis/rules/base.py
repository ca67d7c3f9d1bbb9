"""What a rule is, and the finding that every rule about a hang builds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from rankwatch.matching.arrays import listed
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding

Category = Literal[
    "hang",  # ranks wait; it closes when they go on, and stays open if the job dies first
    "pause",  # ranks wait, and are expected to go on; a warning
    "error",  # its damage cannot be undone, so it never closes
    "trend",  # the job runs, but worse; a warning, which closes some seconds after it was last seen
    "no_data",  # reports are missing
]


@dataclass(frozen=True)
class Rule:
    """Finds one kind of finding. `find` runs about once a second, and returns what holds now."""

    kind: str
    category: Category
    find: Callable[[Context], list[Finding]]
    # Whether a new finding continues an earlier one of this kind. A trend has one unless this says.
    is_same: Callable[[Finding, Finding], bool] | None = None
    # The new finding, completed by what only the earlier one knows.
    carry_over: Callable[[Finding, Finding], Finding] | None = None


def hang_finding(
    context: Context,
    kind: str,
    culprits: list[int],
    summary: str,
    advice: str,
    *,
    waiting: Column,
    hops: Column,
    stuck_us: int,
    op: int | None = None,
    halts: bool = True,
    details: dict[str, Any] | None = None,
) -> Finding:
    """Builds a finding with the evidence of a hang. `waiting` and `hops` come from
    `WaitGraph.behind`, and `op` is where the ranks wait."""
    waits = context.waits
    waiting[culprits] = False
    for rank, report in context.snapshot.ras.items():
        if report.taken_us + context.snapshot.offset_us[rank] >= waits.progress_us[rank]:
            details = {"ras": report.lines} | (details or {})
    return Finding(
        kind=kind,
        halts=halts,
        culprits=culprits,
        waiting=listed(waiting),
        summary=wording.sentence(summary),
        advice=advice,
        evidence=evidence.of_hang(waits, culprits, waiting, hops, stuck_us) | (details or {}),
        began_us=_stuck_since_us(context, culprits, op, stuck_us),
        **({} if op is None else evidence.place(waits, op)),
    )


def _stuck_since_us(
    context: Context, culprits: list[int], op: int | None, stuck_us: int
) -> int | None:
    """When a hang began: `stuck_us` before the reports that it was measured by."""
    if not context.snapshot.has_clock:
        return None
    exits = context.exits
    is_heard = (exits.reported & ~exits.silent & ~exits.exited)[culprits]
    latest_us = context.snapshot.taken_us.max() if op is None else context.waits.until_us[op]
    return int(exits.observed_us[culprits][is_heard].min(initial=latest_us) - stuck_us)
