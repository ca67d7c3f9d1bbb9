"""Indexes the streams that have lost events, so that a job's health need not read all of them."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    lossy = sa.text("dropped <> '{}'")
    op.create_index(
        "streams_with_losses", "streams", ["job_id"], sqlite_where=lossy, postgresql_where=lossy
    )
