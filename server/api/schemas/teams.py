"""The documents of teams' tokens and webhooks."""

from pydantic import BaseModel, Field

from rankwatch.protocol.teams import TEAM_PATTERN, Role
from rankwatch.protocol.webhooks import WebhookFormat


class TokenRequest(BaseModel):
    team: str = Field(pattern=f"^{TEAM_PATTERN}$")
    role: Role
    note: str = Field("", max_length=200, pattern=r"^[^\x00-\x1f]*$", description="What it is for.")


class Token(BaseModel):
    id: str
    team: str
    role: Role
    note: str
    created_us: int
    revoked_us: int | None


class NewToken(Token):
    token: str = Field(description="The secret. It cannot be read again.")


class TokenList(BaseModel):
    tokens: list[Token] = Field(description="With the revoked ones.")


class WebhookRequest(BaseModel):
    url: str = Field(description="An http:// or https:// address. It cannot be read again.")
    format: WebhookFormat | None = Field(None, description="If null, the address decides.")


class TeamWebhook(BaseModel):
    team: str
    host: str = Field(description="The rest of the address is a secret.")
    format: WebhookFormat


class WebhookList(BaseModel):
    webhooks: list[TeamWebhook]
