"""The ASGI application: checks access, then hands a request to ingest or to FastAPI."""

import time

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from rankwatch.protocol.endpoint import INGEST_PATH
from rankwatch.server.analysis.findings import Limits
from rankwatch.server.api import pages, problems, routes, schemas
from rankwatch.server.api.access import Access
from rankwatch.server.api.ingest import Ingest
from rankwatch.server.hearing import Hearing
from rankwatch.server.store import Store

_BINARY_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


class Application:
    def __init__(
        self, store: Store, hearing: Hearing, limits: Limits, access: Access, version: str
    ) -> None:
        self._access = access
        self._ingest = Ingest(store, hearing, limits)
        self._api = _build_api(store, version)
        self.last_request_s = time.monotonic()

    def close(self) -> None:
        self._ingest.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.last_request_s = time.monotonic()
        if (refusal := self._access.refusal(scope)) is not None:
            await refusal(scope, receive, send)
        elif scope["path"] == INGEST_PATH:
            await self._ingest(scope, receive, send)
        else:
            await self._api(scope, receive, send)


def _build_api(store: Store, version: str) -> FastAPI:
    api = FastAPI(
        title="rankwatch",
        version=version,
        description="Times are epoch microseconds. Ranks are global.",
        docs_url=None,  # both of these pages load from a CDN
        redoc_url=None,
    )
    api.state.store = store
    problems.add_handlers(api)

    @api.get("/healthz")
    async def liveness() -> schemas.Liveness:
        return schemas.Liveness(status="ok", service="rankwatch", version=version)

    api.include_router(routes.router)
    api.add_api_route(  # for the schema alone: Application hands this path to Ingest itself
        INGEST_PATH,
        lambda: None,
        name="ingest",
        description="Store one batch from an agent.",
        methods=["POST"],
        response_model=schemas.Receipt,
        responses={status: {"model": schemas.Problem} for status in (400, 409, 413, 503)},
        openapi_extra={"requestBody": _BINARY_BODY},
    )
    pages.add_pages(api)
    return api
