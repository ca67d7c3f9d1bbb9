"""Posts batches to one destination, retries with backoff, and warns if it stays unreachable."""

import random
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Protocol

from rankwatch.client.agent.collect.host import HostStream
from rankwatch.client.agent.event_loop import BackgroundThread, EventLoop
from rankwatch.client.agent.export.queue import DestinationQueue
from rankwatch.client.agent.export.spool import SpooledBlock
from rankwatch.client.agent.losses import Cause
from rankwatch.protocol.batch import Batch
from rankwatch.protocol.kill_order import KillOrder

_RETRY_DELAYS_S = (0.1, 2.0)
_LONGEST_RETRY_AFTER_S = 30.0
_JITTER = 0.5  # so that hosts which failed together do not come back together
_REPORT_PERIODS_S = (0.1, 5.0)
# The first batch after a failure is small, so that the newest state gets through at once.
_BATCH_BYTES = (32 << 10, 2 << 20)
_WARN_AFTER_S = 3.0  # a restart of the server is not worth a warning
_STUCK_FAILING_S = 0.3
_STUCK_SILENT_S = 2.0


@dataclass(frozen=True, kw_only=True)
class Acknowledgement:
    hang_after_s: float = 10.0
    report_period_s: float = 0.5
    attempt: int = 0
    new_stream: bool = False  # it held nothing of this stream before
    wants_metadata: bool = False  # it asks for all of them again
    wants_summaries: bool = False
    kill_order: KillOrder | None = None
    verdict: str = ""


class Failure(Enum):
    ABSENT = auto()  # nothing listens there, so the batch was not stored
    UNCLEAR = auto()  # it may have been stored
    BUSY = auto()  # likewise, but a server has answered, and asks for patience
    DENIED = auto()  # not stored, through no fault of the batch
    REFUSED = auto()  # not stored; the batch may be at fault, or a proxy


# How long we stay after the last rank, by how the last post failed.
_FINAL_WAIT_S = {Failure.ABSENT: 5.0, Failure.DENIED: 0.6}
_LONGEST_FINAL_WAIT_S = 30.0
_UNCONFIRMED_FINAL_WAIT_S = {True: 0.6, False: 5.0}  # by whether it is failing


