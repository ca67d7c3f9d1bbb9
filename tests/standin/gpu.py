"""Puts the stand-ins in a GPU's place. The variable STANDIN names the built library."""

import contextlib
import ctypes
import os
import sys

import numpy as np

from rankwatch.client.cuda import driver
from rankwatch.client.pytorch.native import observer as native

MADE_UP_NCCL_VERSION = 29999


class Gpu:
    """The controls of the double. A stream is a number, and 0 is the default one."""

    def __init__(self, path=None):
        self.path = str(path or os.environ["STANDIN"])
        self._library = ctypes.CDLL(self.path, ctypes.RTLD_LOCAL if path else ctypes.RTLD_GLOBAL)
        self._library.standinNewStream.restype = ctypes.c_void_p
        self._library.standinCurrentStream.restype = ctypes.c_void_p

    def _on(self, name, stream, *arguments):
        return getattr(self._library, f"standin{name}")(ctypes.c_void_p(stream), *arguments)

    def new_stream(self):
        return self._library.standinNewStream()

    def current_stream(self):
        return self._library.standinCurrentStream() or 0

    def work(self, milliseconds, stream=0):
        self._on("Work", stream, milliseconds)

    def hold(self, stream=0):
        """Enqueue a kernel that ends only at `let_go`."""
        self._on("Hold", stream)

    def let_go(self):
        self._library.standinLetGo()

    def synchronize(self, stream=0):
        self._on("Synchronize", stream)

    def fault(self, code):
        self._library.standinFault(code)

    def block_driver(self, blocked):
        self._library.standinBlockDriver(blocked)

    def live_events(self):
        return self._library.standinLiveEvents()

    def report_async_error(self, status):
        self._library.standinAsyncError(status)

    def aborts(self):
        return self._library.standinAborts()

    @contextlib.contextmanager
    def capture(self, stream):
        """Makes the stream current, and raises at the end if anything broke the capture."""
        self._on("UseStream", stream)
        self._on("BeginCapture", stream)
        try:
            yield
        finally:
            status = self._on("EndCapture", stream)
            self._on("UseStream", 0)
        if status:
            raise RuntimeError("the capture was broken")

    def replay(self, stream):
        self._on("Replay", stream)


def stand_in_for_cupy():
    """CuPy's real binding, on the stand-in, with NumPy's memory for the GPU's."""
    gpu = Gpu()
    driver.LIBRARY = gpu.path
    from rankwatch.collectives import nccl

    assert nccl.nccl.get_version() == MADE_UP_NCCL_VERSION

    class HostArrays:
        module, device = np, 0
        current_stream = staticmethod(gpu.current_stream)

        def __init__(self, device):
            pass

        def use_device(self):
            pass

        def check(self, array, name):
            if not isinstance(array, np.ndarray):
                raise TypeError(f"{name} must be an array on the nccl backend, not list")
            return array

        def keep_order(self, action):
            return action

        def address(self, array):
            return array.ctypes.data

    nccl.CupyArrays = HostArrays
    return gpu


def stand_in_for_torch():
    """Start torch.distributed on the stand-in backend, whose CPU tensors claim to be on GPU 0."""
    import torch
    import torch.distributed as dist

    gpu = Gpu()
    driver.LIBRARY = gpu.path
    sys.path.insert(0, os.path.dirname(os.environ["STANDIN_BACKEND"]))
    import standin_backend

    def create(store, rank, size, timeout):
        if rank == 0:
            store.set("id", standin_backend.unique_id())
        return standin_backend.StandIn(store.get("id"), rank, size)

    torch.Tensor.is_cpu, torch.Tensor.is_cuda = False, True
    torch.Tensor.get_device = lambda tensor: 0
    torch._C._cuda_getCurrentRawStream = lambda ordinal: gpu.current_stream()
    native.GPU_TYPE, native.TORCH_GPU_LIBRARY = "cpu", gpu.path
    dist.Backend.register_backend("like_nccl", create, devices=["cpu", "cuda"])
    dist.init_process_group("like_nccl")
    return gpu
