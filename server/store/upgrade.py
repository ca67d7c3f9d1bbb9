"""Creates the schema or brings it up to date, and leaves alone a database that is not ours."""

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from rankwatch.server.store.arrivals import catch_up_tickets
from rankwatch.server.store.database import Database, lock_name
from rankwatch.server.store.errors import OpenError
from rankwatch.server.store.schema import TABLES

VERSION_TABLE = "rankwatch_version"  # not Alembic's default, which another program may be using


def upgrade(database: Database) -> None:
    """Run the missing revisions, in one transaction and one server at a time."""
    config = Config()
    config.set_main_option("script_location", "rankwatch:migrations")
    scripts = ScriptDirectory.from_config(config)
    with database.writing() as connection:
        lock_name(connection, VERSION_TABLE)
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        current = context.get_current_revision()
        if current == scripts.get_current_head():
            catch_up_tickets(connection)
            return
        if current is None:
            _refuse_foreign(database, connection)
        elif current not in {script.revision for script in scripts.walk_revisions()}:
            raise OpenError(
                f"{database.name} has schema {current}, from a newer rankwatch than this one "
                f"(schema {scripts.get_current_head()}); upgrade rankwatch, or name another --db"
            )
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        command.upgrade(config, "head")
        catch_up_tickets(connection)


def _refuse_foreign(database: Database, connection: sa.Connection) -> None:
    tables = set(sa.inspect(connection).get_table_names()) - {VERSION_TABLE}
    if not database.is_sqlite:  # a PostgreSQL database may be shared, if no names collide
        tables &= {*TABLES.tables, "block_data"}
    if tables:
        raise OpenError(
            f"{database.name} belongs to another program (it has a table {min(tables)!r}); "
            "name another --db"
        )
