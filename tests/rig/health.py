"""Sets what the rig's NVML says of each GPU. Any process may do so, at any time."""

from pathlib import Path

from tests.rig import build

UNSUPPORTED = -1
WHOLE_GPU = 0xFFFFFFFF
# Bits of `reasons`.
IDLE, SET_CLOCKS, POWER_CAP, HW_SLOWDOWN, SW_THERMAL, HW_THERMAL, POWER_BRAKE = (
    1,
    2,
    4,
    8,
    32,
    64,
    128,
)


class GpuFigures:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        # Under its real name, it is what nvidia-ml-py loads.
        self.environment = {"RIG_NVML": str(folder), "LD_LIBRARY_PATH": str(build.nvml().parent)}

    def set(self, gpu: int, **figures: int) -> None:
        """The figures are ecc_errors, remap_pending, remap_failed, reasons, clock_mhz, celsius,
        mig, links, link0_up, link0_errors and so on; and lost, hangs and crashes, which are 0 or 1.
        """
        for name, value in figures.items():
            (self._folder / "draft").write_text(str(value))
            (self._folder / "draft").rename(self._folder / f"{gpu}.{name}")

    def xid(self, gpu: int, code: int, instance: int = WHOLE_GPU) -> None:
        with (self._folder / "xids").open("a") as file:
            file.write(f"{gpu} {code} {instance}\n")


def bus_of(gpu: int) -> str:
    return f"0000:{0xA0 + gpu:02X}:00.0"


def uuid_of(gpu: int, instance: int = 0) -> str:
    return f"{gpu + 1:02x}{instance:02x}0000-0000-0000-0000-000000000000"
