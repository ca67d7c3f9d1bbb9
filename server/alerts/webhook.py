"""Posts one message, and sorts the answers into "taken", "never" and "try again"."""

import http.client
import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rankwatch import __version__
from rankwatch.server.alerts.messages import Document, for_slack

TIMEOUT_S = 10.0
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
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
    format: str | None = None  # "json" or "slack"; else the address decides

    def post(self, message: Document) -> None:
        """Raises PostError."""
        host = urlsplit(self.url).hostname
        is_slack = self.format == "slack" if self.format else host in _SLACK_HOSTS
        headers = {
            "Content-Type": "application/json",
            "Idempotency-Key": message["id"],
            "User-Agent": f"rankwatch/{__version__}",
        }
        body = json.dumps(for_slack(message) if is_slack else message).encode()
        # A cluster often reaches the outside only through HTTPS_PROXY.
        proxies = urllib.request.ProxyHandler({} if host in _LOOPBACK_HOSTS else None)
        opener = urllib.request.build_opener(proxies, _NoRedirects)
        try:
            opener.open(urllib.request.Request(self.url, body, headers), timeout=TIMEOUT_S).close()
        except urllib.error.HTTPError as error:
            error.close()
            retry_after = error.headers.get("Retry-After", "")
            raise PostError(
                f"HTTP {error.code}",
                final=error.code < 500 and error.code not in _PASSING_STATUSES,
                retry_after_s=float(retry_after) if retry_after.isdecimal() else 0.0,
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise PostError(getattr(cause, "strerror", None) or type(cause).__name__) from None
