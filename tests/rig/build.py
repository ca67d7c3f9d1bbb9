"""Compiles the rig, once for each version of its sources, and says how to load it."""

import fcntl
import functools
import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tests.support.hooks import CACHE
from tests.support.ports import free_port
from tests.support.programs import skip_or_fail_in_ci

LEVELS = ("A", "B")
SOURCES = Path(__file__).parent
HEADERS_VARIABLE = "RANKWATCH_NCCL_HEADERS"
_DEFAULT_HEADERS = SOURCES.parents[2] / "shared/prototype/nccl"
# Under this name, the model is what dlopen finds when rankwatch or NCCL asks for the driver.
_DRIVER = "libcuda.so.1"
_FLAGS = ["-std=c++20", "-O1", "-fwrapv", "-fPIC", "-shared", "-pthread"]
_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
# The kernels in nccl_real/ know one algorithm and one protocol, and no memory is shared by IPC.
_REAL_NCCL_SETTINGS = {
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_P2P_LL_THRESHOLD": "0",
    "NCCL_MAX_NCHANNELS": "2",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
}


def environment(level: str) -> dict[str, str]:
    """The variables that put a process on the rig. Skips the test if something is missing."""
    if level not in LEVELS:
        raise ValueError(f"level must be 'A' or 'B', not {level!r}")
    nccl, settings = (_nccl_model(), {}) if level == "A" else (_real_nccl(), _REAL_NCCL_SETTINGS)
    ras = {"NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}  # or all jobs on this host would share one
    return {"LD_PRELOAD": f"{_cuda()}:{nccl}", **_ON_LOOPBACK, **ras, **settings}


def real_nccl_program(source: Path) -> Path:
    """A C program that is linked with NCCL and, for CUDA, with the rig."""
    nccl = _installed("nvidia-nccl-cu13", "nvidia/nccl")
    flags = [*_cuda_includes(), f"-isystem{nccl}/include", f"-Wl,-rpath,{nccl}/lib"]
    flags += [str(_cuda()), f"{nccl}/lib/libnccl.so.2"]
    digest = hashlib.sha256(repr(flags).encode() + source.read_bytes())
    built = CACHE / f"rig-{digest.hexdigest()[:16]}" / source.stem
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        unfinished = built.with_name(f"unfinished-{os.getpid()}")
        subprocess.run(["gcc", "-O1", source, *flags, "-o", unfinished], check=True)
        unfinished.rename(built)
    return built


def device_sources() -> list[Path]:
    """The device, the driver's API and the controls. They need none of CUDA's headers."""
    return _sources("device")


def driver_library() -> Path:
    """Only `device_sources`, under a name that nothing loads by accident."""
    return _built("librig-driver.so", device_sources())


@functools.cache
def nvml() -> Path:
    """Under this name, it is what dlopen finds when NCCL or nvidia-ml-py asks for NVML."""
    return _built("libnvidia-ml.so.1", _sources("nvml"))


@functools.cache
def _cuda() -> Path:
    return _built(_DRIVER, [*device_sources(), *_sources("runtime")], _cuda_includes())


@functools.cache
def _nccl_model() -> Path:
    # The real libnccl.so.2 is loaded too, for the symbols that torch links and never calls.
    return _built("librig-nccl.so", _sources("nccl_model"), [str(_cuda())])


def nccl_headers() -> Path:
    return Path(os.environ.get(HEADERS_VARIABLE) or _DEFAULT_HEADERS).absolute()


def _real_nccl() -> Path:
    private = nccl_headers() / "src/include"
    if not (private / "device.h").exists():
        skip_or_fail_in_ci(
            f"level B needs NCCL's private headers: {private}/device.h is missing; "
            f"set {HEADERS_VARIABLE} to a copy of NCCL's source"
        )
    if platform.machine() != "x86_64":
        skip_or_fail_in_ci("level B needs x86-64")
    nccl = _installed("nvidia-nccl-cu13", "nvidia/nccl")
    flags = [*_cuda_includes(), "-DNCCL_OS_LINUX", f"-isystem{nccl}/include"]
    flags += [f"-isystem{private}", f"-isystem{private}/plugin"]
    flags += [str(_cuda()), f"{nccl}/lib/libnccl.so.2", f"-Wl,-rpath,{nccl}/lib"]
    flags += ["-Wl,--no-as-needed", str(nvml()), f"-Wl,-rpath,{nvml().parent}"]
    return _built("librig-kernels.so", _sources("nccl_real"), flags, sorted(private.rglob("*.h")))


def _sources(folder: str) -> list[Path]:
    return sorted((SOURCES / folder).glob("*.cpp"))


def _installed(package: str, path: str) -> Path:
    try:
        return Path(importlib.metadata.distribution(package).locate_file(path))
    except importlib.metadata.PackageNotFoundError:
        skip_or_fail_in_ci(f"the rig needs the package {package}, which `make test-nccl` installs")


def _cuda_includes() -> list[str]:
    for package in ("nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl"):
        include = _installed(package, "nvidia/cu13/include")  # they share it
    return [f"-isystem{include}", f"-isystem{include}/cccl"]


def _built(
    name: str, sources: list[Path], flags: Sequence[str] = (), headers: Sequence[Path] = ()
) -> Path:
    if shutil.which("g++") is None:
        skip_or_fail_in_ci("the rig needs g++")
    flags = [*_FLAGS, f"-Wl,-soname,{name}", *flags]
    digest = hashlib.sha256(repr(flags).encode())
    for path in [*sources, *sorted(SOURCES.glob("*/*.h")), *headers]:
        digest.update(path.read_bytes())
    built = CACHE / f"rig-{digest.hexdigest()[:16]}" / name
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    with (built.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            whole, unfinished = built.with_name("whole.cpp"), built.with_name("unfinished")
            write_as_one(sources, whole)
            subprocess.run(["g++", whole, *flags, "-o", unfinished], check=True)
            unfinished.rename(built)
    return built


def write_as_one(sources: list[Path], whole: Path) -> None:
    """As one translation unit, the standard headers are read once, which is most of the time."""
    whole.write_text("".join(f'#include "{source}"\n' for source in sources))
