"""The routes with which the server's administrator manages teams' tokens and webhooks."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from starlette.concurrency import run_in_threadpool

from rankwatch.server.api import schemas
from rankwatch.server.api.errors import documented
from rankwatch.server.api.scope import require_administrator
from rankwatch.server.store import tokens

router = APIRouter(
    prefix="/api/v1",
    tags=["teams"],
    dependencies=[Depends(require_administrator)],
    responses=documented(422, 503),
)


@router.post("/tokens", status_code=201, responses=documented(400))
def create_token(request: Request, wanted: schemas.TokenRequest) -> schemas.NewToken:
    """Create a token. A team begins with its first one."""
    database = request.app.state.store.database
    token, stored = tokens.create_token(database, wanted.team, wanted.role, wanted.note)
    return schemas.NewToken(**vars(stored), token=token)


@router.get("/tokens")
def list_tokens(request: Request) -> schemas.TokenList:
    """Every team's tokens, without their secrets."""
    stored = tokens.read_tokens(request.app.state.store.database)
    return schemas.TokenList(tokens=[schemas.Token(**vars(each)) for each in stored])


@router.delete("/tokens/{id}", responses=documented(404))
async def revoke_token(
    request: Request, id: Annotated[str, Path(pattern="^[0-9a-f]{1,64}$")]
) -> schemas.Token:
    """Revoke a token: at once on this server, and within 2 s on its replicas."""
    stored = await run_in_threadpool(tokens.revoke_token, request.app.state.store.database, id)
    if stored is None:
        raise HTTPException(404, "no token has this id")
    await request.app.state.tokens.reload()
    return schemas.Token(**vars(stored))
