"""The tables. A change here needs a revision in migrations/; a test compares the two.

The keys of a job's data start with the job, so that the tables can be sharded by it. Times are
epoch microseconds on the server's clock, unless they are marked "as sent".
"""

import sqlalchemy as sa

TABLES = sa.MetaData()
REACH_BITS = 21
PINNED_LEVEL = -1  # in `expiries`: the events around findings
DELETED_NAME = ""  # of an attempt that is deleted, while its rows are being removed
_IN_SEGMENT = sa.text("segment IS NOT NULL")

# One row an attempt.
jobs = sa.Table(
    "jobs",
    TABLES,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("team", sa.Text, nullable=False, server_default=""),  # names are per team
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("launch", sa.Text, nullable=False),
    sa.Column("world_size", sa.Integer, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("note", sa.Text, nullable=False),
    sa.Column("summary", sa.Text),  # of the top open finding
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("first_event_us", sa.BigInteger, nullable=False),
    sa.Column("updated_us", sa.BigInteger, nullable=False),
    # Each write has a position, and all up to this one are visible; see arrivals.py.
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("judged_position", sa.BigInteger, nullable=False),
    sa.Column("settled", sa.Boolean, nullable=False),  # only new data can change the verdict
    sa.Column("imported", sa.Boolean, nullable=False),  # its verdict came with it, and stays
    sa.Column("term", sa.Integer, key="fencing_token", nullable=False),  # see leases.py
    # After this, the reports behind the status are too old to say that the job runs.
    sa.Column("fresh_until_us", sa.BigInteger, nullable=False, server_default="0"),
    # As of the verdict. Imported attempts, and those of schema 1, have only those of `tallies`.
    sa.Column("step", sa.BigInteger),
    sa.Column("steps_per_s", sa.Double),
    sa.Column("kill_order", sa.Text),  # JSON, for the answers to its batches; see kill_order.py
    sa.UniqueConstraint("name", "team", "attempt", name="jobs_by_name"),
    sa.Index("jobs_by_settled", "settled"),
    sqlite_autoincrement=True,
)

HAS_LOSSES = sa.text("dropped <> '{}'")

# One row an agent: its latest state.
streams = sa.Table(
    "streams",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("stream", sa.Text, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("ranks", sa.Text, nullable=False),  # all that ever joined, as in "0-7"
    sa.Column("first_exit_us", sa.BigInteger),  # as sent
    sa.Column("taken_us", sa.BigInteger, nullable=False),  # as sent
    sa.Column("received_us", sa.BigInteger, nullable=False),
    sa.Column("offset_us", sa.BigInteger, nullable=False),
    sa.Column("offset_bound_us", sa.BigInteger, nullable=False),
    sa.Column("offset_sample_us", sa.BigInteger, nullable=False),
    sa.Column("last_number", sa.BigInteger),  # the highest among its blocks
    sa.Column("behind", sa.Boolean, nullable=False),
    sa.Column("dropped", sa.Text, nullable=False),  # JSON: events by reason; zeros may be left out
    sa.Column("state", sa.LargeBinary, nullable=False),  # as sent
    sa.Index("streams_with_losses", "job_id", sqlite_where=HAS_LOSSES, postgresql_where=HAS_LOSSES),
)

metadata = sa.Table(
    "facts",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("stream", sa.Text, nullable=False),
    sa.Column("taken_us", sa.BigInteger, nullable=False),  # as sent
    sa.Column("body", sa.Text, nullable=False),  # JSON, with times as sent
    sa.Index("facts_by_position", "job_id", "position"),
)

blocks = sa.Table(
    "blocks",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("stream", sa.Text, nullable=False),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("offset_us", sa.BigInteger, nullable=False),
    sa.Column("first_us", sa.BigInteger, nullable=False),
    sa.Column("last_us", sa.BigInteger, nullable=False),
    # The block spans less than 2 ** (REACH_BITS + reach) us, which bounds a search by time.
    sa.Column("reach", sa.SmallInteger, nullable=False),
    sa.Column("first_rank", sa.Integer, nullable=False),
    sa.Column("last_rank", sa.Integer, nullable=False),
    sa.Column("events", sa.Integer, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),  # as sent; empty if it is in a segment
    # segments/placement.py fills in these three, which must stay the last.
    sa.Column("segment", sa.BigInteger),
    sa.Column("segment_start", sa.Integer),  # in an object; null in a partition
    sa.Column("size_bytes", sa.Integer),
    sa.UniqueConstraint("job_id", "stream", "number", name="blocks_by_number"),
    sa.Index(
        "blocks_by_segment", "segment", sqlite_where=_IN_SEGMENT, postgresql_where=_IN_SEGMENT
    ),
    # It holds all that a search by time and rank reads.
    sa.Index(
        "blocks_by_time",
        "job_id",
        "reach",
        "last_us",
        "first_us",
        "first_rank",
        "last_rank",
        "events",
        "position",
    ),
)

# On PostgreSQL, what each transaction changes of an attempt, until that is added to `jobs`.
arrivals = sa.Table(
    "arrivals",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),  # its last
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("first_event_us", sa.BigInteger, nullable=False),
    sa.Column("updated_us", sa.BigInteger, nullable=False),
    sa.Column("clock_went_back", sa.Boolean, nullable=False),  # so `updated_us` may fall
)

# Summaries of one transaction's blocks, until the monitor has read them. PostgreSQL logs none.
range_summaries = sa.Table(
    "range_summaries",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),  # the range's last
    sa.Column("after_position", sa.BigInteger, nullable=False),
    sa.Column("saved_us", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# One row an object, or a partition of `block_data (segment, job_id, position, data)`. Only
# PostgreSQL has that table. segments/accounting.py lists the states.
segments = sa.Table(
    "segments",
    TABLES,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("key", sa.Text),  # of an object, after the prefix
    sa.Column("size_bytes", sa.BigInteger, nullable=False),  # of a partition, when it was closed
    sa.Column("dead_bytes", sa.BigInteger, nullable=False),  # that no block refers to
    sa.Column("changed_us", sa.BigInteger, nullable=False),  # when it last lost a block
    sa.Column("opened_us", sa.BigInteger),  # of a partition
    sa.Index("segments_by_state", "state", "dead_bytes"),
    sqlite_autoincrement=True,
)

# One row an attempt: its blocks up to `position` are in objects.
move_progress = sa.Table(
    "move_progress",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("leased_until_us", sa.BigInteger, nullable=False),  # a server moves them until then
)

findings = sa.Table(
    "findings",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("place", sa.Integer, nullable=False),  # among open ones; the root cause has 0
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("opened_us", sa.BigInteger, nullable=False),
    sa.Column("closed_us", sa.BigInteger),
    sa.Column("body", sa.Text, nullable=False),  # JSON
)

# One row each time a finding opens or closes, for the webhook.
outbox = sa.Table(
    "notices",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("finding_id", sa.Integer, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),  # odd for an opening, even for a closing
    # The team whose webhook it goes to; empty for the server's.
    sa.Column("team", sa.Text, primary_key=True, server_default=""),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("tries", sa.Integer, nullable=False),
    sa.Column("due_us", sa.BigInteger),  # of the next try; null once sent or given up
    sa.Column("body", sa.Text, nullable=False),  # JSON: the finding as it was then
    sa.Index("notices_by_due", "due_us"),
)

# One row an attempt: how far its rollups go.
rollup_progress = sa.Table(
    "tallies",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),  # the blocks up to it are counted
    sa.Column("until_us", sa.BigInteger, nullable=False),  # the latest finish among them
    sa.Column("saved_us", sa.BigInteger, nullable=False),
    sa.Column("parts", sa.BigInteger, nullable=False),  # the number of the last rollup
    sa.Column("promoted", sa.Text, nullable=False),  # JSON: by level, the last part added upward
    sa.Column("step", sa.BigInteger),
    sa.Column("step_us", sa.BigInteger),  # the inverse of the step rate at that step
)

# Sums over a tile of time. Rows never change, and those of one tile add up.
rollups = sa.Table(
    "rollups",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("level", sa.Integer, primary_key=True),
    sa.Column("part", sa.BigInteger, primary_key=True),
    sa.Column("tile", sa.BigInteger, nullable=False),
    sa.Column("direct", sa.Boolean, nullable=False),  # from events, so no finer level holds it
    sa.Column("marks", sa.LargeBinary, nullable=False),
    sa.Column("totals", sa.LargeBinary, nullable=False),
    sa.Column("transfers", sa.LargeBinary, nullable=False),
    sa.Column("cells", sa.LargeBinary, nullable=False),
    sa.Index("rollups_by_tile", "job_id", "level", "tile"),
)

# What each rank held unreleased, whenever that had changed.
resource_samples = sa.Table(
    "holdings",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("at_us", sa.BigInteger, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# How far retention has got with each level of an attempt's rollups. Blocks go with level 0.
expiries = sa.Table(
    "expiries",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("level", sa.Integer, primary_key=True),
    sa.Column("before_us", sa.BigInteger, nullable=False),
)

# What the server refused, skipped or removed of an attempt. incidents.py lists the reasons.
incidents = sa.Table(
    "incidents",
    TABLES,
    sa.Column("job_id", sa.BigInteger, sa.ForeignKey("jobs.id"), primary_key=True),
    sa.Column("reason", sa.Text, primary_key=True),
    sa.Column("count", sa.BigInteger, nullable=False),
    sa.Column("detail", sa.Text, nullable=False),  # of the latest
)

# Each name's highest deleted attempt, so that no number is used again.
deleted_attempts = sa.Table(
    "deleted_attempts",
    TABLES,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("team", sa.Text, primary_key=True, server_default=""),
    sa.Column("attempt", sa.Integer, nullable=False),
)

# One row an ended attempt: its hosts, their faults, and its lost time. It outlasts the attempt.
summaries = sa.Table(
    "summaries",
    TABLES,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),  # the attempt's
    sa.Column("team", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),  # DELETED_NAME once the attempt is gone
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("position", sa.BigInteger, nullable=False),  # the attempt's, if it was settled
    sa.Column("imported", sa.Boolean, nullable=False),
    sa.Column("world_size", sa.Integer, nullable=False),
    sa.Column("started_us", sa.BigInteger, nullable=False),
    sa.Column("ended_us", sa.BigInteger, nullable=False),
    sa.Column("losses", sa.Text, nullable=False),  # JSON, as is the next
    sa.Column("faults", sa.Text, nullable=False),
    sa.Column("hosts", sa.LargeBinary, nullable=False),  # JSON, compressed with zlib
    sa.Index("summaries_by_end", "ended_us"),
    sa.Index("summaries_by_name", "name"),
)

# When each host was last said to be repaired.
cleared_hosts = sa.Table(
    "cleared_hosts",
    TABLES,
    sa.Column("host", sa.Text, primary_key=True),
    sa.Column("cleared_us", sa.BigInteger, nullable=False),
)

tokens = sa.Table(
    "tokens",
    TABLES,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("team", sa.Text, nullable=False),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("note", sa.Text, nullable=False),
    sa.Column("created_us", sa.BigInteger, nullable=False),
    sa.Column("revoked_us", sa.BigInteger),
    sa.Column("digest", sa.Text, nullable=False),  # SHA-256
)

team_webhooks = sa.Table(
    "team_webhooks",
    TABLES,
    sa.Column("team", sa.Text, primary_key=True),
    sa.Column("url", sa.Text, nullable=False),  # a secret
    sa.Column("format", sa.Text),  # if null, the address decides
)

# Rows that only take up space; see reserve.py. With no index and no TOAST table, PostgreSQL can
# truncate it on a full disk.
reserve = sa.Table("reserve", TABLES, sa.Column("filler", sa.String(400), nullable=False))
