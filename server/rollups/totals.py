"""Exact sums over the events that ended in a tile: by rank, and by kind of call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import greatest_by, group_by, least_by, mix
from rankwatch.matching.lateness import lateness_weights
from rankwatch.protocol.tables import Column, Table, concatenate
from rankwatch.protocol.vocabulary import Op, State
from rankwatch.server.rollups.packing import pack, unpack

_RANK_SUMS = (
    "waiting_us",
    "transfer_us",
    "operations",
    "collectives",
    "late_us",
    "micro_steps",
    "micro_step_us",
    "pipeline_us",
    "late_calls",
    "log_late",  # the weighted logarithms of their lateness in microseconds, times LOG_SCALE
    "late_weight",  # times LOG_SCALE
    "untimed_us",  # in operations whose end was seen late, and in no other
)
LOG_SCALE = 1_000_000  # sums are stored as integers
RANK_TOTAL = np.dtype(
    [(name, "<i8") for name in ("rank", "first_us", "last_us")]
    + [(name, "<f8") for name in _RANK_SUMS]
)
# `scale` is the power of two nearest to the bytes of a call, or -1 if it moved none.
# It is UNTIMED for calls whose end was seen late. Their `moving_us` is the most that they blocked.
UNTIMED = -2
_CALL_KEYS = ("site", "op", "members", "scale")
# `moving_us` is all of the transfer, and `transfer_us` the part that blocked the rank.
_CALL_SUMS = ("calls", "bytes", "waiting_us", "transfer_us", "moving_us")
CALL_TOTAL = np.dtype(
    [(name, "<i8") for name in _CALL_KEYS] + [(name, "<f8") for name in _CALL_SUMS]
)
_MAX_CALLS = 1000


@dataclass(frozen=True)
class Totals:
    ranks: Table
    calls: Table

    @classmethod
    def merge(cls, parts: Sequence["Totals"]) -> "Totals":
        rows = concatenate([part.ranks for part in parts], RANK_TOTAL)
        present = np.bincount(rows["rank"]) > 0
        index = (present.cumsum() - 1).take(rows["rank"])
        ranks = _add_up(rows, index, int(present.sum()), _RANK_SUMS)
        ranks["rank"] = np.flatnonzero(present)
        ranks["first_us"] = least_by(index, rows["first_us"], len(ranks))
        ranks["last_us"] = greatest_by(index, rows["last_us"], len(ranks))
        calls = concatenate([part.calls for part in parts], CALL_TOTAL)
        calls = add_up_calls(calls)
        if len(calls) > _MAX_CALLS:  # generated code can have sites without end
            cheapest = np.argsort(-calls["waiting_us"] - calls["transfer_us"])[_MAX_CALLS:]
            calls["site"][cheapest] = 0
            calls = add_up_calls(calls)
        return cls(ranks, calls)

    def pack(self) -> bytes:
        # Whole microseconds pack smaller than fractions.
        ranks = np.array([self.ranks[name].round() for name in RANK_TOTAL.names or ()], np.int64)
        ranks[:3] = np.diff(ranks[:3], prepend=0)
        return pack(ranks, self.calls.view(np.int64))

    @classmethod
    def unpack(cls, data: bytes) -> "Totals":
        columns, calls = unpack(data)
        ranks = np.zeros(columns.shape[1], RANK_TOTAL)
        for index, (name, column) in enumerate(zip(RANK_TOTAL.names or (), columns, strict=False)):
            ranks[name] = column.cumsum() if index < 3 else column
        if len(columns) < len(RANK_TOTAL.names or ()):  # stored before late calls were counted
            count = ranks["late_calls"] = ranks["collectives"] * (ranks["late_us"] > 0)
            mean_us = ranks["late_us"].clip(1) / count.clip(1)
            ranks["late_weight"] = LOG_SCALE * count
            ranks["log_late"] = ranks["late_weight"] * np.log(mean_us)
        return cls(ranks, calls.view(CALL_TOTAL))


def call_totals(
    calls: Table, members: Column, call: Column, count: Column | None, times_us: dict[str, Column]
) -> Table:
    totals = np.zeros(len(calls), CALL_TOTAL)
    moved = calls["bytes"] * (calls["state"] == State.COMPLETED)
    totals["site"], totals["op"], totals["members"] = calls["site"], calls["op"], members
    totals["scale"] = np.log2(np.maximum(moved, 0.5)).round()
    totals["calls"] = np.bincount(call, count, len(calls))
    totals["bytes"] = totals["calls"] * moved
    for name, column in times_us.items():
        totals[name] = np.bincount(call, column, len(calls))
    return add_up_calls(totals.compress(totals["calls"] > 0))


def late_totals(rank: Column, late_us: Column, at_us: Column) -> Table:
    """A RANK_TOTAL row for each late call."""
    rows = np.zeros(len(rank), RANK_TOTAL)
    rows["rank"], rows["late_us"] = rank, late_us
    rows["late_calls"], rows["late_weight"] = 1, LOG_SCALE * lateness_weights(late_us)
    rows["log_late"] = rows["late_weight"] * np.log(late_us)
    rows["first_us"] = rows["last_us"] = at_us
    return rows


def pipeline_totals(
    rank: Column,
    op: Column,
    count: Column | int,
    first_us: Column,
    last_us: Column,
    length_us: Column,
) -> Table:
    """RANK_TOTAL rows for marks of micro-steps and pipelines."""
    rows, is_micro_step = np.zeros(len(rank), RANK_TOTAL), op == Op.MICRO_STEP
    rows["rank"], rows["first_us"], rows["last_us"] = rank, first_us, last_us
    rows["micro_steps"], rows["micro_step_us"] = count * is_micro_step, length_us * is_micro_step
    rows["pipeline_us"] = length_us * ~is_micro_step
    return rows


def add_up_calls(calls: Table, keys: Sequence[str] = _CALL_KEYS) -> Table:
    firsts, index = group_by(mix(*(calls[name] for name in keys)))
    merged = _add_up(calls, index, len(firsts), _CALL_SUMS)
    for name in keys:
        merged[name] = calls[name].take(firsts)
    return merged


def _add_up(rows: Table, index: Column, size: int, names: Sequence[str]) -> Table:
    merged: Table = np.zeros(size, rows.dtype)
    for name in names:
        merged[name] = np.bincount(index, rows[name], size)
    return merged
