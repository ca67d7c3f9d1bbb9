"""Checks the ranges and references in summaries, so that the analysis can trust them."""

from collections.abc import Sequence

import numpy as np

from rankwatch.protocol.blocks import MAX_EVENTS, FormatError
from rankwatch.protocol.summary import RUN_BITS, Extent, Joined
from rankwatch.protocol.tables import Column
from rankwatch.protocol.validation import MAX_NUMBER, check_calls, check_columns, check_events

_SUMS = ("covered_us", "blocked_us", "transfer_us", "moving_us")
_NOT_FINITE = 0x7C00  # the bits that say so in a float of 16 bits
_FIRST_FLOAT = 4  # among a timing's words of 16 bits


def check_summaries(joined: Joined, extents: Sequence[Extent], world_size: int) -> None:
    summary, rows = joined
    for first_us, last_us, first_rank, last_rank in extents:
        in_order = -MAX_NUMBER <= first_us <= last_us <= MAX_NUMBER
        if not (in_order and 0 <= first_rank <= last_rank < world_size):
            raise FormatError("a summary's extent is not valid")
    check_calls(summary.calls, world_size)
    check_events(summary.suspects, world_size)
    check_events(summary.followed, world_size)
    series, runs, timings = summary.series, summary.runs, summary.timings
    check_columns("a series", series, ["rank"], 0, world_size - 1)
    check_columns("a series", series, ["count"], 1, MAX_EVENTS)
    check_columns("a series", series, ["first_us", "last_us"], -MAX_NUMBER, MAX_NUMBER)
    check_columns("a series", series, _SUMS, 0, MAX_NUMBER)
    check_columns("a row of gaps", summary.gaps, ["count"], 1, MAX_EVENTS)
    check_columns("a row of gaps", summary.gaps, ["total_us"], 0, MAX_NUMBER)
    check_columns("a late call", summary.late, ["late_us"], 1, MAX_NUMBER)
    check_columns("a late call", summary.late, ["at_us"], -MAX_NUMBER, MAX_NUMBER)
    check_columns("a run", runs, ["first_seq"], 1, MAX_NUMBER)
    check_columns("a run", runs, ["count"], 1, 1 << RUN_BITS)
    check_columns("a timing", timings, ["duration_us"], 0, MAX_NUMBER)
    # Other fields seldom look so, and one pass over all is faster than one over some columns.
    looks_odd = np.flatnonzero(timings.view("<u2") & _NOT_FINITE == _NOT_FINITE)
    if (looks_odd % (timings.itemsize // 2) >= _FIRST_FLOAT).any():
        raise FormatError("a timing is not a finite number")
    if (series["first_us"] > series["last_us"]).any():
        raise FormatError("a series ends before it begins")

    _check_references(series["call"], rows["series"], rows["calls"])
    for name in ("gaps", "late", "runs"):
        _check_references(getattr(summary, name)["series"], rows[name], rows["series"])
    edges = np.append(0, runs["count"].cumsum())
    if (edges.take(rows["runs"].cumsum()) != rows["timings"].cumsum()).any():
        raise FormatError("a summary's runs do not add up to its timings")
    if len(runs):
        farthest = runs["series"] + np.maximum.reduceat(timings["series"], edges[:-1])
        _check_references(farthest, rows["runs"], rows["series"])


def _check_references(index: Column, own_rows: Column, target_rows: Column) -> None:
    """Each summary must refer only to its own rows of another table."""
    ends = target_rows.cumsum()
    if ((index < (ends - target_rows).repeat(own_rows)) | (index >= ends.repeat(own_rows))).any():
        raise FormatError("a summary refers to a row that it does not hold")
