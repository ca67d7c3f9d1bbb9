"""Decides when to post, retries with backoff, and warns once when the server stays away."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from rankwatch.client.agent.background import Background
from rankwatch.client.agent.outbox import Block
from rankwatch.client.agent.ranks import JoinedRank
from rankwatch.client.agent.streams import Stream
from rankwatch.client.agent.uplink import Acknowledgement, DeliveryError, Uplink
from rankwatch.client.settings import Settings
from rankwatch.protocol.batch import Batch, encode_batch
from rankwatch.protocol.ring import Word

_RETRY_DELAYS_S = (0.1, 2.0)
_LONGEST_RETRY_AFTER_S = 30.0
_WARN_AFTER_S = 3.0  # a restart of the server is not worth a warning
_WARN_AT_EXIT_AFTER_S = 2.0  # for a server that has never answered, and may still be loading


class Courier:
    def __init__(self, settings: Settings, warn: Callable[[str], None], *, under_run: bool) -> None:
        self.posts = Background()
        self.hang_after_s = 10.0
        self.is_failing = False
        self.acknowledged_s = 0.0
        self.in_flight: Stream | None = None
        self._server = settings.server
        self._uplink = Uplink(settings)
        self._warn = warn
        self._has_warned = False
        self._count_is_told = under_run  # that command says it, in its closing line
        self._cause = "no answer"
        self._unanswered_since_s = 0.0
        self._retry_delay_s = 0.0
        self._next_try_s = 0.0
        self._turn = 0

    def work(self, streams: Sequence[Stream]) -> None:
        """Post one stream's news, unless a post is under way or we are backing off."""
        now_s = time.monotonic()
        closing = [rank for stream in streams for rank in stream.closing]
        if self._unanswered_since_s:
            patience_s = _WARN_AFTER_S
            if closing and (self.is_failing or not self.acknowledged_s):
                patience_s = 0.0 if self.is_failing else _WARN_AT_EXIT_AFTER_S
            if now_s - self._unanswered_since_s >= patience_s:
                if self.is_failing or not self.acknowledged_s:
                    self._warn_unreachable()
                    self._tell_undelivered(streams)
                _release(closing)
        ready = [stream for stream in streams if stream.has_news or not stream.outbox.is_empty]
        if self.in_flight or not ready or now_s < self._next_try_s:
            return
        for stream in ready:  # not while a post is under way: its blocks may yet be stored
            stream.settle([], stream.outbox.shed(), lost=True)
        # An attempt is introduced before its successor, so that they are numbered in order.
        self._turn += 1
        unknown = (stream for stream in ready if not stream.was_acknowledged)
        stream = self.in_flight = next(unknown, ready[self._turn % len(ready)])
        batch, blocks = stream.next_batch()
        self._unanswered_since_s = self._unanswered_since_s or now_s
        self.posts.submit(
            partial(self._uplink.post, encode_batch(batch)),
            partial(self._on_answer, stream, batch, blocks, stream.closing),
        )

    def _on_answer(
        self,
        stream: Stream,
        batch: Batch,
        blocks: list[Block],
        closing: list[JoinedRank],
        answer: Acknowledgement | Exception,
    ) -> None:
        self.in_flight = None
        self.is_failing = isinstance(answer, Exception)
        if isinstance(answer, Exception):
            self._on_failure(stream, batch, blocks, answer)
            return
        stream.settle(batch.facts, blocks, lost=False)
        if answer.new_stream and stream.was_acknowledged:
            stream.outbox.resend_facts()
        stream.was_acknowledged = True
        self.hang_after_s = answer.hang_after_s
        self.acknowledged_s = time.monotonic()
        self._unanswered_since_s = self._retry_delay_s = 0.0
        if not batch.behind:
            _release(closing)

    def _on_failure(
        self, stream: Stream, batch: Batch, blocks: list[Block], error: Exception
    ) -> None:
        self._cause = str(error)
        stream.has_news = True
        shortest_s, longest_s = _RETRY_DELAYS_S
        self._retry_delay_s = min(max(2 * self._retry_delay_s, shortest_s), longest_s)
        delay_s = self._retry_delay_s
        if isinstance(error, DeliveryError):
            delay_s = max(delay_s, min(error.retry_after_s, _LONGEST_RETRY_AFTER_S))
            if error.final:
                stream.settle(batch.facts, blocks, lost=True)
                self._warn_unreachable()
        self._next_try_s = time.monotonic() + delay_s * random.uniform(1.0, 1.25)

    def hurry(self) -> None:
        """Try again at once: a rank has ended, and there may be no later chance."""
        self._next_try_s = 0.0

    def _warn_unreachable(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"cannot report to the server at {self._server} ({self._cause}). Training goes "
                "on; events are kept for it while the job runs, and any that are lost are counted."
            )

    def _tell_undelivered(self, streams: Sequence[Stream]) -> None:
        """The last rank to leave says how much is lost, since the server cannot."""
        leaving = all(
            rank in stream.closing or rank.process.exited_us
            for stream in streams
            for rank in stream.ranks.values()
        )
        count = sum(stream.undelivered for stream in streams)
        if leaving and count and not self._count_is_told:
            self._count_is_told = True
            self._warn(f"{count} events did not reach {self._server}")


def _release(closing: Sequence[JoinedRank]) -> None:
    for rank in closing:
        rank.ring.words[Word.FLUSHED] = 1
