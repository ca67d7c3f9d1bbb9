"""Posts one message, and sorts the answers into "taken", "never" and "try again"."""

import http.client
import json
import re
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from rankwatch import __version__
from rankwatch.protocol.webhooks import WebhookFormat, format_of_url
from rankwatch.server.alerts.chat import CONVERTERS, Document

TIMEOUT_S = 10.0
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_PASSING_STATUSES = (408, 425, 429)


class PostError(Exception):
    """Its text never holds the address, which is often a secret."""

    def __init__(self, cause: str, *, final: bool = False, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.final = final
        self.retry_after_s = retry_after_s


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Only the operator chooses where a message goes."""

    def redirect_request(self, *arguments: object, **named: object) -> None:
        return None


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    format: WebhookFormat | None = None  # else the address decides

    def post(self, message: Document) -> None:
        """Raises PostError."""
        url, format = urlsplit(self.url), self.format or format_of_url(self.url)
        if format == "discord" and "wait" not in parse_qs(url.query):  # or it hides its failures
            url = url._replace(query=f"{url.query}&wait=true".lstrip("&"))
        headers = {
            "Content-Type": "application/json",
            "Idempotency-Key": message["id"],
            "User-Agent": f"rankwatch/{__version__}",
        }
        document = message if format == "json" else CONVERTERS[format](message)
        body = json.dumps(document, ensure_ascii=False).encode()
        # A cluster often reaches the outside only through HTTPS_PROXY.
        proxies = urllib.request.ProxyHandler({} if url.hostname in _LOOPBACK_HOSTS else None)
        opener = urllib.request.build_opener(proxies, _NoRedirects)
        try:
            request = urllib.request.Request(url.geturl(), body, headers)
            opener.open(request, timeout=TIMEOUT_S).close()
        except urllib.error.HTTPError as error:
            error.close()
            retry_after = error.headers.get("Retry-After", "")
            raise PostError(
                f"HTTP {error.code}",
                final=error.code < 500 and error.code not in _PASSING_STATUSES,
                retry_after_s=float(retry_after) if _SECONDS.fullmatch(retry_after) else 0.0,
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise PostError(getattr(cause, "strerror", None) or type(cause).__name__) from None
