"""Checks the ranges and sizes in a batch before any of it is stored, so readers trust the store."""

import dataclasses
from collections.abc import Iterable, Set

import numpy as np

from rankwatch.protocol.batch import Clock, HostState, Origin
from rankwatch.protocol.blocks import FormatError, TooLargeError
from rankwatch.protocol.columns import Events
from rankwatch.protocol.metadata import (
    MAX_SETTING_S,
    Group,
    HostKill,
    Member,
    Metadata,
    Process,
    RankMetadata,
)
from rankwatch.protocol.names import check_job_name, parse_ranks
from rankwatch.protocol.tables import (
    EVENT_TIMES,
    HEARTBEAT_TIMES,
    LEAK_TIMES,
    LOSS_REASONS,
    Column,
    Table,
)
from rankwatch.protocol.vocabulary import (
    MAX_WORLD_SIZE,
    NO_PEER,
    Activity,
    Dtype,
    LaneKind,
    LeakKind,
    Op,
    Reduction,
    State,
)

# Sums of a few such numbers cannot overflow, and JavaScript holds each exactly.
MAX_NUMBER = 1 << 52
MAX_ID = (1 << 63) - 1
_MAX_STEP = (1 << 32) - 1
MAX_NAME_CHARS = 255
MAX_TEXT_CHARS = 4096
MAX_ITEMS = 1024
MAX_DUMP_CHARS = 2 << 20
_LONG_TEXTS = {"traceback": 1 << 16, "members": 8 << 20, "stack": 1 << 13, "packed": MAX_DUMP_CHARS}
_WIDE_NUMBERS = ("id", "group", "duration_ns")
_EVENT_CODES = {"op": {*Op}, "dtype": {*Dtype}, "reduction": {*Reduction}, "state": {*State}}
_SHORT_COLUMN_ROWS = 1024  # `argmin` starts far sooner than `min`, but copies a table's column


