"""Where a job's time goes."""

from collections.abc import Sequence

import numpy as np

from rankwatch.matching.lateness import typical_lateness_us
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis.findings import Record
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.findings import records_touching
from rankwatch.server.api.queries.operations import Labels
from rankwatch.server.api.queries.site_costs import SiteSums, sum_by_site
from rankwatch.server.api.queries.transfer_times import SKEW_US
from rankwatch.server.api.queries.window_sums import WindowReader, WindowSums
from rankwatch.server.rollups.totals import add_up_calls
from rankwatch.server.store import Job, Reader

_MAX_SITES = 50
# An event's bytes are what one rank puts in, or for a scatter what it gets. For these, the size is
# that of the buffer which holds every rank's piece.
_PIECEWISE = (Op.ALL_GATHER, Op.GATHER, Op.SCATTER)
_BUS_FACTORS = {  # times (n - 1) / n
    Op.ALL_REDUCE: 2,
    Op.ALL_GATHER: 1,
    Op.REDUCE_SCATTER: 1,
    Op.ALL_TO_ALL: 1,
    Op.GATHER: 1,
    Op.SCATTER: 1,
}
_AT_FULL_RATE = (Op.BROADCAST, Op.REDUCE, Op.SEND, Op.RECV)


def read_performance(
    reader: Reader, job: Job, start_us: int, end_us: int | None
) -> schemas.Performance:
    """A window with an end is met exactly, if its events are at hand and few enough."""
    windows = WindowReader(reader, job)
    exact = None if end_us is None else windows.from_events(start_us, end_us)
    end_us = max(windows.rollups.last_us + SKEW_US, start_us + 1) if end_us is None else end_us
    sums = exact or windows.from_rollups(start_us, end_us)
    steps = windows.steps(start_us, end_us)
    ranks = sums.ranks[(sums.ranks["operations"] > 0) | (sums.ranks["waiting_us"] > 0)]
    if exact and len(ranks):  # beside those, a rank that makes no call computes throughout
        ranks = sums.ranks
    parts_us = time_parts_us(ranks, sums.length_us)
    all_us = float(sum(part.sum() for part in parts_us.values()))
    records = records_touching(reader, job, sums.start_us, sums.end_us)
    sites = sum_by_site(sums, Labels(reader, job))[:_MAX_SITES]
    shares = {name: part.sum() / max(all_us, 1) for name, part in parts_us.items()}
    return schemas.Performance(
        start_us=sums.start_us,
        end_us=sums.end_us,
        exact=exact is not None,
        world_size=job.world_size,
        operations=int(sums.calls["calls"].sum()),
        step_ms=median_step_us(steps) / 1e3 if len(steps) else None,
        steps=step_times(steps),
        shares=schemas.Shares(**shares) if len(ranks) else None,
        ranks=_rank_times(ranks, parts_us, sums, records),
        bandwidth=bandwidth_points(sums.calls),
        sites=[_site_cost(each, all_us) for each in sites],
        bubbles=_bubbles(sums.ranks[sums.ranks["micro_steps"] > 0], sums.length_us),
    )


def step_times(steps: Table) -> schemas.StepTimes:
    return schemas.StepTimes(
        step=(steps["step"] - steps["count"]).tolist(),
        at_us=(steps["at_us"] - steps["total_us"]).tolist(),
        count=steps["count"].tolist(),
        mean_ms=(steps["total_us"] / steps["count"] / 1e3).round(3).tolist(),
        max_ms=(steps["max_us"] / 1e3).tolist(),
    )


def median_step_us(steps: Table) -> float:
    mean_us = steps["total_us"] / steps["count"]
    order = np.argsort(mean_us)
    counted = steps["count"][order].cumsum()
    return float(mean_us[order][np.searchsorted(counted, counted[-1] / 2)])


def time_parts_us(ranks: Table, length_us: float) -> dict[str, Column]:
    """Each rank's time, split into the parts of `schemas.Shares`."""
    held = {name: ranks[f"{name}_us"].clip(0) for name in ("waiting", "transfer", "untimed")}
    return {"compute": (length_us - np.sum([*held.values()], axis=0)).clip(0), **held}


