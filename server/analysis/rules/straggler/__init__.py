"""`straggler`: a rank keeps arriving late at collectives, and that costs the job time.

Over the last 10 to 20 s, or 30 to 60 steps if that is longer, a straggler:
- was late 15 times, over 3 s or more, and typically by 10 ms or more;
- cost 10% of the time, and four times as much as its group's median member;
- and spent less than half of its lateness waiting in other groups, sends or receives.

Ranks that are late in turn are reported if 8 garbage collections cost 10% of the time.

A rank is a straggler too if, over the last 6 to 9 s or 20 to 30 steps, it computes 2.2 times as
long as the median stage of its pipeline, or if most of a group does so beside the fastest members.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rankwatch.matching.arrays import (
    NEVER,
    distinct,
    greatest_by,
    least_by,
    mask_of,
    quantile_rows,
    runs,
)
from rankwatch.matching.lateness import typical_lateness_us
from rankwatch.protocol.tables import Column, Table
from rankwatch.server.analysis import evidence, wording
from rankwatch.server.analysis.context import Context
from rankwatch.server.analysis.findings import Finding
from rankwatch.server.analysis.matching.member_totals import add_up
from rankwatch.server.analysis.rules.base import Rule
from rankwatch.server.analysis.rules.straggler.cost import add_earlier_cost, with_cost
from rankwatch.server.analysis.rules.straggler.long_work import SlowRanks, find_slow_ranks

_MIN_LATE_ARRIVALS = 15
_MIN_COLLECTIONS = 8
_MIN_TYPICAL_US = 10_000
_MIN_SHARE = 0.10
_MIN_SPAN_US = 3_000_000
_MIN_SPAN_AT_END_US = 500_000
_TIMES_THE_OTHERS = 4  # on a crowded host everyone is late now and then
_LAPSE_US = 5_000_000
_MAX_LISTED = 16


def find_stragglers(context: Context) -> list[Finding]:
    # These come first: they also make innocent ranks late.
    if slow := find_slow_ranks(context):
        return [_long_work(context, slow)]
    parts = context.snapshot.member_totals
    if not _may_be_costly(context, parts):
        return []
    members = add_up(parts, ("group", "rank"))
    is_known = context.snapshot.groups.index_of(members["group"]) >= 0
    rows = members.compress(is_known & (members["collectives"] > 0))
    # Every late call counts alike here, so that jitter and one checkpoint make no straggler.
    typical_us = typical_lateness_us(rows["log_late_us"], rows["late"])
    cost_us = typical_us * rows["late"]
    share, lasting = _extent(
        context, rows["rank"], rows["first_late_us"], rows["last_late_us"], rows["late"], cost_us
    )
    culpable = lasting & (rows["late"] >= _MIN_LATE_ARRIVALS) & (typical_us >= _MIN_TYPICAL_US)
    culpable &= share >= _MIN_SHARE
    if culpable.any():
        culpable &= _passed_on_us(members, rows) < rows["late_us"] / 2
        culpable &= ~_are_stages(context, members, rows)
        culpable &= cost_us >= _TIMES_THE_OTHERS * _median_by(cost_us, rows["group"])
    if culpable.any():
        return [_straggler(context, rows := rows.compress(culpable), *_figures(context, rows))]
    return _collections_in_turn(context, rows.compress(rows["gc_late"] > 0))


def _figures(context: Context, rows: Table) -> tuple[Column, Column]:
    """These members' typical lateness and its share of the time, as Performance gives them."""
    times_us = rows["first_late_us"], rows["last_late_us"]
    share, _ = _extent(context, rows["rank"], *times_us, rows["late"], rows["late_us"])
    return typical_lateness_us(rows["weighted_log_late_us"], rows["late_weight"]), share


def _may_be_costly(context: Context, parts: Sequence[Table]) -> bool:
    """A quick test, which spares most verdicts adding up the totals."""
    late_us, collections = np.zeros(context.snapshot.world_size), 0
    for part in parts:
        np.add.at(late_us, part["rank"], part["late_us"])
        collections += part["gc_late"].sum()
    span_us = _MIN_SPAN_AT_END_US if context.all_exited else _MIN_SPAN_US
    return bool(late_us.max() >= _MIN_SHARE * span_us or collections >= _MIN_COLLECTIONS)


