"""Limits each route to the jobs of the caller's team.

A route that serves teams takes `TeamScope`, or a parameter built on it such as `RequestedJob`, and
filters by it. Any other route is refused to teams' tokens, so a new one cannot leak by omission.
"""

from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request
from fastapi.dependencies.models import Dependant

from rankwatch.protocol.teams import TEAM_PATTERN
from rankwatch.server.api.auth import Caller

_TEAM = Query(
    pattern=f"^({TEAM_PATTERN})?$",
    description="Only this team's jobs; if empty, those with no team. A team's token implies it.",
)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["auth"]
    return caller


async def _team_scope(request: Request, team: Annotated[str | None, _TEAM] = None) -> str | None:
    own = caller_of(request).team
    if own is None:
        return team
    if team not in (None, own):  # the same answer whether or not that team exists
        owner = f"team {own!r}" if own else "no team"
        raise HTTPException(404, f"you can see only the jobs that belong to {owner}")
    return own


TeamScope = Annotated[str | None, Depends(_team_scope)]  # None is every team


async def refuse_unscoped(request: Request) -> None:
    """The dependency of every route."""
    if caller_of(request).team and not _is_scoped(request.scope["route"].dependant):
        raise HTTPException(403, "a team's token cannot use this route")


def _is_scoped(dependant: Dependant) -> bool:
    return dependant.call is _team_scope or any(map(_is_scoped, dependant.dependencies))


async def require_administrator(request: Request) -> None:
    """The dependency of the routes that only --token may use."""
    caller = caller_of(request)
    if not caller.has_token:
        raise HTTPException(403, "teams need a server that was started with --token")
    if caller.team is not None or caller.role != "admin":
        raise HTTPException(403, "only the server's --token can manage teams")
