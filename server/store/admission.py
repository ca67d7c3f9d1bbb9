"""Tells a further host of a launch from a restart, by the attempt's ranks and its first exit."""

import numpy as np
import sqlalchemy as sa

from rankwatch.server.store.rows import Job, ValidBatch
from rankwatch.server.store.schema import streams

_SEPARATORS_TO_SPACES = str.maketrans(",-:", "   ")
# One row, however many hosts: a launch runs this for each of its transactions.
_STORED = sa.select(
    sa.func.aggregate_strings(sa.func.nullif(streams.c.ranks, ""), ","),
    sa.func.min(streams.c.first_exit_us + streams.c.offset_us),
).where(streams.c.job_id == sa.bindparam("job", type_=sa.BigInteger))


class Admission:
    """An attempt's ranks and first exit so far. The caller holds the lock on the job's name."""

    def __init__(self, connection: sa.Connection, job: Job) -> None:
        text, self._first_exit_us = connection.execute(_STORED, {"job": job.id}).one()
        has_joined = np.zeros(job.world_size, np.uint8)
        if text:
            has_joined[expand_runs(text)] = 1
        self._has_joined = bytearray(has_joined)

    def include(self, batch: ValidBatch, offset_us: int) -> None:
        """Take account of a batch that this transaction adds."""
        for rank in batch.joined_ranks:
            self._has_joined[rank] = 1
        if batch.first_exit_us is not None:
            exit_us = batch.first_exit_us + offset_us
            self._first_exit_us = min(exit_us, self._first_exit_us or exit_us)

    def admits(self, batch: ValidBatch, offset_us: int) -> bool:
        """Whether a new stream belongs here. A restart repeats a rank, or began after an exit."""
        start_us, exit_us = batch.first_start_us, self._first_exit_us
        if start_us is not None and exit_us is not None and exit_us < start_us + offset_us:
            return False
        return not any(map(self._has_joined.__getitem__, batch.joined_ranks))


def expand_runs(text: str) -> np.ndarray:
    """The ranks in texts of `format_ranks` that commas join, with no Python loop over them."""
    numbers = np.fromstring(f"{text} 0 0".translate(_SEPARATORS_TO_SPACES), np.int64, sep=" ")
    characters = np.frombuffer(f",{text}--".encode(), np.uint8)
    before = characters[(characters < ord("0")) | (characters > ord("9"))]  # each number's sign
    before[-2:] = 0  # the two zeros that let the last run look ahead
    starts = np.flatnonzero(before == ord(","))
    has_last = before[starts + 1] == ord("-")
    first = numbers[starts]
    last = np.where(has_last, numbers[starts + 1], first)
    stride = np.where(has_last & (before[starts + 2] == ord(":")), numbers[starts + 2], 1)
    counts = (last - first) // stride + 1
    steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    ranks: np.ndarray = np.repeat(first, counts) + steps * np.repeat(stride, counts)
    return ranks
