"""Turns every error into the answer `{"detail": "one line"}`."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from rankwatch.protocol.names import storable
from rankwatch.server.api import schemas
from rankwatch.server.store import ObjectStoreError, UnavailableError

_MAX_DETAIL_CHARS = 2000
REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"content": {"text/plain": {}}, "description": "Not HTTP, or an address over 64 KiB."},
    401: {"model": schemas.Problem, "description": "The token is missing, wrong or revoked."},
    403: {"model": schemas.Problem, "description": "The role forbids it, or another site asks."},
}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's errors, for its OpenAPI schema."""
    return {status: {"model": schemas.Problem} for status in statuses}


def error_response(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    line = storable(" ".join(detail.splitlines()), _MAX_DETAIL_CHARS)
    return JSONResponse({"detail": line}, status, headers)


def unavailable_response(error: UnavailableError) -> Response:
    return error_response(503, f"the database is unavailable: {error}", {"Retry-After": "1"})


def add_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        headers = dict(error.headers or {})
        # A job's name may hold slashes, so the route that deletes one fits any mistyped path.
        if request.method == "GET" and headers.get("Allow") == "DELETE":
            return error_response(
                404, "there is nothing to read at this path; /docs lists the routes"
            )
        return error_response(error.status_code, str(error.detail), headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return error_response(422, "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors()))

    @app.exception_handler(UnavailableError)
    async def away(request: Request, error: UnavailableError) -> Response:
        return unavailable_response(error)

    @app.exception_handler(ObjectStoreError)
    async def unreadable(request: Request, error: ObjectStoreError) -> Response:
        return error_response(
            503, f"these events cannot be read now: {error}", {"Retry-After": "2"}
        )

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return error_response(500, "this is a bug in rankwatch; the server's log has the error")
