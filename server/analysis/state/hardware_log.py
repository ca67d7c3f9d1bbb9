"""Keeps a job's hardware events, indexed so that the analysis need not walk through all of them."""

from collections.abc import Iterable
from typing import NamedTuple

from rankwatch.protocol.metadata import HardwareEvent
from rankwatch.server.analysis.hardware import Effect, Meaning, meaning_of

MAX_EVENTS = 1 << 17


class KnownEvent(NamedTuple):
    event: HardwareEvent
    meaning: Meaning


class HardwareLog:
    def __init__(self) -> None:
        self._events: dict[str, KnownEvent] = {}
        self._keys_by_rank: dict[int, dict[str, None]] = {}
        # The faults of devices. A cgroup's limit, or a warm room, often slows every host of a job.
        self.of_devices: dict[str, KnownEvent] = {}

    def __bool__(self) -> bool:
        return bool(self._events)

    def add(self, event: HardwareEvent, world_size: int) -> None:
        known, key = KnownEvent(event, meaning_of(event.source, event.code, event.text)), event.key
        has_room = key in self._events or len(self._events) < MAX_EVENTS
        is_valid = event.ranks and all(0 <= rank < world_size for rank in event.ranks)
        if known.meaning.effect is Effect.NONE or not has_room or not is_valid:
            return
        self._events[key] = known
        if event.source not in ("cgroup", "kernel") and event.code != "warm":
            self.of_devices[key] = known
        for rank in event.ranks:
            self._keys_by_rank.setdefault(rank, {})[key] = None

    def of_ranks(self, ranks: Iterable[int]) -> list[KnownEvent]:
        keys = {key: None for rank in ranks for key in self._keys_by_rank.get(rank, ())}
        return [self._events[key] for key in keys]
