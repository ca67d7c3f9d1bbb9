"""Lets a block's bytes lie in an object or a partition. Stored blocks stay in their rows."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("blocks", sa.Column("segment", sa.BigInteger))
    op.add_column("blocks", sa.Column("segment_start", sa.Integer))
    op.add_column("blocks", sa.Column("size_bytes", sa.Integer))
    in_one = sa.text("segment IS NOT NULL")
    op.create_index(
        "blocks_by_segment", "blocks", ["segment"], sqlite_where=in_one, postgresql_where=in_one
    )
    op.create_table(
        "segments",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("key", sa.Text),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("dead_bytes", sa.BigInteger, nullable=False),
        sa.Column("changed_us", sa.BigInteger, nullable=False),
        sa.Column("opened_us", sa.BigInteger),
        sqlite_autoincrement=True,
    )
    op.create_index("segments_by_state", "segments", ["state", "dead_bytes"])
    op.create_table(
        "move_progress",
        sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("leased_until_us", sa.BigInteger, nullable=False),
    )
    if op.get_bind().dialect.name != "postgresql":
        return
    op.execute(
        "CREATE TABLE block_data (segment bigint NOT NULL, job_id bigint NOT NULL, "
        "position bigint NOT NULL, data bytea NOT NULL) PARTITION BY LIST (segment)"
    )
    op.execute("ALTER TABLE block_data ALTER COLUMN data SET STORAGE EXTERNAL")
    op.execute("CREATE INDEX block_data_by_position ON block_data (job_id, position)")
    op.execute("CREATE TABLE block_data_1 PARTITION OF block_data FOR VALUES IN (1)")
    op.execute(
        "INSERT INTO segments (state, size_bytes, dead_bytes, changed_us, opened_us) "
        f"VALUES ('open_partition', 0, 0, 0, {time.time_ns() // 1000})"
    )
