"""The webhooks' outbox. A message is written with its verdict, and any replica may send it."""

from collections.abc import Callable
from dataclasses import dataclass

import sqlalchemy as sa

from rankwatch.protocol.teams import NO_TEAM
from rankwatch.server import clock
from rankwatch.server.store.database import Database
from rankwatch.server.store.rows import Transition
from rankwatch.server.store.schema import outbox, team_webhooks

BodyOf = Callable[[Transition, int], str]  # given the time

_EARLIER = outbox.alias("earlier")
# A closing never overtakes its opening.
_IS_NEXT = ~sa.exists().where(
    _EARLIER.c.job_id == outbox.c.job_id,
    _EARLIER.c.finding_id == outbox.c.finding_id,
    _EARLIER.c.team == outbox.c.team,
    _EARLIER.c.number < outbox.c.number,
    _EARLIER.c.due_us.is_not(None),
)


@dataclass(frozen=True)
class OutboxMessage:
    job_id: int
    finding_id: int
    number: int
    created_us: int
    tries: int  # with the one that has claimed it
    body: str
    team: str = NO_TEAM  # whose webhook it goes to


def add_messages(
    connection: sa.Connection, transition: Transition, body_of: BodyOf, to_server: bool
) -> None:
    """Queue a message for the webhook of the job's team, if it has one, and for the server's.

    The transaction holds the job's row, so no other takes the same number.
    """
    teams = [NO_TEAM] if to_server else []
    if team := transition.job.team:
        teams += connection.scalars(sa.select(team_webhooks.c.team).filter_by(team=team))
    if not teams:
        return
    now_us = clock.now_us()
    row = {"body": body_of(transition, now_us), "created_us": now_us, "tries": 0, "due_us": now_us}
    for team in teams:
        key = {"job_id": transition.job.id, "finding_id": transition.record.id, "team": team}
        last = sa.select(sa.func.max(outbox.c.number)).filter_by(**key)
        number = (connection.scalar(last) or 0) + 1
        if number % 2 != (transition.event == "opened"):  # the other came with no webhook set
            number += 1
        connection.execute(outbox.insert().values(**key, **row, number=number))


def teams_with_due_messages(database: Database, now_us: int) -> list[str]:
    due = sa.select(outbox.c.team).where(outbox.c.due_us <= now_us, outbox.c.team != NO_TEAM)
    with database.reading() as connection:
        return list(connection.scalars(due.where(_IS_NEXT).distinct()))


def claim_message(
    database: Database, now_us: int, until_us: int, team: str = NO_TEAM
) -> OutboxMessage | None:
    """Take the message that has been due longest. No other replica takes it until `until_us`."""
    query = (
        sa.select(*outbox.c["job_id", "finding_id", "number", "created_us"])
        .add_columns(outbox.c.tries + 1, outbox.c.body, outbox.c.team)
        .where(outbox.c.due_us <= now_us, outbox.c.team == team, _IS_NEXT)
        .order_by(outbox.c.due_us, outbox.c.job_id, outbox.c.finding_id)
        .limit(1)
    )
    while True:
        with database.reading() as connection:
            row = connection.execute(query).first()
        if row is None:
            return None
        message = OutboxMessage(*row)
        unclaimed = (outbox.c.tries == message.tries - 1, outbox.c.due_us <= now_us)
        claim = _update(message).where(*unclaimed).values(tries=message.tries, due_us=until_us)
        with database.writing() as connection:
            if connection.execute(claim).rowcount:
                return message


def finish_try(database: Database, message: OutboxMessage, due_us: int | None) -> None:
    """Set the next try's time, or None for none. The row stays, to number the next message."""
    update = _update(message).values(due_us=None, body="")
    if due_us is not None:
        still_ours = (outbox.c.tries == message.tries, outbox.c.due_us.is_not(None))
        update = _update(message).where(*still_ours).values(due_us=due_us)
    with database.writing() as connection:
        connection.execute(update)


def _update(message: OutboxMessage) -> sa.Update:
    return outbox.update().where(
        outbox.c.job_id == message.job_id,
        outbox.c.finding_id == message.finding_id,
        outbox.c.number == message.number,
        outbox.c.team == message.team,
    )
