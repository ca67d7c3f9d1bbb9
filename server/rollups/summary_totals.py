"""Turns a settled summary into totals and cells. Its calls count where their series ends."""

from collections.abc import Iterator

import numpy as np

from rankwatch.matching.arrays import group_by, run_starts
from rankwatch.matching.blocked_time import are_timed, are_untimed
from rankwatch.matching.buffer import member_counts
from rankwatch.matching.groups import Groups
from rankwatch.protocol.summary import BlockSummary
from rankwatch.protocol.tables import Column, Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, FIRST_POINT_TO_POINT
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.cells import RANK_SHIFT, Cells, cells_of, kinds_of
from rankwatch.server.rollups.totals import (
    CALL_TOTAL,
    RANK_TOTAL,
    UNTIMED,
    Totals,
    call_totals,
    late_totals,
    pipeline_totals,
)

_MOST_SPREAD_US = 16_000_000  # a series that lasts longer is mostly one long wait


def totals_in(summary: BlockSummary, groups: Groups) -> Iterator[tuple[int, Totals]]:
    """By tile."""
    calls, series, late = summary.calls, summary.series, summary.late
    op, members = calls["op"].take(series["call"]), member_counts(calls, groups)
    marks = series[op >= FIRST_LIFECYCLE]
    times_us = (marks["first_us"], marks["last_us"], marks["covered_us"])
    others = [
        late_totals(series["rank"].take(late["series"]), late["late_us"], late["at_us"]),
        pipeline_totals(marks["rank"], op[op >= FIRST_LIFECYCLE], marks["count"], *times_us),
    ]
    ranks = concatenate(others, RANK_TOTAL)
    for tile, rows in levels.by_tile(ranks["last_us"], 0):
        yield tile, Totals(ranks[rows], np.zeros(0, CALL_TOTAL))
    counted = _series_of(summary, are_timed(calls) | are_untimed(calls))
    for tile, rows in levels.by_tile(counted["last_us"], 0):
        own = counted if isinstance(rows, slice) else counted.take(rows)
        yield tile, Totals(_by_rank(own, calls), _by_call(own, calls, members))


def _series_of(summary: BlockSummary, of_call: Column) -> Table:
    chosen = of_call.take(summary.series["call"])
    return summary.series if chosen.all() else summary.series.compress(chosen)


def _by_rank(series: Table, calls: Table) -> Table:
    firsts = run_starts(series["rank"])
    is_collective = (calls["op"] < FIRST_POINT_TO_POINT).take(series["call"])
    sums = {
        "operations": series["count"],
        "collectives": series["count"] * is_collective,
        "waiting_us": (series["blocked_us"] - series["transfer_us"]).clip(0),
        "transfer_us": series["transfer_us"],
    }
    if are_untimed(calls).any():
        sums["untimed_us"] = series["covered_us"] - series["blocked_us"]
    ranks = np.zeros(len(firsts), RANK_TOTAL)
    ranks["rank"] = series["rank"].take(firsts)
    ranks["first_us"] = np.minimum.reduceat(series["first_us"], firsts)
    ranks["last_us"] = np.maximum.reduceat(series["last_us"], firsts)
    for name, column in sums.items():
        ranks[name] = np.add.reduceat(column, firsts)
    return ranks


def _by_call(series: Table, calls: Table, members: Column) -> Table:
    is_untimed = are_untimed(calls).take(series["call"])
    timed, untimed = series.compress(~is_untimed), series.compress(is_untimed)
    times_us = {name: timed[name] for name in ("transfer_us", "moving_us")}
    times_us["waiting_us"] = (timed["blocked_us"] - timed["transfer_us"]).clip(0)
    totals = call_totals(calls, members, timed["call"].astype(np.intp), timed["count"], times_us)
    if not len(untimed):
        return totals
    at_most_us = {"moving_us": untimed["covered_us"]}
    others = call_totals(calls, 0 * members, untimed["call"], untimed["count"], at_most_us)
    others["scale"] = UNTIMED
    return np.append(totals, others)


def cells_in(summary: BlockSummary, level: int) -> Iterator[Cells]:
    """Each series' time is spread evenly from its first call to its last."""
    calls, timed = summary.calls, _series_of(summary, are_timed(summary.calls))
    kinds = kinds_of(calls["group"], calls["op"])
    for _, rows in levels.by_tile(timed["last_us"], level):
        own = timed if isinstance(rows, slice) else timed.take(rows)
        series = kinds.take(own["call"]) | own["rank"].astype(np.int64) << RANK_SHIFT
        times_us = ((own["blocked_us"] - own["transfer_us"]).clip(0), own["transfer_us"])
        is_long = own["last_us"] - own["first_us"] > _MOST_SPREAD_US
        if is_long.any():
            whole_us = (each[is_long].astype(np.int64) for each in times_us)
            yield from cells_of(level, series[is_long], own["last_us"][is_long], *whole_us)
            own, series = own.compress(~is_long), series[~is_long]
            times_us = (times_us[0][~is_long], times_us[1][~is_long])
        if len(own):
            yield _spread(level, series, own, times_us)


def _spread(level: int, series: Column, rows: Table, times_us: tuple[Column, ...]) -> Cells:
    bin_us = levels.bin_us(level)
    firsts, column = group_by(series)
    first_bin = int(rows["first_us"].min()) // bin_us
    bins = int(rows["last_us"].max()) // bin_us - first_bin + 1
    start = (rows["first_us"] - first_bin * bin_us).astype(np.float32) / bin_us
    length = (rows["last_us"] - rows["first_us"]).astype(np.float32).clip(1) / bin_us
    shares, before = np.empty((bins, 2, len(firsts)), np.float32), np.float32(0)
    for index in range(bins):
        done = ((index + 1 - start) / length).clip(0, 1) if index < bins - 1 else np.float32(1)
        for phase, time_us in enumerate(times_us):
            shares[index, phase] = np.bincount(column, time_us * (done - before)) / bin_us
        before = done
    return Cells(level, first_bin, series.take(firsts), shares)
