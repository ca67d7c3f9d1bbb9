"""Finds the ports that a rank uses, from the RDMA devices and the sockets that it has open."""

import contextlib
import fcntl
import os
import socket
import struct
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address

from rankwatch.client.agent.collect.hardware.source import (
    RankView,
    link_target,
    list_folder,
    read_text,
)

_SIOCGIFADDR = 0x8915
_ESTABLISHED = "01"
_MAX_DESCRIPTORS = 16384

Address = IPv4Address | IPv6Address


def _address(text: str) -> Address:
    """An address of /proc/net/tcp, which prints each 32-bit word in the host's byte order."""
    digits = text.partition(":")[0]
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    packed = b"".join(struct.pack("=I", word) for word in words)
    if len(packed) == 4:
        return IPv4Address(packed)
    return IPv6Address(packed).ipv4_mapped or IPv6Address(packed)


class PortUse:
    """Serves one search, in which the host's tables are read once."""

    def __init__(self, root: str) -> None:
        self._root = root

    def ports_of(self, rank: RankView) -> tuple[dict[str, str], dict[str, str]]:
        """The folders of its InfiniBand ports and of its interfaces, by their names."""
        folder = os.path.join(self._root, f"proc/{rank.pid}/fd")
        targets = {link_target(folder, name) for name in list_folder(folder)[:_MAX_DESCRIPTORS]}
        names = {self._interfaces_by_socket.get(each, "") for each in targets} - {""}
        folders = {name: os.path.join(self._root, "sys/class/net", name) for name in names}
        return self._infiniband_ports(rank, targets), folders

    def _infiniband_ports(self, rank: RankView, targets: set[str]) -> dict[str, str]:
        verbs = (os.path.basename(e) for e in targets if e.startswith("/dev/infiniband/uverbs"))
        adapters = {read_text(self._root, "sys/class/infiniband_verbs", e, "ibdev") for e in verbs}
        folders = {e: os.path.join(self._root, "sys/class/infiniband", e) for e in adapters if e}
        # NCCL opens every adapter, and sends by those nearest to the GPU. The rest may be a
        # neighbour's.
        shared = {name: self._shared_pci_path(rank, folder) for name, folder in folders.items()}
        return {
            f"{name}:{port}": os.path.join(folder, "ports", port)
            for name, folder in folders.items()
            if shared[name] == max(shared.values())
            for port in list_folder(folder, "ports")
        }

    def _shared_pci_path(self, rank: RankView, adapter: str) -> tuple[int, bool]:
        """How many bridges the adapter shares with the rank's GPU, and whether its NUMA node."""
        own, closeness = os.path.join(adapter, "device"), [(0, False)]
        for gpu in rank.gpus:
            folder = os.path.join(self._root, "sys/bus/pci/devices", gpu.bus[-12:].lower())
            common = os.path.commonpath([os.path.realpath(own), os.path.realpath(folder)])
            is_near = read_text(own, "numa_node") == read_text(folder, "numa_node")
            closeness.append((common.count("/"), is_near))
        return max(closeness)

    @cached_property
    def _interfaces_by_socket(self) -> dict[str, str]:
        """Of the connections to other hosts."""
        interfaces, found = self._interfaces_by_address(), {}
        for table in ("tcp", "tcp6"):
            for row in map(str.split, read_text(self._root, "proc/net", table).splitlines()[1:]):
                if row[3] == _ESTABLISHED and (remote := _address(row[2])) not in interfaces:
                    name = "" if remote.is_loopback else interfaces.get(_address(row[1]), "")
                    found[f"socket:[{row[9]}]"] = name
        return found

    def _interfaces_by_address(self) -> dict[Address, str]:
        rows = map(str.split, read_text(self._root, "proc/net/if_inet6").splitlines())
        found: dict[Address, str] = {IPv6Address(int(row[0], 16)): row[-1] for row in rows}
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
            for name in list_folder(self._root, "sys/class/net"):
                with contextlib.suppress(OSError):  # it has no such address
                    request = struct.pack("40s", os.fsencode(name))
                    found[IPv4Address(fcntl.ioctl(asker, _SIOCGIFADDR, request)[20:24])] = name
        return found
