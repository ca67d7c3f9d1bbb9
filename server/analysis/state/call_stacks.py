"""Chooses for each recorded call stack the one frame that tells its calls from the job's others.

That is the user's nearest line, with two exceptions. If the line is in a wrapper that several
places call, it is the caller. If the line runs many different calls inside a library, as
`trainer.train()` does, it is the library's frame.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from rankwatch.protocol.metadata import Site

Frames = tuple[str, ...]  # innermost first


def function_of(frame: str) -> tuple[str, str]:
    """The file and the function of "file.py:9 in function"."""
    place, _, function = frame.rpartition(" in ")
    return place.rpartition(":")[0], function


def _first_unequal(one: Iterable[str], other: Iterable[str]) -> tuple[str, str] | None:
    return next((pair for pair in zip(one, other, strict=False) if pair[0] != pair[1]), None)


class CallStacks(Mapping[int, str]):
    """Maps a site's id to its telling frame, or to a span's name. New stacks can change it."""

    def __init__(self, sites: Iterable[Site] = ()) -> None:
        self.entries: dict[int, Site] = {}
        self._unindexed: list[int] = []
        self._callers: defaultdict[Frames, set[str]] = defaultdict(set)  # of these inner frames
        self._callees: defaultdict[str, set[Frames]] = defaultdict(set)  # the frames inside each
        self._telling: dict[int, str] = {}
        for site in sites:
            self.add(site)

    def add(self, site: Site) -> None:
        if self.entries.get(site.id) != site:
            self.entries[site.id] = site
            self._unindexed.append(site.id)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __contains__(self, site: object) -> bool:
        return site in self.entries

    def __getitem__(self, site: int) -> str:
        if self._unindexed:
            self._index()
        if site not in self._telling:
            self._telling[site] = self._choose(self.entries[site])
        return self._telling[site]

    def frames(self, site: int) -> Frames:
        entry = self.entries.get(site)
        return tuple((entry.stack or entry.text).split("\n")) if entry else ()

    def stack(self, site: int) -> list[str]:
        """The frames as the API gives stacks: outermost first."""
        return list(self.frames(site)[::-1])

    def line(self, site: int) -> str | None:
        """The user's nearest line, which no other stack can change."""
        return self.entries[site].text if site in self.entries else None

    def thread(self, site: int) -> str:
        return self.entries[site].thread if site in self.entries else ""

    def first_difference(self, one: int, other: int) -> tuple[str, str] | None:
        """The innermost frames at which two stacks differ."""
        return _first_unequal(self.frames(one), self.frames(other))

    def outermost_difference(self, one: int, other: int) -> tuple[str, str] | None:
        """The outermost frames at which two stacks differ."""
        return _first_unequal(self.stack(one), self.stack(other))

    def apart_from(self, site: int, others: Iterable[int]) -> str | None:
        """The telling frame; but if one of the others has it too, the frame where the two part."""
        telling = self.get(site)
        for other in others:
            if self.get(other) == telling and (frames := self.first_difference(site, other)):
                return frames[0]
        return telling

    def phrase(self, site: int, frame: str | None = None) -> str | None:
        """The telling frame, or this one, for a sentence. The user's nearest line follows it."""
        frame, line, frames = frame or self.get(site), self.line(site), self.frames(site)
        if frame == line or frame not in frames or line not in frames:
            return frame
        is_caller = frames.index(frame) > frames.index(line)
        return f"{frame} ({'through' if is_caller else 'under'} {line})"

    def _index(self) -> None:
        for site in self._unindexed:
            frames = self.frames(site) if self.entries[site].stack else ()
            for depth, frame in enumerate(frames):
                self._callers[frames[:depth]].add(frame)
                self._callees[frame].add(frames[:depth])
        self._unindexed, self._telling = [], {}

    def _choose(self, site: Site) -> str:
        line, frames = site.text, self.frames(site.id)
        if len(frames) < 2 or line not in frames:
            return line
        chosen = 0
        # A line such as `loss.backward()` is no wrapper, however many places lead to it.
        for depth, frame in enumerate(() if site.is_implicit else frames[1:], 1):
            # A caller tells more if it splits the calls into more parts than it lumps together.
            callers, lumped = self._callers[frames[:depth]], len(self._callees[frame])
            if len(callers) > lumped or len(set(map(function_of, callers))) >= max(lumped, 2):
                chosen = depth
        if chosen < frames.index(line) and len(self._callees[line]) == 1:
            return line
        return frames[chosen]
