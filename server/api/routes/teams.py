"""The routes with which the server's administrator manages teams' tokens and webhooks."""

from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from starlette.concurrency import run_in_threadpool

from rankwatch.protocol.teams import TEAM_PATTERN
from rankwatch.protocol.webhooks import check_webhook_url, format_of_url
from rankwatch.server.api import schemas
from rankwatch.server.api.errors import documented
from rankwatch.server.api.scope import require_administrator
from rankwatch.server.store import team_webhooks, tokens

_Team = Annotated[str, Path(pattern=f"^{TEAM_PATTERN}$")]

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
    """Revoke a token: within 2 s, no worker or replica takes it."""
    stored = await run_in_threadpool(tokens.revoke_token, request.app.state.store.database, id)
    if stored is None:
        raise HTTPException(404, "no token has this id")
    await request.app.state.tokens.reload()
    return schemas.Token(**vars(stored))


@router.get("/webhooks")
def list_webhooks(request: Request) -> schemas.WebhookList:
    """The teams' webhooks, without their addresses."""
    stored = team_webhooks.read_webhooks(request.app.state.store.database)
    return schemas.WebhookList(webhooks=list(map(_shown, stored.values())))


@router.put("/webhooks/{team}", responses=documented(400, 404))
def set_webhook(
    request: Request, team: _Team, wanted: schemas.WebhookRequest
) -> schemas.TeamWebhook:
    """Post the findings of a team's jobs there too. The team may not set it, since the server
    can reach addresses that the team cannot."""
    try:
        webhook = team_webhooks.StoredWebhook(team, check_webhook_url(wanted.url), wanted.format)
    except ValueError as error:
        raise HTTPException(422, f"url: {error}") from None
    if not team_webhooks.set_webhook(request.app.state.store.database, webhook):
        raise HTTPException(404, f"no team is named {team!r}; create a token for it first")
    return _shown(webhook)


@router.delete("/webhooks/{team}", responses=documented(404))
def remove_webhook(request: Request, team: _Team) -> schemas.TeamWebhook:
    """Remove a team's webhook, and the messages that wait for it."""
    if (removed := team_webhooks.remove_webhook(request.app.state.store.database, team)) is None:
        raise HTTPException(404, f"team {team!r} has no webhook")
    return _shown(removed)


def _shown(webhook: team_webhooks.StoredWebhook) -> schemas.TeamWebhook:
    host = urlsplit(webhook.url).hostname or ""
    format = webhook.format or format_of_url(webhook.url)
    return schemas.TeamWebhook(team=webhook.team, host=host, format=format)
