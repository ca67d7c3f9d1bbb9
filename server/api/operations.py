"""What the events and the timeline share: open operations, and words for ids and codes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rankwatch.protocol.facts import Group, Site
from rankwatch.protocol.tables import EVENT, EVENT_TIMES, Column, Table, concatenate, shift_times
from rankwatch.protocol.vocabulary import Activity, Dtype, Flag, State
from rankwatch.server.decoding import op_word, state_of
from rankwatch.server.store import Job, Reader

Row = dict[str, int]

_OPS = [op_word(code) for code in range(256)]
_STATES = {state.value: state.word for state in State}
_DTYPES = {dtype.value: dtype.word for dtype in Dtype if dtype != Dtype.NONE}


class Labels:
    """A job's groups and call sites, by id. An event can arrive before its labels."""

    def __init__(self, reader: Reader, job: Job) -> None:
        self.groups = {each.fact.id: each.fact for each in reader.facts_of(job.id, Group)}
        self._sites = {each.fact.id: each.fact.text for each in reader.facts_of(job.id, Site)}

    def describe(self, row: Row) -> dict[str, Any]:
        """The fields of `schemas.Operation`."""
        group = self.groups.get(row["group"])
        return {
            "rank": row["rank"],
            "group": group.name if group else None,
            "seq": None if row["flags"] & Flag.REFUSED else row["seq"] or None,
            "op": _OPS[row["op"]],
            "dtype": _DTYPES.get(row["dtype"]),
            "count": row["count"],
            "bytes": row["bytes"],
            "state": _STATES[row["state"]],
            "site": self._sites.get(row["site"]),
            "step": row["step"],
        }


def rows_of(events: Table) -> Iterator[Row]:
    names = EVENT.names or ()
    return (dict(zip(names, values, strict=True)) for values in events.tolist())


def read_open(reader: Reader, job: Job) -> tuple[Table, Column]:
    """The open operations on the server's clock, oldest first, and when each was last seen."""
    tables, seen_us = [], []
    for stream in reader.streams(job.id):
        state = state_of(stream)
        events = state.open[state.open["state"] != State.FAILED]  # those are in blocks too
        ended = state.pulses["rank"][state.pulses["activity"] == Activity.ENDED]
        events["state"][np.isin(events["rank"], ended)] = State.UNKNOWN
        tables.append(shift_times(events, EVENT_TIMES, stream.offset_us))
        seen_us += [stream.reported_us] * len(events)
    joined = concatenate(tables, EVENT)
    order = np.argsort(joined["enqueued_us"], kind="stable")
    return joined[order], np.array(seen_us, np.int64)[order]
