"""Says what each piece of hardware evidence means, and whose fault it is.

An Xid is looked up in `known_errors`, which imported logs use too. Any other code is one row here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from rankwatch.server.analysis import known_errors
from rankwatch.server.analysis.known_errors import Blame


class Effect(Flag):
    """What a fault can do to a rank, and so which findings it may explain."""

    NONE = 0
    BREAKS = auto()  # its GPU, until that is reset
    BLOCKS = auto()  # for as long as it lasts
    SLOWS = auto()
    KILLS = auto()  # one process, which need not be the rank


@dataclass(frozen=True)
class Meaning:
    clause: str  # `{device}` stands for "GPU 3 on node7", and `{host}` for "node7"
    blame: Blame
    effect: Effect
    advice: str
    warns_after_s: float | None = None  # then it is a finding of its own; None for never


_WARNS_S = 3.0  # by then, a rank that it has ended has a finding that carries it
_GPU, _LINK = known_errors.HARDWARE_ADVICE, known_errors.NVLINK_ADVICE
_MEMORY = known_errors.HOST_MEMORY_ADVICE
_COOLING = "Have that host's cooling checked, or run without the host: the other ranks wait for it."
_POWER = "Have that host's power supplies checked, or run without the host."
_CABLE = (
    "That points at the hardware, not the program. Have that port's cable, transceiver and switch "
    "port checked, or run without that host."
)
_SWITCHED_OFF = (
    "Find who took that link down: a person, the host's network service or a container's."
)

# fmt: off
_PORTS = {
    "down": Meaning("{device} is down", "hardware", Effect.BLOCKS, _CABLE, _WARNS_S),
    "flapped": Meaning("{device} went down and came back", "hardware",
                       Effect.BLOCKS | Effect.SLOWS, _CABLE, _WARNS_S),
    "errors": Meaning("{device} has many errors", "hardware", Effect.SLOWS, _CABLE, _WARNS_S),
    "disabled": Meaning("{device} was disconnected in software", "network", Effect.BLOCKS,
                        _SWITCHED_OFF),
}
_MEANINGS = {
    "infiniband": _PORTS,
    "ethernet": _PORTS,
    "nvml": {
        "lost": Meaning("{device} has fallen off the bus", "hardware", Effect.BREAKS, _GPU,
                        _WARNS_S),
        "ecc": Meaning("{device} had an ECC error that could not be corrected", "hardware",
                       Effect.BREAKS, _GPU, _WARNS_S),
        "remap_failed": Meaning("{device} failed to set bad memory aside", "hardware",
                                Effect.BREAKS, _GPU, _WARNS_S),
        "remap_pending": Meaning("{device} has set bad memory aside, and wants a reset", "nobody",
                                 Effect.BREAKS, ""),
        "unresponsive": Meaning("the NVIDIA driver on {host} does not answer", "hardware",
                                Effect.BLOCKS, "A failing GPU often hangs the driver. If "
                                "nvidia-smi hangs there too, reboot that host.", 20.0),
        "nvlink_down": Meaning("{device} has lost an NVLink", "hardware",
                               Effect.BREAKS | Effect.SLOWS, _LINK, _WARNS_S),
        "nvlink_errors": Meaning("{device} has many NVLink errors", "hardware", Effect.SLOWS,
                                 _LINK, _WARNS_S),
        "thermal": Meaning("{device} is throttled by heat", "hardware", Effect.SLOWS, _COOLING,
                           _WARNS_S),
        "power_brake": Meaning("{device} is throttled by the host's power brake", "hardware",
                               Effect.SLOWS, _POWER, _WARNS_S),
        "slowdown": Meaning("{device} is throttled by its protection against heat and power peaks",
                            "hardware", Effect.SLOWS, _POWER, _WARNS_S),
        "warm": Meaning("{device} has lowered its clock to stay cool", "unknown", Effect.SLOWS,
                        "Compare that GPU's clock and temperature with the others'."),
    },
    "kernel": {
        "oom_kill": Meaning("the out-of-memory killer on {host} ended the rank", "memory",
                            Effect.KILLS, _MEMORY),
    },
    "cgroup": {
        "memory_limit": Meaning("a process on {host} was killed by the cgroup's memory limit",
                                "memory", Effect.KILLS, _MEMORY),
        "oom_kill": Meaning("a process on {host} was killed for lack of memory", "memory",
                            Effect.KILLS, _MEMORY),
        "memory_high": Meaning("the cgroup on {host} is throttled for its use of memory", "memory",
                               Effect.SLOWS, _MEMORY),
        "cpu_quota": Meaning("the cgroup on {host} is throttled by its CPU quota", "setup",
                             Effect.SLOWS, "Raise the container's CPU limit, or use fewer "
                             "DataLoader workers and threads (OMP_NUM_THREADS)."),
    },
}
# fmt: on
_UNKNOWN = Meaning("", "unknown", Effect.NONE, "")  # only a newer agent knows the code


def meaning_of(source: str, code: int | str, text: str) -> Meaning:
    if source != "xid":
        return _MEANINGS.get(source, {}).get(str(code), _UNKNOWN)
    is_number = str(code).isdecimal() and len(str(code)) < 10
    known = is_number and known_errors.look_up(known_errors.xid_message(int(code), text))
    if not known:
        return _UNKNOWN
    # Only the kernel's line says whether one of these was corrected, and NVML gives no line.
    may_be_corrected = int(code) in known_errors.GRADED_XIDS and " Fatal" not in text
    return Meaning(
        f"{{device}} reported Xid {code}: {known.meaning}",
        known.blame,
        Effect.BREAKS,
        known.advice,
        _WARNS_S if known.blame == "hardware" and not may_be_corrected else None,
    )


def is_hardware_fault(entry: Mapping[str, Any]) -> bool:
    """Whether an entry of `evidence.hardware` counts against its host, and not against the job."""
    return meaning_of(entry["source"], entry["code"], entry.get("text", "")).blame == "hardware"
