"""A trace in Chrome's JSON format, which Perfetto opens: a process a rank, a track a group."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from rankwatch.protocol.names import format_ranks, storable
from rankwatch.protocol.tables import Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, FIRST_MARK, Op
from rankwatch.server.api.export.source import CallFormatter, ExportSource

TraceEvent = dict[str, Any]

_ARGUMENTS = ("group", "dtype", "count", "bytes", "shape", "reduction", "peer", "state", "site")
_STEPS = "steps"
_FINDINGS = -1  # in place of a rank


def write_trace(source: ExportSource) -> Iterator[bytes]:
    job = source.job
    about = {
        "job": job.name,
        "attempt": job.attempt,
        "status": job.status,
        "world_size": job.world_size,
        "dropped_events": source.dropped_events,
    }
    trace = _Trace(source)
    trace.add_findings()
    yield b'{"metadata":%b,"traceEvents":[\n' % msgspec.json.encode(about)
    yield trace.take().removeprefix(b",\n")
    for events in source.finished():
        trace.add_events(events, is_open=False)
        yield trace.take()
    trace.add_events(source.open, is_open=True)
    trace.end_steps()
    yield trace.take() + b"\n]}\n"


class _Trace:
    def __init__(self, source: ExportSource) -> None:
        self._source = source
        self._calls = CallFormatter(source.labels, _words_of_call)
        self._pending: list[TraceEvent] = []
        self._named: set[int] = set()
        # By rank and track: each lane's thread id, and when its last slice ends.
        self._lanes: dict[tuple[int, str], list[list[int]]] = defaultdict(list)
        self._last_thread = source.job.world_size + 1  # lower ids would be processes' main threads
        self._steps: dict[int, tuple[int, int]] = {}  # each rank's latest step, and its start
        self._name_process(_FINDINGS, "findings")

    def take(self) -> bytes:
        pending, self._pending = self._pending, []
        return b"".join([b",\n" + msgspec.json.encode(event) for event in pending])

    def add_findings(self) -> None:
        window = self._source
        for record in sorted(self._source.records, key=lambda record: record.began_us):
            finding = record.finding
            end_us = record.ended_us or self._source.job.updated_us
            if record.began_us <= window.end_us and (record.open or end_us >= window.start_us):
                arguments = {
                    "summary": finding.summary,
                    "advice": finding.advice,
                    "culprits": format_ranks(finding.culprits),
                    "open": record.open,
                }
                self._add(_FINDINGS, "findings", finding.kind, record.began_us, end_us, arguments)

    def add_events(self, events: Table, *, is_open: bool) -> None:
        for words, rank, step, seq, enqueued_us, started_us, end_us in self._calls.rows(events):
            track, name, arguments = words
            if track == _STEPS:
                self._end_step(rank, step, enqueued_us)
                self._steps[rank] = step, enqueued_us
                continue
            arguments = {**arguments, "step": step}
            if seq:
                arguments["seq"] = seq
            if started_us > enqueued_us:
                arguments["queued_us"] = started_us - enqueued_us
            if is_open:
                name += " (unfinished)"
            self._add(rank, track, name, started_us or enqueued_us, end_us, arguments)

    def end_steps(self) -> None:
        for rank in self._steps:
            self._end_step(rank, 0, 0)

    def _end_step(self, rank: int, next_step: int, next_us: int) -> None:
        """Add a rank's last step, which lasts until its next one, or else is drawn as a moment."""
        if rank in self._steps:
            step, start_us = self._steps[rank]
            end_us = next_us if next_step == step + 1 else start_us
            self._add(rank, _STEPS, f"step {step}", start_us, end_us, {})

    def _add(
        self, rank: int, track: str, name: str, start_us: int, end_us: int, arguments: TraceEvent
    ) -> None:
        end_us = max(start_us, end_us)
        # Perfetto loses slices that overlap on one thread, so such a slice takes another lane.
        for lane in self._lanes[rank, track]:
            if lane[1] <= start_us:
                break
        else:
            lane = self._open_lane(rank, track)
        lane[1] = max(end_us, start_us + 1)
        self._pending.append(
            {
                "ph": "X",
                "name": name,
                "pid": _process_id(rank),
                "tid": lane[0],
                "ts": start_us,
                "dur": end_us - start_us,
                "args": arguments,
            }
        )

    def _open_lane(self, rank: int, track: str) -> list[int]:
        if rank not in self._named:
            host = self._source.hosts.get(rank)
            self._name_process(rank, f"rank {rank}" + (f" ({host})" if host else ""))
        self._last_thread += 1
        self._add_metadata("thread_name", rank, self._last_thread, name=track)
        lane = [self._last_thread, 0]
        self._lanes[rank, track].append(lane)
        return lane

    def _name_process(self, rank: int, name: str) -> None:
        self._named.add(rank)
        self._add_metadata("process_name", rank, _process_id(rank), name=name)
        self._add_metadata("process_sort_index", rank, _process_id(rank), sort_index=rank)

    def _add_metadata(self, what: str, rank: int, thread: int, /, **arguments: object) -> None:
        self._pending.append(
            {"ph": "M", "name": what, "pid": _process_id(rank), "tid": thread, "args": arguments}
        )


def _words_of_call(op: int, event: dict[str, Any]) -> tuple[str, str, TraceEvent]:
    """A call's track, name and arguments."""
    if op >= FIRST_MARK:
        track = _STEPS if op == Op.STEP else "gc" if op == Op.GC else "spans"
        return track, event["site"] or event["op"], {}
    # It ends in a bracket, since Perfetto puts the thread's id after it.
    group = f"group {event['group'] or '?'} (ranks {storable(event['members'] or '?', 40)})"
    arguments = {key: event[key] for key in _ARGUMENTS if event[key] is not None}
    return group if op < FIRST_LIFECYCLE else "connections", event["op"], arguments


def _process_id(rank: int) -> int:
    return rank + 2  # Perfetto takes 0 for the kernel's idle process, and 1 holds the findings
