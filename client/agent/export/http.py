"""Posts batches to the server over one connection, and classifies each failure."""

import contextlib
import http.client
import json
from functools import lru_cache
from urllib.parse import urlsplit

from rankwatch.client import job_folder
from rankwatch.client.agent.export.sender import Acknowledgement, DeliveryError, Failure
from rankwatch.client.agent.export.summaries import StreamSummaries
from rankwatch.client.settings import Settings
from rankwatch.protocol.batch import Batch, encode_batch
from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.protocol.kill_order import KillOrder
from rankwatch.protocol.own_server import connection_to
from rankwatch.protocol.parsing import parse
from rankwatch.protocol.ring import Word

_TIMEOUT_S = 10.0
_MAX_ANSWER_BYTES = 65536
_KEPT_STREAMS = 8  # each restart of the job begins another
_FAILURES = {
    400: Failure.REFUSED,
    404: Failure.UNCLEAR,  # a proxy's answer while the server is being replaced
    408: Failure.UNCLEAR,
    413: Failure.REFUSED,
    422: Failure.REFUSED,
    429: Failure.BUSY,
    503: Failure.BUSY,
}


class HttpDestination:
    offsets_word = Word.SERVER_OFFSETS

    def __init__(self, settings: Settings, folder: str) -> None:
        self.address = settings.server
        self.action = f"report to the server at {settings.server}"
        self._folder = folder
        self._has_answered = False
        self._headers = {"Content-Type": "application/octet-stream"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token}"
        self._path = urlsplit(settings.server).path + INGEST_PATH
        self._summaries_of = lru_cache(_KEPT_STREAMS)(lambda stream: StreamSummaries())
        self._may_summarize = True
        self._connection = connection_to(settings.server, settings.server_uid, _TIMEOUT_S)

    @property
    def is_known_to_exist(self) -> bool:
        return self._has_answered or job_folder.is_server_confirmed(self._folder)

    def post(self, batch: Batch, events_before: int) -> Acknowledgement:
        summaries = self._summaries_of(batch.origin.stream)
        try:
            acknowledgement = self._post(summaries.add_to(batch))
        except Exception as error:
            # The server can do without summaries, so a block must never be lost over one.
            if not isinstance(error, DeliveryError) or error.failure is Failure.REFUSED:
                self._may_summarize &= not summaries.is_wanted
                summaries.is_wanted = False
            raise
        summaries.is_wanted = acknowledgement.wants_summaries and self._may_summarize
        return acknowledgement

    def _post(self, batch: Batch) -> Acknowledgement:
        try:
            self._connection.request("POST", self._path, encode_batch(batch), self._headers)
            with self._connection.getresponse() as response:
                text = response.read(_MAX_ANSWER_BYTES)
                if response.length and len(text) < _MAX_ANSWER_BYTES:
                    raise http.client.IncompleteRead(text)
                if not response.isclosed():  # or the rest would be read as the next answer
                    self._connection.close()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            cause = getattr(error, "strerror", None) or type(error).__name__
            absent = isinstance(error, ConnectionRefusedError)
            raise DeliveryError(cause, Failure.ABSENT if absent else Failure.UNCLEAR) from error
        status, retry_after = response.status, response.getheader("Retry-After", "")
        cause = f"HTTP {status}"
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            answer = json.loads(text)
            if status == 200:
                order = dict(answer).get("kill_order")
                acknowledgement = Acknowledgement(
                    hang_after_s=float(answer["hang_after_s"]),
                    report_period_s=float(answer["report_period_s"]),
                    attempt=int(answer["attempt"]),
                    new_stream=bool(answer["new_stream"]),
                    wants_summaries=bool(answer.get("wants_summaries")),
                    verdict=str(answer.get("verdict") or ""),
                    kill_order=parse(KillOrder, order, "the order") if order else None,
                )
                self._confirm()
                return acknowledgement
            cause += ": " + " ".join(str(answer["detail"]).split())[:200]
        self._connection.close()
        if status == 200:
            raise DeliveryError("it is not a rankwatch server", Failure.DENIED)
        other = Failure.UNCLEAR if status >= 500 else Failure.DENIED
        failure = _FAILURES.get(status, other)
        if failure is Failure.BUSY:
            self._confirm()
        raise DeliveryError(cause, failure, float(retry_after) if retry_after.isdecimal() else 0.0)

    def _confirm(self) -> None:
        if not self._has_answered:
            self._has_answered = True
            job_folder.confirm_server(self._folder)  # to the next agent
