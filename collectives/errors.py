"""What an operation raises once it has been sent. Bad arguments raise TypeError or ValueError."""

from collections.abc import Iterable


class CollectiveError(RuntimeError):
    """An operation failed, or its communicator was closed or aborted."""


class CollectiveTimeout(CollectiveError, TimeoutError):
    """A wait ran out of time. The operation itself stays posted, and may still finish."""


class BarrierTimeout(CollectiveTimeout):
    """A barrier ran out of time. `absent` lists the ranks that had not arrived."""

    def __init__(self, absent: Iterable[int], timeout_s: float, what: str = "barrier") -> None:
        self.absent = sorted(absent)
        self.timeout_s = timeout_s
        self._what = what
        ranks = ", ".join(map(str, self.absent))
        who = f"rank {ranks} is" if len(self.absent) == 1 else f"ranks {ranks} are"
        super().__init__(f"the {what} timed out after {timeout_s:g} s: {who} absent")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.absent, self.timeout_s, self._what)
