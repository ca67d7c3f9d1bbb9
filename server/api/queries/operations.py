"""Reads a job's open operations, and turns events' ids and codes into words."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from rankwatch.protocol.metadata import Site
from rankwatch.protocol.tables import EVENT, Column, Table
from rankwatch.protocol.vocabulary import (
    MAX_SHAPE_DIMENSIONS,
    NO_PEER,
    Activity,
    Dtype,
    Flag,
    Op,
    Reduction,
    State,
)
from rankwatch.server.analysis.state.call_stacks import CallStacks
from rankwatch.server.analysis.state.host_reports import HostReports
from rankwatch.server.api import schemas
from rankwatch.server.store import Job, Reader, Stream

Row = dict[str, int]

# A lookup is faster than an enum's call, which counts in a page of 10,000 events.
_OPS, _STATES = ([kind(code).word for code in range(256)] for kind in (Op, State))
_DTYPES = [Dtype(code).word if code else None for code in range(256)]


class Labels:
    """A job's groups and call sites, by id. An event can arrive before its labels."""

    def __init__(self, reader: Reader, job: Job) -> None:
        self.groups, _, self.communicators = reader.groups(job)
        self.sites = CallStacks(each.entry for each in reader.metadata_of(job.id, Site))

    def describe(self, row: Row) -> dict[str, Any]:
        """The fields of `schemas.Operation`."""
        group = self.groups.get(row["group"])
        return {
            "rank": row["rank"],
            "group": group.name if group else None,
            "seq": None if row["flags"] & Flag.REFUSED else row["seq"] or None,
            "op": _OPS[row["op"]],
            "dtype": _DTYPES[row["dtype"]],
            "count": row["count"],
            "bytes": row["bytes"],
            "state": _STATES[row["state"]],
            "site": self.sites.get(row["site"]),
            "step": row["step"],
        }

    def detail(self, row: Row) -> dict[str, Any]:
        """The fields of `schemas.Event`."""
        group, ndim = self.groups.get(row["group"]), row["ndim"]
        has_shape = 0 < ndim <= MAX_SHAPE_DIMENSIONS
        return self.describe(row) | {
            "enqueued_us": row["enqueued_us"],
            "started_us": row["started_us"] or None,
            "finished_us": row["finished_us"] or None,
            "members": group.members if group else None,
            "reduction": Reduction(row["reduction"]).word if row["reduction"] else None,
            "peer": self.peer(row),
            "shape": [row[f"dim{axis}"] for axis in range(ndim)] if has_shape else None,
        }

    def peer(self, row: Row) -> int | None:
        peer = self.communicators.global_rank(row["group"], row["peer"])
        return None if peer == NO_PEER else peer

    def events(self, events: Table) -> list[schemas.Event]:
        return [schemas.Event(**self.detail(row)) for row in rows_of(events)]

    def site(self, site_id: int) -> str | None:
        return self.sites.get(site_id)

    def site_ids(self, stacks: Collection[Sequence[str]]) -> list[int]:
        return [key for key in self.sites if self.sites.stack(key) in stacks]

    def ids_of(self, group_name: str | None) -> list[int]:
        """Groups with different members can share a name."""
        return [key for key, group in self.groups.items() if group.name == group_name]


def rows_of(events: Table) -> Iterator[Row]:
    names = EVENT.names or ()
    return (dict(zip(names, values, strict=True)) for values in events.tolist())


def read_open(reader: Reader, job: Job) -> tuple[Table, Column]:
    return open_in(reports_of(reader.streams(job.id), job))


def reports_of(streams: Sequence[Stream], job: Job) -> HostReports:
    return HostReports([stream.report() for stream in streams], job.world_size)


def open_in(reports: HostReports) -> tuple[Table, Column]:
    """The open operations on the server's clock, oldest first, and when each was last seen."""
    events, seen_us = reports.table("open"), reports.reported_us.take(reports.source("open"))
    order = np.argsort(events["enqueued_us"], kind="stable")
    # Failed ones are in blocks too, and a span is shown once it has ended.
    order = order[((events["state"] != State.FAILED) & (events["op"] != Op.SPAN))[order]]
    is_gone = reports.heartbeats.rows["activity"] == Activity.ENDED
    events["state"][is_gone.take(events["rank"])] = State.UNKNOWN
    return events.take(order), seen_us[order]
