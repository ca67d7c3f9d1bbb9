"""Pairs the call sites of two runs, whose scripts may have been edited in between.

Calls of one operation in one function are paired in the order of their lines, so that shifted line
numbers do not matter. What is left is paired again without the caller, and then without the file.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

from rankwatch.server.analysis.state.call_stacks import function_of
from rankwatch.server.api.queries.site_costs import SiteSums

Pair = tuple[SiteSums | None, SiteSums | None]

_LINE = re.compile(r":(\d{1,9}) in ")
_PLACES: Sequence[Callable[[str, str], object]] = (  # of the shown frame and the innermost one
    lambda shown, inner: (function_of(shown), function_of(inner)),
    lambda shown, inner: function_of(inner),
    lambda shown, inner: function_of(shown)[1],
)


def pair_sites(base: Sequence[SiteSums], run: Sequence[SiteSums]) -> list[Pair]:
    """Each site once, with its counterpart or with None."""
    pairs: list[Pair] = []
    for place_of in _PLACES:
        alike: defaultdict[object, tuple[list[SiteSums], ...]] = defaultdict(lambda: ([], []))
        for side, sites in enumerate((base, run)):
            for each in sorted(sites, key=_lines):
                shown, inner, op = each.key
                alike[place_of(shown or "", inner), op][side].append(each)
        pairs += [pair for old, new in alike.values() for pair in _align(old, new)]
        paired = {id(each) for pair in pairs for each in pair}
        base, run = ([each for each in sites if id(each) not in paired] for sites in (base, run))
    return [*pairs, *((each, None) for each in base), *((None, each) for each in run)]


def _lines(site: SiteSums) -> list[int]:
    return [int(line) for frame in site.key[:2] for line in _LINE.findall(frame or "")]


def _align(old: list[SiteSums], new: list[SiteSums]) -> list[Pair]:
    """Where a call was added or removed, those that move as many bytes are the same ones. If that
    does not decide, those on the same lines are."""
    if len(old) == len(new):
        return list(zip(old, new, strict=True))
    by_line = {tuple(_lines(each)): each for each in new}
    unmoved: list[Pair] = [
        (each, other)
        for each in old
        if (other := by_line.pop(tuple(_lines(each)), None)) and _size(each) == _size(other)
    ]
    if len(unmoved) == min(len(old), len(new)):
        return unmoved
    sizes = SequenceMatcher(None, [*map(_size, old)], [*map(_size, new)], autojunk=False)
    return [
        pair
        for _, old_from, old_to, new_from, new_to in sizes.get_opcodes()
        for pair in zip(old[old_from:old_to], new[new_from:new_to], strict=False)
    ]


def _size(site: SiteSums) -> int:
    return round(site.bytes / site.calls)
