"""Writes a rank's steps, spans and garbage collections to its ring."""

import threading
from contextlib import AbstractContextManager
from time import monotonic_ns

from rankwatch.client.recorder.call_stacks import CallSites
from rankwatch.client.recorder.operation import STAMP_BYTES, Call, Operation, packed
from rankwatch.client.recorder.ring_writer import RingWriter, SlotTable
from rankwatch.protocol.ring import RECORD, Word
from rankwatch.protocol.vocabulary import Op, State

_MAX_OPEN_SPANS = 32
_SPAN_STAMP = 1 << 62  # beyond every operation's number


class MarkWriter:
    def __init__(
        self, writer: RingWriter, sites: CallSites, lock: AbstractContextManager[bool]
    ) -> None:
        """`lock` is that of the ring's operations."""
        self.steps_are_marked = False
        self._writer = writer
        self._sites = sites
        self._lock = lock
        self._memory = writer.memory
        self._words = writer.words
        self._all_words = memoryview(writer.memory).cast("Q")  # each is stored whole
        self._open_spans = 0

    def log(self, op: Op, began_ns: int, label: int = 0, seq: int = 0) -> None:
        """Log a span, a step or a garbage collection that ends now."""
        operation = Operation(0, began_ns, 0, seq, label, Call(op=op), self._words[Word.STEP], 0)
        operation.state = State.COMPLETED
        operation.started_ns = began_ns
        operation.finished_ns = monotonic_ns()
        with self._lock:
            self._writer.slots.log(packed(0, operation))

    def open_span(self, began_ns: int, label: int, expect_ms: int) -> int:
        """Put a span in the open table. Returns its row's offset, or 0 if it got none."""
        call = Call(elements=expect_ms, op=Op.SPAN)
        with self._lock:
            slots = self._writer.slots
            # Spans that are never left must not take the rows that operations need.
            if self._open_spans >= _MAX_OPEN_SPANS or not (offset := slots.take(SlotTable.OPEN)):
                return 0
            self._open_spans += 1
            stamp = _SPAN_STAMP + began_ns
            span = Operation(stamp, began_ns, 0, 0, label, call, self._words[Word.STEP], 0)
            span.started_ns = began_ns
            self._memory[offset + STAMP_BYTES : offset + RECORD.size] = packed(stamp, span)[
                STAMP_BYTES:
            ]
            self._all_words[offset >> 3] = stamp
            return offset

    def close_span(self, offset: int) -> None:
        with self._lock:
            self._open_spans -= 1
            self._all_words[offset >> 3] = 0
            self._writer.slots.give_back(SlotTable.OPEN, offset)

    def step(self, count: int = 1) -> None:
        self._words[Word.STEP] += count
        self._sites.threads.current()  # the agent must know of a thread that only steps
        self._words[Word.STEPPING_THREAD] = threading.get_native_id()
        self.log(Op.STEP, monotonic_ns())
