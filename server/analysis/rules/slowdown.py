"""`slowdown`: the whole job's steps take much longer than they did, and no straggler explains it.

- For the last 10 s and 15 steps, a step has typically taken 1.75 times as long as before.
- "Before" is at least 3 s and 20 steps. Both figures are medians, so a checkpoint moves neither.
- If a step also makes more calls than it did, as when a batch is ramped up, that is allowed for.

The finding says which part of a step grew most: compute, waiting or transfer.
"""

import numpy as np

from rankwatch.protocol.tables import Column, Table
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule
from rankwatch.server.analysis.rules.straggler import find_stragglers

_TIMES_SLOWER = 1.75
_MIN_SLOW_US = 10_000_000
_MIN_SLOW_STEPS = 15
_MIN_SLOW_INTERVALS = 10
_MIN_EARLIER_STEPS = 20
_MIN_EARLIER_INTERVALS = 6
_EXPLAINED = 0.25  # of the lost time; a new straggler's cost is underrated at first
_ADVICE = {
    "compute": "The ranks spend longer outside communication. Look at what they share: the data "
    "loader and its storage, longer inputs, memory that has filled up, and throttled GPUs.",
    "waiting": "The ranks arrive further apart, and no one rank is always last. Look for uneven "
    "batches, garbage collections and other processes on the hosts.",
    "transfer": "Data takes longer to move once all ranks have arrived. Look for a degraded link "
    "or other traffic on the network, and compare the bandwidth before and after in Performance.",
}


def find_slowdown(context: Context) -> list[Finding]:
    snapshot = context.snapshot
    points = snapshot.pace
    if not snapshot.has_clock or len(points) <= _MIN_SLOW_INTERVALS + _MIN_EARLIER_INTERVALS:
        return []
    step_us = _per_step(points, "at_us")
    latest_us = np.median(step_us[-_MIN_SLOW_INTERVALS:])
    # It began after the last two fast intervals in a row. One alone may be chance.
    fast = step_us * _TIMES_SLOWER <= latest_us
    onset = int(np.flatnonzero(fast[:-1] & fast[1:]).max(initial=-2)) + 2
    earlier, slow = points[: onset + 1], points[onset:]
    if len(earlier) <= _MIN_EARLIER_INTERVALS or len(slow) <= _MIN_SLOW_INTERVALS:
        return []
    before, now = _typical_step(earlier), _typical_step(slow)
    times = now["step"] / before["step"]
    slow_steps = np.ptp(slow["steps"])
    if (
        times < _TIMES_SLOWER * max(1, now["calls"] / before["calls"])
        or np.ptp(earlier["steps"]) < _MIN_EARLIER_STEPS
        or slow_steps < max(_MIN_SLOW_STEPS, _MIN_SLOW_US / now["step"])
        or _some_have_stopped(context, slow)
    ):
        return []
    stragglers = context.shared(find_stragglers)
    shares = (late["share"] for each in stragglers for late in each.evidence["lateness"])
    if sum(shares) >= _EXPLAINED * (1 - 1 / times):
        return []
    last_slow_us = points["at_us"][1:][step_us * 2 >= before["step"] + now["step"]].max()
    return [_slowdown(before, now, int(slow["at_us"][0]), int(last_slow_us))]


def _per_step(points: Table, name: str) -> Column:
    """For each interval between two points, how much a total grew in a step."""
    growth: Column = np.diff(points[name]) / np.maximum(np.diff(points["steps"]), 1)
    return growth


def _typical_step(points: Table) -> dict[str, float]:
    """The median step's calls and bytes, and its time and the parts of that in microseconds."""
    step = {name: float(np.median(_per_step(points, name))) for name in ("calls", "bytes")}
    step["step"] = float(np.median(_per_step(points, "at_us")))
    compute, blocked, transfer = (
        np.diff(points[name]) for name in ("compute_us", "blocked_us", "transfer_us")
    )
    # Points that were recorded together have the same totals of all ranks.
    known = compute + blocked > 0
    transfer = np.minimum(transfer, blocked)
    parts = np.array([compute, blocked - transfer, transfer])[:, known] / (compute + blocked)[known]
    shares = np.median(parts, axis=1) if known.any() else np.zeros(3)
    return step | dict(zip(_ADVICE, (shares * step["step"]).tolist(), strict=True))


def _some_have_stopped(context: Context, slow: Table) -> bool:
    """Whether a rank stopped communicating about when it began, as a finished worker does."""
    heartbeats = context.snapshot.heartbeats
    progress_us = heartbeats["progress_us"][context.exits.reported]
    began_us = slow["at_us"][0]
    return bool((abs(progress_us - began_us) < _MIN_SLOW_US // 2).any())


def _slowdown(
    before: dict[str, float], now: dict[str, float], since_us: int, until_us: int
) -> Finding:
    grew = max(_ADVICE, key=lambda part: now[part] - before[part])
    summary = (
        f"the job is {now['step'] / before['step']:.1f} times slower than it was: a step takes "
        f"{wording.measured(now['step'])}, up from {wording.measured(before['step'])}; "
        f"{grew} grew most, from {wording.measured(before[grew])} to {wording.measured(now[grew])}"
    )
    advice = _ADVICE[grew]
    if grew == "transfer" and now["bytes"] >= _TIMES_SLOWER * before["bytes"] > 0:
        advice = (
            f"A step now moves {now['bytes'] / before['bytes']:,.1f} times as many bytes. "
            "Find the call whose tensors grew among the call sites in Performance."
        )
    times_ms = {
        when: {f"{part}_ms": round(step[part] / 1000, 1) for part in ("step", *_ADVICE)}
        for when, step in (("before", before), ("now", now))
    }
    return Finding(
        kind="slowdown",
        halts=False,
        culprits=[],
        summary=wording.sentence(summary),
        advice=advice,
        evidence={"grew": grew, "since_us": since_us, **times_ms},
        began_us=since_us,
        ended_us=until_us,
    )


RULE = Rule("slowdown", "trend", find_slowdown)
