"""Passes an attempt's stored events to its analysis and its rollups, each once."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from rankwatch.protocol.columns import Events
from rankwatch.server.analysis import JobState
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import Consumer, EventReader
from rankwatch.server.rollups.writer import RollupWriter
from rankwatch.server.store import Job, SupersededError, UnavailableError

_LONGEST_BLOCKED_US = 2_000_000

_log = logging.getLogger("rankwatch")


class Feed(ABC):
    position: int  # the analysis has been given everything up to here
    report_period_us = 0  # of most hosts, lately

    def __init__(self, events: EventReader, counters: Counters, job: Job, state: JobState) -> None:
        self._events = events
        self._counters = counters
        self._job = job
        self._state = state
        self._rollups: RollupWriter | None = None  # None once they have failed
        self._rollups_position = 0
        self._blocked_since: tuple[int, int] | None = None  # a position and a time
        with self._containing_rollup_errors():
            self._rollups = RollupWriter(events.store, job, counters.incidents)
            self._rollups_position = self._rollups.position

    def start_at(self, position: int) -> None:
        self.position = position

    @abstractmethod
    def advance(self, target: int, now_us: int, *, is_urgent: bool = False) -> None:
        """Read towards a position for a short while. If urgent, the rollups can be left behind."""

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

    def is_caught_up(self, target: int) -> bool:
        return self.position >= target and (not self._rollups or self._rollups_position >= target)

    def save_rollups(self, now_us: int, *, final: bool = False) -> None:
        if self._rollups is not None:
            with self._containing_rollup_errors():
                self._rollups.save(self._rollups_position, now_us, final=final)

    @contextmanager
    def _containing_rollup_errors(self) -> Iterator[None]:
        """Log a bug in the rollups and stop them, so that the verdicts go on."""
        try:
            yield
        except (UnavailableError, SupersededError):
            raise
        except Exception:
            _log.exception("cannot sum up job %r; this is a bug in rankwatch", self._job.name)
            self._counters.monitor_failures += 1
            self._counters.incidents.add(self._job.id, "rollups_failed")
            self._rollups = None


class EventFeed(Feed):
    """Decodes every event. The rollups may read older ones than the analysis."""

    def advance(self, target: int, now_us: int, *, is_urgent: bool = False) -> None:
        analysis = Consumer(self.position, self._analyse)
        rollups = Consumer(self._rollups_position, self._add_to_rollups)
        has_both = self._rollups is not None and not is_urgent
        self._events.feed([analysis, rollups] if has_both else [analysis], target)
        self.position, self._rollups_position = analysis.position, rollups.position

    def _analyse(self, events: Events) -> None:
        self._state.observe_events(events)
        self._state.digest()
        self._counters.analysed_events += len(events)

    def _add_to_rollups(self, events: Events) -> None:
        if self._rollups is not None:
            with self._containing_rollup_errors():
                self._rollups.add(events)
                self._counters.rollup_events += len(events)
