"""A barrier over plain TCP. It needs no device and no framework, so it works when those do not.

cpu_barrier.init()
cpu_barrier.barrier(timeout=30)
cpu_barrier.release()
"""

import atexit
import functools
import itertools

from rankwatch.collectives.barrier import StoreBarrier
from rankwatch.collectives.errors import CollectiveError
from rankwatch.collectives.rendezvous.config import RendezvousConfig, checked_timeout
from rankwatch.collectives.rendezvous.store_client import StoreClient
from rankwatch.collectives.telemetry import GroupTelemetry
from rankwatch.protocol.vocabulary import Op

__all__ = ["barrier", "init", "release"]


def init(
    rank: int | None = None,
    world_size: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    *,
    timeout: float = 1800,
) -> None:
    """Return when all ranks have called it, or raise BarrierTimeout naming those that have not.

    Arguments default to RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. `timeout` is in seconds,
    and is also the default of each barrier.
    """
    if BarrierContext.current is not None:
        raise CollectiveError("the CPU barrier is already set up; call release() first")
    config = RendezvousConfig.resolve(rank, world_size, master_addr, master_port)
    BarrierContext(config, checked_timeout(timeout))


def barrier(timeout: float | None = None) -> None:
    """Return when all ranks are in this call. Other threads run meanwhile.

    Raises BarrierTimeout, whose `absent` lists the ranks that were not. It may then be tried again.
    """
    context = BarrierContext.current
    if context is None:
        raise CollectiveError("the CPU barrier is not set up; call init() first")
    context.barrier.wait(context.timeout_s if timeout is None else checked_timeout(timeout))


def release() -> None:
    """Close the sockets and end the threads. It waits for nobody, and is harmless to repeat."""
    if BarrierContext.current is not None:
        BarrierContext.current.release()


class BarrierContext:
    """The process's one connection to the other ranks, which carriers use too."""

    current: "BarrierContext | None" = None
    _opened = 0  # only successes count, so that all ranks agree

    def __init__(self, config: RendezvousConfig, timeout_s: float) -> None:
        """Connect to the other ranks, and become the current context."""
        name = numbered("cpu_barrier", BarrierContext._opened + 1)
        self.timeout_s = timeout_s
        self._telemetry = _telemetry_of_all_attempts(config, name)
        with self._telemetry.timing(Op.RENDEZVOUS):
            self.store = StoreClient(config, timeout_s, "cpu_barrier")
        # Names in the store begin anew, since a rank may be a fresh process among survivors.
        everyone = list(range(config.world_size))
        self.barrier = StoreBarrier(self.store, "cpu_barrier", everyone, self._telemetry)
        self.carrier_keys = (f"carrier {number}" for number in itertools.count())
        BarrierContext._opened += 1
        BarrierContext.current = self
        atexit.register(self._answer_waiting_ranks)

    def release(self) -> None:
        if BarrierContext.current is self:
            BarrierContext.current = None
            atexit.unregister(self._answer_waiting_ranks)
            self.barrier.close()
            with self._telemetry.timing(Op.DESTROY_GROUP):
                self._telemetry.retire()
                self.store.close()

    def _answer_waiting_ranks(self) -> None:
        """If rank 0 exits after a timeout, tells the others who is absent. They would blame it."""
        if self.barrier.is_interrupted:
            self.store.close()


def numbered(name: str, number: int) -> str:
    """The name with its number, since a recorded group's name is never used twice."""
    return name if number == 1 else f"{name}@{number}"


@functools.lru_cache(maxsize=1)
def _telemetry_of_all_attempts(config: RendezvousConfig, name: str) -> GroupTelemetry:
    return GroupTelemetry(config, name, list(range(config.world_size)), "tcp", 0.0)
