"""Adds the attempts' summaries, which the server fills in by itself, and hosts' clearances."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "summaries",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("team", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("imported", sa.Boolean, nullable=False),
        sa.Column("world_size", sa.Integer, nullable=False),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("ended_us", sa.BigInteger, nullable=False),
        sa.Column("losses", sa.Text, nullable=False),
        sa.Column("faults", sa.Text, nullable=False),
        sa.Column("hosts", sa.LargeBinary, nullable=False),
    )
    op.create_index("summaries_by_end", "summaries", ["ended_us"])
    op.create_index("summaries_by_name", "summaries", ["name"])
    op.create_table(
        "cleared_hosts",
        sa.Column("host", sa.Text, primary_key=True),
        sa.Column("cleared_us", sa.BigInteger, nullable=False),
    )
