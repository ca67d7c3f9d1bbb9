"""NCCL, for CuPy arrays, through CuPy's binding. It does not need PyTorch.

NCCL's calls can block, with no timeout, while it connects or when the GPU's queue is full. So each
communicator makes them on a thread of its own. They go to a stream of its own too, after the work
that the caller had issued: an operation that hangs leaves the caller's stream free.

NCCL forbids an abort while another thread is inside a call, and CuPy makes only blocking
communicators. So an abort waits for the call, and a call that may block waits for the kernels
before it: otherwise one of those could hang where no abort can reach it.
"""

import contextlib
import functools
import threading
import time
from typing import Any

import cupy
from cupy.cuda import nccl

from rankwatch.client import session
from rankwatch.client.cuda import trace
from rankwatch.client.cuda.driver import CudaError
from rankwatch.client.cuda.gpu_note import note_gpu
from rankwatch.client.cuda.tasks import Outcome
from rankwatch.collectives.arguments import Array, Arrays, Transfer
from rankwatch.collectives.backends.cupy_arrays import CupyArrays
from rankwatch.collectives.backends.worker import Worker
from rankwatch.collectives.errors import CollectiveError
from rankwatch.collectives.rendezvous.store_client import StoreClient
from rankwatch.collectives.work import PendingWork
from rankwatch.protocol.vocabulary import Flag, Op, Reduction, State

_IN_PROGRESS = 7
_SHORTEST_PAUSE_S = 20e-6
_LONGEST_PAUSE_S = 0.01
_PAUSE_SHARE_OF_WAIT = 0.05
_CALL_GRACE_S = 0.5
_ABORT_LIMIT_S = 10.0
_MOST_LAUNCHED = 64  # each takes several of the 1,024 or so places in the GPU's queue
# What a kernel may still use. Collecting a communicator destroys it, which waits for the kernel.
_abandoned: list[object] = []


def _route(transfer: Transfer) -> tuple[object, ...]:
    """What NCCL picks a peer and an algorithm by. It connects at the first use of each."""
    buffer = transfer.target if transfer.source is None else transfer.source
    return transfer.op, transfer.peer, transfer.dtype, buffer.nbytes.bit_length()


class NcclBackend:
    name = "nccl"
    flags = Flag.DEVICE

    def __init__(self, device: int | None) -> None:
        if not nccl.available:
            raise CollectiveError(
                "CuPy finds no NCCL library: pip install 'rankwatch[cuda13]', or [cuda12]"
            )
        self._cupy = CupyArrays(device)
        self.arrays: Arrays = self._cupy

    def new_id(self) -> bytes:
        return bytes(byte & 0xFF for byte in nccl.get_unique_id())  # signed, before CuPy 14

    def connect(
        self, group_id: bytes, rank: int, size: int, store: StoreClient, timeout_s: float
    ) -> "NcclTransport":
        return NcclTransport(self._cupy, group_id, rank, size, timeout_s)