def _passed_on_us(members: Table, rows: Table) -> Column:
    """How much longer each member was blocked elsewhere than its peers. It only passes that on."""
    rank, size = members["rank"], int(members["rank"].max()) + 1
    blocked_us = np.bincount(rank, members["blocked_us"] + members["peer_blocked_us"], size)
    first_us = least_by(rank, members["first_us"], size)
    last_us = greatest_by(rank, members["last_us"], size)
    # It is compared as a share, because some hosts' events are newer than others'.
    covered_us = np.maximum(last_us[rows["rank"]] - first_us[rows["rank"]], 1)
    elsewhere = (blocked_us[rows["rank"]] - rows["blocked_us"]) / covered_us
    passed_on_us: Column = (elsewhere - _median_by(elsewhere, rows["group"])) * covered_us
    return passed_on_us


def _are_stages(context: Context, members: Table, rows: Table) -> Column:
    """Which members are in a group that spans their pipeline. Stages reach its collectives one
    after another, so they are judged by their work alone."""
    snapshot, rank = context.snapshot, rows["rank"]
    lanes, peer = snapshot.frontier.peer_lanes, np.full(snapshot.world_size, -1)
    peer[lanes["rank"]] = lanes["peer"]
    has_peer = snapshot.groups.slot_of(snapshot.groups.index_of(rows["group"]), peer[rank]) >= 0
    messages = np.bincount(members["rank"], members["messages"])[rank]
    are_stages: Column = has_peer & (messages > 1.5 * rows["collectives"])
    return are_stages


def _median_by(values: Column, keys: Column) -> Column:
    """For each row, the lower median of the rows with equal keys."""
    return values.take(quantile_rows(values, keys, 0.5))


def _extent(
    context: Context,
    rank: Column,
    first_us: Column,
    last_us: Column,
    count: Column,
    cost_us: Column,
) -> tuple[Column, Column]:
    """The share of its stretch that a run of late arrivals costs, and whether it goes on."""
    span_us = np.where(first_us < NEVER, last_us - np.minimum(first_us, last_us), 0)
    interval_us = span_us / np.maximum(count - 1, 1)
    newest_us = context.snapshot.heartbeats["progress_us"][rank]
    recent = newest_us - last_us <= np.maximum(_LAPSE_US, 4 * interval_us)
    lasting = recent & (span_us >= (_MIN_SPAN_AT_END_US if context.all_exited else _MIN_SPAN_US))
    return np.minimum(cost_us / np.maximum(span_us + interval_us, 1), 1), lasting


def _collections_in_turn(context: Context, rows: Table) -> list[Finding]:
    """Finds ranks that are late in turn, each time because of a garbage collection."""
    if not len(rows):
        return []
    starts, run = runs(rows["group"])
    count = np.add.reduceat(rows["gc_late"], starts)
    cost_us = np.add.reduceat(rows["gc_late_us"], starts)
    first_us = np.minimum.reduceat(rows["first_late_us"], starts)
    last_us = np.maximum.reduceat(rows["last_late_us"], starts)
    share, lasting = _extent(context, rows["rank"][starts], first_us, last_us, count, cost_us)
    costly = (lasting & (count >= _MIN_COLLECTIONS) & (share >= _MIN_SHARE))[run]
    if not costly.any():
        return []
    own_share = rows["gc_late_us"] / cost_us[run] * share[run]
    typical_us = rows["gc_late_us"] / rows["gc_late"]
    return [
        _straggler(
            context,
            rows.compress(costly),
            typical_us[costly],
            own_share[costly],
            float(share[run][costly].max()),
        )
    ]


def _costliest_site(parts: Sequence[Table], member: np.void) -> int:
    """The site at which a member's lateness cost the most time."""
    own = [p[(p["group"] == member["group"]) & (p["rank"] == member["rank"])] for p in parts]
    rows = add_up(own, ("site",))
    cost_us = typical_lateness_us(rows["log_late_us"], rows["late"]) * rows["late"]
    return int(rows["site"][np.argmax(cost_us)])


