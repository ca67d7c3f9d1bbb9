"""A window of a job's time: its spans or, when they are too many to draw, a heatmap."""

from collections.abc import Iterator

import numpy as np

from rankwatch.protocol.tables import EVENT, Column, Table, concatenate
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE
from rankwatch.server.api import schemas
from rankwatch.server.api.heatmap import HeatmapBuilder
from rankwatch.server.api.operations import Labels, read_open, rows_of
from rankwatch.server.decoding import events_of
from rankwatch.server.store import Job, Reader

MAX_SPANS = 5000
# What one request may read. Past that, the start of the window is left out.
MAX_SCANNED_BLOCKS = 5000
MAX_SCANNED_EVENTS = 2_000_000
_EVENTS_AT_ONCE = 100_000


def read_timeline(reader: Reader, job: Job, start_us: int, end_us: int) -> schemas.Timeline:
    heatmap = HeatmapBuilder(job.world_size, start_us, end_us)
    tables: list[Table] = []
    found = pending = scanned = 0
    truncated = False
    for count, block in enumerate(reader.blocks_between(job.id, start_us, end_us)):
        if count >= MAX_SCANNED_BLOCKS or scanned >= MAX_SCANNED_EVENTS:
            truncated = True
            break
        scanned += block.events
        events = events_of(block)
        tables.append(events.compress((_ends(events) >= start_us) & (_starts(events) <= end_us)))
        found += len(tables[-1])
        pending += len(tables[-1])
        if pending > max(_EVENTS_AT_ONCE, MAX_SPANS):
            _paint(heatmap, concatenate(tables, EVENT))
            tables, pending = [], 0

    still_open, seen_us = read_open(reader, job)
    still_open["finished_us"] = seen_us
    finished = concatenate(tables, EVENT)
    crowded = found > MAX_SPANS
    if crowded:
        _paint(heatmap, concatenate([finished, still_open], EVENT))
        finished = finished[:0]
    excess = max(0, len(finished) + len(still_open) - MAX_SPANS)
    finished = finished[np.argsort(_starts(finished), kind="stable")][excess:]
    labels = Labels(reader, job)
    return schemas.Timeline(
        start_us=start_us,
        end_us=end_us,
        first_us=job.first_event_us,
        now_us=job.updated_us,
        world_size=job.world_size,
        truncated=truncated or excess > 0,
        spans=[*_spans(labels, finished, False), *_spans(labels, still_open[:MAX_SPANS], True)],
        heatmap=heatmap.build() if crowded else None,
    )


def _starts(events: Table) -> Column:
    return np.where(events["started_us"] != 0, events["started_us"], events["enqueued_us"])


def _ends(events: Table) -> Column:
    starts = _starts(events)
    return np.where(events["finished_us"] != 0, np.maximum(events["finished_us"], starts), starts)


def _paint(heatmap: HeatmapBuilder, events: Table) -> None:
    communicates = events["op"] < FIRST_LIFECYCLE
    heatmap.add(*(each[communicates] for each in (events["rank"], _starts(events), _ends(events))))


def _spans(labels: Labels, events: Table, is_open: bool) -> Iterator[schemas.Span]:
    times = zip(_starts(events).tolist(), _ends(events).tolist(), strict=True)
    for row, (start_us, end_us) in zip(rows_of(events), times, strict=True):
        yield schemas.Span(**labels.describe(row), start_us=start_us, end_us=end_us, open=is_open)
