"""Finds the ranks that use a GPU, and names it."""

from collections.abc import Sequence

from rankwatch.client.agent.collect.hardware.source import Observation, RankView
from rankwatch.protocol.kernel_log import short_bus


class Gpus:
    """What NVML has said of the ranks' GPUs. The kernel log's thread reads it too."""

    def __init__(self) -> None:
        self.indices: dict[str, int] = {}  # as in nvidia-smi, by short PCI address
        self.instances: dict[str, int] = {}  # of MIG, by UUID

    def name(self, bus: str) -> str:
        return f"GPU {self.indices.get(bus, bus)}"

    def users(self, ranks: Sequence[RankView], bus: str, instance: int | None = None) -> list[int]:
        return [
            each.rank
            for each in ranks
            if any(
                short_bus(gpu.bus) == bus and instance in (None, self.instances.get(gpu.uuid))
                for gpu in each.gpus
            )
        ]

    def xid(
        self, ranks: Sequence[RankView], bus: str, instance: int | None, code: int, text: str
    ) -> Observation:
        users = self.users(ranks, bus, instance)
        return Observation("xid", bus, str(code), text, users, self.name(bus))
