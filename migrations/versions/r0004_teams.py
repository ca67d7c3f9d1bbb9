"""Adds teams' tokens and webhooks, and makes job names and the webhook's outbox per team."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("team", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("note", sa.Text, nullable=False),
        sa.Column("created_us", sa.BigInteger, nullable=False),
        sa.Column("revoked_us", sa.BigInteger),
        sa.Column("digest", sa.Text, nullable=False),
    )
    op.create_table(
        "team_webhooks",
        sa.Column("team", sa.Text, primary_key=True),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("format", sa.Text),
    )
    for table in ("jobs", "deleted_attempts", "notices"):
        op.add_column(table, sa.Column("team", sa.Text, nullable=False, server_default=""))
    by_name = ["name", "team", "attempt"]
    keys = {
        "deleted_attempts": ["name", "team"],
        "notices": ["job_id", "finding_id", "number", "team"],
    }
    if op.get_bind().dialect.name == "postgresql":
        op.drop_constraint("jobs_by_name", "jobs")
        op.create_unique_constraint("jobs_by_name", "jobs", by_name)
        for table, key in keys.items():
            op.drop_constraint(f"{table}_pkey", table)
            op.create_primary_key(f"{table}_pkey", table, key)
        return
    _rebuild_jobs(sa.UniqueConstraint(*by_name, name="jobs_by_name"))
    for table, key in keys.items():
        references = [sa.ForeignKeyConstraint(["job_id"], ["jobs.id"])] if "job_id" in key else []
        _rebuild(table, sa.PrimaryKeyConstraint(*key), *references)


def _rebuild_jobs(by_name: sa.UniqueConstraint) -> None:
    """Other tables refer to it, so their keys are checked only at the commit."""
    execute = op.get_bind().exec_driver_sql
    execute("PRAGMA defer_foreign_keys = ON")
    last_id = execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").scalar()
    _rebuild("jobs", sa.PrimaryKeyConstraint("id"), by_name, sqlite_autoincrement=True)
    execute("DELETE FROM sqlite_sequence WHERE name = 'jobs'")
    execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", (last_id or 0,))


def _rebuild(name: str, *constraints: sa.Constraint, sqlite_autoincrement: bool = False) -> None:
    """Give a table other constraints. SQLite cannot alter them, so the table is made again."""
    old = sa.Table(name, sa.MetaData(), autoload_with=op.get_bind())
    columns = [
        sa.Column(
            each.name,
            each.type,
            nullable=each.nullable,
            server_default=getattr(each.server_default, "arg", None),
        )
        for each in old.c
    ]
    op.execute(f"CREATE TABLE old_rows AS SELECT * FROM {name}")
    op.drop_table(name)
    op.create_table(name, *columns, *constraints, sqlite_autoincrement=sqlite_autoincrement)
    op.execute(f"INSERT INTO {name} SELECT * FROM old_rows")
    op.drop_table("old_rows")
    for index in old.indexes:
        op.create_index(index.name, name, index.columns.keys())
