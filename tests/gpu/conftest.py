"""What the hardware check's tests share."""

import ctypes

import pytest

from tests.gpu.harness import GpuHarness


@pytest.fixture(scope="session")
def driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        pytest.skip("this machine has no NVIDIA driver, so nothing was checked")


@pytest.fixture(scope="module")
def gpu(driver, tmp_path_factory):
    running = GpuHarness(tmp_path_factory.mktemp("gpu"))
    try:
        running.survey()
        yield running
    finally:
        running.close()
