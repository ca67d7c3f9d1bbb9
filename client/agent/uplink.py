"""Posts batches to the server, and sorts its answers into "taken", "never" and "try again"."""

import contextlib
import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlsplit

from rankwatch.client.settings import Settings
from rankwatch.protocol.endpoint import INGEST_PATH

_TIMEOUT_S = 10.0
_MAX_ANSWER_BYTES = 65536
_FINAL_STATUSES = (400, 413, 422)  # the batch itself is at fault


@dataclass(frozen=True)
class Acknowledgement:
    hang_after_s: float
    new_stream: bool


class DeliveryError(Exception):
    def __init__(self, cause: str, *, final: bool = False, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.final = final
        self.retry_after_s = retry_after_s


class Uplink:
    def __init__(self, settings: Settings) -> None:
        url = urlsplit(settings.server)
        connect = (
            http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        )
        self._connection = connect(url.netloc, timeout=_TIMEOUT_S)
        self._path = url.path + INGEST_PATH
        self._headers = {"Content-Type": "application/octet-stream"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token}"

    def post(self, body: bytes) -> Acknowledgement:
        """Raises DeliveryError."""
        try:
            self._connection.request("POST", self._path, body, self._headers)
            response = self._connection.getresponse()
            text = response.read(_MAX_ANSWER_BYTES)
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise DeliveryError(getattr(error, "strerror", None) or type(error).__name__) from error
        cause = f"HTTP {response.status}"
        with contextlib.suppress(LookupError, TypeError, ValueError):
            answer = json.loads(text)
            if response.status == 200:
                return Acknowledgement(float(answer["hang_after_s"]), bool(answer["new_stream"]))
            cause += ": " + " ".join(str(answer["detail"]).split())[:200]
        self._connection.close()
        retry_after = response.getheader("Retry-After", "")
        raise DeliveryError(
            "it is not a rankwatch server" if response.status == 200 else cause,
            final=response.status in _FINAL_STATUSES,
            retry_after_s=float(retry_after) if retry_after.isdecimal() else 0.0,
        )
