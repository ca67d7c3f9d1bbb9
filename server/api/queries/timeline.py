"""A window of a job's time: its spans or, when they are too many to draw, a heatmap.

A window that few blocks cover is read from them. Any other comes from the rollups.
"""

import numpy as np

from rankwatch.matching.blocked_time import BlockedTime, is_timed, starts_of
from rankwatch.protocol.columns import Events
from rankwatch.protocol.names import format_ranks
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import Op
from rankwatch.server.analysis.rules import category_of
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.findings import records_touching
from rankwatch.server.api.queries.heatmap import Grid
from rankwatch.server.api.queries.operations import Labels, read_open
from rankwatch.server.api.queries.selection import Selection, load
from rankwatch.server.api.queries.spans import (
    NO_TROUBLE,
    UNKNOWN_US,
    describe_spans,
    open_intervals,
    troubles_of,
    waiting_so_far_us,
)
from rankwatch.server.api.queries.transfer_times import TransferTimes
from rankwatch.server.api.queries.window_sums import WindowReader
from rankwatch.server.rollups import levels
from rankwatch.server.rollups.cells import Cells
from rankwatch.server.rollups.markers import SPAN, Marks, StepTimer, spans_of
from rankwatch.server.rollups.query import Content
from rankwatch.server.store import Job, Reader

MAX_SPANS = 5000
MAX_BINS = 400
_MAX_MARKS = 200
_BINS_FROM_EVENTS = 300
_ENOUGH_BINS = 100


