"""The tables in a batch, as NumPy types. Times are microseconds, and 0 means "not yet"."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.void]
Column = NDArray[Any]
_LONG_TABLE_ROWS = 1024

# What a call asks for. Training repeats a few calls, so a block stores each of them once.
CALL_FIELDS = [
    ("group", "<i8"),
    ("site", "<i8"),
    ("count", "<i8"),
    ("bytes", "<i8"),
    ("peer", "<i4"),  # the root or the other end, as a global rank
    ("tag", "<i4"),
    ("dim0", "<u4"),
    ("dim1", "<u4"),
    ("dim2", "<u4"),
    ("dim3", "<u4"),
    ("ndim", "u1"),
    ("op", "u1"),
    ("dtype", "u1"),
    ("reduction", "u1"),
    ("state", "u1"),
    ("flags", "u1"),
    ("device_flags", "<u2"),
]
EVENT_TIMES = ("enqueued_us", "started_us", "blocked_us", "finished_us")
CALL = np.dtype(CALL_FIELDS)
EVENT = np.dtype(
    [*CALL_FIELDS, ("rank", "<i4"), ("step", "<u4"), ("seq", "<i8")]
    + [(name, "<i8") for name in EVENT_TIMES]
)

# One row a rank.
HEARTBEAT = np.dtype(
    [
        ("rank", "<i4"),
        ("activity", "u1"),
        ("work", "u1"),  # the activity at `worked_us`
        ("incomplete", "u1"),
        ("joined", "u1"),
        ("step", "<i8"),
        ("operations", "<i8"),
        ("began_us", "<i8"),  # when it last entered an operation
        ("progress_us", "<i8"),  # when it last entered or finished one
        ("worked_us", "<i8"),  # when it was last seen computing or doing I/O
        ("lost_hook", "<i8"),
        ("lost_ring", "<i8"),
        ("lost_spool", "<i8"),
    ]
)
HEARTBEAT_TIMES = ("began_us", "progress_us", "worked_us")
LOSS_REASONS = {"lost_hook": "not_recorded", "lost_ring": "ring_full", "lost_spool": "undelivered"}

# A rank's frontier: the last sequence number that it entered, started and finished.
LANE = np.dtype(
    [
        ("group", "<i8"),
        ("rank", "<i4"),
        ("peer", "<i4"),
        ("kind", "<u4"),
        ("flags", "<u4"),
        ("entered", "<i8"),
        ("started", "<i8"),
        ("finished", "<i8"),
    ]
)

# Possible leaks: how much one call site made and nobody has released, and when that number rose.
LEAKS = np.dtype(
    [
        ("site", "<i8"),
        ("rank", "<i4"),
        ("kind", "<u4"),
        ("count", "<i8"),
        ("rounds", "<i8"),
        ("first_us", "<i8"),
        ("last_us", "<i8"),
        ("first_operation", "<i8"),
        ("last_operation", "<i8"),
        ("steps", "<i8"),
    ]
)
LEAK_TIMES = ("first_us", "last_us")


def concatenate(tables: Sequence[Table], dtype: np.dtype[np.void]) -> Table:
    """One writable table. Joining bytes skips NumPy's slow comparison of structured types."""
    parts = (each.tobytes() if len(each) < _LONG_TABLE_ROWS else _bytes_of(each) for each in tables)
    return np.frombuffer(bytearray().join(parts), dtype)


def _bytes_of(table: Table) -> memoryview:
    """With no copy, which pays only for a long table."""
    return np.ascontiguousarray(table).view(np.uint8).data


def shift_times(table: Table, columns: Sequence[str], offset_us: int | Column) -> Table:
    """Move a table to another clock, in place. Times that are 0 stay 0."""
    for name in columns:
        table[name] += np.where(table[name] != 0, offset_us, 0)
    return table
