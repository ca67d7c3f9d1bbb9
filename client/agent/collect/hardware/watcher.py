"""Runs a host's hardware sources, and turns what they observe into events, only when it changes."""

import time
from collections.abc import Sequence
from dataclasses import replace

from rankwatch.client.agent.collect.hardware.gpus import Gpus
from rankwatch.client.agent.collect.hardware.kernel import KernelSource
from rankwatch.client.agent.collect.hardware.nvml import NvmlSource
from rankwatch.client.agent.collect.hardware.ports import PortSource
from rankwatch.client.agent.collect.hardware.source import Observation, RankView, SourceThread
from rankwatch.client.agent.collect.process import monotonic_us
from rankwatch.client.safety import is_strict
from rankwatch.protocol.metadata import HARDWARE_REFRESH_US, HardwareEvent
from rankwatch.protocol.names import storable
from rankwatch.protocol.validation import MAX_ITEMS

UNRESPONSIVE_US = 10_000_000
_UNRESPONSIVE_AT_START_US = 60_000_000  # NVML's start is slow while a job's ranks start too
_LONGEST_TICK_US = 3_000_000  # after a longer gap we were suspended, and NVML with us
_URGENT_WAIT_S = 0.3
_REPEAT_US = 2_000_000  # after this, a kill or an Xid that comes again is sent again
_MAX_EVENTS = 512
_MAX_TEXT_CHARS = 400

_Key = tuple[str, str, str]


class HardwareWatcher:
    def __init__(self, root: str = "/") -> None:
        gpus = Gpus()
        self._nvml = NvmlSource(gpus)
        sources = (self._nvml, KernelSource(gpus, root), PortSource(root))
        self._threads = [SourceThread(source) for source in sources]
        # By thread: the lasting states of its last whole reading, and of the one under way.
        self._states: list[tuple[set[_Key], set[_Key]]] = [(set(), set()) for _ in sources]
        self._ranks: Sequence[RankView] = ()
        self._events: dict[_Key, HardwareEvent] = {}  # as last sent
        self._changed: dict[_Key, HardwareEvent] = {}
        self._answers = self._unanswered_us = 0
        self._collected_us = monotonic_us()

    def collect(self, ranks: Sequence[RankView], *, is_urgent: bool) -> list[HardwareEvent]:
        """The events that are new or have changed.

        `is_urgent` says that a rank has just failed. The sources are then read at once, and briefly
        waited for, so that the evidence travels with the failure.
        """
        if is_urgent or ranks != self._ranks:
            self._ranks = ranks
            for thread in self._threads:
                thread.ranks = ranks
                thread.read_now()
        if is_urgent:
            deadline_s = time.monotonic() + _URGENT_WAIT_S
            for thread in self._threads:
                thread.wait(deadline_s)
        for thread, states in zip(self._threads, self._states, strict=True):
            self._take_results(thread, *states)
        self._check_nvml_answers()
        changed, self._changed = self._changed, {}
        return list(changed.values())

    def close(self) -> None:
        self._nvml.kill()
        for thread in self._threads:
            thread.close()

    def _take_results(self, thread: SourceThread, earlier: set[_Key], present: set[_Key]) -> None:
        while not thread.results.empty():
            result = thread.results.get()
            if isinstance(result, Observation):
                self._observe(result)
                if result.is_lasting:
                    present.add(result[:3])
            elif result is None:
                for key in earlier - present:
                    self._end(key)
                earlier.clear()
                earlier |= present
                present.clear()
            elif is_strict():  # else a source's bug costs only its evidence
                raise result

    def _observe(self, seen: Observation) -> None:
        key, now_us = seen[:3], monotonic_us()
        earlier = self._events.get(key)
        if not seen.ranks or (earlier is None and len(self._events) >= _MAX_EVENTS):
            return
        event = HardwareEvent(
            rank=earlier.rank if earlier else min(each.rank for each in self._ranks),
            ranks=list(seen.ranks[:MAX_ITEMS]),
            source=seen.source,
            device=storable(seen.device, _MAX_TEXT_CHARS),
            code=seen.code,
            text=storable(seen.text, _MAX_TEXT_CHARS),
            first_us=now_us,
            last_us=now_us,
            name=storable(seen.name, _MAX_TEXT_CHARS),
        )
        age_us = now_us - earlier.last_us if earlier else 0
        if earlier and not earlier.is_over and age_us < 2 * HARDWARE_REFRESH_US:
            # Of the reports of one Xid, the first line is kept, unless a later one is fatal.
            # NVML's report has no line.
            is_better = seen.source == "xid" and (
                bool(event.text and not earlier.text)
                or (" Fatal" in event.text and " Fatal" not in earlier.text)
            )
            is_fault = seen.source == "xid" or seen.code in ("memory_limit", "oom_kill")
            is_due = age_us >= (_REPEAT_US if is_fault else HARDWARE_REFRESH_US)
            if not (is_due or is_better or event.ranks != earlier.ranks):
                return
            text = earlier.text if seen.source == "xid" and not is_better else event.text
            event = replace(event, first_us=earlier.first_us, text=text)
        self._events[key] = self._changed[key] = event

    def _end(self, key: _Key) -> None:
        if (event := self._events.get(key)) and not event.is_over:
            ended = replace(event, last_us=monotonic_us(), is_over=True)
            self._events[key] = self._changed[key] = ended

    def _check_nvml_answers(self) -> None:
        now_us, answers = monotonic_us(), self._nvml.answers
        tick_us, self._collected_us = min(now_us - self._collected_us, _LONGEST_TICK_US), now_us
        is_stuck = self._nvml.is_waiting and answers == self._answers
        self._answers, self._unanswered_us = answers, (self._unanswered_us + tick_us) * is_stuck
        if self._unanswered_us < (UNRESPONSIVE_US if answers else _UNRESPONSIVE_AT_START_US):
            self._end(("nvml", "", "unresponsive"))
            return
        # The driver has one lock for all GPUs, so the call that hangs does not say which is sick.
        text = f"a call of NVML has taken {self._unanswered_us // 1_000_000} s"
        users = [each.rank for each in self._ranks if each.gpus]
        self._observe(Observation("nvml", "", "unresponsive", text, users))
