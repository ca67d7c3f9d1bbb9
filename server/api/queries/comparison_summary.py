"""Says in a few sentences how two runs differ, and what accounts for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwatch.protocol.tables import Column
from rankwatch.server.analysis import wording
from rankwatch.server.api import schemas

_SAME = 0.02  # of the base's step
_NOTABLE = 0.25  # of the difference
_APART = 0.4  # of the difference: how much more a rank's own work changed than the others'
_UNCHANGED_FRACTION = 1 / 8  # of the ranks, to show that the rest have changed
_OTHER_AMOUNT = 1.2  # times as many calls or bytes


@dataclass(frozen=True)
class Difference:
    unit: str
    base: schemas.ComparedRun
    run: schemas.ComparedRun
    sites: list[schemas.SiteChange]
    rank: Column
    compute_change_ms: Column  # by row of `rank`

    @cached_property
    def change_ms(self) -> float:
        """Of a step, or 0 where it is too small to tell."""
        before_ms, after_ms = self.base.step_ms, self.run.step_ms
        if not before_ms or not after_ms or abs(after_ms - before_ms) < _SAME * before_ms:
            return 0
        return after_ms - before_ms

    @cached_property
    def is_apart(self) -> Column:
        """Which ranks' own work changed as the step did, and much more than the others'."""
        if not self.change_ms or not len(self.rank):
            return np.zeros(len(self.rank), bool)
        own_ms = self._toward(self.compute_change_ms) - max(0, self._common_ms)
        is_apart: Column = own_ms >= _APART * abs(self.change_ms)
        return is_apart

    def summary(self) -> str:
        before_ms, after_ms = self.base.step_ms, self.run.step_ms
        if not before_ms or not after_ms:
            empty = self.run if before_ms else self.base
            return f"Attempt {empty.attempt} of {empty.job} has no finished operation to compare."
        if self.unit == "second":
            return (
                "These runs do not both mark steps, and no call recurs in both. So only their "
                "shares of time can be compared."
            )
        subject = "A step" if self.unit == "step" else f"A round of the {self.unit}"
        before, after = _time(before_ms), _time(after_ms)
        if not self.change_ms:
            return f"{subject} takes about as long: {after}, against {before}."
        headline = (
            f"{subject} takes {after}, {'up' if self.change_ms > 0 else 'down'} from {before} "
            f"({self.change_ms / before_ms:+.0%})."
        )
        return " ".join([headline, *map(wording.sentence, self._causes())])

    @cached_property
    def _common_ms(self) -> float:
        """By how much the own work of nearly every rank changed as the step did."""
        changes_ms = self._toward(self.compute_change_ms)
        return float(np.quantile(changes_ms, _UNCHANGED_FRACTION, method="lower"))

    def _toward(self, change_ms: Column) -> Column:
        """Positive for a change in the direction of the step's."""
        return change_ms if self.change_ms > 0 else -change_ms

    def _causes(self) -> Iterator[str]:
        if not self.base.parts_ms or not self.run.parts_ms:
            return
        more, least_ms = "more" if self.change_ms > 0 else "less", _NOTABLE * abs(self.change_ms)
        waiting_ms, transfer_ms, untimed_ms = self._toward(
            np.array(
                [
                    getattr(self.run.parts_ms, part) - getattr(self.base.parts_ms, part)
                    for part in ("waiting", "transfer", "untimed")
                ]
            )
        )
        if self._common_ms >= least_ms:
            site = self._main_site("compute_before_ms")
            where = f", mostly before the {_name(site)}" if site else ""
            yield f"all ranks compute {_time(self._common_ms)} {more}{where}"
        site = self._main_site("waiting_ms")
        where = f", mostly in the {_name(site)}" if site else ""
        if self.is_apart.any():
            own_ms = np.median(self._toward(self.compute_change_ms)[self.is_apart])
            who = wording.subject(self.rank[self.is_apart], "computes", "compute")
            others = f", and the others wait {more}{where}" * bool(waiting_ms > 0)
            yield f"{who} {_time(own_ms)} {more}{others}"
        elif waiting_ms >= least_ms:
            yield f"ranks wait {_time(waiting_ms)} {more} for one another{where}"
        for part, change_ms, subject in (
            ("transfer_ms", transfer_ms, "transfers take"),
            ("untimed_ms", untimed_ms, "operations that are not timed take"),
        ):
            if change_ms >= least_ms:
                site = self._main_site(part)
                where = f", mostly in the {_name(site)}{_what_changed(site)}" if site else ""
                yield f"{subject} {_time(change_ms)} {more}{where}"

    def _main_site(self, part: str) -> schemas.SiteChange | None:
        """The site that has over half of this part's change, if there is one."""
        changes_ms = [
            (getattr(each.run, part, 0) or 0) - (getattr(each.base, part, 0) or 0)
            for each in self.sites
        ]
        own_ms = self._toward(np.array(changes_ms)).clip(0)
        return (
            self.sites[int(own_ms.argmax())] if 2 * own_ms.max(initial=0) > own_ms.sum() else None
        )


def _time(milliseconds: float) -> str:
    return wording.measured(milliseconds * 1e3)


def _name(change: schemas.SiteChange) -> str:
    times = change.run or change.base
    return f"{change.op}{wording.at(times.site if times else None)}"


def _what_changed(change: schemas.SiteChange) -> str:
    if not change.base or not change.run:
        return ", which is new" if change.run else ", which is gone"
    for name, phrase in (
        ("bytes", "moves {} times the bytes"),
        ("calls", "runs {} times as often"),
    ):
        before, after = getattr(change.base, name), getattr(change.run, name)
        if before and after and max(before / after, after / before) >= _OTHER_AMOUNT:
            ratio = after / before
            return ", which " + phrase.format(f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}")
    return ""
