import gzip
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext

from rankwatch.server.store import OpenError, Store
from rankwatch.server.store.database import Database
from rankwatch.server.store.schema import TABLES
from rankwatch.server.store.upgrade import VERSION_TABLE
from tests.support.batches import Host, deliver, event
from tests.support.history import Api
from tests.support.server import ServerProcess


def run_sql(location, statement):
    with closing(Database(location)) as database, database.writing() as connection:
        connection.exec_driver_sql(statement)


def test_the_migrations_make_exactly_the_tables_that_the_code_uses(store, location):
    with closing(Database(location)) as database, database.reading() as connection:
        options = {"version_table": VERSION_TABLE, "compare_type": True}
        options["include_name"] = lambda name, *_: name not in ("block_data", "block_data_1")
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, TABLES) == []
        inspector = sa.inspect(connection)
        for name, table in TABLES.tables.items():  # Alembic does not compare these
            key = inspector.get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_every_key_starts_with_the_job():
    for table in TABLES.tables.values():
        across_jobs = ("notices_by_due", "blocks_by_segment")
        keys = [
            *table.constraints,
            *(each for each in table.indexes if each.name not in across_jobs),
        ]
        is_shared = table.name in ("jobs", "deleted_attempts", "reserve", "tokens", "team_webhooks")
        is_shared |= table.name in ("summaries", "cleared_hosts", "segments")
        assert is_shared or {key.columns.keys()[0] for key in keys} == {"job_id"}


def test_servers_that_start_together_create_the_schema_once(location):
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(Store.open, [location] * 3))
    for store in stores:
        with closing(store), store.reading() as reader:
            assert reader.unsettled_jobs() == []


def test_a_newer_schema_is_refused(store, location):
    run_sql(location, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(OpenError, match=r"schema 9999, from a newer rankwatch.*upgrade rankwatch"):
        Store.open(location)


def test_another_programs_tables_are_refused(location):
    run_sql(location, "CREATE TABLE jobs (title TEXT)")
    with pytest.raises(OpenError, match="belongs to another program"):
        Store.open(location)


def test_a_foreign_file_is_left_as_it_was(tmp_path):
    text, database = tmp_path / "notes.txt", tmp_path / "other.db"
    text.write_text("a week of work\n" * 100)
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE recipes (title)")
    for path in (text, database):
        before = path.read_bytes()
        with pytest.raises(OpenError, match=r"not a database|another program"):
            Store.open(str(path))
        assert path.read_bytes() == before
    assert sorted(tmp_path.iterdir()) == [text, database]


def test_each_spelling_of_a_location_works(postgres, tmp_path):
    url = postgres.new_database()
    run_sql(url, "CREATE TABLE unrelated (title TEXT)")
    spellings = [url.replace("postgresql", each) for each in ("postgres", "postgresql+psycopg2")]
    for location in (*spellings, f"sqlite:///{tmp_path}/a.db", f"{tmp_path}/b?%20#.db"):
        Store.open(location).close()
    assert sorted(path.name for path in tmp_path.glob("*.db")) == ["a.db", "b?%20#.db"]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://tester:x@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://tester:hunter2@127.0.0.1:port/postgres",
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres?nonsense=1",
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres?connect_timeout=soon",
        "postgresql:/tester:hunter2@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password=hunter2",
        "mysql://tester:hunter2@127.0.0.1:{port}/postgres",
    ],
)
def test_a_bad_url_gives_one_line_without_its_password(postgres, template):
    with pytest.raises(OpenError) as caught:
        Store.open(template.format(port=postgres.port))
    assert "hunter2" not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_database_of_version_1_opens_and_takes_more(tmp_path):
    """It holds a simulated job of 16 ranks, in whose third step rank 5 stalled. Never remake it."""
    path = tmp_path / "old.db"
    path.write_bytes(gzip.decompress((Path(__file__).parent / "schema-1.sqlite.gz").read_bytes()))
    with closing(Store.open(str(path))) as store, store.database.reading() as connection:
        options = {"version_table": VERSION_TABLE}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), TABLES) == []
    forever = ("--keep-events", "36500", "--keep-jobs", "36500")
    with ServerProcess(tmp_path, "--db", path, *forever) as server:
        health = server.health("old")
        (finding,) = health["findings"]
        assert (health["status"], finding["kind"], finding["culprits"]) == ("failed", "stall", [5])
        events = server.events("old", rank=5, group="0", op="all_reduce")
        assert [(each["seq"], each["site"]) for each in events] == [
            (seq, "train.py:71 in step") for seq in (1, 2)
        ]
        assert server.get("/api/v1/jobs/old/performance")["operations"]
        assert Host("old").send(server, [event(0, 1)])["attempt"] == 2


def copy_as_version_1(path, location):
    config = Config()
    config.set_main_option("script_location", "rankwatch:migrations")
    with (
        closing(Database(location)) as database,
        database.writing() as connection,
        closing(Database(str(path))) as source,
        source.reading() as rows,
    ):
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        command.upgrade(config, "0001")
        old = sa.MetaData()
        old.reflect(connection, only=lambda name, _: name != VERSION_TABLE)
        for table in old.sorted_tables:
            for row in rows.execute(sa.select(table)):
                connection.execute(table.insert(), row._asdict())
        connection.exec_driver_sql("SELECT setval('jobs_id_seq', max(id)) FROM jobs")


def test_every_attempt_of_a_database_of_version_1_opens_whole(location, tmp_path):
    """The release with schema 1 wrote it: a stall that passed, a mismatch, and a sound attempt.
    Never remake it."""
    path = tmp_path / "store.db"
    packed = Path(__file__).parent / "schema-1-attempts.sqlite.gz"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    if location != str(path):
        copy_as_version_1(path, location)
    with closing(Store.open(location)) as store, closing(Api(store)) as api:
        found = []
        for attempt in (1, 2, 3):
            health, page, performance = (
                api.get(f"/api/v1/jobs/train/{part}", attempt=attempt)
                for part in ("health", "events", "performance")
            )
            findings = [(each["kind"], each["open"], each["halts"]) for each in health["findings"]]
            found.append(
                (health["status"], findings, len(page["events"]), performance["operations"])
            )
        assert found == [
            ("finished", [("stall", False, True)], 10, 10),
            ("finished", [("mismatch", True, False)], 9, 9),
            ("finished", [], 9, 9),
        ]
        assert [job["attempt"] for job in api.get("/api/v1/jobs")["jobs"]] == [3]
        assert api.request("DELETE", "/api/v1/jobs/train", attempt=3).status_code == 200
        assert deliver(store, Host("train").batch()).attempt == 4