def _straggler(
    context: Context, rows: Table, typical_us: Column, share: Column, in_turn_share: float = 0.0
) -> Finding:
    snapshot = context.snapshot
    groups, worst = snapshot.groups, int(np.argmax(share))
    group = groups.index_of(rows["group"])
    waiting = mask_of(groups.slot_rank[np.isin(groups.slot_group, group)], snapshot.world_size)
    gc_share = rows["gc_late_us"] / np.maximum(rows["late_us"], 1)
    site = snapshot.site(_costliest_site(snapshot.member_totals, rows[worst]))
    in_turn = " in turn" * (bool(in_turn_share) and len(distinct(rows["rank"])) > 1)
    summary = (
        f"{_subject(context, rows['rank'], 'keep')} arriving about "
        f"{wording.measured(typical_us[worst])} late{in_turn}{wording.at(site)}, "
        f"which costs {in_turn_share or share[worst]:.0%} of the job's time"
    )
    advice = (
        "Compare what it does before that line with the other ranks: its share of the data, "
        "logging, other processes on its host, and a throttled GPU."
    )
    if in_turn_share or gc_share[worst] >= 0.5:
        summary += ", because of Python's garbage collector"
        advice = (
            "Call gc.freeze() after set-up, or gc.disable() and then gc.collect() "
            "on all ranks at the same step."
        )
    columns = (rows["rank"], group, typical_us, share, gc_share)
    finding = _finding(context, columns, waiting, site, summary, advice)
    began_us, ended_us = rows["first_late_us"].min(), rows["last_late_us"].max()
    finding = replace(finding, began_us=int(began_us), ended_us=int(ended_us))
    return with_cost(finding, in_turn_share or share[worst], ended_us)


def _long_work(context: Context, slow: SlowRanks) -> Finding:
    worst = int(np.argmax(slow.share))
    site, others = context.snapshot.site(slow.site[worst]), "the other stages"
    advice = (
        "The pipeline runs at the pace of its slowest stage. Move layers off that stage; the first "
        "and last also carry the embedding and the loss. If its share is no larger, look for other "
        "processes on its host, and a throttled GPU."
    )
    if not slow.are_stages:
        others = wording.ranks_phrase(np.setdiff1d(np.flatnonzero(slow.waiting), slow.rank))
        advice = (
            "Compare what they do before that line with the fast ranks: their share of the data, "
            "the storage that they read, other processes on their hosts, and throttled GPUs."
        )
    summary = (
        f"{_subject(context, slow.rank, 'compute')} {slow.times[worst]:.1f} times as long as "
        f"{others}, arriving about {wording.measured(slow.late_us[worst])} late{wording.at(site)}, "
        f"which costs {slow.share[worst]:.0%} of the job's time"
    )
    columns = (slow.rank, slow.group, slow.late_us, slow.share, np.zeros(len(slow.rank)))
    finding = _finding(context, columns, slow.waiting, site, summary, advice)
    # Arrivals do not show these ranks, so Performance takes their lateness from here.
    by_work = {
        "late_ms": (slow.late_us / 1000).round().astype(int).tolist(),
        "share": slow.share.round(2).tolist(),
    }
    finding = replace(
        finding, evidence=finding.evidence | {"by_work": by_work}, began_us=slow.began_us
    )
    until_us = context.snapshot.heartbeats["progress_us"][slow.rank].max()
    return with_cost(finding, slow.share[worst], until_us)


def _subject(context: Context, ranks: Column, verb: str) -> str:
    ranks = distinct(ranks)
    if len(ranks) == 1:
        return f"{context.snapshot.who(int(ranks[0]))} {verb}s"
    return f"{wording.ranks_phrase(ranks)} {verb}"


def _finding(
    context: Context,
    columns: Sequence[Column],
    waiting: Column,
    site: str | None,
    summary: str,
    advice: str,
) -> Finding:
    """`columns` are the late members' ranks, groups, lateness, shares and collector's shares."""
    snapshot, (rank, group, late_us, share, gc_share) = context.snapshot, columns
    culprits, order = distinct(rank).tolist(), np.argsort(-share)[:_MAX_LISTED]
    waiting[culprits] = False
    lateness = [
        {
            "rank": int(rank[row]),
            "group": snapshot.groups.name(group[row]),
            "late_ms": round(float(late_us[row]) / 1000),
            "share": round(float(share[row]), 2),
            "gc_share": round(float(gc_share[row]), 2),
        }
        for row in order
    ]
    return Finding(
        kind="straggler",
        halts=False,
        culprits=culprits,
        waiting=np.flatnonzero(waiting).tolist(),
        group=snapshot.groups.name(group[order[0]]),
        summary=wording.sentence(summary),
        advice=advice,
        evidence={
            "lateness": lateness,
            "late_at": site,
            "ranks": evidence.describe_ranks(snapshot, culprits),
        },
    )


RULE = Rule(
    "straggler",
    "trend",
    lambda context: context.shared(find_stragglers),
    carry_over=add_earlier_cost,
)
