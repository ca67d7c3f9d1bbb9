"""`leak`: a line keeps making handles, groups or CUDA events, and never releases them.

One call site has 16 or more unreleased, made in 5 or more rounds, and their number has grown for
2 to 10 s, depending on what they are. The culprits are the ranks on which it grows.
"""

from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import distinct
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import LeakKind
from rankwatch.server.analysis import wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.evidence import Evidence
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.rules.base import Rule

_MIN_COUNT = 16
_MIN_ROUNDS = 5
_MIN_STEPS = 5
_START_UP_GROUPS = 128  # this many, made in quick succession, are taken for start-up
_START_UP_PACE_US = 250_000
_MAX_SITES = 8
_WAIT = "Keep the handle that async_op=True, isend or irecv returns, and call wait() on it."
# For each kind: how long it must have grown, what it is, and the advice.
_KINDS: dict[int, tuple[int, str, str]] = {
    LeakKind.DROPPED_WORK: (
        2_000_000,
        "handles dropped without a wait",
        f"{_WAIT} Until then the result may not be ready.",
    ),
    LeakKind.UNWAITED_WORK: (
        5_000_000,
        "handles never waited on",
        f"{_WAIT} Each one keeps its tensors alive.",
    ),
    LeakKind.GROUP: (
        10_000_000,
        "groups never destroyed",
        "Create each group once and use it again, or call destroy_process_group(group) when done.",
    ),
    LeakKind.CUDA_EVENT: (
        5_000_000,
        "CUDA events never released",
        "Release each event once it has been read.",
    ),
}


def find_leaks(context: Context) -> list[Finding]:
    leaks = context.snapshot.leaks
    rows = leaks.compress((leaks["count"] >= _MIN_COUNT) & (leaks["rounds"] >= _MIN_ROUNDS))
    if not len(rows):
        return []
    leaking = np.zeros(len(rows), bool)
    for kind, (after_us, _, _) in _KINDS.items():
        leaking |= (rows["kind"] == kind) & _grows(context, rows, kind, after_us)
    findings = []
    work = np.isin(rows["kind"], (LeakKind.DROPPED_WORK, LeakKind.UNWAITED_WORK))
    for family in (work, rows["kind"] == LeakKind.GROUP, rows["kind"] == LeakKind.CUDA_EVENT):
        if (leaking & family).any():
            # Ranks in step with a leaking one cross the limits a moment later; name them now.
            same_site = np.isin(rows["site"], rows["site"][leaking & family])
            findings.append(_leak(context, rows.compress(family & same_site)))
    return findings


def _grows(context: Context, rows: Table, kind: int, after_us: int) -> Column:
    rank, heartbeats = rows["rank"], context.snapshot.heartbeats
    span_us = rows["last_us"] - rows["first_us"]
    lasting = span_us >= after_us
    if kind == LeakKind.GROUP:  # start-up may be slow, but it takes no optimizer steps
        in_a_row = (span_us < rows["rounds"] * _START_UP_PACE_US) & (
            rows["count"] <= _START_UP_GROUPS
        )
        lasting = (lasting & ~in_a_row) | (rows["steps"] >= _MIN_STEPS)
    # It still grows unless the rank has since done several rounds' worth of other operations.
    stride = (rows["last_operation"] - rows["first_operation"]) / rows["rounds"]
    since = heartbeats["operations"][rank] - rows["last_operation"]
    # Dropped handles stay dropped. What is held may be a window that has stopped growing.
    going_on = (since <= 4 * stride + 4) | (kind == LeakKind.DROPPED_WORK)
    to_the_end = context.exits.ended_well[rank] & (
        since <= stride + (1 if kind == LeakKind.GROUP else 4)
    )
    growing: Column = (lasting & going_on) | to_the_end
    return growing


def _leak(context: Context, rows: Table) -> Finding:
    snapshot = context.snapshot
    leaks: list[Evidence] = []
    remaining = rows
    while len(remaining) and len(leaks) < _MAX_SITES:
        worst = remaining[np.argmax(remaining["count"])]
        alike = remaining["site"] == worst["site"]
        leaks.append(
            {
                "ranks": distinct(remaining["rank"][alike]).tolist(),
                "what": _KINDS[worst["kind"]][1],
                "site": snapshot.site(worst["site"]),
                "stack": snapshot.sites.stack(int(worst["site"])),
                "count": int(worst["count"]),
                "per_minute": _per_minute(worst),
            }
        )
        remaining = remaining.compress(~alike)
    worst = rows[np.argmax(rows["count"])]
    _, what, advice = _KINDS[worst["kind"]]
    ranks = distinct(rows["rank"][rows["site"] == worst["site"]])
    site = snapshot.site_phrase(worst["site"])
    summary = (
        f"{wording.subject(ranks, 'has', 'have up to')} {worst['count']:,} {what}"
        f"{f', made at {site}' * bool(site)}"
    )
    is_over = bool((context.exits.exited | context.exits.ended_well)[ranks].all())
    return Finding(
        kind="leak",
        halts=False,
        culprits=distinct(rows["rank"]).tolist(),
        op="create_group" if worst["kind"] == LeakKind.GROUP else None,
        summary=wording.sentence(summary + _growth(leaks[0]["per_minute"], is_over=is_over)),
        advice=advice,
        evidence={"leaks": leaks, "is_over": is_over},
        began_us=int(rows["first_us"].min()),
    )


def _per_minute(row: np.void) -> float | None:
    """How fast they were made, or None if they were all dropped at once, as at a script's end."""
    made, span_us = int(row["count"]) - 1, int(row["last_us"] - row["first_us"])
    if row["kind"] == LeakKind.DROPPED_WORK:  # its times are those of the drops
        made = min(made, int(row["last_operation"] - row["first_operation"]))
    return round(made * 60e6 / span_us, 1) if made >= _MIN_ROUNDS - 1 and span_us > 0 else None


def _growth(per_minute: float | None, *, is_over: bool) -> str:
    if per_minute is None:
        return ""
    rate = f"{per_minute:,.0f} a minute" if per_minute >= 2 else f"{per_minute * 60:,.0f} an hour"
    return f", and the number {'grew' if is_over else 'grows'} by {rate}"


def _keep_rates(old: Finding, new: Finding) -> Finding:
    """Handles that were held, and are then dropped at once, keep the rate at which they grew."""
    rates = {_innermost(leak): leak["per_minute"] for leak in old.evidence["leaks"]}
    leaks = [
        leak | {"per_minute": leak["per_minute"] or rates.get(_innermost(leak))}
        for leak in new.evidence["leaks"]
    ]
    summary = new.summary
    if new.evidence["leaks"][0]["per_minute"] is None:
        growth = _growth(leaks[0]["per_minute"], is_over=new.evidence["is_over"])
        summary = wording.sentence(summary.removesuffix(".") + growth)
    return replace(new, summary=summary, evidence=new.evidence | {"leaks": leaks})


def _innermost(leak: Evidence) -> str | None:
    """Identifies a leak, since the frame that is shown can change with a new stack."""
    frame: str | None = (leak.get("stack") or [leak["site"]])[-1]
    return frame


def _share_a_site(old: Finding, new: Finding) -> bool:
    sites = [set(map(_innermost, each.evidence["leaks"])) for each in (old, new)]
    return bool(sites[0] & sites[1])


RULE = Rule("leak", "trend", find_leaks, is_same=_share_a_site, carry_over=_keep_rates)
