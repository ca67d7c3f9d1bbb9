"""Lets servers write to one attempt at once, and pass summaries of their blocks to its monitor."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    is_postgresql = op.get_bind().dialect.name == "postgresql"
    op.create_table(
        "arrivals",
        sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Column("first_event_us", sa.BigInteger, nullable=False),
        sa.Column("updated_us", sa.BigInteger, nullable=False),
        sa.Column("clock_went_back", sa.Boolean, nullable=False),
    )
    op.create_table(
        "range_summaries",
        sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("after_position", sa.BigInteger, nullable=False),
        sa.Column("saved_us", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        prefixes=["UNLOGGED"] if is_postgresql else [],
    )
    if is_postgresql:
        op.execute("ALTER TABLE range_summaries ALTER COLUMN data SET STORAGE EXTERNAL")
        op.execute("CREATE SEQUENCE tickets")
        op.execute("SELECT nextval('tickets')")  # from now on, last_value is a ticket that is taken
        # A state is compressed already. It stays in its row, whose next version fits the page.
        op.execute("ALTER TABLE streams ALTER COLUMN state SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE streams SET (fillfactor = 50, toast_tuple_target = 4000)")