class NcclTransport:
    def __init__(
        self, arrays: CupyArrays, group_id: bytes, rank: int, size: int, timeout_s: float
    ) -> None:
        self._arrays = arrays
        self._size = size
        self._trace = trace.shared()
        self._trace.start(session.current)
        self._queue = self._trace.new_queue(arrays.device, self._find_error)
        self._device = self._queue.device
        if session.current is not None:
            note_gpu(self._device.driver, session.current.recorder, arrays.device)
        self._in_flight: dict[PendingWork, list[Transfer]] = {}
        self._captured: list[Transfer] = []  # a graph uses their buffers at each replay
        self._failure: BaseException | None = None
        self._launched_s = 0.0
        self._connected: set[tuple[object, ...]] = set()
        self._calling = threading.Lock()
        self._asking = threading.Lock()  # abort frees what check_async_error reads
        self._launcher = Worker("nccl", self._poll)
        try:
            self._launcher.call(functools.partial(self._create, group_id, rank), timeout_s)
        except BaseException:
            self._launcher.stop(0)
            _abandoned.append(self)  # until it returns, there is no communicator to abort
            raise

    def _create(self, group_id: bytes, rank: int) -> None:
        self._arrays.use_device()
        takes_tuple = cupy.__version__.startswith("13.")
        given = tuple(memoryview(group_id).cast("b")) if takes_tuple else group_id
        self._communicator: Any = nccl.NcclCommunicator(self._size, given, rank)
        with self._device.driver.beside_captures(self._device.context):
            self._stream = self._device.driver.create_stream()

    def post(self, transfers: list[Transfer], pending: PendingWork) -> None:
        if self._failure is not None:
            raise self._failure
        stream = self._arrays.current_stream()
        if ready := self._device.mark(stream):
            self._in_flight[pending] = transfers
            self._launcher.submit(functools.partial(self._launch, transfers, pending, ready))
        else:
            self._capture(transfers, pending, stream)

    def _capture(self, transfers: list[Transfer], pending: PendingWork, stream: int) -> None:
        """Adds the transfers to a CUDA graph. Nothing runs now, and replays are not seen."""
        if self._in_flight:
            raise CollectiveError("wait for the communicator's handles before capturing a graph")
        with self._calling:
            self._call(transfers, stream)
        self._captured += transfers
        if (recorder := pending.telemetry.recorder) is not None:
            for operation in pending.operations:
                recorder.finish(operation, State.UNKNOWN)
        pending.settle()

    def _launch(self, transfers: list[Transfer], pending: PendingWork, ready: int) -> None:
        device, stream, task = self._device, self._stream, None
        try:
            self._wait_for_room(transfers)
            with self._calling:
                if self._failure is not None:
                    raise self._failure
                device.driver.order_after(stream, ready)
                if len(transfers) > 1:
                    pending.set_flags(Flag.OPAQUE)  # one may end long before the other
                recorder = pending.telemetry.recorder
                on_end = functools.partial(self._on_end, pending)
                task = self._trace.begin(self._queue, stream, recorder, pending.operations, on_end)
                assert task is not None  # nobody captures our stream
                self._call(transfers, stream)
                self._trace.mark_end(task, stream)
            self._launched_s = time.monotonic()
        except Exception as error:
            self._failure = self._failure or error
            if task is not None:
                self._trace.end(task, Outcome(State.FAILED, error))
            pending.settle(error)
        finally:
            device.give_back(ready)

    def _wait_for_room(self, transfers: list[Transfer]) -> None:
        routes = set(map(_route, transfers))
        most_launched = _MOST_LAUNCHED if routes <= self._connected else 1
        self._connected |= routes
        while len(self._queue.tasks) >= most_launched and self._failure is None:
            pause_s = self._poll()
            if pause_s is not None and len(self._queue.tasks) >= most_launched:
                time.sleep(pause_s)

    def _on_end(self, pending: PendingWork, outcome: Outcome) -> None:
        if outcome.state == State.COMPLETED:
            self._in_flight.pop(pending, None)
            pending.settle()
        else:  # its kernel may still run, so its buffers stay
            error = outcome.error or CollectiveError(f"the end of {pending.what} cannot be seen")
            self._failure = self._failure or error
            pending.settle(error)

    def _poll(self) -> float | None:
        """Polls more often than the trace's thread, for a waiting caller. Returns the pause."""
        if not self._queue.tasks:
            return None
        self._trace.poll()
        if self._failure is not None:
            for pending in list(self._in_flight):
                pending.settle(self._failure)
            return None
        waited_s = time.monotonic() - self._launched_s
        return min(max(waited_s * _PAUSE_SHARE_OF_WAIT, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    def _find_error(self) -> BaseException | None:
        if self._failure is None and self._asking.acquire(blocking=False):
            try:
                if self._failure is None:  # an abort may have come and gone meanwhile
                    self._communicator.check_async_error()
            except nccl.NcclError as error:
                self._failure = error
            except KeyError as error:  # a status that CuPy has no name for
                if error.args != (_IN_PROGRESS,):
                    self._failure = RuntimeError(f"NCCL reports status {error}")
            finally:
                self._asking.release()
        return self._failure

    def close(self, timeout_s: float) -> None:
        if self._failure is not None:
            self.abort(self._failure)
            return
        self._failure = CollectiveError("the communicator is closed")
        try:
            self._launcher.call(lambda: self._release(self._communicator.destroy), timeout_s)
        except BaseException:
            _abandoned.append(self)
            raise
        finally:
            self._launcher.stop(_CALL_GRACE_S)

    def abort(self, reason: BaseException) -> None:
        self._failure = reason
        self._trace.cut_off(self._queue, Outcome(State.FAILED, reason))
        # A call that does not return is waiting for a peer. The abort then follows it, unawaited.
        if is_free := self._calling.acquire(timeout=_CALL_GRACE_S):
            self._calling.release()
        aborter = Worker("nccl-abort")
        try:
            aborter.call(lambda: self._release(self._communicator.abort), _ABORT_LIMIT_S * is_free)
        except TimeoutError:
            _abandoned.append(self)
        finally:
            aborter.stop(0)
            self._launcher.stop(_CALL_GRACE_S * is_free)

    def _release(self, end_communicator: Any) -> None:
        self._arrays.use_device()
        with self._calling, self._asking:
            end_communicator()
        driver, context = self._device.driver, self._device.context
        # A broken device frees nothing.
        with contextlib.suppress(CudaError), driver.beside_captures(context):
            driver.destroy_stream(self._stream)
        self._in_flight.clear()
        self._captured.clear()

    def _call(self, transfers: list[Transfer], stream: int) -> None:
        if transfers[0].reduction != Reduction.NONE:
            self._reduce(transfers[0], stream)
            return
        nccl.groupStart()
        try:
            for transfer in transfers:
                self._move(transfer, stream)
        finally:
            nccl.groupEnd()

    def _reduce(self, transfer: Transfer, stream: int) -> None:
        communicator = self._communicator
        source, target = self._address(transfer.source), self._address(transfer.target)
        count = transfer.source.size
        kinds = (
            getattr(nccl, f"NCCL_{each.name}") for each in (transfer.dtype, transfer.reduction)
        )
        if transfer.op == Op.ALL_REDUCE:
            communicator.allReduce(source, target, count, *kinds, stream)
        elif transfer.op == Op.REDUCE:  # only the root's target is written
            communicator.reduce(source, target or source, count, *kinds, transfer.peer, stream)
        else:
            communicator.reduceScatter(source, target, count // self._size, *kinds, stream)

    def _move(self, transfer: Transfer, stream: int) -> None:
        communicator, op, peer = self._communicator, transfer.op, transfer.peer
        as_bytes = nccl.NCCL_UINT8
        source, target = self._address(transfer.source), self._address(transfer.target)
        if op == Op.BROADCAST:
            communicator.broadcast(source, target, transfer.source.nbytes, as_bytes, peer, stream)
        elif op == Op.ALL_GATHER:
            communicator.allGather(source, target, transfer.source.nbytes, as_bytes, stream)
        else:  # CuPy binds no all-to-all, gather or scatter: they are sends and receives
            sides = (
                (communicator.send, transfer.source, source, op in (Op.ALL_TO_ALL, Op.SCATTER)),
                (communicator.recv, transfer.target, target, op in (Op.ALL_TO_ALL, Op.GATHER)),
            )
            for call, buffer, address, has_rows in sides:
                if buffer is not None:
                    peers = range(self._size) if has_rows else [peer]
                    row_bytes = buffer.nbytes // len(peers)
                    for row, other in enumerate(peers):
                        call(address + row * row_bytes, row_bytes, as_bytes, other, stream)

    def _address(self, buffer: Array | None) -> int:
        return 0 if buffer is None else self._arrays.address(buffer)
