"""Reads a server's REST API with the standard library alone."""

import http.client
import json
from typing import Any
from urllib.parse import quote, urlsplit

from rankwatch.cli.errors import UserError


class RemoteError(UserError):
    """A request failed. `status` is the HTTP status, or None if nothing answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def job_path(job: str, resource: str) -> str:
    return f"/api/v1/jobs/{quote(job, safe='')}/{resource}"


def get_json(server: str, path: str, token: str | None = None, timeout_s: float = 10.0) -> Any:
    """The document at `path`. Raises RemoteError.

    No proxy is used and no redirect followed, so the token goes to `server` alone.
    """
    url = urlsplit(server)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    connection = kind(url.netloc, timeout=timeout_s)
    try:
        connection.request("GET", url.path + path, headers=headers)
        response = connection.getresponse()
        status, body = response.status, response.read()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RemoteError(
            f"no server answers at {server} ({reason}); start one with `rankwatch serve`, "
            "or name another with --server"
        ) from None
    except http.client.HTTPException:
        raise RemoteError(f"what answers at {server} is not a rankwatch server") from None
    finally:
        connection.close()
    try:
        document = json.loads(body)
    except ValueError:
        document = None
    if status == 401:
        wish = "refused the token" if token else "needs a token"
        raise RemoteError(f"{server} {wish}; set --token or RANKWATCH_TOKEN", status)
    if not isinstance(document, dict):
        raise RemoteError(f"what answers at {server} is not a rankwatch server", status)
    if status != 200:
        raise RemoteError(str(document.get("detail", f"{server} answered {status}")), status)
    return document
