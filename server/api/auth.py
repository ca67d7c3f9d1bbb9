"""Decides who may talk to the server: by token or, without one, by a request's user and page."""

import hmac
import ipaddress
import socket
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import Scope

from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.protocol.sockets import is_own, owner_of_connection
from rankwatch.protocol.teams import NO_TEAM, Role, team_of_token
from rankwatch.server.api.errors import error_response
from rankwatch.server.store.tokens import StoredToken

# The pages' own files, which hold no data.
_PUBLIC_PATHS = ("/", "/hosts", "/usage", "/docs", "/healthz", "/favicon.ico")
_PUBLIC_PREFIXES = ("/jobs/", "/static/")
_READING_METHODS = ("GET", "HEAD")
_PRIVATE_DOMAINS = (".local", ".internal", ".svc", ".home.arpa")  # no outsider can own these
_OTHER_USER = (
    "with no token, this server answers only the user who started it; "
    "start your own, or have that user set --token"
)

Headers = dict[bytes, bytes]


class Caller(NamedTuple):
    team: str | None  # whose jobs it reaches; None is every team's
    role: Role
    has_token: bool = True


_PUBLIC = Caller(NO_TEAM, "report", has_token=False)  # the pages' files do not ask who it is


@dataclass(frozen=True, kw_only=True)
class Authorizer:
    token: str = field(default="", repr=False)
    read_token: str = field(default="", repr=False)
    allow_anonymous: bool = False
    host: str = "127.0.0.1"  # the name that the server was told to listen on
    allowed_hosts: tuple[str, ...] = ()  # in lower case; "*" is any
    public_url: str = ""

    def admit(self, scope: Scope, team_token: StoredToken | None = None) -> Caller | Response:
        """The caller, or the answer that refuses it. `team_token` is the request's, if known."""
        reads = scope["method"] in _READING_METHODS
        if not self.token:
            is_probe = reads and scope["path"] == "/healthz"
            if not (self.allow_anonymous or is_probe or _is_own_user(scope)):
                return error_response(403, _OTHER_USER)
            if (refusal := self._check_site(dict(scope["headers"]), reads)) is not None:
                return refusal
        if is_public(scope):
            return _PUBLIC
        caller = self._identify(scope, team_token)
        if not isinstance(caller, Caller):
            return caller
        if caller.role == "report" and scope["path"] != INGEST_PATH:
            return error_response(403, "this token can only report; use a `read` token to read")
        if caller.role == "read" and not reads:
            return error_response(403, "this token is read-only")
        return caller

    def role_of_own(self, token: str) -> Role | None:
        """The role of --token or --read-token, or None for any other."""
        given = token.encode("latin-1")
        if given and hmac.compare_digest(given, self.token.encode()):
            return "admin"
        return "read" if given and hmac.compare_digest(given, self.read_token.encode()) else None

    def _identify(self, scope: Scope, team_token: StoredToken | None) -> Caller | Response:
        if team_token is not None:
            if team_token.revoked_us is not None:
                return _unauthorized("the token has been revoked")
            return Caller(team_token.team, team_token.role)
        if not self.token:
            if self.allow_anonymous and team_of_token(bearer_token(scope)):
                return _unauthorized("the token is wrong")  # or a team's job would be open to all
            # The database may be that of a server with teams, whose jobs are not for everyone.
            return Caller(NO_TEAM if self.allow_anonymous else None, "admin", has_token=False)
        if role := self.role_of_own(given := bearer_token(scope)):
            return Caller(None, role)
        return _unauthorized(
            "the token is wrong" if given else "send the token as `Authorization: Bearer`"
        )

    def _check_site(self, headers: Headers, reads: bool) -> Response | None:
        """Refuse other sites' pages. One can reach us through its reader's browser: across
        origins, or under a name of its own that it points at our address."""
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        origin = headers.get(b"origin")
        # A browser names its page in every write. So this is an agent, and any name will do.
        is_agent = self.allow_anonymous and not reads and origin is None
        if not (is_agent or _answers_to(self, host)):
            detail = (
                f"with no token, this server does not answer to the name {_name_in(host)!r}; "
                "start it with --token, or add the name to --allowed-hosts"
            )
            return error_response(403, detail)
        if origin is None:  # a script or an image tag sends none
            foreign = (
                headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
                and headers.get(b"sec-fetch-mode") != b"navigate"
            )
        else:
            page_host = origin.decode("latin-1").lower().partition("://")[2]
            foreign = not page_host or page_host not in (host, _public_host(self))
        return (
            error_response(403, "requests from other sites' pages are refused") if foreign else None
        )


def is_public(scope: Scope) -> bool:
    path = scope["path"]
    is_page = path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES)
    return is_page and scope["method"] in _READING_METHODS


def bearer_token(scope: Scope) -> str:
    header: bytes = dict(scope["headers"]).get(b"authorization", b"")
    scheme, _, token = header.partition(b" ")
    return token.strip().decode("latin-1") if scheme.lower() == b"bearer" else ""


def _unauthorized(detail: str) -> Response:
    return error_response(401, detail, {"WWW-Authenticate": "Bearer"})


def _is_own_user(scope: Scope) -> bool:
    """Whether our own user asks. Root does not count: its proxy would let everyone in."""
    client, server = scope.get("client"), scope.get("server")
    return bool(client and server and is_own(owner_of_connection(client, server)))


@lru_cache(maxsize=64)  # every batch asks
def _answers_to(authorizer: Authorizer, host: str) -> bool:
    name = _name_in(host)
    ours = (
        "localhost",
        authorizer.host.lower(),
        _name_in(_public_host(authorizer)),
        *authorizer.allowed_hosts,
    )
    if "*" in authorizer.allowed_hosts or (name and name in ours) or name.endswith(".localhost"):
        return True
    try:
        return ipaddress.ip_address(name).is_loopback or authorizer.allow_anonymous
    except ValueError:
        is_private = (name != "" and "." not in name) or name.endswith(_PRIVATE_DOMAINS)
        return authorizer.allow_anonymous and (is_private or name == socket.gethostname().lower())


def _public_host(authorizer: Authorizer) -> str:
    """The host of --public-url, as a browser writes it in `Origin`."""
    url = urlsplit(authorizer.public_url.lower())
    return url.netloc.removesuffix(":443" if url.scheme == "https" else ":80")


def _name_in(host: str) -> str:
    """A `Host` header without its port."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
