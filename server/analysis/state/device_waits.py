"""Decides which operations on a GPU hold their rank up, and how surely.

A host runs ahead of its device, so a call proves no wait. A rank waits in an operation that its
device has started and that its streams need, or in a call where NCCL connects.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.matching.arrays import least_by, mask_of
from rankwatch.matching.compare import collective_key
from rankwatch.matching.lateness import SYMMETRIC_OPS
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import DeviceFlag, Flag, Op, State
from rankwatch.server.analysis.state.blocked_ops import miss_a_caller
from rankwatch.server.analysis.state.snapshot import Snapshot


@dataclass(frozen=True)
class DeviceWaits:
    """Masks of the open operations."""

    blocking: Column
    certain: Column  # else a cycle through it proves nothing until it has lasted
    unneeded: Column  # the rank may well go on without it, so it gives way in a cycle
    unstarted: Column  # first on its communicator, and the device has not reached it
    host_counts: Column  # false where the rank's device has yet to start what the host queued


def are_unawaited(events: Table) -> Column:
    """Marks the operations, on any backend, for which their rank is known not to wait."""
    flags, polling = events["flags"], events["device_flags"]
    is_seen = (flags & Flag.HANDLE != 0) | (polling & DeviceFlag.CHECKED != 0)
    mask: Column = is_seen & (flags & Flag.WAITING == 0) & (polling & DeviceFlag.POLLED == 0)
    return mask


def classify_on_device(snapshot: Snapshot, rows: Column) -> DeviceWaits:
    """Classifies the open operations that `rows` marks, which are on a device in a known group."""
    if not rows.any():
        return DeviceWaits(rows, rows, rows, rows, ~rows)
    events = snapshot.open
    op, flags, state, device_flags = (
        np.ascontiguousarray(events[name]) for name in ("op", "flags", "state", "device_flags")
    )

    def have(flag: int) -> Column:
        mask: Column = rows & (device_flags & flag != 0)
        return mask

    stale, replayed = have(DeviceFlag.STALE | DeviceFlag.UNTRACED), have(DeviceFlag.REPLAYED)
    started = rows & ~stale & (state == State.STARTED)
    queued = rows & ~stale & (state == State.ENQUEUED)
    holds_a_queue, is_behind = _share_a_communicator(snapshot, started, queued)
    connecting = have(DeviceFlag.CONNECTING) & (state != State.FAILED)
    # What a rank has queued needs nothing more of its host, so the host's waits do not hold it up.
    is_next = queued & ~is_behind & ~have(DeviceFlag.SIDE_THREAD)
    behind_host = mask_of(events["rank"][is_next & ~connecting], snapshot.world_size)
    host_counts = ~behind_host[events["rank"]]
    synchronizing = have(DeviceFlag.SYNCHRONIZING) & host_counts
    unawaited = are_unawaited(events) & ~synchronizing
    concurrent = (have(DeviceFlag.CONCURRENT) | unawaited) & ~synchronizing
    blocking = started & (~unawaited | holds_a_queue) & (host_counts | ~connecting)

    # Whatever its device does, a host stays in a call that connects until its peers make theirs.
    connecting &= host_counts
    # Where events are not being read, one is still open if it needs a rank that has not called.
    unread = stale & ~unawaited & np.isin(op, (*SYMMETRIC_OPS, Op.RECV)) & (state != State.FAILED)
    if (doubtful := (connecting | unread) & ~blocking).any():
        blocking[doubtful] = miss_a_caller(snapshot, np.flatnonzero(doubtful))
    if unread.any():  # or if a peer is seen to be inside it
        blocking |= unread & _also_in(snapshot, started & (op != Op.RECV) & (op != Op.SEND))

    # A stream waits only for what was launched before. If a rank's oldest operation has not
    # started, it is held by the rank's own kernels, whatever else has started since.
    rank, enqueued_us, size = events["rank"], events["enqueued_us"], snapshot.world_size
    if (behind_kernels := is_next & ~blocking).any():
        oldest_queued_us, oldest_wait_us = (
            least_by(rank[mask], enqueued_us[mask], size) for mask in (behind_kernels, blocking)
        )
        blocking &= (oldest_wait_us <= oldest_queued_us)[rank]

    batched_send = (flags & Flag.OPAQUE != 0) & (op == Op.SEND)  # it may have left long ago
    polled = have(DeviceFlag.POLLED)  # the loop may have a limit
    certain = connecting | ~(stale | concurrent | replayed | batched_send | polled)
    is_aside = have(DeviceFlag.MAIN_STREAM_IDLE) | mask_of(rank[blocking & certain], size)[rank]
    return DeviceWaits(
        blocking=blocking,
        certain=certain,
        unneeded=~connecting & (replayed | concurrent & is_aside & ~polled),
        unstarted=queued & ~is_behind,
        host_counts=host_counts,
    )


def _share_a_communicator(
    snapshot: Snapshot, started: Column, queued: Column
) -> tuple[Column, Column]:
    """The started operations with others queued behind them, and those others."""
    if not queued.any():
        return queued, queued
    events = snapshot.open
    pair = np.where(events["device_flags"] & DeviceFlag.PAIR, events["peer"] + 1, 0)
    key = snapshot.open_slot * (snapshot.world_size + 1) + pair
    if not pair.any():  # the common case needs no sort
        slot, size = snapshot.open_slot, len(snapshot.groups.slot_rank)
        running, waiting = mask_of(slot[started], size), mask_of(slot[queued], size)
        return started & waiting[slot], queued & running[slot]
    return started & np.isin(key, key[queued]), queued & np.isin(key, key[started])


def _also_in(snapshot: Snapshot, others: Column) -> Column:
    """The open operations that are the same collective as one of the others."""
    group = snapshot.groups.slot_group[snapshot.open_slot]
    key = collective_key(group, snapshot.open["seq"])
    mask: Column = np.isin(key, key[others]) & (snapshot.open["op"] != Op.RECV)
    return mask
