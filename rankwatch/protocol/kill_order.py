"""What the server tells the agents of a hung job that has asked to be killed.

docs/recovery.md describes the steps. An order travels in the answer to each batch.
"""

from dataclasses import dataclass
from typing import Literal

ORDER_LIFETIME_US = 10_000_000

Step = Literal[
    "prepare",  # send the stacks and the Flight Recorder's dumps
    "kill",  # kill the ranks, unless one has moved
    "finish",  # another host has killed its ranks, so kill these although they may have noticed
]


@dataclass(frozen=True)
class KillOrder:
    id: int  # the same in each step of one hang
    step: Step
    reason: str  # the finding's kind and summary
    expires_us: int  # on the server's clock; in an answer, on that of the batch that it answers