def _rank_times(
    ranks: Table, parts_us: dict[str, Column], sums: WindowSums, records: Sequence[Record]
) -> schemas.RankTimes:
    own_us = np.sum([*parts_us.values()], axis=0)
    late_us, late_calls, lost_us = _lateness(ranks, sums, records)
    return schemas.RankTimes(
        rank=ranks["rank"].tolist(),
        **{name: (part / own_us).round(4).tolist() for name, part in parts_us.items()},
        collectives=ranks["collectives"].astype(np.int64).tolist(),
        late_calls=late_calls.round().astype(np.int64).tolist(),
        late_ms=(late_us / 1e3).round(3).tolist(),
        late_share=(lost_us / sums.length_us).clip(0, 1).round(4).tolist(),
    )


def _lateness(
    ranks: Table, sums: WindowSums, records: Sequence[Record]
) -> tuple[Column, Column, Column]:
    """By rank: how late it typically is, how often, and by how much in all.

    No arrival is late where most of a group is slow, or a pipeline's stage. The `straggler` rule
    measures those ranks by their work, and its figures stand for the time that it lasted.
    """
    typical_us = typical_lateness_us(ranks["log_late"], ranks["late_weight"])
    found_us, found_calls = np.zeros((2, len(ranks)))
    for record in records:
        if by_work := record.finding.evidence.get("by_work"):
            until_us = min(record.ended_us or sums.end_us, sums.end_us)
            lasted_us = max(0, until_us - max(record.began_us, sums.start_us))
            _, row, own = np.intersect1d(ranks["rank"], record.finding.culprits, True, True)
            cost_us = np.take(by_work["share"], own) * lasted_us
            found_us[row] += cost_us
            found_calls[row] += cost_us / (1e3 * np.take(by_work["late_ms"], own).clip(1))
    is_hidden = found_us > ranks["late_us"]
    return (
        np.divide(found_us, found_calls, out=typical_us, where=is_hidden),
        np.where(is_hidden, found_calls.clip(1), ranks["late_calls"]),
        np.maximum(found_us, ranks["late_us"]),
    )


def bandwidth_points(calls: Table) -> list[schemas.Bandwidth]:
    moved = calls[(calls["scale"] >= 0) & (calls["members"] > 0) & (calls["calls"] > 0)]
    points = []
    for row in add_up_calls(moved, ("op", "members", "scale")):
        op, members = int(row["op"]), int(row["members"])
        size = size_in_bytes(op, members, row["bytes"] / row["calls"])
        transfer_us = row["moving_us"] / row["calls"]
        if rates := bandwidths_gb_per_s(op, members, size, transfer_us):
            points.append(
                schemas.Bandwidth(
                    op=Op(op).word,
                    ranks=members,
                    bytes=round(size),
                    calls=int(row["calls"]),
                    transfer_us=transfer_us,
                    algorithm_gb_per_s=rates[0],
                    bus_gb_per_s=rates[1],
                )
            )
    return sorted(points, key=lambda point: (point.op, point.ranks, point.bytes))


def _site_cost(sums: SiteSums, all_us: float) -> schemas.SiteCost:
    return schemas.SiteCost(
        site=sums.site,
        stack=sums.stack,
        op=sums.op,
        calls=int(sums.calls),
        untimed_calls=int(sums.untimed_calls),
        bytes=int(sums.bytes),
        waiting_s=sums.waiting_us / 1e6,
        transfer_s=sums.transfer_us / 1e6,
        untimed_s=sums.untimed_us / 1e6,
        share=min(1, sums.held_us / all_us),
    )


def _bubbles(ranks: Table, length_us: float) -> schemas.Bubbles | None:
    if not len(ranks):
        return None
    busy_us = ranks["micro_step_us"]
    running_us = np.where(ranks["pipeline_us"] > 0, ranks["pipeline_us"], length_us).clip(busy_us)
    return schemas.Bubbles(
        share=1 - busy_us.sum() / running_us.sum(),
        rank=ranks["rank"].tolist(),
        micro_steps=ranks["micro_steps"].astype(np.int64).tolist(),
        idle=(1 - busy_us / running_us).round(4).tolist(),
    )


def size_in_bytes(op: int, members: int, event_bytes: float) -> float:
    return event_bytes * members if op in _PIECEWISE else event_bytes


def bandwidths_gb_per_s(
    op: int, members: int, size_bytes: float, transfer_us: float
) -> tuple[float, float] | None:
    """Algorithm and bus bandwidth as nccl-tests defines them, or None where they mean nothing."""
    if size_bytes <= 0 or transfer_us <= 0 or op not in (*_BUS_FACTORS, *_AT_FULL_RATE):
        return None
    algorithm = size_bytes / transfer_us / 1e3
    factor = 1 if op in _AT_FULL_RATE else _BUS_FACTORS[Op(op)] * (members - 1) / members
    return algorithm, algorithm * factor
