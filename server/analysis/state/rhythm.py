"""Follows the pace of a job from rank 0's events: whether it loops, and how long its gaps are."""

from collections import deque

import numpy as np

from rankwatch.protocol.columns import Events
from rankwatch.protocol.summary import FOLLOWED_RANK
from rankwatch.protocol.vocabulary import FIRST_LIFECYCLE, DeviceFlag, Op

# Loading a model loops too, but over broadcasts, scatters, gathers and barriers.
_TRAINING_OPS = (Op.ALL_REDUCE, Op.REDUCE, Op.REDUCE_SCATTER, Op.ALL_TO_ALL, Op.SEND, Op.RECV)
_MIN_ROUNDS = 10  # such operations, each after other work
_MIN_WORK_US = 5_000
_MIN_OPERATIONS = 1000  # or so many in a row, which no warm-up does
_MIN_GAP_US = 500_000
_RECENT_STEPS = 8
_RECENT_OPERATIONS = 64


class Rhythm:
    def __init__(self) -> None:
        self.moved_us = 0  # when its last operation or step ended
        self._rounds = self._training_operations = self._operations = self._step = 0
        self._gaps: deque[tuple[int, int, int]] = deque(maxlen=256)  # step, operation, length

    def add(self, events: Events) -> None:
        own = events.take(np.flatnonzero(events["rank"] == FOLLOWED_RANK))
        own = own.compress((own["op"] < FIRST_LIFECYCLE) | (own["op"] == Op.STEP))
        own = own.compress(own["device_flags"] & DeviceFlag.SIDE_THREAD == 0)
        if not len(own):
            return
        own = own.take(np.argsort(own["finished_us"], kind="stable"))
        finished_us, step = own["finished_us"], own["step"]
        previous_us = np.append(self.moved_us or finished_us[0], finished_us[:-1])
        gap_us = np.maximum(own["started_us"], own["enqueued_us"]) - previous_us
        is_training = np.isin(own["op"], _TRAINING_OPS)
        self._rounds += int((is_training & (gap_us >= _MIN_WORK_US)).sum())
        self._training_operations += int(is_training.sum())
        for row in np.flatnonzero(gap_us >= _MIN_GAP_US).tolist():
            self._gaps.append((int(step[row]), self._operations + row, int(gap_us[row])))
        self._operations += len(own)
        self._step, self.moved_us = int(step[-1]), max(self.moved_us, int(finished_us[-1]))

    @property
    def loops(self) -> bool:
        """Whether its communication alone shows a training loop, for a job that marks no steps."""
        return self._rounds >= _MIN_ROUNDS or self._training_operations >= _MIN_OPERATIONS

    @property
    def usual_gap_us(self) -> int:
        """The longest time without communication that has lately come more than once."""
        recent_us = sorted(
            length_us
            for step, operation, length_us in self._gaps
            if (self._step and self._step - step < _RECENT_STEPS)
            or self._operations - operation <= _RECENT_OPERATIONS
        )
        return recent_us[-2] if len(recent_us) > 1 else 0
