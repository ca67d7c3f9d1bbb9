"""The route that takes agents' batches. It is plain ASGI, since FastAPI would halve its rate."""

import asyncio
import contextlib
import time
from functools import lru_cache, partial

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from rankwatch.protocol.batch import MAX_BATCH_BYTES, Origin
from rankwatch.protocol.blocks import FormatError, TooLargeError
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.protocol.validation import UnknownCodeError
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api.errors import error_response, unavailable_response
from rankwatch.server.incidents import Reason
from rankwatch.server.ingest.kill_order import with_kill_order
from rankwatch.server.ingest.validate import sender_of
from rankwatch.server.ingest.verdict import with_verdict
from rankwatch.server.ingest.writer import BatchWriter, PendingBatch
from rankwatch.server.metrics import Counters
from rankwatch.server.monitor.event_reader import EventCache
from rankwatch.server.monitor.outage import OutageDetector
from rankwatch.server.monitor.report_period import report_period_s
from rankwatch.server.store import ConflictError, Store, UnavailableError, WriteResult

_MAX_QUEUED_BYTES = 8 * MAX_BATCH_BYTES  # of the bodies that are being read or are waiting
_QUEUED_BYTES_A_RANK = 8192  # more, once a job has reported whose hosts' batches need it
_MOST_QUEUED_RANKS = 1 << 17
_LONGEST_BODY_S = 30.0
_FIRST_BYTES_S = 0.2
_TOO_LARGE = f"a batch is larger than {MAX_BATCH_BYTES} bytes"


class IngestRoute:
    def __init__(
        self,
        store: Store,
        limits: Limits,
        counters: Counters,
        outages: OutageDetector,
        cache: EventCache,
    ) -> None:
        self._counters = counters
        self._outages = outages
        self._most_ranks = 0
        self._hang_after_s = float(limits.hang_after_s)
        self._summarize_above_ranks = limits.summarize_above_ranks
        self._writer = BatchWriter(store, limits, counters, cache, _wake_from_thread)

    def close(self) -> None:
        self._writer.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks: list[bytes] = []
        team: str = scope.get("team", NO_TEAM)  # set from the token
        try:
            response = await self._answer(scope, receive, team, chunks)
        except ClientDisconnect:
            self._count("batch_deferred", "the connection broke", team, chunks)
            return
        except (TooLargeError, UnavailableError, asyncio.TimeoutError) as error:
            response = self._refusal(error, team, chunks)
        finally:
            self._counters.queued_bytes -= sum(map(len, chunks))
        await response(scope, receive, send)

    async def _answer(
        self, scope: Scope, receive: Receive, team: str, chunks: list[bytes]
    ) -> Response:
        if scope["method"] != "POST":
            return error_response(405, "batches are sent with POST", {"Allow": "POST"})
        received_us = clock.now_us()
        length = dict(scope["headers"]).get(b"content-length")
        if length is not None and int(length) > MAX_BATCH_BYTES:
            with contextlib.suppress(asyncio.TimeoutError):  # the first bytes say whose it is
                message = await asyncio.wait_for(receive(), _FIRST_BYTES_S)
                chunks.append(message.get("body", b""))
                self._counters.queued_bytes += len(chunks[-1])
            raise TooLargeError(_TOO_LARGE)
        await self._read_body(receive, chunks)
        done = asyncio.get_running_loop().create_future()
        pending = PendingBatch(b"".join(chunks), received_us, time.monotonic(), done, team)
        chunks[:] = [pending.body]
        self._writer.submit(pending)
        with self._outages.storing(team, partial(sender_of, pending.body)):
            await done
        result, hang_after_s = pending.outcome, self._hang_after_s
        if not isinstance(result, WriteResult):
            return self._refusal(result, team, chunks)
        period_s = report_period_s(
            pending.world_size, hang_after_s, is_moving=result.new_events > 0
        )
        self._most_ranks = min(max(self._most_ranks, pending.world_size), _MOST_QUEUED_RANKS)
        is_large = pending.world_size > self._summarize_above_ranks
        answer = _acknowledgement(
            result.attempt, hang_after_s, result.new_stream, period_s, is_large
        )
        if result.verdict:
            answer = with_verdict(answer, result.verdict)
        return with_kill_order(answer, result) if result.kill_order else answer

    async def _read_body(self, receive: Receive, chunks: list[bytes]) -> None:
        """Read the body into `chunks`, with a deadline: a dead host must not hold queue space."""
        deadline_s = time.monotonic() + _LONGEST_BODY_S
        size_bytes = 0
        message = await receive()
        while message["type"] == "http.request":
            chunks.append(message["body"])
            size_bytes += len(chunks[-1])
            self._counters.queued_bytes += len(chunks[-1])
            if size_bytes > MAX_BATCH_BYTES:
                raise TooLargeError(_TOO_LARGE)
            if (
                self._counters.queued_bytes
                > _MAX_QUEUED_BYTES + _QUEUED_BYTES_A_RANK * self._most_ranks
            ):
                raise UnavailableError("too many batches are waiting for it")
            if not message["more_body"]:
                return
            message = await asyncio.wait_for(receive(), deadline_s - time.monotonic())
        raise ClientDisconnect

    def _refusal(self, error: Exception | None, team: str, chunks: list[bytes]) -> Response:
        if isinstance(error, UnavailableError):
            if origin := self._count("batch_deferred", str(error), team, chunks):
                self._outages.defer(team, origin.stream)
            return unavailable_response(error)
        if isinstance(error, asyncio.TimeoutError):
            detail = f"the batch took more than {_LONGEST_BODY_S:.0f} s to arrive"
            self._count("batch_deferred", detail, team, chunks)
            return error_response(408, detail, {"Connection": "close"})
        status, detail = 500, "rankwatch failed to store this batch; the server's log has the error"
        for kind, its_status in ((TooLargeError, 413), (FormatError, 400), (ConflictError, 409)):
            if isinstance(error, kind):
                status, detail = its_status, str(error)
                break
        self._count("batch_refused", detail, team, chunks)
        if isinstance(error, UnknownCodeError):  # the job can then no longer read `healthy`
            self._count("unknown_data", detail, team, chunks)
        return error_response(status, detail)

    def _count(self, reason: Reason, cause: str, team: str, chunks: list[bytes]) -> Origin | None:
        """Record an incident for a batch that is not stored. Returns its sender, if known."""
        origin = sender_of(chunks[0]) if chunks else None
        self._counters.incidents.add(
            (team, origin) if origin else None,
            reason,
            detail=f"{origin.host}: {cause}" if origin else "",
        )
        return origin


@lru_cache(maxsize=1024)
def _acknowledgement(
    attempt: int, hang_after_s: float, new_stream: bool, period_s: float, wants_summaries: bool
) -> Response:
    return JSONResponse(
        {
            "attempt": attempt,
            "hang_after_s": hang_after_s,
            "new_stream": new_stream,
            "report_period_s": period_s,
            "wants_summaries": wants_summaries,
        }
    )


def _wake_from_thread(queued: list[PendingBatch]) -> None:
    with contextlib.suppress(RuntimeError):  # the server has shut down
        queued[0].reply.get_loop().call_soon_threadsafe(_wake, queued)


def _wake(queued: list[PendingBatch]) -> None:
    for pending in queued:
        if not pending.reply.done():
            pending.reply.set_result(None)
