"""Stores each team's webhook."""

from dataclasses import asdict, dataclass, field

import sqlalchemy as sa

from rankwatch.protocol.webhooks import WebhookFormat
from rankwatch.server.store.database import Database, upsert
from rankwatch.server.store.schema import outbox, team_webhooks, tokens


@dataclass(frozen=True)
class StoredWebhook:
    team: str
    url: str = field(repr=False)
    format: WebhookFormat | None


def read_webhooks(database: Database) -> dict[str, StoredWebhook]:
    """The webhooks by team."""
    with database.reading() as connection:
        rows = connection.execute(sa.select(team_webhooks).order_by(team_webhooks.c.team))
        return {row.team: StoredWebhook(*row) for row in rows}


def set_webhook(database: Database, webhook: StoredWebhook) -> bool:
    """Set or replace a team's webhook. Returns False if the team has never had a token."""
    with database.writing() as connection:
        if not connection.scalar(sa.select(sa.exists().where(tokens.c.team == webhook.team))):
            return False
        connection.execute(upsert(connection.dialect.name, team_webhooks), asdict(webhook))
    return True


def remove_webhook(database: Database, team: str) -> StoredWebhook | None:
    """Remove a team's webhook and the messages that wait for it. Returns None if it had none."""
    removal = team_webhooks.delete().where(team_webhooks.c.team == team).returning(team_webhooks)
    with database.deleting() as connection:
        connection.execute(outbox.delete().where(outbox.c.team == team))
        row = connection.execute(removal).first()
    return StoredWebhook(**row._asdict()) if row else None
