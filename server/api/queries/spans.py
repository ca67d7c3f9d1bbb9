"""Operations as the timeline draws them: when, how long they waited, and whether in trouble."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from rankwatch.matching.arrays import greatest_by, group_by
from rankwatch.matching.blocked_time import starts_of
from rankwatch.matching.buffer import match_keys, member_counts
from rankwatch.matching.groups import Groups
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, FIRST_MARK, Flag, Op, State
from rankwatch.server.analysis.findings import Record
from rankwatch.server.analysis.rules import category_of
from rankwatch.server.api import schemas
from rankwatch.server.api.queries.operations import Labels, rows_of

UNKNOWN_US = -1
NO_TROUBLE, LEAKED, HUNG = range(3)
_TROUBLES: Sequence[Literal["leaked", "hung"] | None] = (None, "leaked", "hung")


def holds_up(still_open: Table) -> Column:
    """Which open operations keep a thread or a stream from going on."""
    flags = still_open["flags"]
    unwatched = flags & (Flag.HANDLE | Flag.OPAQUE) != 0
    on_stream = flags & (Flag.DEVICE | Flag.OPAQUE) == Flag.DEVICE
    holding: Column = (flags & Flag.WAITING != 0) | ~unwatched | on_stream
    return holding


def waiting_so_far_us(still_open: Table, seen_us: Column, groups: Groups) -> Column:
    """An open operation waits until all its members have started it."""
    starts_us = starts_of(still_open)
    firsts, match = group_by(match_keys(still_open))
    started = np.bincount(match, still_open["state"] == State.STARTED, len(firsts)).take(match)
    members = member_counts(still_open, groups) * (still_open["seq"] != 0)
    met_us = greatest_by(match, starts_us, len(firsts)).take(match)
    until_us = np.where((started >= members) & (members > 0), np.minimum(met_us, seen_us), seen_us)
    waits = (still_open["op"] < FIRST_LIFECYCLE) & ~is_queued(still_open)
    return np.where(waits, (until_us - starts_us).clip(0), UNKNOWN_US)


def is_queued(events: Table) -> Column:
    """Which operations a host has made, and its device has yet to reach."""
    queued: Column = (events["state"] == State.ENQUEUED) & (events["flags"] & Flag.DEVICE != 0)
    return queued


def open_intervals(
    still_open: Table, seen_us: Column, waited_us: Column
) -> tuple[Column, Column, Column, Column]:
    """Each rank that is held up, since when, until when it waited, and when it was last seen."""
    holding = np.flatnonzero(holds_up(still_open) & (waited_us != UNKNOWN_US))
    oldest = holding[np.unique(still_open["rank"][holding], return_index=True)[1]]
    since_us = starts_of(still_open)[oldest]
    return still_open["rank"][oldest], since_us, since_us + waited_us[oldest], seen_us[oldest]


def troubles_of(events: Table, is_open: bool, records: Sequence[Record], labels: Labels) -> Column:
    """What the open findings say of each event."""
    troubles = np.full(len(events), NO_TROUBLE)
    for record in reversed(records):  # the root cause has the last word
        finding = record.finding
        if finding.kind == "leak":
            found = finding.evidence.get("leaks", [])
            sites = labels.site_ids([leak.get("stack") or [leak["site"]] for leak in found])
            leaks = np.isin(events["rank"], finding.culprits) & np.isin(events["site"], sites)
            unwaited = (events["flags"] & Flag.HANDLE != 0) & (events["blocked_us"] == 0)
            troubles[leaks & (unwaited | (events["op"] == Op.CREATE_GROUP))] = LEAKED
        elif is_open and category_of(finding.kind) not in ("trend", "pause"):
            stuck = np.isin(events["rank"], finding.culprits + finding.waiting)
            stuck &= holds_up(events) & (events["op"] < FIRST_MARK)
            # A mismatch stays open even if the ranks run on past it.
            if not finding.halts:
                stuck &= events["enqueued_us"] <= record.opened_us
            troubles[stuck] = HUNG
    return troubles


def describe_spans(
    labels: Labels,
    events: Table,
    ends_us: Column,
    waiting_us: Column,
    troubles: Column,
    *,
    is_open: bool,
) -> list[schemas.Span]:
    columns = (each.tolist() for each in (starts_of(events), ends_us, waiting_us, troubles))
    return [
        schemas.Span(
            **labels.describe(row),
            start_us=start_us,
            end_us=max(start_us, end_us),
            open=is_open,
            peer=labels.peer(row),
            waiting_us=None if waited_us == UNKNOWN_US else waited_us,
            trouble=_TROUBLES[trouble],
        )
        for row, start_us, end_us, waited_us, trouble in zip(rows_of(events), *columns, strict=True)
    ]
