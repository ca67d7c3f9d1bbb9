"""Compares two runs: their step times, and the call sites and ranks that make the difference."""

from statistics import median

import numpy as np

from rankwatch.protocol.names import format_ranks
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis import wording
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.comparison_summary import Difference
from rankwatch.server.api.queries.performance import median_step_us, step_times, time_parts_us
from rankwatch.server.api.queries.site_costs import SiteSums
from rankwatch.server.api.queries.site_pairs import pair_sites
from rankwatch.server.api.queries.steady_run import Measured, RunReader
from rankwatch.server.store import Job, Reader

_MAX_ROWS = 50
_MIN_ROUNDS = 8  # of a call that stands for a step, on each rank
_SAME_RATIO = 0.1


def read_comparison(reader: Reader, base_job: Job, job: Job) -> schemas.Comparison:
    readers = RunReader(reader, base_job), RunReader(reader, job)
    unit, (base, run) = _measure(*readers)
    base_run, this_run = _describe(readers[0], base, unit), _describe(readers[1], run, unit)
    sites: list[schemas.SiteChange] = []
    rank = base_compute = compute = base_waiting = waiting = np.zeros(0, np.int64)
    if len(base.ranks) and len(run.ranks):
        sites = _site_changes(base, run)
        rank, by_rank = run.ranks["rank"], _parts_ms(run)
        compute, waiting = by_rank["compute"], by_rank["waiting"]
        same_size = base_job.world_size == job.world_size
        base_compute, base_waiting = (
            _of_ranks(_parts_ms(base)[part], base.ranks["rank"], rank, same_size=same_size)
            for part in ("compute", "waiting")
        )
    difference = Difference(unit, base_run, this_run, sites, rank, compute - base_compute)
    order = np.argsort(-abs(compute - base_compute).round(3), kind="stable")[:_MAX_ROWS]
    return schemas.Comparison(
        summary=difference.summary(),
        unit=unit,
        base=base_run,
        run=this_run,
        ranks_apart=format_ranks(rank[difference.is_apart].tolist()),
        sites=sites[:_MAX_ROWS],
        ranks=[
            schemas.RankChange(
                rank=rank[row],
                base_compute_ms=base_compute[row],
                compute_ms=compute[row],
                base_waiting_ms=base_waiting[row],
                waiting_ms=waiting[row],
            )
            for row in order
        ],
    )


def _measure(base: RunReader, run: RunReader) -> tuple[str, tuple[Measured, Measured]]:
    """The unit that both runs can be counted in, and the runs."""
    if base.marks_steps and run.marks_steps:
        return "step", (base.by_step(), run.by_step())
    if calls := _call_for_a_step(base, run):
        unit = f"{calls[1].op}{wording.at(calls[1].site)}"
        return unit, (base.by_call(calls[0]), run.by_call(calls[1]))
    return "second", (base.by_second(), run.by_second())


def _call_for_a_step(base: RunReader, run: RunReader) -> tuple[SiteSums, SiteSums] | None:
    """The rarest call that recurs in both runs. One whose count has changed more than the others'
    is passed over: it is what differs, and cannot be the measure."""
    sizes = [max(1, (each.whole.ranks["operations"] > 0).sum()) for each in (base, run)]
    recurring = [
        (old, new)
        for old, new in pair_sites(base.all_sites, run.all_sites)
        if old and new and min(old.calls / sizes[0], new.calls / sizes[1]) >= _MIN_ROUNDS
    ]
    ratios = [new.calls / old.calls for old, new in recurring]
    usual = median(ratios) if ratios else 0
    typical = [
        pair
        for pair, ratio in zip(recurring, ratios, strict=True)
        if abs(ratio / usual - 1) <= _SAME_RATIO
    ]
    return min(typical or recurring, key=lambda pair: pair[1].calls, default=None)


def _parts_ms(run: Measured) -> dict[str, Column]:
    """By rank, each part of one unit's time."""
    parts_us = time_parts_us(run.ranks, run.sums.length_us)
    all_us = np.sum([*parts_us.values()], axis=0)
    return {name: part / all_us * run.unit_us / 1e3 for name, part in parts_us.items()}


def _of_ranks(values: Column, own: Column, wanted: Column, *, same_size: bool) -> Column:
    """The base's values for the wanted ranks. One without a counterpart gets the median."""
    found = np.full(len(wanted), np.median(values))
    if same_size:
        _, source, target = np.intersect1d(own, wanted, assume_unique=True, return_indices=True)
        found[target] = values[source]
    return found


def _describe(reader: RunReader, run: Measured, unit: str) -> schemas.ComparedRun:
    steps, sums = reader.steps, run.sums
    inside = steps[(steps["at_us"] > sums.start_us) & (steps["at_us"] <= sums.end_us)]
    parts_ms = None
    if len(run.ranks):
        parts_ms = schemas.StepParts(**{name: each.mean() for name, each in _parts_ms(run).items()})
    return schemas.ComparedRun(
        job=reader.job.name,
        attempt=reader.job.attempt,
        world_size=reader.job.world_size,
        start_us=sums.start_us,
        end_us=sums.end_us,
        includes_warm_up=run.includes_warm_up,
        units=round(run.units, 1),
        step_ms=run.unit_us / 1e3 if parts_ms or unit == "step" else None,
        median_step_ms=median_step_us(inside) / 1e3 if len(inside) else None,
        parts_ms=parts_ms,
        steps=step_times(steps),
    )


def _site_changes(base: Measured, run: Measured) -> list[schemas.SiteChange]:
    """Those that changed most come first."""
    knows_work = base.work_before is not None and run.work_before is not None
    changes = []
    for old, new in pair_sites(base.sites, run.sites):
        before, after = _site_times(base, old, knows_work), _site_times(run, new, knows_work)
        op = next(each.op for each in (new, old) if each)
        change_ms = _total_ms(after) - _total_ms(before)
        changes.append(schemas.SiteChange(op=op, base=before, run=after, change_ms=change_ms))
    return sorted(changes, key=lambda each: -abs(each.change_ms))


def _site_times(run: Measured, site: SiteSums | None, knows_work: bool) -> schemas.SiteTimes | None:
    if site is None:
        return None
    rank_units = len(run.ranks) * run.units
    # A call that the window's edge cuts counts only with its part inside.
    whole_us = site.waiting_us + site.transfer_us + site.untimed_us
    to_ms = site.held_us / max(whole_us, 1) / rank_units / 1e3
    before_ms = (run.work_before or {}).get(site.key, 0) * run.unit_us / 1e3
    return schemas.SiteTimes(
        site=site.site,
        calls=site.calls / rank_units,
        bytes=site.bytes / site.calls,
        compute_before_ms=before_ms if knows_work else None,
        waiting_ms=site.waiting_us * to_ms,
        transfer_ms=site.transfer_us * to_ms,
        untimed_ms=site.untimed_us * to_ms,
    )


def _total_ms(times: schemas.SiteTimes | None) -> float:
    if times is None:
        return 0
    return (times.compute_before_ms or 0) + times.waiting_ms + times.transfer_ms + times.untimed_ms
