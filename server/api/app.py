"""The ASGI application: checks access, then hands a request to ingest or to FastAPI."""

import time
from typing import Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, HTTPException
from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwatch import __version__
from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server import clock
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api import errors, schemas
from rankwatch.server.api.auth import Authorizer, Caller, bearer_token, is_public
from rankwatch.server.api.queries.live_figures import LiveFigureCache
from rankwatch.server.api.routes import (
    admin,
    comparison,
    history,
    imports,
    jobs,
    metrics,
    pages,
    teams,
)
from rankwatch.server.api.scope import refuse_unscoped
from rankwatch.server.api.token_cache import TokenCache
from rankwatch.server.metrics import Counters
from rankwatch.server.retention import RetentionPolicy
from rankwatch.server.store import Store, UnavailableError

_BINARY_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}
_TOKEN = {"type": "http", "scheme": "bearer", "description": "The server's, or a team's."}
# Another site may neither run an answer as a script, nor frame the page to steer its buttons.
_GUARDS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "SAMEORIGIN"}


class Application:
    def __init__(
        self,
        store: Store,
        counters: Counters,
        ingest: ASGIApp,
        limits: Limits,
        authorizer: Authorizer,
        retention: RetentionPolicy,
    ) -> None:
        self._authorizer = authorizer
        self._sub_path = urlsplit(authorizer.public_url).path
        self._ingest = ingest
        self._tokens = TokenCache(store.database)
        self._api = _build_api(store)
        self._api.state.tokens = self._tokens
        self._api.state.counters = counters
        self._api.state.live_figures = LiveFigureCache()
        self._api.state.limits = limits
        self._api.state.retention = retention
        self.last_request_s = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if sub_path := self._sub_path:  # a proxy may have kept it or taken it off
            if scope["path"] == sub_path:
                return await RedirectResponse(f"{sub_path}/")(scope, receive, send)
            if scope["path"].startswith(f"{sub_path}/"):
                scope["path"] = scope["path"].removeprefix(sub_path)
                scope["raw_path"] = scope["raw_path"].removeprefix(sub_path.encode())
        if not isinstance(outcome := await self._admit(scope), Caller):
            return await outcome(scope, receive, _guarded(send))
        scope["auth"] = outcome
        self.last_request_s = time.monotonic()
        if scope["path"] == INGEST_PATH:
            scope["team"] = outcome.team or NO_TEAM
            return await self._ingest(scope, receive, send)
        return await self._api(scope, receive, _guarded(send))

    async def _admit(self, scope: Scope) -> Caller | Response:
        try:
            token = bearer_token(scope)
            needs_no_lookup = is_public(scope) or self._authorizer.role_of_own(token)
            team_token = None if needs_no_lookup else await self._tokens.find(token)
            return self._authorizer.admit(scope, team_token)
        except UnavailableError as error:
            return errors.unavailable_response(error)


def _guarded(send: Send) -> Send:
    async def send_guarded(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(_GUARDS)
        await send(message)

    return send_guarded


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the token to the schema. It is checked before FastAPI is reached."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": _TOKEN}
        schema["security"] = [{"token": []}, {}]
        return schema


def _build_api(store: Store) -> FastAPI:
    api = _Api(
        title="rankwatch",
        version=__version__,
        description="Times are epoch microseconds. Ranks are global.",
        responses=errors.REFUSALS,
        dependencies=[Depends(refuse_unscoped)],
        docs_url=None,  # both of these pages load from a CDN
        redoc_url=None,
    )
    api.state.store = store
    errors.add_handlers(api)

    @api.get(
        "/healthz",
        tags=["server"],
        responses=errors.documented(503),
        openapi_extra={"security": []},
    )
    async def liveness() -> schemas.Liveness:
        """Says that the server runs. It needs no token, and does not touch the database."""
        if down := api.state.counters.total().processes_down:
            raise HTTPException(503, f"{down} of the server's processes stopped; see its log")
        return schemas.Liveness(
            status="ok", service="rankwatch", version=__version__, time_us=clock.now_us()
        )

    for routes in (metrics, jobs, comparison, history, admin, imports, teams):
        api.include_router(routes.router)
    api.add_api_route(  # for the schema alone: Application hands this path to IngestRoute itself
        INGEST_PATH,
        lambda: None,
        name="ingest",
        description="Store one batch from an agent.",
        tags=["server"],
        methods=["POST"],
        response_model=schemas.Receipt,
        responses=errors.documented(400, 409, 413, 503),
        openapi_extra={"requestBody": _BINARY_BODY},
    )
    pages.add_pages(api)
    return api
