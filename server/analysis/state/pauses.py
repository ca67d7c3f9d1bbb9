"""Remembers where ranks have paused and then gone on, and for how long.

A place is the name of a span, or the outer frames of a stack. A later pause is at the same place
if it is in that span, or if its stack begins with those frames.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median_high

from rankwatch.protocol.names import content_id
from rankwatch.protocol.tables import Column
from rankwatch.server.analysis.findings import SETTLE_US, Record

MAX_PLACES_A_PAUSE = 16
_MAX_PLACES = 4096
_KEPT_LENGTHS = 5


def stack_place(frames: Sequence[str]) -> str:
    return f"{content_id(*frames):x}"


def span_place(name: str) -> str:
    return f"span {name}"


@dataclass(frozen=True)
class Pause:
    """One rank's pause, so far."""

    rank: int
    places: list[str]
    progress_us: int  # when the rank last moved
    length_us: int


class PauseHistory:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        """`records` are the findings of this attempt and of earlier ones."""
        self._lengths_us: dict[str, list[int]] = {}
        self._current: dict[int, Pause] = {}
        for record in sorted(records, key=lambda record: record.opened_us):
            pause = record.finding.evidence.get("pause", {})
            if pause.get("recovered"):
                self._learn(pause["places"], round(pause["length_s"] * 1e6))

    def __bool__(self) -> bool:
        return bool(self._lengths_us)

    def usual_us(self, spans: Iterable[str], frames: Sequence[str]) -> int:
        """How long a pause in these spans, or with this stack, usually is; 0 if none has ended."""
        places = [*map(span_place, spans)]
        places += (stack_place(frames[: depth + 1]) for depth in range(len(frames)))
        return self._usual_us(places)

    def usual_so_far_us(self, rank: int) -> int:
        """The same for the places where the rank has been seen in its present pause."""
        return self._usual_us(self.places_of(rank))

    def _usual_us(self, places: Iterable[str]) -> int:
        known = (self._lengths_us[place] for place in places if place in self._lengths_us)
        return max(map(median_high, known), default=0)

    def places_of(self, rank: int) -> list[str]:
        """Where the rank has been seen in its present pause."""
        return self._current[rank].places if rank in self._current else []

    def end_pauses(self, progress_us: Column) -> list[Pause]:
        """Learns from the pauses whose ranks have moved since, and returns them."""
        ended = [
            pause
            for pause in self._current.values()
            if progress_us[pause.rank] > pause.progress_us + SETTLE_US
        ]
        lengths_us: dict[str, int] = {}
        for pause in ended:
            del self._current[pause.rank]
            lengths_us |= dict.fromkeys(pause.places, pause.length_us)
        for place, length_us in lengths_us.items():  # once, however many ranks paused there
            self._learn([place], length_us)
        return ended

    def observe(self, pauses: Iterable[Pause]) -> None:
        for pause in pauses:
            places = list(dict.fromkeys(self.places_of(pause.rank) + pause.places))
            self._current[pause.rank] = Pause(
                pause.rank, places[:MAX_PLACES_A_PAUSE], pause.progress_us, pause.length_us
            )

    def _learn(self, places: Iterable[str], length_us: int) -> None:
        for place in places:
            lengths_us = [*self._lengths_us.pop(place, []), length_us]
            self._lengths_us[place] = lengths_us[-_KEPT_LENGTHS:]
            if len(self._lengths_us) > _MAX_PLACES:
                del self._lengths_us[next(iter(self._lengths_us))]
