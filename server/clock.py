"""The server's clock, and how far each host's monotonic clock is from it."""

import time
from typing import NamedTuple

from rankwatch.protocol.batch import Clock

_DRIFT = 100e-6  # what two quartz clocks can differ by
_PROMPT_US = 250_000
_JITTER_US = 20_000
_LONGEST_TRANSIT_US = 60_000_000
_LONGEST_STEADY_TRANSIT_US = 2_000_000
_JUMP_US = 1_000_000


def now_us() -> int:
    return time.time_ns() // 1000


class JumpDetector:
    """Detects that the wall clock was set, or that the machine was suspended."""

    def __init__(self) -> None:
        self._lead_us = _lead_us()

    def has_jumped(self) -> bool:
        """Whether it has since the last call."""
        earlier_us, self._lead_us = self._lead_us, _lead_us()
        return abs(self._lead_us - earlier_us) > _JUMP_US


def _lead_us() -> int:
    # A thread can be held up between two readings, so the best of a few counts.
    return max(now_us() - time.monotonic_ns() // 1000 for _ in range(3))


class Offset(NamedTuple):
    """What to add to a host's monotonic time to get the server's epoch time."""

    value_us: int
    bound_us: int  # the true offset plus the shortest transit seen
    sample_us: int  # the true offset plus the last transit
    received_us: int


def estimate_offset(clock: Clock, received_us: int, previous: Offset | None) -> Offset:
    """Update a host's offset. Its quickest batch bounds it; a wall clock that agrees is exact."""
    sample_us = received_us - clock.sent_us
    wall_us = clock.sent_epoch_us - clock.sent_us
    bound_us = sample_us
    if previous is not None:
        drifted_us = previous.bound_us + round(_DRIFT * max(0, received_us - previous.received_us))
        late_us = sample_us - drifted_us
        came_promptly = 0 <= sample_us - wall_us <= _PROMPT_US
        # After a suspend or a step of our clock, the old bound would leave the host in the past.
        jumped = late_us > (_PROMPT_US if came_promptly else _LONGEST_TRANSIT_US)
        as_late_as_the_last = abs(sample_us - previous.sample_us) <= _PROMPT_US
        jumped |= as_late_as_the_last and late_us > _LONGEST_STEADY_TRANSIT_US
        if not jumped:
            bound_us = min(sample_us, drifted_us)
    # A slow batch looks like a wall clock that is behind, until another is just as slow.
    may_be_slow = previous is None or (
        abs(previous.value_us - wall_us) <= _JITTER_US < abs(sample_us - previous.sample_us)
    )
    longest_us = _LONGEST_STEADY_TRANSIT_US if may_be_slow else _PROMPT_US
    value_us = wall_us if 0 <= bound_us - wall_us <= longest_us else bound_us
    return Offset(value_us, bound_us, sample_us, received_us)
