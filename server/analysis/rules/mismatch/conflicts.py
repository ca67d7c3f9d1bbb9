"""Conflicts: places where ranks differ, and their findings. Several can be one `mismatch`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rankwatch.matching.arrays import distinct
from rankwatch.protocol.tables import Column, Table
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import hang_finding
from rankwatch.server.analysis.state.snapshot import Snapshot

MAX_CONFLICTS = 128
UNEVEN_ADVICE = (
    "Make every rank run the same collectives: give all ranks the same number of batches or use "
    "Join, and call anything that communicates, such as a sharded save, on all of them."
)


@dataclass(frozen=True)
class Conflict:
    finding: Finding
    at_us: int
    ops: Column  # those that it blocks
    halts: bool

    @property
    def calls(self) -> set[tuple[str, str, str]]:
        sides = self.finding.evidence["calls"]
        return {(side["op"], side.get("dtype"), side["site"]) for side in sides}


def minority_ranks(sides: list[Column]) -> list[int]:
    """The ranks outside the largest side, which is first. In a tie, those of all sides."""
    tie = len(sides[0]) == len(sides[1])
    ranks: list[int] = distinct(np.concatenate(sides if tie else sides[1:])).tolist()
    return ranks


def describe_side(
    snapshot: Snapshot, side: Table, fields: list[str], sides: Sequence[Table] = ()
) -> str:
    """What some ranks called and where, by a frame that the other `sides` do not share."""
    own = int(side["site"][0])
    frame = snapshot.sites.apart_from(own, (int(other["site"][0]) for other in sides))
    site = wording.at(snapshot.sites.phrase(own, frame))
    return f"{wording.ranks_phrase(side['rank'])} called {wording.arguments(side[0], fields)}{site}"


def merge(conflicts: list[Conflict]) -> list[Conflict]:
    """Joins the conflicts that have one cause: a skipped call shifts all later ones, and one bad
    line shows in every group that runs it."""
    merged: list[Conflict] = []
    for conflict in sorted(conflicts, key=lambda each: each.at_us):
        culprits = set(conflict.finding.culprits)
        for index, first in enumerate(merged):
            finding = first.finding
            if culprits.isdisjoint(finding.culprits):
                if first.calls != conflict.calls or finding.group == conflict.finding.group:
                    continue
                finding = replace(finding, culprits=sorted(culprits.union(finding.culprits)))
            halts = first.halts or conflict.halts
            merged[index] = Conflict(finding, first.at_us, first.ops | conflict.ops, halts)
            break
        else:
            merged.append(conflict)
    return merged


def extra_collective(
    context: Context,
    op: int,
    ops: Column,
    culprits: list[int],
    entered: Column,
    absent: int,
    others: str,
) -> Finding:
    """The finding for a collective that some entered, and that `absent` other ranks never will."""
    snapshot, waits = context.snapshot, context.waits
    waiting, hops = waits.behind(ops=ops)
    calls = snapshot.open.take(waits.rows[waits.row_op == op])
    summary = (
        f"{'only ' * (len(entered) < absent)}{wording.ranks_phrase(entered)} entered "
        f"{evidence.place_phrase(waits, op, with_site=True)}, and {others}"
    )
    advice = evidence.skipped_group_advice(waits, ops) or UNEVEN_ADVICE
    advice += evidence.first_batch_advice(waits, op)
    advice += evidence.earlier_divergence(snapshot, calls[0], culprits)
    details = {
        "calls": [evidence.describe_call(snapshot, calls, snapshot.groups.name(waits.group[op]))]
    }
    return hang_finding(
        context,
        "mismatch",
        culprits,
        summary,
        advice,
        waiting=waiting,
        hops=hops,
        stuck_us=waits.until_us[op] - waits.since_us[op],
        op=op,
        details=details,
    )
