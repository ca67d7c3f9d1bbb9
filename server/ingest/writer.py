"""The thread that checks and stores batches, as many to a transaction as have come in meanwhile."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server.analysis import Limits
from rankwatch.server.ingest.handover import Handover
from rankwatch.server.ingest.uploads import Uploadable, UploadQueue
from rankwatch.server.ingest.validate import UnpackedBatch, check_together, unpack
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import EventCache
from rankwatch.server.store import Store, UnavailableError, ValidBatch, WriteResult
from rankwatch.server.store.segments.placement import UploadedObject

_LONE_BATCHES_A_WAIT = 32
_GATHER_S = 0.15  # under load, from one transaction's start to the next
_UPKEEP_S = 1.0
_MAX_GROUP_BATCHES = 512
_MAX_GROUP_BYTES = 24 << 20  # expanded
_MAX_WAIT_S = 10.0  # by then its agent has given up, and will send it again

_log = logging.getLogger("rankwatch")


@dataclass(slots=True)
class PendingBatch:
    """A request's body on its way to the database."""

    body: bytes
    received_us: int
    queued_s: float
    reply: Any  # whatever the caller needs to answer the request
    team: str = NO_TEAM
    world_size: int = 0
    upload: UploadedObject | None = None
    outcome: WriteResult | Exception | None = None


_Group = list[tuple[PendingBatch, UnpackedBatch]]


class BatchWriter:
    """Stores submitted batches. Its thread calls `answer` with those that have their outcome."""

    def __init__(
        self,
        store: Store,
        limits: Limits,
        counters: Counters,
        cache: EventCache,
        answer: Callable[[list[PendingBatch]], None],
    ) -> None:
        self._store = store
        self._limits = limits
        self._counters = counters
        self._cache = cache
        self._answer = answer
        self._queue: deque[PendingBatch] = deque()
        self._has_work = threading.Event()
        self._uploads = UploadQueue(store.objects, _uploadable, self._has_work.set)
        self._closing = False
        self._upkeep_due_s = 0.0
        self._thread = threading.Thread(target=self._run, name="rankwatch-ingest", daemon=True)
        self._thread.start()

    def submit(self, pending: PendingBatch) -> None:
        self._queue.append(pending)
        if not self._has_work.is_set():
            self._has_work.set()

    def close(self) -> None:
        self._closing = True
        self._has_work.set()
        self._thread.join()

    def _run(self) -> None:
        lone_batches = 0
        while not self._closing:
            self._upkeep()
            self._has_work.clear()
            self._store_uploaded()
            if not self._queue:
                if not self._closing:
                    self._has_work.wait(self._uploads.wait_s(_UPKEEP_S))
                continue
            began_s, waiting = time.monotonic(), len(self._queue)
            queued, batches = self._unpack_some()
            self._store_or_halve(self._uploads.hold(batches))
            if answered := [pending for pending in queued if pending.outcome is not None]:
                self._answer(answered)
            # Waiting for more pays when many hosts report, and would only slow a lone sender.
            lone_batches = lone_batches + 1 if len(queued) == 1 else 0
            if len(queued) >= waiting and lone_batches % _LONE_BATCHES_A_WAIT == 0:
                time.sleep(max(0.0, began_s + _GATHER_S - time.monotonic()))
        self._store_uploaded()
        self._upkeep()

    def _store_uploaded(self) -> None:
        for batches, upload in self._uploads.take_due(every=self._closing):
            for pending, _ in batches:
                pending.upload = upload
            self._store_or_halve(batches)
            self._answer([pending for pending, _ in batches])

    def _upkeep(self) -> None:
        """Save the incidents, and find out whether an outage is over."""
        if time.monotonic() < self._upkeep_due_s and not self._closing:
            return
        try:
            self._store.database.probe()
            # A failed try would prolong the outage, and make batches wait.
            if self._store.database.availability.outage is None:
                self._store.save_incidents(self._counters.incidents)
        except UnavailableError:
            pass  # they are kept for the next try
        except Exception:
            _log.exception("cannot save incidents; this is a bug in rankwatch")
        self._upkeep_due_s = time.monotonic() + _UPKEEP_S

    def _unpack_some(
        self,
    ) -> tuple[list[PendingBatch], _Group]:
        queued, batches = [], []
        expanded_bytes = 0
        overdue_s = time.monotonic() - _MAX_WAIT_S
        for _ in range(min(len(self._queue), _MAX_GROUP_BATCHES)):
            pending = self._queue.popleft()
            queued.append(pending)
            try:
                if pending.queued_s < overdue_s:
                    raise UnavailableError("too many batches are waiting for it")
                batch = unpack(pending.body)
            except Exception as error:
                _fail([pending], error)
                continue
            pending.world_size = batch.heading.origin.world_size
            batches.append((pending, batch))
            expanded_bytes += batch.expanded_bytes
            if expanded_bytes >= _MAX_GROUP_BYTES:
                break
        return queued, batches

    def _store_or_halve(self, batches: _Group) -> None:
        """Store batches in one transaction. A bad one is found by halving, and fails alone."""
        left: _Group = []
        try:
            self._check_and_store(batches)
        except Exception as error:
            unanswered = [each for each in batches if each[0].outcome is None]
            if isinstance(error, UnavailableError) or len(batches) == 1 or not unanswered:
                _fail([pending for pending, _ in unanswered], error)
            else:
                left = unanswered
        if left:  # outside the handler, since the error holds the batches' tables
            self._store_or_halve(left[: len(left) // 2])
            self._store_or_halve(left[len(left) // 2 :])

    def _check_and_store(self, batches: _Group) -> None:
        by_job: dict[tuple[str, str, int], _Group] = {}
        for pending, batch in batches:
            key = pending.team, batch.heading.origin.job, pending.world_size
            by_job.setdefault(key, []).append((pending, batch))
        checked: list[tuple[PendingBatch, ValidBatch]] = []
        handover = Handover(self._cache)
        for (team, _, world_size), group in by_job.items():
            queued, unpacked = zip(*group, strict=True)
            is_large = world_size > self._limits.summarize_above_ranks
            valid, events = check_together(unpacked, team, uses_summaries=is_large)
            handover.add(range(len(checked), len(checked) + len(valid)), events)
            checked += zip(queued, valid, strict=True)
        if not checked:
            return
        for pending, each in checked:
            each.upload = pending.upload
        with self._cache.filling:
            received = [(each, pending.received_us) for pending, each in checked]
            outcomes = self._store.ingest(received, handover.take_results)
            for (pending, stored), outcome in zip(checked, outcomes, strict=True):
                pending.outcome = outcome
                if isinstance(outcome, WriteResult):
                    self._counters.batches += 1
                    self._counters.batch_bytes += len(pending.body)
                    self._counters.events += outcome.new_events
                    self._counters.repeated_blocks += len(stored.blocks) - outcome.new_blocks
            handover.fill_cache()


def _uploadable(item: tuple[PendingBatch, UnpackedBatch]) -> Uploadable:
    pending, batch = item
    origin = batch.heading.origin
    blocks = [block[:2] for block in batch.blocks]
    return Uploadable((pending.team, origin.job, origin.launch), origin.stream, blocks)


def _fail(queued: list[PendingBatch], error: Exception) -> None:
    if not isinstance(error, FormatError | UnavailableError):
        _log.error("cannot store a batch; this is a bug in rankwatch", exc_info=error)
    error.__traceback__ = error.__cause__ = error.__context__ = None  # they hold the batch's tables
    for pending in queued:
        pending.outcome = error
