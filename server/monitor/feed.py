"""Passes an attempt's stored events to its analysis and its rollups, each once."""

from abc import ABC, abstractmethod

from rankwatch.protocol.columns import Events
from rankwatch.server.analysis import JobState
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.contained_rollups import ContainedRollups
from rankwatch.server.monitor.event_reader import Consumer, EventReader
from rankwatch.server.rollups.writer import RollupWriter
from rankwatch.server.store import Job

_LONGEST_BLOCKED_US = 2_000_000


class Feed(ABC):
    position: int  # the analysis has been given everything up to here
    report_period_us = 0  # of most hosts, lately
    is_behind = False  # the last verdict lacked events, so the rollups must not hold them up

    def __init__(self, events: EventReader, counters: Counters, job: Job, state: JobState) -> None:
        self._events = events
        self._counters = counters
        self._job = job
        self._state = state
        self._rollups = ContainedRollups(events.store, counters, job)
        self._blocked_since: tuple[int, int] | None = None  # a position and a time

    @abstractmethod
    def advance(self, target: int, now_us: int) -> None:
        """Read towards a position for a short while."""

    @abstractmethod
    def is_caught_up(self, target: int) -> bool:
        """Whether nothing up to this position is left to compare or to add up."""

    @abstractmethod
    def save_rollups(self, now_us: int, *, final: bool = False) -> None: ...

    def skip_to(self, position: int) -> None:
        with self._events.store.reading() as reader:
            skipped = reader.count_events(self._job.id, self.position, position)
        self._counters.incidents.add(self._job.id, "comparison_skipped", skipped)
        self.position = position

    @property
    def is_blocked(self) -> bool:
        """Whether the analysis waits for the object store."""
        return self.position in self._events.blocked_at

    def skip_if_blocked(self, target: int, now_us: int) -> None:
        """Leave out the events in objects if they do not come: without events, proofs must wait."""
        if not self.is_blocked:
            self._blocked_since = None
        elif self._blocked_since is None or self._blocked_since[0] != self.position:
            self._blocked_since = self.position, now_us
        elif abs(now_us - self._blocked_since[1]) >= _LONGEST_BLOCKED_US:
            with self._events.store.reading() as reader:
                last = reader.block_index.last_in_object(self._job.id, self.position, target)
            self.skip_to(last or target)


class EventFeed(Feed):
    """Decodes every event. The rollups may read older ones than the analysis."""

    def __init__(
        self, events: EventReader, counters: Counters, job: Job, state: JobState, start: int
    ) -> None:
        super().__init__(events, counters, job, state)
        self.position, self._rollups_position = start, self._rollups.first_position

    def advance(self, target: int, now_us: int) -> None:
        analysis = Consumer(self.position, self._analyse)
        rollups = Consumer(self._rollups_position, self._add_to_rollups)
        has_both = self._rollups.writer is not None and not self.is_behind
        self._events.feed([analysis, rollups] if has_both else [analysis], target)
        self.position, self._rollups_position = analysis.position, rollups.position

    def is_caught_up(self, target: int) -> bool:
        has_rollups = self._rollups.writer is None or self._rollups_position >= target
        return self.position >= target and has_rollups

    def save_rollups(self, now_us: int, *, final: bool = False) -> None:
        self._rollups.run(lambda writer: writer.save(self._rollups_position, now_us, final=final))

    def _analyse(self, events: Events) -> None:
        self._state.observe_events(events)
        self._state.digest()
        self._counters.analysed_events += len(events)

    def _add_to_rollups(self, events: Events) -> None:
        def add(writer: RollupWriter) -> None:
            writer.add(events)
            self._counters.rollup_events += len(events)

        self._rollups.run(add)
