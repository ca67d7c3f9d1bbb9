"""Says what each piece of hardware evidence means, and whose fault it is."""

from collections.abc import Mapping
from typing import Any

from rankwatch.server.analysis.known_errors import look_up

_FAULTS = {
    "nvml": {
        *("lost", "unresponsive", "ecc", "remap_failed", "nvlink_down", "nvlink_errors"),
        *("thermal", "power_brake", "slowdown"),
    },
    "infiniband": {"down", "flapped", "errors"},
    "ethernet": {"down", "flapped", "errors"},
}


def is_hardware_fault(entry: Mapping[str, Any]) -> bool:
    """Whether an entry of `evidence.hardware` counts against its host, and not against the job."""
    if entry["source"] == "xid":
        known = look_up(f"Xid {entry['code']}")
        return known is not None and known.blame == "hardware"
    return entry["code"] in _FAULTS.get(entry["source"], ())