class UnknownCodeError(FormatError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is unknown; if the agent is newer, upgrade the server")


def check_origin(origin: Origin) -> None:
    try:
        check_job_name(origin.job)
    except ValueError as error:
        raise FormatError(str(error)) from None
    if not 1 <= origin.world_size <= MAX_WORLD_SIZE:
        raise FormatError(f"world_size must be from 1 to {MAX_WORLD_SIZE}")
    if not origin.stream:
        raise FormatError("stream cannot be empty")
    for name in ("stream", "host", "launch"):
        _check_text(name, getattr(origin, name), MAX_NAME_CHARS)


def check_clock(clock: Clock) -> None:
    for name in ("taken_us", "sent_us", "sent_epoch_us"):
        if abs(getattr(clock, name)) > MAX_NUMBER:
            raise FormatError(f"{name} must be from {-MAX_NUMBER} to {MAX_NUMBER}")
    if clock.taken_us > clock.sent_us:  # it would outrank every later state of its stream
        raise FormatError("taken_us cannot be later than sent_us")


def check_metadata(entry: Metadata, world_size: int) -> None:
    _check_value("metadata", entry)
    if isinstance(entry, RankMetadata) and not 0 <= entry.rank < world_size:
        raise FormatError(f"a metadata entry names rank {entry.rank} in a world of {world_size}")
    if isinstance(entry, Process) and not 0 <= entry.hang_after_s <= MAX_SETTING_S:
        raise FormatError(f"hang_after_s must be from 0 to {MAX_SETTING_S}")
    if isinstance(entry, Process) and not 0 <= entry.kill_after_s <= MAX_SETTING_S:
        raise FormatError(f"kill_after_s must be from 0 to {MAX_SETTING_S}")
    if isinstance(entry, HostKill) and not all(0 <= each < world_size for each in entry.killed):
        raise FormatError(f"a killed rank is outside a world of {world_size}")
    if isinstance(entry, Member) and not 0 <= entry.index < entry.size <= world_size:
        raise FormatError(f"a member is {entry.index} of {entry.size} in a world of {world_size}")
    if isinstance(entry, Group):
        try:
            last = parse_ranks(entry.members)[-1][-1]
        except ValueError as error:
            raise FormatError(f"a group's members: {error}") from None
        if last >= world_size:
            raise FormatError(f"a group has rank {last} in a world of {world_size}")


def check_state(state: HostState, world_size: int, heartbeat_host: Column | int = 0) -> None:
    """Several hosts' states can be checked as one, given the number of each heartbeat's host."""
    heartbeats, lanes, leaks = state.heartbeats, state.lanes, state.leaks
    for what, table in (("a heartbeat", heartbeats), ("a lane", lanes), ("a leak row", leaks)):
        check_columns(what, table, ["rank"], 0, world_size - 1)
    if len(set((heartbeats["rank"] + heartbeat_host * world_size).tolist())) < len(heartbeats):
        raise FormatError("a rank has two heartbeats")
    check_columns("a heartbeat", heartbeats, ["step", "operations", *LOSS_REASONS], 0, MAX_NUMBER)
    check_columns("a heartbeat", heartbeats, HEARTBEAT_TIMES, -MAX_NUMBER, MAX_NUMBER)
    check_columns("a lane", lanes, ["group"], 0, MAX_ID)
    check_columns("a lane", lanes, ["peer"], NO_PEER, world_size - 1)
    check_columns("a lane", lanes, ["entered", "started", "finished"], 0, MAX_NUMBER)
    check_columns("a leak row", leaks, ["site"], 0, MAX_ID)
    check_columns("a leak row", leaks, ["count", "rounds"], 0, MAX_NUMBER)
    signed = ["first_operation", "last_operation", "steps", *LEAK_TIMES]
    check_columns("a leak row", leaks, signed, -MAX_NUMBER, MAX_NUMBER)
    _check_codes("activity", heartbeats["activity"], {*Activity})
    _check_codes("lane kind", lanes["kind"], {*LaneKind})
    _check_codes("leaks kind", leaks["kind"], {*LeakKind})
    check_events(state.open, world_size)


def check_events(events: Table | Events, world_size: int) -> None:
    check_columns("an event", events, ["rank"], 0, world_size - 1)
    check_calls(events.calls if isinstance(events, Events) else events, world_size)
    check_columns("an event", events, ["seq"], 0, MAX_NUMBER)
    check_columns("an event", events, ["step"], 0, _MAX_STEP)
    check_columns("an event", events, EVENT_TIMES, -MAX_NUMBER, MAX_NUMBER)
    if not events["enqueued_us"].all():
        raise FormatError("an event has no enqueued_us")


def check_calls(calls: Table, world_size: int) -> None:
    check_columns("an event", calls, ["peer"], NO_PEER, world_size - 1)
    check_columns("an event", calls, ["group", "site"], 0, MAX_ID)
    check_columns("an event", calls, ["count", "bytes"], 0, MAX_NUMBER)
    for name, known in _EVENT_CODES.items():
        _check_codes(name, calls[name], known)


def _check_codes(name: str, column: Column, known: Set[int]) -> None:
    is_bytes = column.itemsize == 1
    codes = column.tobytes().translate(None, bytes(known)) if is_bytes else column.tolist()
    if others := set(codes) - known:
        raise UnknownCodeError(f"the {name} code {min(others)}")


def check_columns(
    what: str, table: Table | Events, names: Iterable[str], low: int, high: int
) -> None:
    if len(table):
        for name in names:
            least, most = _extremes(table[name])
            if not low <= least <= most <= high:  # also for what is not a number
                raise FormatError(f"{what}'s {name} must be from {low} to {high}")


def _extremes(column: Column) -> tuple[float, float]:
    if len(column) > _SHORT_COLUMN_ROWS:
        column = np.ascontiguousarray(column)  # copying a table's column pays for two passes
        return column.min().item(), column.max().item()
    return column.item(column.argmin()), column.item(column.argmax())


def _check_value(name: str, value: object) -> None:
    if isinstance(value, str):
        _check_text(name, value, _LONG_TEXTS.get(name, MAX_TEXT_CHARS))
    elif isinstance(value, int | float):
        low, high = (0, MAX_ID) if name in _WIDE_NUMBERS else (-MAX_NUMBER, MAX_NUMBER)
        if not low <= value <= high:
            raise FormatError(f"{name} must be from {low} to {high}")
    elif isinstance(value, list | dict):
        if len(value) > MAX_ITEMS:
            raise TooLargeError(f"{name} has more than {MAX_ITEMS} items")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(name, item)
    elif dataclasses.is_dataclass(value):
        for field in value.__dataclass_fields__:
            _check_value(field, getattr(value, field))


def _check_text(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise TooLargeError(f"{name} is longer than {limit} characters")
    if "\0" in text:  # the JSON decoder has already refused lone surrogates
        raise FormatError(f"{name} holds a NUL character")
