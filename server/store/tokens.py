"""Creates, lists and revokes teams' tokens. Only a token's digest is stored."""

import hashlib
import secrets
from dataclasses import asdict, dataclass, field

import sqlalchemy as sa

from rankwatch.protocol.teams import TOKEN_ID_CHARS, TOKEN_SECRET_CHARS, Role, format_token
from rankwatch.server import clock
from rankwatch.server.store.database import Database
from rankwatch.server.store.schema import tokens


@dataclass(frozen=True)
class StoredToken:
    id: str
    team: str
    role: Role
    note: str
    created_us: int
    revoked_us: int | None
    digest: str = field(repr=False)


def digest_of(token: str) -> str:
    """A token's SHA-256. The token is random, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(token.encode()).hexdigest()


def create_token(database: Database, team: str, role: Role, note: str) -> tuple[str, StoredToken]:
    """Returns the new token, which cannot be read again, and its row."""
    token_id = secrets.token_hex(TOKEN_ID_CHARS // 2)
    token = format_token(team, token_id, secrets.token_hex(TOKEN_SECRET_CHARS // 2))
    stored = StoredToken(token_id, team, role, note, clock.now_us(), None, digest_of(token))
    with database.writing() as connection:
        connection.execute(tokens.insert(), asdict(stored))
    return token, stored


def read_tokens(database: Database) -> list[StoredToken]:
    """All tokens, with the revoked ones, by team and age."""
    query = sa.select(tokens).order_by(*tokens.c["team", "created_us", "id"])
    with database.reading() as connection:
        return [StoredToken(*row) for row in connection.execute(query)]


def revoke_token(database: Database, token_id: str) -> StoredToken | None:
    """Returns None if no token has this id. Revoking one again changes nothing."""
    revoked_us = sa.func.coalesce(tokens.c.revoked_us, sa.literal(clock.now_us(), sa.BigInteger))
    update = tokens.update().where(tokens.c.id == token_id).values(revoked_us=revoked_us)
    with database.deleting() as connection:  # so that it works on a full disk
        row = connection.execute(update.returning(tokens)).first()
    return StoredToken(**row._asdict()) if row else None
