"""Who may talk to the server."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.responses import JSONResponse, Response
from starlette.types import Scope

_PUBLIC_PATHS = ("/", "/healthz", "/favicon.ico")
_PUBLIC_PREFIXES = ("/jobs/", "/static/")  # the dashboard's own files, which hold no data


@dataclass(frozen=True)
class Access:
    token: str = field(default="", repr=False)
    allow_anonymous: bool = False
    host: str = "127.0.0.1"  # the name that the server was told to listen on

    def refusal(self, scope: Scope) -> Response | None:
        """The answer to a request that may not pass, or None."""
        headers = dict(scope["headers"])
        if self.token:
            path = scope["path"]
            if path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES):
                return None
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            matches = hmac.compare_digest(given.strip(), self.token.encode())
            if matches and scheme.lower() == b"bearer":
                return None
            detail = "the token is wrong" if given else "send the token as `Authorization: Bearer`"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if self.allow_anonymous:
            return None
        # A web page can reach loopback through its reader's browser, by name or across origins.
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        if not self._is_local(host):
            detail = (
                "this server answers only to localhost; to reach it by another name, "
                "start it with --token or --allow-anonymous"
            )
            return JSONResponse({"detail": detail}, 403)
        origin = headers.get(b"origin")
        if origin is not None and origin.decode("latin-1").lower().partition("://")[2] != host:
            return JSONResponse({"detail": "requests from other sites' pages are refused"}, 403)
        return None

    def _is_local(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in ("localhost", self.host.lower()) or name.endswith(".localhost"):
                return True
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