class DeliveryError(Exception):
    def __init__(self, cause: str, failure: Failure, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.failure = failure
        self.retry_after_s = retry_after_s


class Destination(Protocol):
    address: str
    action: str  # completes "cannot ..."
    offsets_word: int  # where each ring keeps this destination's delivery

    @property
    def is_known_to_exist(self) -> bool:
        """Whether the address is known to be right, so that a failure means an outage."""

    def post(self, batch: Batch, events_before: int) -> Acknowledgement:
        """Deliver a batch, or raise DeliveryError. It runs off the main loop."""


class Sender:
    def __init__(
        self, destination: Destination, loop: EventLoop, warn_once: Callable[[str], None]
    ) -> None:
        self.destination = destination
        self._posts = BackgroundThread(loop)
        self.hang_after_s = 10.0
        self.report_period_s = 0.5
        self._acknowledged_s = 0.0
        self._failure: Failure | None = None
        self._in_flight: HostStream | None = None
        self._warn_once = warn_once
        self._cause = "no answer"
        self._batch_bytes = _BATCH_BYTES[0]
        self._unanswered_since_s = 0.0
        self._retry_delay_s = 0.0
        self._next_try_s = 0.0
        self._turn = 0

    def pending(self, stream: HostStream) -> DestinationQueue:
        return stream.queue.by_destination[self.destination.offsets_word]

    def has_delivered(self, stream: HostStream) -> bool:
        return self.pending(stream).is_empty and self._in_flight is not stream

    def is_idle(self, streams: Sequence[HostStream]) -> bool:
        """Whether `work` has nothing to do before the next collection."""
        return not self._unanswered_since_s and all(map(self.has_delivered, streams))

    @property
    def is_stuck(self) -> bool:
        """Whether a process that is leaving would wait for us in vain."""
        return self._unanswered_s >= (_STUCK_FAILING_S if self._failure else _STUCK_SILENT_S)

    @property
    def is_unreachable(self) -> bool:
        """Whether the destination is failing or unknown, and not merely slow."""
        return self.is_stuck and bool(self._failure or not self.destination.is_known_to_exist)

    def is_done_or_stuck(self, streams: Sequence[HostStream]) -> bool:
        return self.is_stuck or all(map(self.has_delivered, streams))

    def has_timed_out(self, job_ended_s: float) -> bool:
        if self.destination.is_known_to_exist:
            limit_s = _FINAL_WAIT_S.get(self._failure or Failure.UNCLEAR, _LONGEST_FINAL_WAIT_S)
        else:
            limit_s = _UNCONFIRMED_FINAL_WAIT_S[self._failure is not None]
        return time.monotonic() - max(job_ended_s, self._acknowledged_s) > limit_s

    @property
    def _unanswered_s(self) -> float:
        return time.monotonic() - self._unanswered_since_s if self._unanswered_since_s else 0.0

    def work(self, streams: Sequence[HostStream]) -> None:
        """Post one stream's next batch, unless a post is under way or we are backing off."""
        is_leaving = any(stream.closing for stream in streams)
        if (is_leaving or self._unanswered_s >= _WARN_AFTER_S) and self.is_unreachable:
            self._warn_unreachable()
        for stream in streams:
            self.pending(stream).retry_refused_metadata_if_due()
        ready = [stream for stream in streams if not self.pending(stream).is_empty]
        if self._in_flight or not ready or time.monotonic() < self._next_try_s:
            return
        # An attempt is posted before its successor, so that they are numbered in order.
        self._turn += 1
        unknown = (stream for stream in ready if not self.pending(stream).was_acknowledged)
        stream = self._in_flight = next(unknown, ready[self._turn % len(ready)])
        pending = self.pending(stream)
        batch, blocks = stream.next_batch(pending, self._batch_bytes)
        self._unanswered_since_s = self._unanswered_since_s or time.monotonic()
        self._posts.submit(
            partial(self.destination.post, batch, pending.delivered),
            partial(self._on_answer, stream, batch, blocks, stream.closing),
        )

    def retry_now(self) -> None:
        """Try again at once: a rank has ended, and there may be no later chance."""
        if self._failure is not Failure.BUSY:
            self._next_try_s = 0.0

    def _on_answer(
        self,
        stream: HostStream,
        batch: Batch,
        blocks: list[SpooledBlock],
        closing: set[int],
        answer: Acknowledgement | Exception,
    ) -> None:
        self._in_flight = None
        if isinstance(answer, Exception):
            if not isinstance(answer, DeliveryError):
                answer = DeliveryError(f"{type(answer).__name__}: {answer}", Failure.UNCLEAR)
            self._on_failure(stream, batch, blocks, answer)
            return
        pending = self.pending(stream)
        stream.queue.acknowledge(pending, blocks, batch.metadata)
        if (culprit := pending.refusals.note_accepted(_parts(batch, blocks))) is not None:
            self._skip_refused(stream, culprit)
        if answer.wants_metadata or (answer.new_stream and pending.was_acknowledged):
            stream.queue.resend_metadata(pending)
        pending.was_acknowledged = True
        pending.attempt, pending.kill_order = answer.attempt, answer.kill_order
        pending.verdict = answer.verdict
        if not batch.behind:
            pending.flushed_ranks |= closing
        shortest_s, longest_s = _REPORT_PERIODS_S
        self.report_period_s = max(shortest_s, min(longest_s, answer.report_period_s))
        self.hang_after_s = answer.hang_after_s
        self._acknowledged_s = time.monotonic()
        self._failure = None
        self._batch_bytes = min(2 * self._batch_bytes, _BATCH_BYTES[1])
        self._unanswered_since_s = self._retry_delay_s = 0.0

    def _on_failure(
        self, stream: HostStream, batch: Batch, blocks: list[SpooledBlock], error: DeliveryError
    ) -> None:
        pending = self.pending(stream)
        pending.has_new_state, pending.kill_order = True, None
        self._failure = error.failure
        self._cause = str(error)
        self._batch_bytes = _BATCH_BYTES[0]
        if error.failure in (Failure.UNCLEAR, Failure.BUSY):
            # The answer that we missed may have said that the database is a new one.
            stream.queue.resend_metadata(pending)
        elif error.failure is Failure.REFUSED:
            pending.refusals.note_refused(_parts(batch, blocks))
        shortest_s, longest_s = _RETRY_DELAYS_S
        self._retry_delay_s = min(max(2 * self._retry_delay_s, shortest_s), longest_s)
        delay_s = self._retry_delay_s * random.uniform(1 - _JITTER, 1)
        asked_s = min(error.retry_after_s, _LONGEST_RETRY_AFTER_S) * random.uniform(1, 1 + _JITTER)
        self._next_try_s = time.monotonic() + max(delay_s, asked_s)

    def _skip_refused(self, stream: HostStream, culprit: Hashable) -> None:
        """Drop a refused block, since blocks go in order, or set refused metadata aside."""
        pending = self.pending(stream)
        if isinstance(culprit, SpooledBlock):
            stream.queue.give_up(pending, culprit, Cause.REFUSED_EVENTS)
        elif isinstance(culprit, tuple):
            pending.set_aside(culprit)
        self._warn_unreachable()

    def _warn_unreachable(self) -> None:
        self._warn_once(
            f"cannot {self.destination.action} ({self._cause}). Training goes on; events are "
            "kept for it while the job runs, and any that are lost are counted."
        )


def _parts(batch: Batch, blocks: list[SpooledBlock]) -> list[Hashable]:
    return [*((type(entry), entry.key) for entry in batch.metadata), *blocks]