class TimelineReader:
    """Answers one request."""

    def __init__(
        self,
        reader: Reader,
        job: Job,
        labels: Labels,
        wanted: Selection,
        start_us: int,
        end_us: int,
    ) -> None:
        self._reader = reader
        self._job = job
        self._labels = labels
        self._wanted = wanted
        self._start_us, self._end_us = start_us, end_us
        self._windows = WindowReader(reader, job)
        self._rollups = self._windows.rollups
        self._groups = reader.groups(job).slots
        self._transfer_times = TransferTimes(reader, job, self._groups, self._rollups)
        self._open_records = reader.jobs.open_records(job.id)
        self._marks: list[Marks] = []
        self._truncated = False

    def read(self) -> schemas.Timeline:
        job = self._job
        still_open, seen_us, waited_us = self._read_open()
        spans: list[schemas.Span] = []
        grid = None
        if (blocks := self._affordable_blocks()) is None:
            grid = self._grid_from_rollups()
        else:
            events = load(self._reader, job, blocks)
            shown = self._shown(events)
            crowded = shown.sum() + len(still_open) > MAX_SPANS
            self._note_marks(events, with_spans=bool(crowded))
            if crowded:
                grid = self._grid_from_events(events, shown, blocks)
            else:
                spans = self._spans(events, shown, blocks)
        spans += self._open_spans(still_open, seen_us, waited_us, grid)
        steps, marks = self._landmarks()
        return schemas.Timeline(
            start_us=self._start_us,
            end_us=self._end_us,
            first_us=job.first_event_us,
            now_us=job.updated_us,
            expired_us=self._rollups.expired_us.get(0),
            world_size=job.world_size,
            truncated=self._truncated,
            spans=spans,
            heatmap=grid.build(self._rollups.until_us) if grid else None,
            steps=steps,
            marks=marks,
            findings=self._finding_marks(),
        )

    def _affordable_blocks(self) -> Table | None:
        """The window's blocks, unless the rollups are the better source or the only one."""
        start_us, end_us = self._start_us, self._end_us
        if (
            blocks := self._windows.affordable_blocks(start_us, end_us, self._wanted.ranks)
        ) is None:
            return None
        inside = blocks[(blocks["first_us"] >= start_us) & (blocks["last_us"] <= end_us)]
        if self._wanted.is_everything and inside["events"].sum() > MAX_SPANS:
            lasts_us = inside["last_us"].max() - inside["first_us"].min()
            return None if lasts_us >= _ENOUGH_BINS * levels.bin_us(0) else blocks
        return blocks

    def _shown(self, events: Events) -> Column:
        starts_us = starts_of(events)
        shown = self._wanted.of_events(events.calls, events["call"], events["rank"])
        shown &= starts_us <= self._end_us
        shown &= np.maximum(events["finished_us"], starts_us) >= self._start_us
        return shown

    def _spans(self, events: Events, shown: Column, blocks: Table) -> list[schemas.Span]:
        waiting_us = np.full(len(events), UNKNOWN_US)
        timed = np.flatnonzero(shown & is_timed(events))
        transfer_us, sure = self._transfer_times.find(events, timed, blocks)
        duration_us = (events["finished_us"] - starts_of(events)).take(timed)
        waiting_us[timed[sure]] = (duration_us - transfer_us).clip(0)[sure]
        rows = np.flatnonzero(shown)
        rows = rows[np.argsort(starts_of(events)[rows], kind="stable")]
        table = events.take(rows).table()
        troubles = troubles_of(table, False, self._open_records, self._labels)
        return describe_spans(
            self._labels, table, table["finished_us"], waiting_us[rows], troubles, is_open=False
        )

    def _lived_window(self) -> tuple[int, int]:
        """The part of the window in which the job ran, and at least a microsecond."""
        start_us = max(self._start_us, min(self._job.first_event_us, self._end_us - 1))
        return start_us, max(start_us + 1, min(self._end_us, self._rollups.last_us))

    def _grid_from_events(self, events: Events, shown: Column, blocks: Table) -> Grid:
        start_us, end_us = self._lived_window()
        bin_us = -(-(end_us - start_us) // _BINS_FROM_EVENTS)
        grid = Grid(self._wanted, start_us, bin_us, -(-(end_us - start_us) // bin_us))
        rows, blocked_us, _ = BlockedTime().measure(events, is_timed(events))
        rows, blocked_us = rows[shown[rows]], blocked_us[shown[rows]]
        ends_us = events["finished_us"][rows]
        met_us = ends_us - np.minimum(
            blocked_us, self._transfer_times.find(events, rows, blocks)[0]
        )
        grid.add_intervals(events["rank"][rows], ends_us - blocked_us, met_us, ends_us)
        return grid

    def _grid_from_rollups(self) -> Grid:
        start_us, end_us = self._lived_window()
        level = self._rollups.level_for(start_us, (end_us - start_us) / (MAX_BINS - 1))
        level = max(level, levels.finest_level(self._job.world_size))
        bin_us = levels.bin_us(level)
        first, last = start_us // bin_us, (end_us - 1) // bin_us
        if last - first >= MAX_BINS:
            first, self._truncated = last - MAX_BINS + 1, True
        grid = Grid(self._wanted, first * bin_us, bin_us, last - first + 1)
        # A span is kept with the tile in which it ends, which can be the next one.
        until_us = end_us + levels.tile_us(level)
        cells: Content = "cells_by_row" if self._wanted.is_everything else "cells"
        for part in self._rollups.parts(level, first * bin_us, until_us, cells, "marks"):
            self._marks += part.marks
            if part.cells:
                grid.add_cells(Cells.merge(part.cells))
        return grid

    def _read_open(self) -> tuple[Table, Column, Column]:
        """The open operations to show, when each was last seen, and how long it has waited."""
        events, seen_us = read_open(self._reader, self._job)
        waited_us = waiting_so_far_us(events, seen_us, self._groups)
        starts_us = starts_of(events)
        seen_us = np.maximum(seen_us, starts_us)
        shown = self._wanted.of_events(events, np.arange(len(events)), events["rank"])
        shown &= (starts_us <= self._end_us) & (seen_us >= self._start_us)
        return events[shown], seen_us[shown], waited_us[shown]

    def _open_spans(
        self, events: Table, seen_us: Column, waited_us: Column, grid: Grid | None
    ) -> list[schemas.Span]:
        troubles = troubles_of(events, True, self._open_records, self._labels)
        rows = np.arange(len(events))
        if grid is not None:
            grid.add_intervals(*open_intervals(events, seen_us, waited_us))
            rows = rows[(troubles != NO_TROUBLE) | (seen_us - starts_of(events) >= grid.bin_us)]
        if len(rows) > MAX_SPANS:
            self._truncated = True
            culprits = [rank for each in self._open_records for rank in each.finding.culprits]
            urgency = 2 * troubles[rows] + np.isin(events["rank"][rows], culprits)
            rows = np.sort(rows[np.argsort(-urgency, kind="stable")[:MAX_SPANS]])
        return describe_spans(
            self._labels, events[rows], seen_us[rows], waited_us[rows], troubles[rows], is_open=True
        )

    def _note_marks(self, events: Events, *, with_spans: bool) -> None:
        op = events["op"]
        spans = spans_of(events.compress(op == Op.SPAN)) if with_spans else np.zeros(0, SPAN)
        self._marks.append(Marks(StepTimer().time(events.compress(op == Op.STEP)), spans))

    def _landmarks(self) -> tuple[list[schemas.StepMark], list[schemas.SpanMark]]:
        inside = [marks.between(self._start_us, self._end_us) for marks in self._marks]
        marks = Marks.merge(inside, _MAX_MARKS, _MAX_MARKS)
        steps = marks.steps[["step", "at_us"]].tolist()
        return [schemas.StepMark(step=step, at_us=at_us) for step, at_us in steps], [
            schemas.SpanMark(
                name=self._labels.site(site), start_us=start_us, end_us=end_us, rank=rank
            )
            for site, start_us, end_us, rank in marks.spans.tolist()
        ]

    def _finding_marks(self) -> list[schemas.FindingMark]:
        records = records_touching(self._reader, self._job, self._start_us, self._end_us)
        return [
            schemas.FindingMark(
                id=record.id,
                kind=record.finding.kind,
                category=category_of(record.finding.kind),
                summary=record.finding.summary,
                culprits=format_ranks(record.finding.culprits),
                began_us=record.began_us,
                opened_us=record.opened_us,
                closed_us=record.closed_us,
            )
            for record in records
        ]
