"""Adds a window's calls up by call site and operation."""

from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import group_by, mix
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.api.queries.operations import Labels
from rankwatch.server.api.queries.window_sums import WindowSums
from rankwatch.server.rollups.totals import UNTIMED

SiteKey = tuple[str | None, str, str]


@dataclass(frozen=True)
class SiteSums:
    """Sums over all ranks."""

    site: str | None
    stack: list[str]
    op: str
    calls: float
    untimed_calls: float
    bytes: float
    waiting_us: float
    transfer_us: float
    untimed_us: float
    held_us: float
    before_us: float

    @property
    def key(self) -> SiteKey:
        """The frame that is shown, the innermost one, and the operation."""
        return self.site, self.stack[-1] if self.stack else "", self.op


def sum_by_site(sums: WindowSums, labels: Labels) -> list[SiteSums]:
    """The costliest first."""
    calls = sums.calls
    # Stacks that differ only in frames that tell nothing get one row, under the first of them.
    ids, index = np.unique(calls["site"], return_inverse=True)
    first_of: dict[object, int] = {}
    places = ((labels.site(each), labels.sites.frames(each)[:1]) for each in ids.tolist())
    shown = [first_of.setdefault(*pair) for pair in zip(places, ids.tolist(), strict=True)]
    site = np.array(shown, np.int64)[index]
    firsts, row = group_by(mix(site, calls["op"]))
    untimed = calls["scale"] == UNTIMED
    columns = (
        calls["calls"],
        calls["calls"] * untimed,
        calls["bytes"],
        calls["waiting_us"],
        calls["transfer_us"],
        calls["moving_us"] * untimed,
        sums.held_us,
        np.zeros(len(calls)) if sums.before_us is None else sums.before_us,
    )
    totals = (np.bincount(row, column, len(firsts)).tolist() for column in columns)
    sites = [
        SiteSums(labels.site(key), labels.sites.stack(key), Op(op).word, *values)
        for key, op, *values in zip(
            site[firsts].tolist(), calls["op"][firsts].tolist(), *totals, strict=True
        )
    ]
    return sorted((each for each in sites if each.calls), key=lambda each: -each.held_us)
