"""Compiles the stand-ins, once for each version of their sources."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

from rankwatch.client.pytorch.native.build import SOURCE
from tests.support.hooks import CACHE
from tests.support.programs import skip_or_fail_in_ci

SOURCES = Path(__file__).parent
_LIBRARY_SOURCES = ("cuda.cpp", "nccl.cpp")


def library() -> Path:
    """One libnccl.so.2 that holds the CUDA driver's double too."""
    return _built("libnccl.so.2", _LIBRARY_SOURCES, ["-fwrapv", "-Wl,-soname,libnccl.so.2"])


def torch_backend() -> Path:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        pytest.skip("the stand-in for PyTorch's NCCL backend needs Python.h")
    flags = [
        f"-I{SOURCE}/include",
        f"-I{torch}/include",
        f"-I{python}",
        "-DAT_PER_OPERATOR_HEADERS",
    ]
    flags += [f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    # The version is a flag only so that another torch gets another build.
    flags += [f"-DTORCH_BUILT_FOR={importlib.metadata.version('torch')}", "-fvisibility=hidden"]
    return _built("standin_backend.so", ["backend.cpp"], flags)


def _built(name: str, sources, flags: list[str]) -> Path:
    if shutil.which("g++") is None:
        skip_or_fail_in_ci("the stand-ins need g++")
    paths = [SOURCES / source for source in sources]
    inputs = b"".join(path.read_bytes() for path in [*paths, SOURCES / "gpu.h"])
    version = hashlib.sha256(inputs + repr(flags).encode()).hexdigest()[:16]
    built = CACHE / version / name
    built.parent.mkdir(parents=True, exist_ok=True)
    with (built.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:
                command = ["g++", "-std=c++20", "-shared", "-fPIC", "-pthread", "-w", *paths]
                subprocess.run(
                    [*command, *flags, "-o", f"{folder}/{name}"], check=True, cwd=SOURCES
                )
                os.rename(f"{folder}/{name}", built)
    return built
