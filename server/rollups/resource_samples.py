"""Samples of what each rank holds unreleased: handles, groups and CUDA events."""

from collections.abc import Sequence

import numpy as np

from rankwatch.protocol.batch import PackedStates
from rankwatch.protocol.blocks import inflate_again
from rankwatch.protocol.tables import Column, Table
from rankwatch.protocol.vocabulary import LeakKind
from rankwatch.server.rollups.packing import pack, unpack
from rankwatch.server.store import Job, Reader, Stream

_POINTS = 100
_MOST = np.iinfo(np.int32).max


def counts_of(leaks: Table, world_size: int) -> Column:
    """By kind, in the order of `LeakKind`, and by rank."""
    rows = [leaks.compress(leaks["kind"] == kind) for kind in LeakKind]
    counts = np.array([np.bincount(each["rank"], each["count"], world_size) for each in rows])
    return counts.clip(0, _MOST).astype(np.int32)


def sample(streams: Sequence[Stream], world_size: int) -> bytes:
    leaks = PackedStates([inflate_again(stream.state) for stream in streams]).table("leaks")
    return pack(counts_of(leaks, world_size))


def history(reader: Reader, job: Job, rank: int) -> list[tuple[int, Column]]:
    """Times, spread over the job's life, and the rank's counts from each of them on."""
    points = []
    stride_us = max(1, (job.updated_us - job.started_us) // _POINTS)
    at_us = job.updated_us
    while found := reader.rollups.resource_sample_at(job.id, at_us):
        points.append((found[0], unpack(found[1])[0][:, rank].copy()))
        at_us = found[0] - stride_us
    return points[::-1]
