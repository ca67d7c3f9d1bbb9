"""Parses the kernel's lines on Xid errors and out-of-memory kills, for the agent and importers."""

import re
from typing import NamedTuple

WORDS = ("Xid (", "fallen off the bus", "Killed process ", "Kill process ", "oom-kill:")
_BUS = r"([0-9a-fA-F]{4,8}):([0-9a-fA-F]{2}):([0-9a-fA-F]{2})"
_XID = re.compile(
    rf"\bXid \((?:PCI:)?{_BUS}([^)]{{0,40}})\): (\d{{1,4}})\b(?:, pid='?(\d{{1,9}}))?"
)
_INSTANCE = re.compile(r"GPU-I:(\d{1,4})")
_LOST_GPU = re.compile(rf"NVRM: GPU (?:at )?(?:PCI:)?{_BUS}\.\d:? (?:GPU )?has fallen off the bus")
_KILL = re.compile(r"Kill(?:ed)? process (\d{1,9}) \(|oom-kill:.*,task=[^,]*,pid=(\d{1,9})")


class KernelLine(NamedTuple):
    xid: int | None  # None for an out-of-memory kill
    pid: int = 0
    bus: str = ""
    instance: int | None = None  # the MIG instance, if the error is of that alone


def short_bus(address: str) -> str:
    """A PCI address as an Xid's line has it: 00000000:3B:00.0 becomes 0000:3b:00."""
    return address.partition(".")[0][-10:].lower()


def parse_kernel_line(line: str) -> KernelLine | None:
    if match := _XID.search(line):
        bus, instance = short_bus(":".join(match.groups()[:3])), _INSTANCE.search(match[4])
        number = int(instance[1]) if instance else None
        return KernelLine(int(match[5]), int(match[6] or 0), bus, number)
    if match := _LOST_GPU.search(line):
        return KernelLine(79, bus=short_bus(":".join(match.groups())))
    if match := _KILL.search(line):
        return KernelLine(None, int(match[1] or match[2]))
    return None
