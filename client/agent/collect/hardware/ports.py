"""Reads the state and the error counters of the InfiniBand and Ethernet ports that ranks use."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import ClassVar

from rankwatch.client.agent.collect.hardware.port_use import PortUse
from rankwatch.client.agent.collect.hardware.source import (
    ErrorCounter,
    Observation,
    RankView,
    Source,
    list_folder,
    read_number,
    read_text,
    rise_of,
)

_SEARCH_PERIODS_S = (4.0, 600.0)  # it doubles: most connections are made at the start
_IFF_UP = 1


class Port:
    source: ClassVar[str]
    downs_file: ClassVar[str]
    error_files: ClassVar[tuple[str, ...]]

    def __init__(self, device: str, folder: str) -> None:
        self.ranks: set[int] = set()
        self._device = device
        self._folder = folder
        self._was_up = False
        self._is_down = False
        self._downs: int | None = None
        self._errors = {name: ErrorCounter() for name in self.error_files}

    def trouble(self) -> tuple[str, str] | None:
        """The code and the text for a port that is not up."""
        raise NotImplementedError

    def is_used(self) -> bool:
        return True

    def is_physical(self) -> bool:
        return True

    def read(self) -> Iterator[Observation]:
        trouble, was_down = self.trouble(), self._is_down
        self._is_down = trouble is not None
        self._was_up = self._was_up or not trouble
        downs, self._downs = self._downs, read_number(self._folder, self.downs_file)
        errors = {
            os.path.basename(name): counter.many_errors(read_number(self._folder, name))
            for name, counter in self._errors.items()
        }
        if not self._was_up or not self.is_used():
            return
        if trouble:
            yield self._observation(*trouble)._replace(is_lasting=True)
        elif not was_down and self.is_physical() and (count := rise_of(downs, self._downs)):
            name = os.path.basename(self.downs_file)
            yield self._observation("flapped", f"{name} rose by {count}")
        if many := [f"{name} rose by {count:,}" for name, count in errors.items() if count]:
            yield self._observation("errors", f"{', '.join(many)} within a minute")

    def _observation(self, code: str, text: str) -> Observation:
        name = f"port {self._device}"
        return Observation(self.source, self._device, code, text, sorted(self.ranks), name)


class InfinibandPort(Port):
    """Also a port of RoCE or EFA."""

    source, downs_file = "infiniband", "counters/link_downed"
    error_files = tuple(
        f"counters/{name}"
        for name in ("symbol_error", "port_rcv_errors", "local_link_integrity_errors")
    )
    # A subnet manager's polls move far less. The first counts four bytes as one.
    _TRAFFIC_FILES = ("counters/port_xmit_data", "hw_counters/tx_bytes")
    _TRAFFIC = 1 << 18

    def __init__(self, device: str, folder: str) -> None:
        super().__init__(device, folder)
        self._first_traffic = self._traffic()
        self._has_sent = False

    def trouble(self) -> tuple[str, str] | None:
        state = read_text(self._folder, "state").partition(": ")[2]
        if state.startswith("ACTIVE"):
            return None
        physical = read_text(self._folder, "phys_state").partition(": ")[2]
        # RoCE says "Disabled" of a pulled cable too.
        is_off = physical == "Disabled" and read_text(self._folder, "link_layer") == "InfiniBand"
        text = f"state {state}, physical state {physical}" if state else "it has disappeared"
        return "disabled" if is_off else "down", text

    def is_used(self) -> bool:
        """NCCL opens adapters on which it then sends nothing."""
        if not self._has_sent:
            self._has_sent = rise_of(self._first_traffic, self._traffic()) >= self._TRAFFIC
        return self._has_sent

    def _traffic(self) -> int | None:
        counts = (read_number(self._folder, name) for name in self._TRAFFIC_FILES)
        return next((count for count in counts if count is not None), None)


class EthernetPort(Port):
    source, downs_file = "ethernet", "carrier_down_count"
    # Dropped packets are left out: they come from load, and from protocols that nobody listens to.
    error_files = tuple(
        f"statistics/{name}" for name in ("rx_crc_errors", "rx_frame_errors", "tx_carrier_errors")
    )

    def __init__(self, device: str, folder: str) -> None:
        super().__init__(device, folder)
        # A bond or a VLAN stands for the ports below it. A container's veth stands for none.
        self._is_physical = any(
            n == "device" or n.startswith("lower_") for n in list_folder(folder)
        )

    def is_physical(self) -> bool:
        return self._is_physical

    def trouble(self) -> tuple[str, str] | None:
        state = read_text(self._folder, "operstate")
        if state in ("up", "unknown"):
            return None
        is_off = not int(read_text(self._folder, "flags") or "0", 16) & _IFF_UP
        text = f"operstate {state}" if state else "it has disappeared"
        return "disabled" if is_off or not self._is_physical else "down", text


class PortSource(Source):
    def __init__(self, root: str) -> None:
        self._root = root
        self._ports: dict[str, Port] = {}
        self._searched_ranks = 0
        self._search_due_s = 0.0
        self._search_period_s = _SEARCH_PERIODS_S[0]

    def read(self, ranks: Sequence[RankView]) -> Iterator[Observation]:
        if not any(each.has_remote_peers for each in ranks):
            return
        if len(ranks) != self._searched_ranks or time.monotonic() >= self._search_due_s:
            self._search(ranks)
        for port in self._ports.values():
            yield from port.read()

    def _search(self, ranks: Sequence[RankView]) -> None:
        is_new = len(ranks) != self._searched_ranks
        shortest_s, longest_s = _SEARCH_PERIODS_S
        self._search_period_s = shortest_s if is_new else min(2 * self._search_period_s, longest_s)
        self._searched_ranks = len(ranks)
        self._search_due_s = time.monotonic() + self._search_period_s
        use = PortUse(self._root)
        for rank in (each for each in ranks if not each.has_exited):
            infiniband, ethernet = use.ports_of(rank)
            for kind, folders in ((InfinibandPort, infiniband), (EthernetPort, ethernet)):
                for device, folder in folders.items():
                    if device not in self._ports:
                        self._ports[device] = kind(device, folder)
                    self._ports[device].ranks.add(rank.rank)
