"""The ingest route. It is plain ASGI, because FastAPI's routing would halve its rate."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from rankwatch.protocol.batch import MAX_BATCH_BYTES
from rankwatch.protocol.blocks import FormatError, TooLargeError
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api.problems import problem, unavailable
from rankwatch.server.delivery import read_delivery
from rankwatch.server.hearing import Hearing
from rankwatch.server.store import ConflictError, Receipt, Store, UnavailableError

_WORKERS = 2  # apart from the readers' threads, so that neither can starve the other
_MAX_QUEUED_BYTES = 16 * MAX_BATCH_BYTES
_MAX_QUEUED_US = 10_000_000


class Ingest:
    def __init__(self, store: Store, hearing: Hearing, limits: Limits) -> None:
        self._store = store
        self._hearing = hearing
        self._limits = limits
        self._workers = ThreadPoolExecutor(_WORKERS, "rankwatch-ingest")
        self._queued_bytes = 0

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        except TooLargeError as error:
            response = problem(413, str(error))
        except FormatError as error:
            response = problem(400, str(error))
        except ConflictError as error:
            response = problem(409, str(error))
        except UnavailableError as error:
            self._hearing.interrupt()
            response = unavailable(error)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        if request.method != "POST":
            return problem(405, "batches are sent with POST", {"Allow": "POST"})
        received_us = clock.now_us()
        body = await _read_body(request)
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            raise UnavailableError("too many batches are waiting for it")
        self._queued_bytes += len(body)
        try:
            with self._hearing.storing():
                receipt = await asyncio.get_running_loop().run_in_executor(
                    self._workers, self._store_batch, body, received_us, clock.now_us()
                )
        finally:
            self._queued_bytes -= len(body)
        return JSONResponse(
            {
                "attempt": receipt.attempt,
                "hang_after_s": float(self._limits.hang_after_s),
                "new_stream": receipt.new_stream,
                "report_period_s": 0.5,
            }
        )

    def _store_batch(self, body: bytes, received_us: int, queued_us: int) -> Receipt:
        if clock.now_us() - queued_us > _MAX_QUEUED_US:  # its agent has given up and sent it again
            raise UnavailableError("too many batches are waiting for it")
        delivery = read_delivery(body)
        receipt = self._store.ingest(delivery, received_us)
        self._store.counters.batches += 1
        self._store.counters.batch_bytes += len(body)
        self._store.counters.events += sum(block.events for block in delivery.blocks)
        return receipt


async def _read_body(request: Request) -> bytes:
    too_large = f"a batch is larger than {MAX_BATCH_BYTES} bytes"
    if int(request.headers.get("content-length", 0)) > MAX_BATCH_BYTES:
        raise TooLargeError(too_large)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BATCH_BYTES:
            raise TooLargeError(too_large)
    return bytes(body)
