"""Teams' names and roles, and the form of their tokens."""

import re
from typing import Literal

Role = Literal["report", "read", "admin"]

NO_TEAM = ""  # owns the jobs that were not reported with a team's token
TEAM_PATTERN = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
TOKEN_ID_CHARS = 12
TOKEN_SECRET_CHARS = 48
_TOKEN_ID = f"[0-9a-f]{{{TOKEN_ID_CHARS}}}"
_TOKEN = re.compile(f"rw_({TEAM_PATTERN})_({_TOKEN_ID})[0-9a-f]{{{TOKEN_SECRET_CHARS}}}")


def check_team_name(name: str) -> str:
    if not re.fullmatch(TEAM_PATTERN, name):
        raise ValueError(
            "a team's name has 1 to 63 letters, digits and - _ . and starts with a letter or digit"
        )
    return name


def format_token(team: str, token_id: str, secret: str) -> str:
    """A team's token. It names the team, so that a client can link to its job without asking."""
    return f"rw_{team}_{token_id}{secret}"


def check_token_id(text: str) -> str:
    """A token's id, given as itself or as the token. The error never repeats the text."""
    if match := _TOKEN.fullmatch(text):
        return match[2]
    if not re.fullmatch(_TOKEN_ID, text):
        raise ValueError("this is neither a team's token nor the id of one")
    return text


def team_of_token(token: str | None) -> str:
    """The team that a token names, or NO_TEAM. Only the server can tell if the token is valid."""
    match = _TOKEN.fullmatch(token or "")
    return match[1] if match else NO_TEAM
