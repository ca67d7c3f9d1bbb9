"""Records steps, spans and garbage collections for the timeline."""

import math
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from rankwatch.client import session
from rankwatch.client.recorder.recorder import Recorder
from rankwatch.client.recorder.step_counter import ParameterGroups
from rankwatch.client.safety import guarded, seconds_of
from rankwatch.protocol.ring import Word
from rankwatch.protocol.vocabulary import Op

_SHORTEST_COLLECTION_NS = 2_000_000
_collection_began_ns = 0


@guarded
def step() -> None:
    if (current := session.current) is not None:
        if not current.recorder.marks.steps_are_marked:
            current.recorder.marks.steps_are_marked = True
            current.recorder.writer.words[Word.STEP] = 0
        current.recorder.marks.step()


def optimizer_entered() -> None:
    if (current := session.current) is not None:
        current.step_counter.enter()


@guarded
def optimizer_stepped(optimizer: object, groups_of: Callable[[Any], ParameterGroups]) -> None:
    """Count a step if this call of an optimizer makes one, unless the user marks steps."""
    current = session.current
    if current is None or current.recorder.marks.steps_are_marked:
        return
    if steps := current.step_counter.leave(groups_of(optimizer)):
        current.recorder.marks.step(steps)


class Span:
    """A context manager that is in the rank's state while it is open, and is logged when it ends.
    With no name it does nothing."""

    def __init__(self, name: str | None, expect_s: float | None = None) -> None:
        self._name = name
        self._expect_s = expect_s
        self._entries: list[tuple[int, Recorder | None, int]] = []

    def __enter__(self) -> None:
        if self._name is not None:
            self._entries.append((monotonic_ns(), None, 0))
            self._open()

    def __exit__(self, *exception: object) -> None:
        if self._entries:
            self._close(*self._entries.pop())

    @guarded
    def _open(self) -> None:
        if (current := session.current) is not None:
            recorder, began_ns = current.recorder, self._entries[-1][0]
            expect_ms = math.ceil(seconds_of("expect_s", self._expect_s) * 1000)
            offset = recorder.marks.open_span(
                began_ns, recorder.sites.intern(str(self._name)), expect_ms
            )
            self._entries[-1] = began_ns, recorder, offset

    @guarded
    def _close(self, began_ns: int, opened_in: Recorder | None, offset: int) -> None:
        if (current := session.current) is not None:
            recorder = current.recorder
            if offset and opened_in is recorder:
                recorder.marks.close_span(offset)
            recorder.marks.log(Op.SPAN, began_ns, recorder.sites.intern(str(self._name)))


@guarded
def on_garbage_collection(phase: str, info: dict[str, int]) -> None:
    global _collection_began_ns
    if phase == "start":
        _collection_began_ns = monotonic_ns()
    elif session.current and monotonic_ns() - _collection_began_ns >= _SHORTEST_COLLECTION_NS:
        session.current.recorder.marks.log(Op.GC, _collection_began_ns)
