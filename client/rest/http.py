"""Talks to a server's REST API with the standard library alone."""

import contextlib
import http.client
import json
import os
import ssl
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from rankwatch.protocol.endpoint import DEFAULT_PORT, DEFAULT_SERVER
from rankwatch.protocol.own_server import LOOPBACK, connection_to, expected_port

_CHUNK_BYTES = 1 << 16
_PROXY_STATUSES = (502, 503, 504)


class RemoteError(Exception):
    """A request failed. `status` is the HTTP status, or None if nothing answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class OwnServer(str):
    """An address that the user did not name. Requests to it reach only that user's server."""


def default_server() -> str:
    if sys.platform != "linux":  # only Linux tells who listens
        return DEFAULT_SERVER
    return OwnServer(f"http://{LOOPBACK}:{expected_port(DEFAULT_PORT, os.geteuid())}")


def job_path(job: str, resource: str, **parameters: object) -> str:
    """The API's path for a job's resource."""
    return with_query(f"/api/v1/jobs/{quote(job, safe='')}/{resource}", parameters)


def with_query(path: str, parameters: Mapping[str, object]) -> str:
    """Parameters that are None are left out."""
    query = urlencode({name: value for name, value in parameters.items() if value is not None})
    return path + (query and f"{'&' if '?' in path else '?'}{query}")


def get_json(server: str, path: str, token: str | None = None, timeout_s: float = 10.0) -> Any:
    return request_json(server, path, token, timeout_s=timeout_s)


def send_json(server: str, path: str, token: str | None, method: str, document: object) -> Any:
    body, headers = json.dumps(document).encode(), {"Content-Type": "application/json"}
    return request_json(server, path, token, method=method, body=body, headers=headers)


def request_json(server: str, path: str, token: str | None = None, **request: Any) -> Any:
    """The document that answers a request, which takes the arguments of `open_response`."""
    with open_response(server, path, token, **request) as response:
        document = _document_of(b"".join(read_chunks(server, response)))
    if document is None:
        raise not_rankwatch(server, response.status)
    return document


@contextlib.contextmanager
def open_response(
    server: str,
    path: str,
    token: str | None = None,
    *,
    method: str = "GET",
    body: bytes | Iterable[bytes] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout_s: float = 10.0,
) -> Iterator[http.client.HTTPResponse]:
    """A successful answer, still to be read. Raises RemoteError for any other.

    No proxy is used and no redirect followed, so the token goes to `server` alone.
    """
    uid = os.geteuid() if isinstance(server, OwnServer) else None
    sent = {**(headers or {}), **({"Authorization": f"Bearer {token}"} if token else {})}
    with contextlib.closing(connection_to(server, uid, timeout_s)) as connection:
        try:
            # A server that refuses an upload may answer, and hang up, before we have sent it all.
            with contextlib.suppress(BrokenPipeError):
                connection.request(method, urlsplit(server).path + path, body, sent)
            response = connection.getresponse()
        except (OSError, UnicodeError) as error:
            raise RemoteError(_why_unreachable(server, error)) from None
        except http.client.HTTPException:
            raise not_rankwatch(server) from None
        if not 200 <= response.status < 300:
            raise _refusal(server, response, token)
        yield response


def read_chunks(server: str, response: http.client.HTTPResponse) -> Iterator[bytes]:
    """An answer's body. Raises RemoteError if it is cut short."""
    try:
        while chunk := response.read(_CHUNK_BYTES):
            yield chunk
        whole = not response.length
    except (OSError, http.client.HTTPException):
        whole = False
    if not whole:
        raise RemoteError(f"the answer of {server} broke off before its end")


def not_rankwatch(server: str, status: int | None = None) -> RemoteError:
    return RemoteError(f"what answers at {server} is not a rankwatch server", status)


def _why_unreachable(server: str, error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the certificate of {server} is not trusted ({error.verify_message}); "
            "if a private authority signed it, set SSL_CERT_FILE to that authority's certificate"
        )
    if isinstance(error, ssl.SSLError):
        return f"{server} does not speak TLS ({error.reason}); try http://"
    if isinstance(error, ConnectionResetError) and server.startswith("http:"):
        return f"{server} hung up without an answer; if it serves TLS, use https://"
    reason = getattr(error, "strerror", None) or error
    return (
        f"no server answers at {server} ({reason}); start one with `rankwatch serve`, "
        "or name another with --server or RANKWATCH_SERVER"
    )


def _refusal(server: str, response: http.client.HTTPResponse, token: str | None) -> RemoteError:
    status = response.status
    if status == 401:
        wish = "refused the token" if token else "needs a token"
        if b"revoked" in next(read_chunks(server, response), b""):
            wish += ", which has been revoked"
        return RemoteError(f"{server} {wish}; set --token or RANKWATCH_TOKEN", status)
    if 300 <= status < 400:
        target = response.getheader("Location", "another address")
        return RemoteError(f"{server} redirects to {target}; name the final address", status)
    document = _document_of(next(read_chunks(server, response), b""))
    if document is not None:
        return RemoteError(str(document.get("detail", f"{server} answered {status}")), status)
    if status == 413:
        return RemoteError(f"a proxy at {server} refused the request as too large", status)
    if status in _PROXY_STATUSES:
        return RemoteError(f"a proxy at {server} cannot reach the server (HTTP {status})", status)
    return not_rankwatch(server, status)


def _document_of(body: bytes) -> dict[str, Any] | None:
    try:
        document = json.loads(body)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None
