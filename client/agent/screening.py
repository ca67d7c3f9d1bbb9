"""Leaves out the rows that a server would refuse, so that one of them cannot spoil a whole batch.

A ring lies in the training process's memory, where a stray write can reach it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rankwatch.client.agent.processes import monotonic_us
from rankwatch.protocol import tables, validation
from rankwatch.protocol.batch import HostState
from rankwatch.protocol.blocks import FormatError
from rankwatch.protocol.tables import Table

_MAX_CHECKS = 64  # for one table; what is still in doubt after them is left out
_FARTHEST_AHEAD_US = 3_600_000_000  # a device's clock may be a little ahead of ours
_TYPES = {
    "pulses": tables.PULSE,
    "lanes": tables.LANE,
    "open": tables.EVENT,
    "backlog": tables.BACKLOG,
}
_NO_STATE = HostState(**{name: np.zeros(0, dtype) for name, dtype in _TYPES.items()})

Reading = tuple[HostState, Table]


def combine(readings: Sequence[Reading], world_size: int) -> tuple[HostState, list[Table]]:
    """The host's state, and each rank's events."""
    state, events = _join(readings)
    try:
        validation.check_state(state, world_size)
        _check_finished(tables.concatenate(events, tables.EVENT), world_size)
    except FormatError:
        return _join([_screen(*reading, world_size) for reading in readings])
    return state, events


def _check_finished(events: Table, world_size: int) -> None:
    validation.check_events(events, world_size)
    times_us = np.maximum(events["enqueued_us"], events["finished_us"])
    if times_us.max(initial=0) > monotonic_us() + _FARTHEST_AHEAD_US:
        raise FormatError("an event lies in the future")


def _join(readings: Sequence[Reading]) -> tuple[HostState, list[Table]]:
    joined = {
        name: tables.concatenate([getattr(state, name) for state, _ in readings], dtype)
        for name, dtype in _TYPES.items()
    }
    return HostState(**joined), [events for _, events in readings]


def _screen(state: HostState, events: Table, world_size: int) -> Reading:
    def screened(name: str) -> Table:
        return _valid_rows(
            getattr(state, name),
            lambda rows: validation.check_state(replace(_NO_STATE, **{name: rows}), world_size),
        )

    kept = HostState(state.pulses, screened("lanes"), screened("open"), screened("backlog"))
    kept_events = _valid_rows(events, lambda rows: _check_finished(rows, world_size))
    kept.pulses["lost_ring"] += len(events) - len(kept_events)
    if (len(kept.lanes), len(kept.open)) != (len(state.lanes), len(state.open)):
        kept.pulses["blind"] = True  # or what is missing would look like a rank that never came
    return kept, kept_events


def _valid_rows(table: Table, check: Callable[[Table], None]) -> Table:
    valid = []
    pending = [table]
    for _ in range(_MAX_CHECKS):
        if not pending:
            break
        rows = pending.pop()
        try:
            check(rows)
        except FormatError:
            middle = len(rows) // 2
            pending += [rows[middle:], rows[:middle]] if middle else []
        else:
            valid.append(rows)
    return tables.concatenate(valid, table.dtype)
