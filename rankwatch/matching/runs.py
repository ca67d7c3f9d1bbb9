"""Numbers the matches of calls that come in runs of consecutive sequence numbers.

Only a run is looked up by its key. The matches of its calls then follow one another.
"""

from typing import NamedTuple

import numpy as np

from rankwatch.matching.arrays import MIXERS, expand, greatest_by, group_by, least_by
from rankwatch.protocol.summary import RUN_BITS
from rankwatch.protocol.tables import Column


class Runs(NamedTuple):
    """Columns with a row for each run."""

    link: Column  # a hash of its group or its two ends
    seq: Column  # of its first call
    calls: Column  # how many
    start: Column  # its first timing
    series: Column  # which its timings count from
    members: Column  # or 0 if they are unknown

    def take(self, rows: Column) -> "Runs":
        return Runs(*(column.take(rows) for column in self))


class Layout(NamedTuple):
    """Columns with a row for each match that a run may have."""

    link: Column
    seq: Column
    found: Column
    members: Column


def lay_out(runs: Runs) -> tuple[Layout, Column]:
    """Numbers the matches, and returns the first one of each run."""
    samples, page = group_by(runs.link + (runs.seq >> RUN_BITS) * MIXERS[3])
    low = least_by(page, runs.seq, len(samples))
    sizes = greatest_by(page, runs.seq + runs.calls, len(samples)) - low
    first = (sizes.cumsum() - sizes - low).take(page) + runs.seq
    members = greatest_by(page, runs.members, len(samples)).repeat(sizes)
    found = coverage(first, runs.calls, len(members))
    return Layout(runs.link.take(samples).repeat(sizes), expand(low, sizes), found, members), first


def coverage(first: Column, count: Column, size: int) -> Column:
    """For each match, in how many of these runs it is."""
    edges = np.bincount(first, None, size + 1) - np.bincount(first + count, None, size + 1)
    return edges[:-1].cumsum()


def cut(runs: Runs, first: Column, is_due: Column) -> tuple[Column, Runs, Column]:
    """Cuts runs where `is_due` changes. Returns each piece's run, itself, and its first match."""
    changes = np.diff(is_due, prepend=~is_due[:1])
    stretch = changes.cumsum() - 1
    edges = np.append(np.flatnonzero(changes), len(is_due))
    first_stretch = stretch.take(first)
    counts = stretch.take(first + runs.calls - 1) - first_stretch + 1
    run, own = np.arange(len(first)).repeat(counts), expand(first_stretch, counts)
    whole, first = runs.take(run), first.take(run)
    skipped = np.maximum(edges.take(own) - first, 0)
    count = np.minimum(edges.take(own + 1) - first, whole.calls) - skipped
    pieces = whole._replace(seq=whole.seq + skipped, calls=count, start=whole.start + skipped)
    return run, pieces, first + skipped
